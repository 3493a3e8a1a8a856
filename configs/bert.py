"""BERT: a post-norm encoder trained with masked language modelling and next-sentence prediction.

    bertgpt train --config bert --workdir runs/bert
    bertgpt train --config bert:base --config.data.train=corpus/ --workdir runs/bert-base

The first command trains `tiny` on the built-in text, in minutes on a laptop. Expect a long plateau before the loss
falls: this block is slow to start using context, so `tiny` runs for more steps than `modern_bert:tiny`.
docs/recipes.md gives the loss to expect, and lists where we depart from the paper.
"""

from ml_collections import ConfigDict

from bertgpt import dial
from bertgpt.config import defaults, pick

# Layers, width, heads.
SIZES = {
    "tiny": (2, 128, 4),
    "base": (12, 768, 12),
    "large": (24, 1024, 16),
}
STAGED = {"base-staged": "base", "large-staged": "large"}


def get_config(size: str = "tiny") -> ConfigDict:
    if depth := dial.depth(size):
        return dial.turn(_tuned(), depth, dial.Base())
    if size in STAGED:
        return _staged(get_config(STAGED[size]))
    layers, width, heads = pick(SIZES, size, ", ".join([*STAGED, dial.SIZES]))
    config = defaults("masked")
    config.model.update(
        encoder_layers=layers,
        width=width,
        heads=heads,
        norm_position="post",
        norm_eps=1e-12,
        embedding_norm=True,
        activation="gelu",
        token_types=2,
        output_transform=True,
        output_bias=True,
        pooler="tanh",
        residual_init="same",
    )
    config.task.update(nsp=True, dynamic=False)
    config.optim.update(schedule="linear", weight_decay=0.01, beta2=0.999, eps=1e-6)

    if size == "tiny":
        config.update(steps=4000, batch_size=32, seq_len=64)
        config.data.train = ["builtin"]
        config.tokenizer.vocab_size = 2048
        config.task.dynamic = True  # Over a small corpus's many epochs, the model would memorise static masks.
        config.optim.update(lr=2e-3, warmup=200, beta2=0.98)
        config.log.every = 20
        config.eval.every = 200
        config.checkpoint.every = 500
    else:
        config.update(steps=1_000_000, batch_size=256, seq_len=512)
        config.tokenizer.vocab_size = 30_522
        config.model.update(context=512, dropout=0.1)
        config.optim.update(lr=1e-4, warmup=10_000)
    return config


def _staged(config: ConfigDict) -> ConfigDict:
    """The paper's schedule: short rows, which are cheaper, until the last tenth of the steps."""
    config.seq_len = 128
    config.data.stages = [{"from": 0.9, "seq_len": 512}]
    return config


def _tuned() -> ConfigDict:
    config = get_config("tiny")
    config.optim.update(schedule="wsd", decay=0.4, weight_decay=0.1)
    return config
