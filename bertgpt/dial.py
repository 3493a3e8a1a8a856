"""The size dial: `RECIPE:dN` is a compute-optimal run of N layers, with the transfer rules on.

A recipe tunes its optimizer once, at a base shape, and `turn` derives the rest from N. The run's tokens and batch size
are left to `training/job/budget.py`, so that they follow whatever keys the user goes on to change.
"""

import re
from typing import NamedTuple

from ml_collections import ConfigDict

from bertgpt import tasks
from bertgpt.utils.errors import require

MOST_LAYERS = 64
SIZES = f"d1 to d{MOST_LAYERS}"
HEAD_SIZE = 64  # Each layer adds one head, and so this much width.
LAPTOP_LAYERS = 4  # Up to here, the vocabulary and the rows are small, and there is a default text.
TOKENS_PER_PARAMETER = {"adamw": 20, "muon": 12}  # Chinchilla's and nanochat's.


class Base(NamedTuple):
    """The run at which a recipe's optimizer was tuned."""

    width: int = 128
    depth: int = 2
    batch: int = 2048  # In tokens.
    tokens: int = 1_638_400


def depth(size: str) -> int | None:
    """The N of `dN`, or None for any other size."""
    match = re.fullmatch(r"d([0-9]{1,9})", size)
    if not match:
        return None
    layers = int(match[1])
    require(1 <= layers <= MOST_LAYERS, f"the size dial goes from {SIZES}, and has no {size}")
    return layers


def turn(config: ConfigDict, layers: int, base: Base) -> ConfigDict:
    """Sets the shape, the length and the transfer rules in a config that has its block and its optimizer."""
    stacks = tasks.find(config.task.name)().stacks
    config.model.update({f"{stack}_layers": layers for stack in stacks})
    config.model.update(width=HEAD_SIZE * layers, heads=layers, context=None)
    config.model.update(base_width=base.width, base_depth=base.depth)
    config.optim.update(base_batch=base.batch, base_tokens=base.tokens)
    config.update(steps=None, batch_size=None, tokens_per_parameter=TOKENS_PER_PARAMETER[config.optim.name])

    if layers <= LAPTOP_LAYERS:
        config.seq_len = 128
        config.tokenizer.vocab_size = 4096
        config.data.train = ["builtin"]
        config.log.every = 20
        config.eval.update(every=200, tokens=200_000)
        config.checkpoint.every = 500
    else:
        config.seq_len = 512 if "encoder" in stacks else 2048
        config.tokenizer.vocab_size = 32_768
        config.data.train = []
        config.log.every = 20
        config.eval.update(every=500, tokens=2_000_000)
        config.checkpoint.every = 1000
    return config
