"""Sharding constraints for the layers. They name logical axes, which `sharding.RULES` maps onto the mesh's axes.

With no mesh, or a mesh of one device, nothing here has any effect.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec


def mesh_axes(*names: str) -> tuple[str, ...]:
    """The mesh axes, of more than one device, that shard these logical axes."""
    mesh = jax.sharding.get_abstract_mesh()
    rules: dict[str, Any] = dict(nn.get_logical_axis_rules())
    if mesh.empty or not rules:
        return ()
    axes: list[str] = []
    for name in names:
        axes += [axis for axis in rules[name] if mesh.shape[axis] > 1]
    return tuple(axes)


def shards(*names: str) -> int:
    """How many shards these logical axes are split into."""
    mesh = jax.sharding.get_abstract_mesh()
    return math.prod(mesh.shape[axis] for axis in mesh_axes(*names))


def is_split() -> bool:
    """Whether what is being traced will run on several devices."""
    return jax.sharding.get_abstract_mesh().size > 1 and bool(nn.get_logical_axis_rules())


def spec(shape: tuple[int, ...], *names: str | None) -> PartitionSpec:
    """The `PartitionSpec` of an array with this shape and these logical axes."""

    def axes_for(name: str | None, size: int) -> tuple[str, ...] | None:
        if name is None:
            return None
        # Rows and positions that do not divide evenly, such as the one position of a decoding step, are replicated.
        if name in ("batch", "length") and size % shards(name) != 0:
            return None
        return mesh_axes(name) or None

    return PartitionSpec(*map(axes_for, names, shape))


def constrain(x: Array, *names: str | None) -> Array:
    """Shards `x`, and its gradient, along these logical axes. None, and any axis after the last name, is replicated."""
    if not is_split():
        return x
    return jax.lax.with_sharding_constraint(x, spec(x.shape, *names))


def map_shards(function: Callable[..., Any], axes: tuple[str, ...]) -> Callable[..., Any]:
    """Maps `function` over a leading axis that has one entry for each device along the mesh's `axes`.

    What the function sums stays on its device, where the partitioner would all-reduce it at once.
    """
    if axes:
        return jax.vmap(function, spmd_axis_name=axes)

    def on_the_only_shard(*arguments: Any) -> Any:
        shard = jax.tree.map(lambda x: x[0], arguments)
        return jax.tree.map(lambda x: x[None], function(*shard))

    return on_the_only_shard


class Gathered(NamedTuple):
    """The residual stream at its full width, with a copy for each of the T devices along `tensor`."""

    x_TBLD: Array


def gather(x_BLD: Array) -> Array | Gathered:
    """All-gathers the input of column-parallel projections: queries, keys and values, or an MLP's `up` and `gate`.

    Each device adds the projections' gradients in its own copy, so they cost one collective between them.
    """
    copies = shards("stream")
    if copies == 1:
        return x_BLD
    x_BLD = constrain(x_BLD, "batch", "length", None)
    x_TBLD = jnp.broadcast_to(x_BLD, (copies, *x_BLD.shape))
    return Gathered(constrain(x_TBLD, "stream", "batch", "length", None))


def scatter(y_BLD: Array) -> Array:
    """A reduce-scatter: from the partial sums of the devices along `tensor` to each one's shard of the total."""
    # Naming the whole total on the way makes the backward pass gather its gradient once, for both of its matmuls.
    total_BLD = constrain(y_BLD, "batch", "length", None)
    return constrain(total_BLD, "batch", "length", "stream")
