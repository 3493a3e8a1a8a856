"""The device mesh, and the one table that maps the layers' logical axes onto it."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import flax.linen as nn
import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from bertgpt.errors import require
from bertgpt.settings import MeshShape

RULES: dict[str, str | tuple[str, ...] | None] = {
    "batch": ("data", "fsdp"),
    "embed": "fsdp",
    "heads": "tensor",
    "mlp": "tensor",
    "vocab": "tensor",
    "hidden": None,
    "classes": None,
    "layers": None,
    "table": None,
}


def make_mesh(shape: MeshShape, devices: Sequence[Any] | None = None) -> Mesh:
    devices = devices or jax.devices()
    asked = vars(shape)
    given = ", ".join(f"mesh.{name}={size}" for name, size in asked.items() if size not in (None, 1)) or "1 x 1 x 1"
    rest = [name for name, size in asked.items() if size == -1]
    require(len(rest) <= 1, f"only one mesh axis can be -1 ({given})")
    rest = rest or [name for name in ("fsdp", "data") if asked[name] is None][:1]
    sizes = {name: 1 if size in (None, -1) else size for name, size in asked.items()}
    if rest:
        sizes[rest[0]] = len(devices) // math.prod(sizes.values())
    require(
        math.prod(sizes.values()) == len(devices),
        f"the mesh ({given}) does not fit the {len(devices)} device(s) here: data x fsdp x tensor must equal that",
    )
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * 3, devices=devices)


def row_shards(mesh: Mesh) -> int:
    return mesh.shape["data"] * mesh.shape["fsdp"]


def by_rows(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(RULES["batch"]))


def whole(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def place(mesh: Mesh, boxed: Any) -> tuple[Any, set[str]]:
    """Abstract parameters with their shardings, and the dimensions that stay whole because no split is even."""
    uneven = set()

    def split(name: Any, size: int) -> Any:
        axis = RULES[name]  # A misspelt name fails here, where Flax would replicate it in silence.
        if axis is None or size % mesh.shape[axis] == 0:
            return axis
        uneven.add(f"mesh.{axis}={mesh.shape[axis]} does not divide {name} size {size}")
        return None

    def placed(leaf: Any) -> jax.ShapeDtypeStruct:
        array, names = (leaf.value, leaf.names) if isinstance(leaf, nn.Partitioned) else (leaf, ())
        spec = PartitionSpec(*map(split, names, array.shape))
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=NamedSharding(mesh, spec))

    return jax.tree.map(placed, boxed, is_leaf=lambda leaf: isinstance(leaf, nn.Partitioned)), uneven


def of(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


@contextlib.contextmanager
def using(mesh: Mesh) -> Iterator[None]:
    """While tracing under this, the layers' sharding constraints take effect."""
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), nn.logical_axis_rules(tuple(RULES.items())):
        yield
