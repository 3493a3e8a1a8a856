"""Runs a model on all the devices that hold its parameters, each with its share of the rows."""

import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from bertgpt.data import packing
from bertgpt.devices import hardware, hosts, sharding
from bertgpt.model.stack import Params
from bertgpt.utils.errors import require


def mesh_of(tree: Any) -> Mesh | None:
    """None for arrays that are on one device, or on a mesh that is not ours."""
    for leaf in jax.tree.leaves(tree):
        mesh = getattr(getattr(leaf, "sharding", None), "mesh", None)
        if isinstance(mesh, Mesh) and mesh.size > 1 and mesh.axis_names == sharding.AXES:
            return mesh
    return None


def row_shards(params: Params) -> int:
    mesh = mesh_of(params)
    return sharding.row_shards(mesh) if mesh else 1


def in_batches(params: Params, lengths: Sequence[int], tokens: int = 8192) -> Iterator[list[int]]:
    """Indices of texts, in batches that give every device as many rows, of about `tokens` in all."""
    return packing.in_batches(lengths, tokens, shards=row_shards(params))


def over_mesh(jitted: Callable[..., Any]) -> Callable[..., Any]:
    """For a function of parameters and NumPy rows. Every host calls it with all the rows."""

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
    """Decoding would gather the parameters for every token, so they are gathered once if they take little memory."""
    mesh = mesh_of(params)
    if mesh is None:
        return params
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(params)) / mesh.shape["tensor"]
    if size > hardware.usable_bytes(sharding.device(mesh)) / 4:
        return params

    def whole_across_rows(split: Any) -> Any:
        return split.update(spec=sharding.without(sharding.RULES["embed"], split.spec))

    return jax.device_put(params, jax.tree.map(whole_across_rows, sharding.of(params)))
