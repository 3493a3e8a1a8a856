"""Positions: RoPE (rotary position embeddings), and the buckets of T5's relative position bias.

Learned absolute positions are an embedding table, which `stack.py` adds to the tokens. It can be lengthened here.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bertgpt.model.arch import Filled


def extend_table(table_ND: Array, arch: Filled, how: str | None) -> Array:
    """Lengthens a learned table to `arch.context` positions, as `how` says: "repeat" or "interpolate"."""
    unused_rows, used_rows = jnp.split(table_ND, [arch.position_offset])
    if how == "repeat":
        extended = used_rows[np.arange(arch.context) % len(used_rows)]
    else:
        extended = jax.image.resize(used_rows, (arch.context, arch.width), "linear")
    return jnp.concatenate([unused_rows, extended])


def apply_rope(x_BLHK: Array, positions_BL: Array, base: Array) -> Array:
    """RoPE (Su et al. 2021): rotates each pair of dimensions, i and i + K/2, by an angle that grows with position."""
    half = x_BLHK.shape[-1] // 2
    positions = positions_BL[:, :, None, None]
    frequencies = 1 / base ** (jnp.arange(half) / half)
    angles = positions * frequencies
    cos = jnp.cos(angles)
    sin = jnp.sin(angles)

    x1, x2 = jnp.split(x_BLHK.astype(jnp.float32), 2, axis=-1)
    rotated = jnp.concatenate([x1 * cos - x2 * sin, x2 * cos + x1 * sin], axis=-1)
    return rotated.astype(x_BLHK.dtype)


def relative_position_buckets(distance: Array, count: int, max_distance: int, causal: bool) -> Array:
    """T5's bucket, among `count`, for each distance: a query's position minus a key's.

    Without a causal mask, the second half of the buckets is for keys that lie ahead of the query.
    """
    per_direction = count if causal else count // 2
    table = jnp.asarray(_bucket_table(per_direction, max_distance))
    if causal:
        return table[jnp.clip(distance, 0, max_distance)]
    bucket = table[jnp.minimum(jnp.abs(distance), max_distance)]
    is_ahead = distance < 0
    return bucket + per_direction * is_ahead


def _bucket_table(count: int, max_distance: int) -> np.ndarray:
    """The bucket of each distance from 0 to `max_distance`.

    Half of the buckets hold one short distance each. The others widen logarithmically.
    """
    distances = np.arange(max_distance + 1)
    exact = count // 2
    log_share = np.log(np.maximum(distances, exact) / exact) / math.log(max_distance / exact)
    # The 1e-9 keeps rounding from moving a distance on a boundary into the bucket below.
    log_buckets = exact + (log_share * (count - exact) + 1e-9).astype(int)
    return np.where(distances < exact, distances, np.minimum(log_buckets, count - 1))


def toeplitz(diagonals_HN: Array, rows: int) -> Array:
    """H matrices of `[rows, N - rows + 1]`, each built from the values of its N diagonals, the lowest first.

    Copies of length N + 1 that are read back N at a time move one place in each row. The gradient is then a
    reshape and a sum, where indexing would need a scatter of every score.
    """
    H, N = diagonals_HN.shape
    padded = jnp.pad(diagonals_HN, [(0, 0), (0, 1)])
    copies = jnp.broadcast_to(padded[:, None], (H, rows, N + 1))
    shifted = copies.reshape(H, -1)[:, : rows * N].reshape(H, rows, N)
    return shifted[:, :, rows - 1 :]
