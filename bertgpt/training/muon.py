"""Muon's Newton-Schulz iteration (Jordan et al. 2024), on stacks of matrices of norm 1.

Optax's has no choice of precision, nor of how its matmuls are split over the mesh.
"""

import collections
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from bertgpt.model import partition
from bertgpt.model.matmul import matmul, on_cpu

STEPS = 5
COEFFICIENTS = 3.4445, -4.775, 2.0315  # Of the quintic a X + b (X X^T) X + c (X X^T)^2 X.
Axes = tuple[str, ...]  # The mesh axes that split one dimension.


def orthogonalise(updates: Any, dtype: str, shardings: Any = None) -> Any:
    """For a tree of `[layers, ..., rows, columns]` stacks. `shardings` has the parameters' own, at the same paths."""
    if shardings is None or not partition.is_split():
        return jax.tree.map(lambda stack: _newton_schulz(stack.astype(dtype)).astype(stack.dtype), updates)

    # Stacks of one shape and sharding are joined, so that there are enough matrices to go round the devices.
    specs = {path: sharding.spec for path, sharding in jax.tree.leaves_with_path(shardings)}
    groups: dict[Any, dict[Any, Array]] = collections.defaultdict(dict)
    transposed = set()
    for path, stack in jax.tree.leaves_with_path(updates):
        row_axes = _as_axes(specs[path][-2])
        column_axes = _as_axes(specs[path][-1])
        if row_axes < column_axes:  # So that a projection and its way back, such as `up` and `down`, are alike.
            stack = stack.mT
            row_axes, column_axes = column_axes, row_axes
            transposed.add(path)
        between = specs[path][1:-2]  # The axis of experts, which stay where they are.
        groups[stack.shape[1:], between, row_axes, column_axes][path] = stack.astype(dtype)

    orthogonal = {}
    for (_, between, row_axes, column_axes), stacks in groups.items():
        joined = _across_devices(jnp.concatenate(list(stacks.values())), between, row_axes, column_axes)
        start = 0
        for path, stack in stacks.items():
            result = joined[start : start + len(stack)]
            orthogonal[path] = result.mT if path in transposed else result
            start += len(stack)
    return jax.tree.map_with_path(lambda path, stack: orthogonal[path].astype(stack.dtype), updates)


def _as_axes(entry: str | Axes | None) -> Axes:
    """From an entry of a `PartitionSpec`."""
    if isinstance(entry, str):
        return (entry,)
    return entry or ()


def _across_devices(stack: Array, between: tuple[Any, ...], row_axes: Axes, column_axes: Axes) -> Array:
    """Each device trades its part of every matrix for a few whole matrices, iterates alone, and trades back."""
    mesh = jax.sharding.get_abstract_mesh()
    devices = math.prod(mesh.shape[axis] for axis in row_axes + column_axes)
    trades = [(dimension, axes) for dimension, axes in ((1, row_axes), (2, column_axes)) if axes]
    split = PartitionSpec(None, *between, row_axes or None, column_axes or None)

    @jax.shard_map(in_specs=split, out_specs=split, check_vma=False)
    def on_one_device(shard: Array) -> Array:
        x_NRC = jax.lax.collapse(shard, 0, -2)
        x = jnp.pad(x_NRC, [(0, -len(x_NRC) % devices), (0, 0), (0, 0)])
        for dimension, axes in trades:
            x = _trade(x, axes, 0, dimension)
        x = _newton_schulz(x)
        for dimension, axes in reversed(trades):
            x = _trade(x, axes, dimension, 0)
        return x[: len(x_NRC)].reshape(shard.shape)

    return on_one_device(stack)


def _trade(x: Array, axes: Axes, split: int, joined: int) -> Array:
    """Without the barrier, XLA for CPUs can give the parts unlike layouts, and then refuses its own program."""
    return jax.lax.all_to_all(jax.lax.optimization_barrier(x), axes, split, joined, tiled=True)


def _newton_schulz(x: Array) -> Array:
    """Of a matrix or a stack, on one device."""
    if x.ndim > 3:
        return _newton_schulz(jax.lax.collapse(x, 0, -2)).reshape(x.shape)
    if x.ndim == 3 and on_cpu():  # A CPU is slower at a batched matmul than at each one by itself.
        return jax.lax.map(_newton_schulz, x)
    if x.shape[-2] > x.shape[-1]:  # A wide matrix has the smaller Gram matrix.
        return _newton_schulz(x.mT).mT
    n = "n" if x.ndim == 3 else ""
    times = functools.partial(matmul, f"{n}ij,{n}jk->{n}ik")
    a, b, c = COEFFICIENTS

    def iterate(_: int, x: Array) -> Array:
        gram = matmul(f"{n}ik,{n}jk->{n}ij", x, x)
        polynomial = c * times(gram, gram) + b * gram
        return a * x + times(polynomial, x)

    return jax.lax.fori_loop(0, STEPS, iterate, x)
