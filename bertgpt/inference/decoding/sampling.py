"""Samples the next token, with temperature, top-k and top-p (nucleus) sampling."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Sampling(NamedTuple):
    """The settings of sampling. They are traced, so that new values need no new compilation."""

    temperature: float
    top_k: int
    top_p: float


def sample(logits_BV: Array, keys_B: Array, sampling: Sampling) -> Array:
    """A token for each row. Temperature applies first, then top-k, then top-p over what is left."""
    logits_BV = logits_BV / sampling.temperature
    sorted_BV = -jnp.sort(-logits_BV)

    in_top_k_V = jnp.arange(sorted_BV.shape[1]) < sampling.top_k
    sorted_BV = jnp.where(in_top_k_V, sorted_BV, -jnp.inf)

    probabilities_BV = jax.nn.softmax(sorted_BV)
    mass_before_BV = jnp.cumsum(probabilities_BV, axis=1) - probabilities_BV
    in_top_p_BV = (mass_before_BV < sampling.top_p) | (sampling.top_p >= 1)

    is_kept_BV = in_top_p_BV & (sorted_BV > -jnp.inf)
    lowest_kept_B1 = jnp.where(is_kept_BV, sorted_BV, jnp.inf).min(axis=1, keepdims=True)
    logits_BV = jnp.where(logits_BV >= lowest_kept_B1, logits_BV, -jnp.inf)
    return jax.vmap(jax.random.categorical)(keys_B, logits_BV)
