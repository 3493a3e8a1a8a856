"""BART: an encoder-decoder trained to restore text whose spans were masked and whose sentences were shuffled.

    bertgpt train --config bart --workdir runs/bart
    bertgpt train --config bart:base --config.data.train=corpus/ --workdir runs/bart-base

The first command trains `tiny` on the built-in text, in minutes on a laptop. docs/recipes.md gives the loss to expect,
and lists where we depart from the paper.
"""

from ml_collections import ConfigDict

from bertgpt import dial
from bertgpt.config import defaults, pick

# Layers in each stack, width, heads.
SIZES = {
    "tiny": (2, 128, 4),
    "base": (6, 768, 12),
    "large": (12, 1024, 16),
}


def get_config(size: str = "tiny") -> ConfigDict:
    if depth := dial.depth(size):
        return dial.turn(get_config("tiny"), depth, dial.Base())
    layers, width, heads = pick(SIZES, size, dial.SIZES)
    config = defaults("denoise")
    config.model.update(
        encoder_layers=layers,
        decoder_layers=layers,
        width=width,
        heads=heads,
        norm_position="post",
        embedding_norm=True,
        activation="gelu",
        position_offset=2,
        residual_init="same",
    )
    config.optim.update(schedule="linear", weight_decay=0.01, beta2=0.98, eps=1e-6)

    if size == "tiny":
        config.update(steps=1000, batch_size=32, seq_len=64)
        config.data.train = ["builtin"]
        config.tokenizer.vocab_size = 2048
        # With the published initialisation and optimizer, a model this small is slow to use its encoder at all.
        config.model.update(guided_init=True, init_std=None, embedding_std=0.05)
        config.optim.update(name="muon", lr=4e-3, muon_rms=0.5, warmup=20, schedule="wsd")
        config.log.every = 20
        config.eval.every = 200
        config.checkpoint.every = 500
    else:
        config.update(steps=500_000, batch_size=8192, seq_len=512)
        config.tokenizer.vocab_size = 50_265
        config.model.update(context=1024, dropout=0.1)
        config.optim.update(lr=4e-4, warmup=10_000)
    return config
