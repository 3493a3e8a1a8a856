"""Learning-rate schedules: a linear warmup, then constant, linear, cosine, rsqrt or WSD (warmup, stable, decay).

The rate is computed on the host, so runs that differ only in their schedule share one compiled step.
"""

import inspect
import math
from typing import Any

import numpy as np

from bertgpt.settings import Optim
from bertgpt.utils.errors import require


def learning_rate(optim: Optim, steps: int, step: Any) -> Any:
    """The learning rate at `step`, counting from 0, in a run of `steps`. `step` may be a NumPy array."""
    warmup_steps = _to_steps(optim.warmup, steps)
    warmed_up = np.minimum(1, (step + 1) / max(1, warmup_steps))
    return optim.lr * _share_of_peak(optim, steps, warmup_steps, step) * warmed_up


def _to_steps(length: float, total_steps: int) -> float:
    """A length below 1 is a share of the run."""
    return length if length >= 1 else round(length * total_steps)


def _share_of_peak(optim: Optim, steps: int, warmup_steps: float, step: Any) -> Any:
    if optim.schedule_function:
        return np.vectorize(lambda step: _own_share(optim, steps, int(step)), otypes=[float])(step)
    if optim.schedule == "constant":
        return 1.0
    if optim.schedule == "rsqrt":
        inverse_sqrt = np.sqrt(max(1, warmup_steps) / np.maximum(step + 1, warmup_steps))
        return np.maximum(optim.final_lr_ratio, inverse_sqrt)

    decay_start = warmup_steps
    if optim.schedule == "wsd":
        decay_start = max(warmup_steps, steps - _to_steps(optim.decay, steps))
    decayed = np.clip((step - decay_start) / max(1, steps - decay_start), 0, 1)
    if optim.schedule == "cosine":
        decayed = (1 - np.cos(np.pi * decayed)) / 2
    return 1 - (1 - optim.final_lr_ratio) * decayed


def _own_share(optim: Optim, steps: int, step: int) -> float:
    takes_length = len(inspect.signature(optim.schedule_function).parameters) > 1  # Optax's schedules do not.
    share = float(optim.schedule_function(step, steps) if takes_length else optim.schedule_function(step))
    require(
        0 <= share < math.inf, f"optim.schedule={optim.schedule} gives {share} at step {step}: it must be 0 or more"
    )
    return share


def is_due(step: int, last_step: int, every: int) -> bool:
    """Whether to log, validate or save after `step`. An interval of 0 means only the last step."""
    return step == last_step or (every > 0 and step % every == 0)
