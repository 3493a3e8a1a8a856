"""The grouped matmul of a mixture of experts: rows that are sorted by expert, each times its expert's matrix.

M counts the rows, E the experts, and I and O a matrix's inputs and outputs.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bertgpt.model.matmul import matmul, platform

_MIN_TILE = 8
_MAX_TILE = 512


def grouped_matmul(x_MI: Array, matrices_EIO: Array, sizes_E: Array, textbook: bool = False) -> Array:
    """`[M, O]`. `sizes_E` counts each expert's rows, and any rows after those give zeros.

    XLA has a kernel for this on a TPU. Elsewhere its `ragged_dot` would multiply every row by every matrix.
    """
    matrices_EIO = matrices_EIO.astype(x_MI.dtype)
    if not textbook and platform() != "tpu":
        return _tiled_matmul(x_MI, matrices_EIO, sizes_E)
    # The kernel does not write the other rows, nor their gradients.
    is_used_M1 = jnp.arange(len(x_MI))[:, None] < sizes_E.sum()
    y_MO = jax.lax.ragged_dot(jnp.where(is_used_M1, x_MI, 0), matrices_EIO, sizes_E)
    return jnp.where(is_used_M1, y_MO, 0)


class _Tiles:
    """Covers each expert's rows with tiles of one size. Its last tile runs on into the next expert's rows."""

    def __init__(self, rows: int, sizes_E: Array) -> None:
        mean_rows = rows // len(sizes_E)
        self.size = min(max(mean_rows // 4, _MIN_TILE), _MAX_TILE)
        self._sizes_E = sizes_E

    def pad(self, x_M: Array) -> Array:
        return jnp.pad(x_M, [(0, self.size), (0, 0)])

    def take(self, padded: Array, start: Array) -> Array:
        return jax.lax.dynamic_slice_in_dim(padded, start, self.size)

    def fold(self, visit: Callable[[Any, Array, Array, Array], Any], carry: Any) -> Any:
        """Calls `visit(carry, expert, start, is_own_T1)` for each tile, in the order of the rows."""
        ends_E = jnp.cumsum(self._sizes_E)
        counts_E = -(-self._sizes_E // self.size)
        last_tiles_E = jnp.cumsum(counts_E)

        def one_tile(tile: Array, carry: Any) -> Any:
            expert = (tile >= last_tiles_E).sum()
            tile_in_expert = tile - (last_tiles_E[expert] - counts_E[expert])
            start = ends_E[expert] - self._sizes_E[expert] + tile_in_expert * self.size
            is_own_T1 = start + jnp.arange(self.size)[:, None] < ends_E[expert]
            return visit(carry, expert, start, is_own_T1)

        return jax.lax.fori_loop(0, last_tiles_E[-1], one_tile, carry)


@jax.custom_vjp
def _tiled_matmul(x_MI: Array, matrices_EIO: Array, sizes_E: Array) -> Array:
    """The number of tiles depends on the data, so the gradient is written out."""
    M = len(x_MI)
    tiles = _Tiles(M, sizes_E)
    padded_x = tiles.pad(x_MI)

    def write(padded_y: Array, expert: Array, start: Array, is_own_T1: Array) -> Array:
        y_TO = matmul("ti,io->to", tiles.take(padded_x, start), matrices_EIO[expert])
        return jax.lax.dynamic_update_slice_in_dim(padded_y, jnp.where(is_own_T1, y_TO, 0), start, 0)

    zeros = jnp.zeros((len(padded_x), matrices_EIO.shape[2]), x_MI.dtype)
    return tiles.fold(write, zeros)[:M]


def _forward(x_MI: Array, matrices_EIO: Array, sizes_E: Array) -> tuple[Array, tuple[Array, Array, Array]]:
    return _tiled_matmul(x_MI, matrices_EIO, sizes_E), (x_MI, matrices_EIO, sizes_E)


def _backward(operands: tuple[Array, Array, Array], d_y_MO: Array) -> tuple[Array, Array, None]:
    x_MI, matrices_EIO, sizes_E = operands
    tiles = _Tiles(len(x_MI), sizes_E)
    padded_x = tiles.pad(x_MI)
    padded_d_y = tiles.pad(d_y_MO)

    def add(d_matrices_EIO: Array, expert: Array, start: Array, is_own_T1: Array) -> Array:
        d_y_TO = jnp.where(is_own_T1, tiles.take(padded_d_y, start), 0)
        d_matrix_IO = matmul("ti,to->io", tiles.take(padded_x, start), d_y_TO, jnp.float32)
        return d_matrices_EIO.at[expert].set(d_matrices_EIO[expert] + d_matrix_IO)

    d_matrices_EIO = tiles.fold(add, jnp.zeros(matrices_EIO.shape, jnp.float32))
    d_x_MI = _tiled_matmul(d_y_MO, matrices_EIO.mT, sizes_E)
    return d_x_MI, d_matrices_EIO.astype(matrices_EIO.dtype), None


_tiled_matmul.defvjp(_forward, _backward)
