"""One step of beam search, with the scoring and stopping rules of `transformers`.

W counts a prompt's beams, R = B x W the rows, and C a prompt's candidates for its next beams.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bertgpt.inference.decoding.options import Generation


class Beams(NamedTuple):
    running_BW: Array  # The log-probability of each unfinished beam.
    finished_BW: Array  # The scores of the best finished beams, best first.
    best_BT: Array  # The tokens of the best finished beam.

    @classmethod
    def start(cls, history_BT: Array, width: int) -> "Beams":
        """Only the first beam is running, or all of them would choose the same token."""
        empty_BW = jnp.full((len(history_BT), width), -jnp.inf)
        return cls(running_BW=empty_BW.at[:, 0].set(0), finished_BW=empty_BW, best_BT=history_BT)


def step(
    beams: Beams,
    log_p_RV: Array,
    history_RT: Array,
    column: Array,
    length: Array,
    done_B: Array,
    is_last_B: Array,
    settings: Generation,
    eos_ids: tuple[int, ...],
) -> tuple[Beams, Array, Array, Array]:
    """Returns the new beams, the row that each continues, its new token, and which prompts are done.

    The new token belongs in the history's `column`, and makes `length` new tokens in all.
    """
    B, W = beams.running_BW.shape
    V = log_p_RV.shape[1]
    prompts_B = jnp.arange(B)

    # The candidates: enough that W go on even if every beam also ends.
    C = min(W * V, W * max(2, 1 + len(eos_ids)))
    totals = (beams.running_BW.reshape(-1, 1) + log_p_RV).reshape(B, W * V)
    log_p_BC, indices_BC = jax.lax.top_k(totals, C)
    parents_BC = prompts_B[:, None] * W + indices_BC // V
    tokens_BC = indices_BC % V
    ends_BC = jnp.isin(tokens_BC, jnp.array(eos_ids)) | is_last_B[:, None]

    # Those among the best W that end here join the finished beams.
    length_divisor = length.astype(jnp.float32) ** settings.length_penalty
    new_scores_BW = jnp.where(ends_BC & ~done_B[:, None], log_p_BC / length_divisor, -jnp.inf)[:, :W]
    finished_BW, _ = jax.lax.top_k(jnp.concatenate([beams.finished_BW, new_scores_BW], axis=1), W)

    winner_B = new_scores_BW.argmax(1)
    winner_BT = history_RT[parents_BC[prompts_B, winner_B]].at[:, column].set(tokens_BC[prompts_B, winner_B])
    is_new_best_B1 = new_scores_BW.max(1, keepdims=True) > beams.finished_BW[:, :1]
    best_BT = jnp.where(is_new_best_B1, winner_BT, beams.best_BT)

    # The best W that do not end go on.
    running_BW, kept_BW = jax.lax.top_k(jnp.where(ends_BC, -jnp.inf, log_p_BC), W)
    parents_R = jnp.take_along_axis(parents_BC, kept_BW, 1).ravel()
    tokens_R = jnp.take_along_axis(tokens_BC, kept_BW, 1).ravel()

    worst_finished_B = finished_BW[:, -1]
    cannot_improve_B = running_BW[:, 0] / length_divisor <= worst_finished_B
    done_B |= cannot_improve_B
    if settings.early_stopping:
        done_B |= worst_finished_B > -jnp.inf
    return Beams(running_BW, finished_BW, best_BT), parents_R, tokens_R, done_B
