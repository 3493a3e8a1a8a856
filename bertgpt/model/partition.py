"""How a layer says where its arrays live. It names logical axes, and `sharding.RULES` maps those onto the mesh.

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
    """The mesh axes, of more than one device, that split these logical axes."""
    mesh = jax.sharding.get_abstract_mesh()
    rules: dict[str, Any] = dict(nn.get_logical_axis_rules())
    if mesh.empty or not rules:
        return ()
    return tuple(axis for name in names for axis in rules[name] if mesh.shape[axis] > 1)


def shards(*names: str) -> int:
    """How many parts these logical axes are split into."""
    mesh = jax.sharding.get_abstract_mesh()
    return math.prod(mesh.shape[axis] for axis in mesh_axes(*names))


def is_split() -> bool:
    """Whether what is being traced will run on several devices."""
    return jax.sharding.get_abstract_mesh().size > 1 and bool(nn.get_logical_axis_rules())


def spec(shape: tuple[int, ...], *names: str | None) -> PartitionSpec:
    """Rows and positions that do not divide evenly, such as the one position of a decoding step, stay whole."""

    def axes(name: str | None, size: int) -> tuple[str, ...] | None:
        if name is None or (name in ("batch", "length") and size % shards(name)):
            return None
        return mesh_axes(name) or None

    return PartitionSpec(*map(axes, names, shape))


def constrain(x: Array, *names: str | None) -> Array:
    """Splits `x`, and its gradient, along these logical axes. None, and any axis after the last name, is whole."""
    return jax.lax.with_sharding_constraint(x, spec(x.shape, *names)) if is_split() else x


def map_shards(function: Callable[..., Any], axes: tuple[str, ...]) -> Callable[..., Any]:
    """Maps over a leading axis that has one entry for each device along the mesh's `axes`.

    What the function sums stays on its device, where the partitioner would add it up across devices at once.
    """
    if axes:
        return jax.vmap(function, spmd_axis_name=axes)

    def on_the_only_shard(*arguments: Any) -> Any:
        result = function(*jax.tree.map(lambda x: x[0], arguments))
        return jax.tree.map(lambda x: x[None], result)

    return on_the_only_shard


class Gathered(NamedTuple):
    """The residual stream at its full width, with a copy for each of the T devices along `tensor`."""

    x_TBLD: Array


def gather(x_BLD: Array) -> Array | Gathered:
    """The input of projections whose outputs are split over `tensor`: queries, keys and values, or an MLP's first.

    Each device adds the projections' gradients in its own copy, so they cost one exchange between them.
    """
    copies = shards("stream")
    if copies == 1:
        return x_BLD
    x_BLD = constrain(x_BLD, "batch", "length", None)
    return Gathered(constrain(jnp.broadcast_to(x_BLD, (copies, *x_BLD.shape)), "stream", "batch", "length", None))


def scatter(y_BLD: Array) -> Array:
    """From the partial sums of the devices along `tensor` to each one's part of the total: a reduce-scatter.

    Naming the whole total on the way makes the backward pass gather its gradient once, for both of its products.
    """
    return constrain(constrain(y_BLD, "batch", "length", None), "batch", "length", "stream")
