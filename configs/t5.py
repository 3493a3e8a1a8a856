"""T5: an encoder-decoder trained to write out the spans that were cut from its input.

    bertgpt train --config t5 --workdir runs/t5
    bertgpt train --config t5:base --config.data.train=corpus/ --workdir runs/t5-base

Add `-v1.1` to a size, as in `t5:base-v1.1`, for the variant with a gated MLP and its own output matrix.
"""

from ml_collections import ConfigDict

from bertgpt.config import defaults, pick

# Layers in each stack, width, heads, head size, MLP width.
SIZES = {
    "tiny": (2, 128, 4, None, None),
    "small": (6, 512, 8, None, None),
    "base": (12, 768, 12, None, None),
    "large": (24, 1024, 16, None, None),
    "3b": (24, 1024, 32, 128, 16_384),
    "11b": (24, 1024, 128, 128, 65_536),
    "tiny-v1.1": (2, 128, 4, None, None),
    "small-v1.1": (8, 512, 6, 64, 1024),
    "base-v1.1": (12, 768, 12, None, 2048),
    "large-v1.1": (24, 1024, 16, None, 2816),
    "3b-v1.1": (24, 2048, 32, None, 5120),  # Published as XL.
    "11b-v1.1": (24, 4096, 64, None, 10_240),  # Published as XXL.
}


def get_config(size: str = "tiny") -> ConfigDict:
    config = defaults("span")
    model, optim = config.model, config.optim
    layers, model.width, model.heads, model.head_size, model.mlp_width = pick(SIZES, size)
    model.update(encoder_layers=layers, decoder_layers=layers, positions="buckets", norm="rms", norm_eps=1e-6)
    model.update(activation="relu", bias=False, attention_scale=1.0, scale_output=True)
    model.update(init_std=None, embedding_std=1.0, residual_init="same")
    if size.endswith("-v1.1"):
        model.update(gated=True, activation="gelu_tanh", tied=False, scale_output=False)

    if size.startswith("tiny"):
        config.update(steps=1000, batch_size=32, seq_len=64)
        config.data.train = ["builtin"]
        config.tokenizer.vocab_size = 2048
        # Only a few tokens in a row depend on the encoder, and a model this small learns to ignore it, unless it is
        # guided there and its layers move slowly. A tied embedding is scaled down at the output, so it moves fast.
        model.update(guided_init=True, embedding_std=2.0)
        optim.update(name="muon", lr=0.06 if model.tied else 0.006, muon_rms=0.006 if model.tied else 0.06)
        optim.update(beta2=0.99, warmup=50, schedule="wsd", decay=0.4, weight_decay=0.01)
        config.log.every, config.eval.every, config.checkpoint.every = 20, 200, 500
    else:
        config.update(steps=1_000_000, batch_size=2048, seq_len=512)
        config.tokenizer.vocab_size = 32_128
        model.dropout = 0.0 if size.endswith("-v1.1") else 0.1
        optim.update(name="adafactor", relative=True, lr=0.01, schedule="rsqrt", warmup=10_000)
        optim.update(weight_decay=0.0, clip=0.0)
    return config
