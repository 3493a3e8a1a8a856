"""Logits processors: the penalties, bans and forced tokens that generation settings apply to the next token."""

import jax.numpy as jnp
from jax import Array

from bertgpt.inference.decoding.options import Generation

NO_TOKEN = -1  # Pads a row of token history.


def apply(
    scores_RV: Array,
    history_RT: Array,
    column: Array,
    generated: Array,
    is_last_R: Array,
    settings: Generation,
    eos_ids: tuple[int, ...],
) -> Array:
    """The next token's scores under `settings`.

    `history_RT[:, :column]` holds the prompt and the `generated` new tokens. `is_last_R` marks the rows that are
    choosing their final token.
    """
    V = scores_RV.shape[1]
    token_ids_V = jnp.arange(V)

    if settings.repetition_penalty != 1:
        penalty = settings.repetition_penalty
        penalised_RV = jnp.where(scores_RV < 0, scores_RV * penalty, scores_RV / penalty)
        is_seen_RV = _mark_tokens(history_RT, history_RT != NO_TOKEN, V)
        scores_RV = jnp.where(is_seen_RV, penalised_RV, scores_RV)

    if settings.no_repeat_ngram:
        would_repeat_RT = _would_repeat_ngram(history_RT, column, settings.no_repeat_ngram)
        scores_RV = jnp.where(_mark_tokens(history_RT, would_repeat_RT, V), -jnp.inf, scores_RV)

    if settings.min_new_tokens:
        is_eos_V = jnp.isin(token_ids_V, jnp.array(eos_ids))
        scores_RV = jnp.where(is_eos_V & (generated < settings.min_new_tokens), -jnp.inf, scores_RV)

    def force(token: int) -> Array:
        return jnp.where(token_ids_V == token, 0, -jnp.inf)

    if settings.forced_first is not None:
        scores_RV = jnp.where(generated == 0, force(settings.forced_first), scores_RV)
    if settings.forced_last is not None:
        scores_RV = jnp.where(is_last_R[:, None], force(settings.forced_last), scores_RV)
    return scores_RV


def _mark_tokens(history_RT: Array, where_RT: Array, vocab_size: int) -> Array:
    """`[R, V]`: true for each token that a row's history has at one of the positions in `where_RT`."""
    R = len(history_RT)
    rows_R1 = jnp.arange(R)[:, None]
    tokens_RT = jnp.where(where_RT, history_RT, vocab_size)  # The others are out of range, and so dropped.
    return jnp.zeros((R, vocab_size), bool).at[rows_R1, tokens_RT].set(True, mode="drop")


def _would_repeat_ngram(history_RT: Array, column: Array, n: int) -> Array:
    """`[R, T]`: true where a token in the history follows the same n - 1 tokens that come before `column`."""
    T = history_RT.shape[1]
    matches_RT = history_RT != NO_TOKEN
    for back in range(1, min(n, T + 1)):
        shifted_RT = jnp.pad(history_RT, [(0, 0), (back, 0)], constant_values=NO_TOKEN)[:, :-back]
        recent_R1 = history_RT[:, column - back, None]
        matches_RT &= (shifted_RT == recent_R1) & (shifted_RT != NO_TOKEN)
    return matches_RT
