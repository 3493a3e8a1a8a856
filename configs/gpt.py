"""GPT-1, GPT-2 and GPT-3: decoders trained to predict the next token.

    bertgpt train --config gpt --workdir runs/gpt
    bertgpt train --config gpt:small --config.data.train=corpus/ --workdir runs/gpt2

`tiny` takes a few minutes on a laptop; docs/recipes.md says what to expect and where we depart from the papers.
"""

from ml_collections import ConfigDict

from bertgpt.config import defaults, pick

# Layers, width, heads, learning rate, rows per step.
SIZES = {
    "tiny": (2, 128, 4, 4e-3, 32),
    "gpt1": (12, 768, 12, 2.5e-4, 64),
    # GPT-2's paper gives no learning rates, so these are GPT-3's at the nearest size.
    "small": (12, 768, 12, 6e-4, 512),
    "medium": (24, 1024, 16, 3e-4, 512),
    "large": (36, 1280, 20, 2.5e-4, 512),
    "xl": (48, 1600, 25, 2e-4, 512),
    "gpt3-125m": (12, 768, 12, 6e-4, 256),
    "gpt3-350m": (24, 1024, 16, 3e-4, 256),
    "gpt3-760m": (24, 1536, 16, 2.5e-4, 256),
    "gpt3-1.3b": (24, 2048, 16, 2e-4, 512),  # The paper's 24 heads of 128 do not make 2,048.
    "gpt3-2.7b": (32, 2560, 32, 1.6e-4, 512),
    "gpt3-6.7b": (32, 4096, 32, 1.2e-4, 1024),
    "gpt3-13b": (40, 5120, 40, 1e-4, 1024),  # Nor do its 40 heads of 128 make 5,140.
    "gpt3-175b": (96, 12288, 96, 6e-5, 1536),
}


def get_config(size: str = "tiny") -> ConfigDict:
    config = defaults("causal")
    model, optim = config.model, config.optim
    model.decoder_layers, model.width, model.heads, optim.lr, config.batch_size = pick(SIZES, size)
    optim.final_lr_ratio = 0.1

    if size == "tiny":
        config.update(steps=2000, seq_len=64)
        config.data.train = ["builtin"]
        config.tokenizer.vocab_size = 2048
        config.log.every, config.eval.every, config.checkpoint.every = 20, 200, 500
    elif size == "gpt1":
        config.update(steps=3_000_000, seq_len=512)  # 100 epochs of about a billion tokens.
        config.tokenizer.vocab_size = 40_478
        model.update(context=512, norm_position="post", residual_init="same", dropout=0.1)
        optim.update(warmup=2000, beta2=0.999, weight_decay=0.01, final_lr_ratio=0.0)
    elif size.startswith("gpt3"):
        config.seq_len = 2048
        config.steps = round(300e9 / (config.batch_size * config.seq_len))
        config.tokenizer.vocab_size = 50_257
        model.update(context=2048, windows=[0, 256])  # The paper gives no width for its bands; this is GPT-Neo's.
        optim.warmup = round(375e6 / (config.batch_size * config.seq_len))
    else:
        config.update(steps=100_000, seq_len=1024)
        config.tokenizer.vocab_size = 50_257
        model.context = 1024
        optim.warmup = 2000
    return config
