"""The device mesh, and the one table that maps the layers' logical axes onto it."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax.experimental import mesh_utils, multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from bertgpt.errors import require
from bertgpt.settings import MeshShape

RULES: dict[str, str | tuple[str, ...] | None] = {
    "batch": ("data", "fsdp"),
    "embed": "fsdp",
    "heads": "tensor",
    "mlp": "tensor",
    "vocab": "tensor",
    "stream": "tensor",  # The width of the residual stream, which is what full remat keeps of each layer.
    "hidden": None,
    "classes": None,
    "layers": None,
    "table": None,
}


def mesh_sizes(shape: MeshShape, devices: int, slices: int = 1) -> dict[str, int]:
    asked = vars(shape)
    given = ", ".join(f"mesh.{name}={size}" for name, size in asked.items() if size not in (None, 1)) or "1 x 1 x 1"
    rest = [name for name, size in asked.items() if size == -1]
    require(len(rest) <= 1, f"only one mesh axis can be -1 ({given})")
    rest = rest or [name for name in ("fsdp", "data") if asked[name] is None][:1]
    sizes = {name: 1 if size in (None, -1) else size for name, size in asked.items()}
    if asked["data"] is None and rest != ["data"]:
        sizes["data"] = slices
    if rest:
        sizes[rest[0]] = devices // math.prod(sizes.values())
    require(
        math.prod(sizes.values()) == devices,
        f"the mesh ({given}) does not fit the {devices} device(s) here: data x fsdp x tensor must equal that",
    )
    require(
        sizes["data"] % slices == 0,
        f"mesh.data={sizes['data']} must be a multiple of the {slices} slices: no other axis can cross the network",
    )
    return sizes


def make_mesh(shape: MeshShape, devices: Sequence[Any] | None = None) -> Mesh:
    devices = devices or jax.devices()
    slices = len({getattr(device, "slice_index", 0) for device in devices if device.platform == "tpu"}) or 1
    sizes = mesh_sizes(shape, len(devices), slices)
    inside = sizes["data"] // slices, sizes["fsdp"], sizes["tensor"]
    if slices > 1:
        grid = mesh_utils.create_hybrid_device_mesh(inside, (slices, 1, 1), devices, allow_split_physical_axes=True)
    else:
        grid = mesh_utils.create_device_mesh(inside, devices, allow_split_physical_axes=True)
    return Mesh(grid, tuple(sizes), axis_types=(AxisType.Auto,) * 3)


def row_shards(mesh: Mesh) -> int:
    return mesh.shape["data"] * mesh.shape["fsdp"]


def by_rows(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(RULES["batch"]))


def own_rows(mesh: Mesh, rows: int) -> np.ndarray:
    """Those of a batch that this host's devices hold. Hosts along `tensor` hold the same ones."""
    spans = by_rows(mesh).addressable_devices_indices_map((rows,)).values()
    return np.unique([np.arange(rows)[span] for span in spans])


def put(array: np.ndarray, like: jax.ShapeDtypeStruct) -> jax.Array:
    """Every host has all of `array`, and gives its devices their parts."""
    return jax.make_array_from_callback(array.shape, like.sharding, array.__getitem__)


def local(tree: Any) -> Any:
    """With several hosts, a whole copy on one device of each, for work that every host does by itself."""
    return tree if jax.process_count() == 1 else jax.device_put(multihost_utils.process_allgather(tree, tiled=True))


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
