"""What a generation setting forbids or forces, applied to the scores of the next token."""

import jax.numpy as jnp
from jax import Array

from bertgpt.inference.decoding.options import Generation


def apply(
    scores_RV: Array,
    history_RT: Array,
    end: Array,
    count: Array,
    last_R: Array,
    rules: Generation,
    ends: tuple[int, ...],
) -> Array:
    """`history_RT[:, :end]` holds the prompt and the `count` new tokens, with -1 for padding.

    `last_R` marks the rows that are choosing their final token.
    """
    R, V = scores_RV.shape
    rows, tokens = jnp.arange(R)[:, None], jnp.arange(V)

    def marked(where_RT: Array) -> Array:
        return jnp.zeros((R, V), bool).at[rows, jnp.where(where_RT, history_RT, V)].set(True, mode="drop")

    if rules.repetition_penalty != 1:
        penalised = jnp.where(scores_RV < 0, scores_RV * rules.repetition_penalty, scores_RV / rules.repetition_penalty)
        scores_RV = jnp.where(marked(history_RT >= 0), penalised, scores_RV)
    if rules.no_repeat_ngram:
        # A token is banned if, somewhere in the history, it follows the same n - 1 tokens that it would follow now.
        follows = history_RT >= 0
        for back in range(1, min(rules.no_repeat_ngram, history_RT.shape[1] + 1)):
            earlier = jnp.pad(history_RT, [(0, 0), (back, 0)], constant_values=-1)[:, :-back]
            follows &= (earlier == history_RT[:, end - back, None]) & (earlier >= 0)
        scores_RV = jnp.where(marked(follows), -jnp.inf, scores_RV)
    if rules.min_new_tokens:
        scores_RV = jnp.where(jnp.isin(tokens, jnp.array(ends)) & (count < rules.min_new_tokens), -jnp.inf, scores_RV)
    for token, when in ((rules.forced_first, count == 0), (rules.forced_last, last_R[:, None])):
        if token is not None:
            scores_RV = jnp.where(when, jnp.where(tokens == token, 0, -jnp.inf), scores_RV)
    return scores_RV
