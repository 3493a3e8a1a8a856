"""The device mesh, and the one table that maps the layers' logical axes onto it."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax.experimental import mesh_utils, multihost_utils
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from bertgpt.devices.tpus import Tpu
from bertgpt.settings import MeshShape
from bertgpt.utils.errors import require

AnyMesh = Mesh | AbstractMesh  # An abstract one has sizes and a kind of device, and serves for planning.

AXES = tuple(vars(MeshShape()))

RULES: dict[str, tuple[str, ...]] = {
    "batch": ("data", "fsdp"),
    "length": ("context",),
    "embed": ("fsdp", "context"),
    "heads": ("tensor",),
    "kernel_heads": ("tensor", "context"),  # Inside the attention kernel, which needs whole rows.
    "mlp": ("tensor",),
    "vocab": ("tensor",),
    "stream": ("tensor",),  # The width of the residual stream, which is what full remat keeps of each layer.
    "hidden": (),
    "classes": (),
    "layers": (),
    "table": (),
}


def mesh_sizes(shape: MeshShape, devices: int, slices: int = 1) -> dict[str, int]:
    asked = vars(shape)
    given = ", ".join(f"mesh.{name}={size}" for name, size in asked.items() if size not in (None, 1)) or "every axis 1"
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
        f"the mesh ({given}) does not fit the {devices} device(s) here: data x fsdp x tensor x context must equal that",
    )
    require(
        sizes["data"] % slices == 0,
        f"mesh.data={sizes['data']} must be a multiple of the {slices} slices: no other axis can cross the network",
    )
    return sizes


def slices(devices: Sequence[Any]) -> int:
    return len({getattr(device, "slice_index", 0) for device in devices if device.platform == "tpu"}) or 1


def make_mesh(shape: MeshShape, devices: Sequence[Any] | None = None) -> Mesh:
    devices = devices or jax.devices()
    count = slices(devices)
    sizes = mesh_sizes(shape, len(devices), count)
    inside = sizes["data"] // count, sizes["fsdp"], sizes["tensor"], sizes["context"]
    if count > 1:
        grid = mesh_utils.create_hybrid_device_mesh(inside, (count, 1, 1, 1), devices, allow_split_physical_axes=True)
    else:
        grid = mesh_utils.create_device_mesh(inside, devices, allow_split_physical_axes=True)
    return Mesh(grid, tuple(sizes), axis_types=(AxisType.Auto,) * len(sizes))


def abstract_mesh(shape: MeshShape, tpu: Tpu) -> AbstractMesh:
    """A mesh of devices that are not here. The step can be traced and lowered for it."""
    sizes = mesh_sizes(shape, tpu.devices, tpu.slices)
    kind = AbstractDevice(tpu.chip.kinds[0], tpu.chip.cores, tpu.chip.platform)
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes), abstract_device=kind)


def device(mesh: AnyMesh) -> Any:
    """One of its devices. Real or abstract, it has a `platform` and a `device_kind`."""
    return mesh.devices.flat[0] if isinstance(mesh, Mesh) else mesh.abstract_device


def describe(sizes: Mapping[str, int]) -> str:
    return " x ".join(f"{name} {size}" for name, size in sizes.items() if name != "context" or size > 1)


def row_shards(mesh: AnyMesh) -> int:
    return mesh.shape["data"] * mesh.shape["fsdp"]


def by_rows(mesh: AnyMesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(RULES["batch"]))


def own_rows(mesh: Mesh, rows: int) -> np.ndarray:
    """Those of a batch that this host's devices hold. Hosts along `tensor` and `context` hold the same ones."""
    spans = by_rows(mesh).addressable_devices_indices_map((rows,)).values()
    return np.unique([np.arange(rows)[span] for span in spans])


def put(array: np.ndarray, like: jax.ShapeDtypeStruct) -> jax.Array:
    """Every host has all of `array`, and gives its devices their parts."""
    return jax.make_array_from_callback(array.shape, like.sharding, array.__getitem__)


def local(tree: Any) -> Any:
    """With several hosts, a whole copy on one device of each, for work that every host does by itself."""
    return tree if jax.process_count() == 1 else jax.device_put(to_host(tree))


def to_host(tree: Any) -> Any:
    """NumPy arrays, whole on every host."""
    return jax.device_get(tree) if jax.process_count() == 1 else multihost_utils.process_allgather(tree, tiled=True)


def whole(mesh: AnyMesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def place(mesh: AnyMesh, boxed: Any) -> tuple[Any, set[str]]:
    """Abstract parameters with their shardings, and the dimensions that stay whole because no split is even."""
    uneven = set()

    def split(name: Any, size: int) -> Any:
        # A misspelt name fails here, where Flax would replicate it in silence.
        axes = tuple(axis for axis in RULES[name] if mesh.shape[axis] > 1)
        if size % math.prod(mesh.shape[axis] for axis in axes) == 0:
            return axes or None
        parts = " x ".join(f"mesh.{axis}={mesh.shape[axis]}" for axis in axes)
        uneven.add(f"{parts} does not divide {name} size {size}")
        return None

    def placed(leaf: Any) -> jax.ShapeDtypeStruct:
        array, names = (leaf.value, leaf.names) if isinstance(leaf, nn.Partitioned) else (leaf, ())
        spec = PartitionSpec(*map(split, names, array.shape))
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=NamedSharding(mesh, spec))

    return jax.tree.map(placed, boxed, is_leaf=lambda leaf: isinstance(leaf, nn.Partitioned)), uneven


def of(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def without(axes: tuple[str, ...], spec: PartitionSpec) -> PartitionSpec:
    """The same split, but whole along these mesh axes."""
    entries = ((entry,) if isinstance(entry, str) else entry or () for entry in spec)
    return PartitionSpec(*(tuple(axis for axis in entry if axis not in axes) or None for entry in entries))


@contextlib.contextmanager
def using(mesh: AnyMesh, but: tuple[str, ...] = ()) -> Iterator[None]:
    """While tracing under this, the layers' sharding constraints take effect, on all `but` some of the mesh's axes."""
    rules = tuple((name, tuple(axis for axis in axes if axis not in but)) for name, axes in RULES.items())
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), nn.logical_axis_rules(rules):
        yield
