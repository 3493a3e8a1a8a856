"""Spikes: a value that is 6 standard deviations above the mean of the last 128 steps, as in OLMo and Levanter."""

import collections
import statistics

import jax.numpy as jnp
from jax import Array

from bertgpt.utils import console

WINDOW = 128
DEVIATIONS = 6
_STEPS_BEFORE_SKIPPING = 64
_STEPS_BEFORE_WARNING = 16
_MIN_DEVIATION = 1e-6
_MIN_RISE_TO_WARN = 0.5  # In nats. A fine-tuning's loss is close to zero, and one hard batch is then an outlier.

History = dict[str, Array]


def new_history() -> History:
    """The latest losses and gradient norms, in a ring, and how many steps have entered it."""
    return {"values": jnp.zeros((WINDOW, 2)), "count": jnp.zeros((), jnp.int32)}


def detect(history: History, loss: Array, grad_norm: Array) -> tuple[Array, History]:
    """Inside the train step: whether either value is a spike, and the history with this step in it."""
    values_W2 = history["values"]
    count = history["count"]
    is_filled_W1 = jnp.arange(WINDOW)[:, None] < count
    mean_2 = values_W2.mean(0, where=is_filled_W1)
    deviation_2 = jnp.maximum(values_W2.std(0, where=is_filled_W1), _MIN_DEVIATION)

    new_2 = jnp.stack([loss, grad_norm])
    is_spike = (count >= _STEPS_BEFORE_SKIPPING) & (new_2 > mean_2 + DEVIATIONS * deviation_2).any()
    return is_spike, {"values": values_W2.at[count % WINDOW].set(new_2), "count": count + 1}


class Watcher:
    """On the host: warns of a spike in the loss, at most once in a window."""

    def __init__(self) -> None:
        self._losses = collections.deque[float](maxlen=WINDOW)
        self._quiet_until = 0

    def see(self, step: int, loss: float) -> None:
        if len(self._losses) >= _STEPS_BEFORE_WARNING and step >= self._quiet_until:
            mean = statistics.fmean(self._losses)
            rise = loss - mean
            if rise > _MIN_RISE_TO_WARN and rise > DEVIATIONS * statistics.pstdev(self._losses):
                console.warn(f"loss spike at step {step:,}: {loss:.3g}, after a mean of {mean:.3g}")
                self._quiet_until = step + WINDOW
        self._losses.append(loss)
