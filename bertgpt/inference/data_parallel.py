"""Runs a model on all the devices that hold its parameters, each with its share of the rows."""

import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from bertgpt.data import packing
from bertgpt.devices import hardware, hosts, sharding
from bertgpt.model.stacking import Params
from bertgpt.utils.errors import require

_GATHERED_MEMORY_SHARE = 0.25  # The most of a device's memory that gathered parameters may take.


def mesh_of(tree: Any) -> Mesh | None:
    """The mesh that holds a tree's arrays. None if they are on one device, or on a mesh with other axes than ours."""
    for leaf in jax.tree.leaves(tree):
        leaf_sharding = getattr(leaf, "sharding", None)
        mesh = getattr(leaf_sharding, "mesh", None)
        if isinstance(mesh, Mesh) and mesh.size > 1 and mesh.axis_names == sharding.AXES:
            return mesh
    return None


def row_shards(params: Params) -> int:
    """How many ways a batch's rows are split when it meets these parameters."""
    mesh = mesh_of(params)
    return sharding.row_shards(mesh) if mesh else 1


def in_batches(params: Params, lengths: Sequence[int], tokens: int = 8192) -> Iterator[list[int]]:
    """Indices of texts, in batches of about `tokens` in all that give every device the same number of rows."""
    return packing.in_batches(lengths, tokens, shards=row_shards(params))


def over_mesh(jitted: Callable[..., Any]) -> Callable[..., Any]:
    """Runs a jitted function of parameters and NumPy rows on the parameters' mesh. Every host passes all the rows."""

    @functools.wraps(jitted)
    def call(*arguments: Any) -> Any:
        mesh = mesh_of(arguments)
        if mesh is None:
            return jitted(*arguments)
        if mesh.is_multi_process:
            _require_same_rows(arguments)
        with sharding.using(mesh):
            return jitted(*arguments)

    return call


def _require_same_rows(arguments: Any) -> None:
    """Each host feeds its own devices, so other texts on another host would mix into the results."""
    rows = b"".join(leaf.tobytes() for leaf in jax.tree.leaves(arguments) if isinstance(leaf, np.ndarray))
    checksums = hosts.gather(zlib.crc32(rows))
    require(len(set(checksums)) == 1, "the hosts were given different texts: run the same command on each")


def gathered(params: Params) -> Params:
    """Undoes FSDP's sharding, if the parameters take little memory. Decoding would gather them for every token."""
    mesh = mesh_of(params)
    if mesh is None:
        return params
    total_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(params))
    bytes_per_device = total_bytes / mesh.shape["tensor"]
    if bytes_per_device > _GATHERED_MEMORY_SHARE * hardware.usable_bytes(sharding.device(mesh)):
        return params

    def without_fsdp(current: NamedSharding) -> NamedSharding:
        return current.update(spec=sharding.without(sharding.RULES["expert_embed"], current.spec))

    return jax.device_put(params, jax.tree.map(without_fsdp, sharding.of(params)))
