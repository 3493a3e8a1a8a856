"""One step of beam search, with the scoring and stopping rules of `transformers`. W counts beams."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bertgpt.inference.decoding.options import Generation


class Beams(NamedTuple):
    running_BW: Array  # The log-probability of each unfinished beam.
    finished_BW: Array  # The scores of the best finished ones, best first.
    best_BT: Array  # The tokens of the very best.

    @classmethod
    def start(cls, history_BT: Array, width: int) -> "Beams":
        nothing = jnp.full((len(history_BT), width), -jnp.inf)
        return cls(nothing.at[:, 0].set(0), nothing, history_BT)


def step(
    beams: Beams,
    log_p_RV: Array,
    history_RT: Array,
    end: Array,
    length: Array,
    done_B: Array,
    last_B: Array,
    rules: Generation,
    ends: tuple[int, ...],
) -> tuple[Beams, Array, Array, Array]:
    """The new beams, the row that each continues, its token, and which prompts are done.

    The new token goes in column `end`, and is the `length`th.
    """
    (B, W), V = beams.running_BW.shape, log_p_RV.shape[1]
    totals = (beams.running_BW.reshape(-1, 1) + log_p_RV).reshape(B, W * V)
    # Enough candidates that W go on even if every beam also ends.
    scores, flat = jax.lax.top_k(totals, min(W * V, W * max(2, 1 + len(ends))))
    parents, tokens = jnp.arange(B)[:, None] * W + flat // V, flat % V
    ended = jnp.isin(tokens, jnp.array(ends)) | last_B[:, None]

    divisor = length.astype(jnp.float32) ** rules.length_penalty
    newly = jnp.where(ended & ~done_B[:, None], scores / divisor, -jnp.inf)[:, :W]
    winner = jnp.arange(B), newly.argmax(1)
    improved = newly.max(1, keepdims=True) > beams.finished_BW[:, :1]
    best_BT = jnp.where(improved, history_RT[parents[winner]].at[:, end].set(tokens[winner]), beams.best_BT)
    finished_BW = jax.lax.top_k(jnp.concatenate([beams.finished_BW, newly], axis=1), W)[0]

    running_BW, kept = jax.lax.top_k(jnp.where(ended, -jnp.inf, scores), W)
    hopeless = running_BW[:, 0] / divisor <= finished_BW[:, -1]
    done_B |= hopeless | (rules.early_stopping & (finished_BW[:, -1] > -jnp.inf))
    parents, tokens = (jnp.take_along_axis(x, kept, 1).ravel() for x in (parents, tokens))
    return Beams(running_BW, finished_BW, best_BT), parents, tokens, done_B
