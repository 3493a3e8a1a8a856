"""T5: an encoder-decoder trained with span corruption, to write out the spans that were cut from its input.

    bertgpt train --config t5 --workdir runs/t5
    bertgpt train --config t5:base --config.data.train=corpus/ --workdir runs/t5-base

The first command trains `tiny` on the built-in text, in minutes on a laptop. docs/recipes.md gives the loss to expect,
and lists where we depart from the paper.

Add `-v1.1` to a size, as in `t5:base-v1.1`, for the variant with a gated MLP and an untied LM head.
"""

from ml_collections import ConfigDict

from bertgpt import dial
from bertgpt.config import defaults, pick

# Layers in each stack, width, heads, head size, MLP width. None leaves a size to follow from the width.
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
    if depth := dial.depth(size):
        return dial.turn(get_config("tiny"), depth, dial.Base())
    layers, width, heads, head_size, mlp_width = pick(SIZES, size, dial.SIZES)
    is_v1_1 = size.endswith("-v1.1")
    config = defaults("span")
    config.model.update(
        encoder_layers=layers,
        decoder_layers=layers,
        width=width,
        heads=heads,
        head_size=head_size,
        mlp_width=mlp_width,
        positions="buckets",
        norm="rms",
        norm_eps=1e-6,
        activation="relu",
        bias=False,
        attention_scale=1.0,
        scale_output=True,
        init_std=None,
        embedding_std=1.0,
        residual_init="same",
    )
    if is_v1_1:
        config.model.update(gated=True, activation="gelu_tanh", tied=False, scale_output=False)

    if size.startswith("tiny"):
        config.update(steps=1000, batch_size=32, seq_len=64)
        config.data.train = ["builtin"]
        config.tokenizer.vocab_size = 2048
        # Only a few tokens in a row depend on the encoder. A model this small learns to ignore it, unless the
        # initialisation guides attention there and the layers change slowly.
        config.model.update(guided_init=True, embedding_std=2.0)
        config.optim.update(name="muon", beta2=0.99, warmup=50, schedule="wsd", decay=0.4, weight_decay=0.01)
        if config.model.tied:
            # A tied embedding is scaled down at the output, so it gets a higher learning rate.
            config.optim.update(lr=0.06, muon_rms=0.006)
        else:
            config.optim.update(lr=0.006, muon_rms=0.06)
        config.log.every = 20
        config.eval.every = 200
        config.checkpoint.every = 500
    else:
        config.update(steps=1_000_000, batch_size=2048, seq_len=512)
        config.tokenizer.vocab_size = 32_128
        config.model.dropout = 0.0 if is_v1_1 else 0.1
        config.optim.update(name="adafactor", relative=True, weight_decay=0.0, clip=0.0)
        config.optim.update(lr=0.01, schedule="rsqrt", warmup=10_000)
    return config
