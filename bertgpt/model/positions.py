"""Relative positions: rotary, and T5's buckets."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array


def apply_rope(x_BLHK: Array, positions_BL: Array, base: Array) -> Array:
    """Rotary positions (Su et al. 2021), pairing dimension i with i + K/2."""
    half = x_BLHK.shape[-1] // 2
    angles = positions_BL[:, :, None, None] * (1 / base ** (jnp.arange(half) / half))
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    a, b = jnp.split(x_BLHK.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x_BLHK.dtype)


def buckets(distance: Array, count: int, farthest: int, causal: bool) -> Array:
    """T5's bucket for each query-minus-key distance: one each when near, and widening logarithmically to `farthest`.

    Without a causal mask, the second half of the buckets is for keys that lie ahead.
    """
    side = count if causal else count // 2
    near, steps = side // 2, np.arange(farthest + 1)
    widening = np.log(np.maximum(steps, near) / near) / math.log(farthest / near) * (side - near)
    table = jnp.asarray(np.where(steps < near, steps, np.minimum(near + (widening + 1e-9).astype(int), side - 1)))
    if causal:
        return table[jnp.clip(distance, 0, farthest)]
    return table[jnp.minimum(jnp.abs(distance), farthest)] + side * (distance < 0)


def toeplitz(diagonals_HN: Array, rows: int) -> Array:
    """`[H, rows, N - rows + 1]`, from each matrix's diagonals, the lowest first.

    Copies of length N + 1 that are read back N at a time move one place in each row. The gradient is then a
    reshape and a sum, where indexing would need a scatter of every score.
    """
    H, N = diagonals_HN.shape
    copies = jnp.broadcast_to(jnp.pad(diagonals_HN, [(0, 0), (0, 1)])[:, None], (H, rows, N + 1))
    return copies.reshape(H, -1)[:, : rows * N].reshape(H, rows, N)[:, :, rows - 1 :]
