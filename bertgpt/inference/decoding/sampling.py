"""Chooses the next token from its logits."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Sampling(NamedTuple):
    """Traced, so that new values need no new compilation."""

    temperature: float
    top_k: int
    top_p: float


def sample(logits_BV: Array, keys_B: Array, sampling: Sampling) -> Array:
    """Temperature first, then top-k, then top-p over what is left."""
    logits_BV = logits_BV / sampling.temperature
    ranked_BV = -jnp.sort(-logits_BV)
    ranked_BV = jnp.where(jnp.arange(ranked_BV.shape[1]) < sampling.top_k, ranked_BV, -jnp.inf)
    shares_BV = jax.nn.softmax(ranked_BV)
    needed_BV = (jnp.cumsum(shares_BV, axis=1) - shares_BV < sampling.top_p) | (sampling.top_p >= 1)
    lowest_B = jnp.where(needed_BV & (ranked_BV > -jnp.inf), ranked_BV, jnp.inf).min(axis=1, keepdims=True)
    return jax.vmap(jax.random.categorical)(keys_B, jnp.where(logits_BV >= lowest_B, logits_BV, -jnp.inf))
