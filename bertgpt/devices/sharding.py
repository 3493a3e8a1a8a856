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

AnyMesh = Mesh | AbstractMesh  # An abstract mesh has only sizes and a kind of device, and serves for planning.

AXES = tuple(vars(MeshShape()))  # data, fsdp, tensor, context, expert

# For each logical axis, the mesh axes that shard it.
RULES: dict[str, tuple[str, ...]] = {
    "batch": ("data", "fsdp", "expert"),
    "length": ("context",),
    "embed": ("fsdp", "context", "expert"),
    "experts": ("expert",),
    "expert_embed": ("fsdp", "context"),  # The width of an expert's matrices.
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
_REMAINING = -1  # As an axis's size: all the devices that the other axes leave.


def mesh_sizes(shape: MeshShape, devices: int, slices: int = 1) -> dict[str, int]:
    """Each mesh axis's size. Unless set, `data` spans the slices, and `fsdp` takes the remaining devices."""
    requested = vars(shape)
    overrides = [f"mesh.{name}={size}" for name, size in requested.items() if size not in (None, 1)]
    summary = ", ".join(overrides) or "every axis 1"
    require(list(requested.values()).count(_REMAINING) <= 1, f"only one mesh axis can be -1 ({summary})")

    sizes = {name: 1 if size in (None, _REMAINING) else size for name, size in requested.items()}
    flexible_axis = _flexible_axis(requested)
    if requested["data"] is None and flexible_axis != "data":
        sizes["data"] = slices
    if flexible_axis:
        sizes[flexible_axis] = devices // math.prod(sizes.values())

    require(
        math.prod(sizes.values()) == devices,
        f"the mesh ({summary}) does not fit the {devices} device(s): its sizes must multiply to that",
    )
    require(
        sizes["data"] % slices == 0,
        f"mesh.data={sizes['data']} must be a multiple of the {slices} slices: no other axis can cross the network",
    )
    return sizes


def _flexible_axis(requested: Mapping[str, int | None]) -> str | None:
    """The axis that takes the devices that the others leave."""
    for name, size in requested.items():
        if size == _REMAINING:
            return name
    for name in ("fsdp", "data"):
        if requested[name] is None:
            return name
    return None


def count_slices(devices: Sequence[Any]) -> int:
    """How many TPU slices the devices belong to. Other devices count as one slice."""
    slice_indices = {getattr(device, "slice_index", 0) for device in devices if device.platform == "tpu"}
    return max(1, len(slice_indices))


def make_mesh(shape: MeshShape, devices: Sequence[Any] | None = None) -> Mesh:
    devices = devices or jax.devices()
    slices = count_slices(devices)
    sizes = mesh_sizes(shape, len(devices), slices)
    within_slice = tuple((sizes | {"data": sizes["data"] // slices}).values())
    if slices > 1:
        across_slices = tuple(slices if axis == "data" else 1 for axis in sizes)
        grid = mesh_utils.create_hybrid_device_mesh(
            within_slice, across_slices, devices, allow_split_physical_axes=True
        )
    else:
        grid = mesh_utils.create_device_mesh(within_slice, devices, allow_split_physical_axes=True)
    return Mesh(grid, tuple(sizes), axis_types=(AxisType.Auto,) * len(sizes))


def abstract_mesh(shape: MeshShape, tpu: Tpu) -> AbstractMesh:
    """A mesh of devices that are not attached. The step can be traced and lowered for it."""
    sizes = mesh_sizes(shape, tpu.devices, tpu.slices)
    kind = AbstractDevice(tpu.chip.kinds[0], tpu.chip.cores, tpu.chip.platform)
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes), abstract_device=kind)


def device(mesh: AnyMesh) -> Any:
    """One of the mesh's devices. Real or abstract, it has a `platform` and a `device_kind`."""
    return mesh.devices.flat[0] if isinstance(mesh, Mesh) else mesh.abstract_device


def describe(sizes: Mapping[str, int]) -> str:
    """As in "data 1 x fsdp 8 x tensor 1". The other axes are shown only if they are used."""
    return " x ".join(f"{name} {size}" for name, size in sizes.items() if name in AXES[:3] or size > 1)


def row_shards(mesh: AnyMesh) -> int:
    """How many ways a batch's rows are split."""
    return shards(mesh.shape, "batch")


def shards(sizes: Mapping[str, int], logical_axis: str) -> int:
    return math.prod(sizes[axis] for axis in RULES[logical_axis])


def by_rows(mesh: AnyMesh) -> NamedSharding:
    """The sharding of a batch."""
    return NamedSharding(mesh, PartitionSpec(RULES["batch"]))


def replicated(mesh: AnyMesh) -> NamedSharding:
    """The sharding that replicates an array on every device."""
    return NamedSharding(mesh, PartitionSpec())


def along_largest(mesh: AnyMesh, shape: tuple[int, ...]) -> NamedSharding:
    """Shards an array as FSDP does a parameter, along the largest of its axes that the devices divide."""
    even_sizes = [size for size in shape if size % shards(mesh.shape, "embed") == 0]
    entries: list[Any] = [None] * len(shape)
    if even_sizes:
        entries[shape.index(max(even_sizes))] = tuple(axis for axis in RULES["embed"] if mesh.shape[axis] > 1) or None
    return NamedSharding(mesh, PartitionSpec(*entries))


def own_rows(mesh: Mesh, rows: int) -> np.ndarray:
    """The indices of a batch's rows that this host's devices hold. Hosts along `tensor` and `context` share theirs."""
    slices_by_device = by_rows(mesh).addressable_devices_indices_map((rows,))
    return np.unique([np.arange(rows)[row_slice] for row_slice in slices_by_device.values()])


def put(array: np.ndarray, like: jax.ShapeDtypeStruct) -> jax.Array:
    """Shards an array as `like` is. Every host has all of `array`, and gives its own devices their shards."""
    return jax.make_array_from_callback(array.shape, like.sharding, array.__getitem__)


def local(tree: Any) -> Any:
    """With several hosts, a whole copy on one device of each, for work that every host does by itself."""
    if jax.process_count() == 1:
        return tree
    return jax.device_put(to_host(tree))


def to_host(tree: Any) -> Any:
    """The tree as NumPy arrays, whole on every host."""
    if jax.process_count() == 1:
        return jax.device_get(tree)
    return multihost_utils.process_allgather(tree, tiled=True)


def place(mesh: AnyMesh, boxed: Any) -> tuple[Any, set[str]]:
    """Gives abstract parameters, boxed with their logical axes, their shardings.

    A dimension that the mesh does not divide is replicated. The second result has a message for each of those.
    """
    uneven = set()

    def mesh_axes_for(name: Any, size: int) -> Any:
        if name is None:
            return None
        # Flax would replicate a misspelt name in silence.
        require(name in RULES, f"a parameter has the logical axis {name!r}, which is none of {', '.join(RULES)}")
        axes = tuple(axis for axis in RULES[name] if mesh.shape[axis] > 1)
        if size % shards(mesh.shape, name) == 0:
            return axes or None
        axis_sizes = " x ".join(f"mesh.{axis}={mesh.shape[axis]}" for axis in axes)
        uneven.add(f"{axis_sizes} does not divide {name} size {size}")
        return None

    def is_boxed(leaf: Any) -> bool:
        return isinstance(leaf, nn.Partitioned)

    def with_sharding(leaf: Any) -> jax.ShapeDtypeStruct:
        array = leaf.value if is_boxed(leaf) else leaf
        names = leaf.names if is_boxed(leaf) else ()
        spec = PartitionSpec(*map(mesh_axes_for, names, array.shape))
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=NamedSharding(mesh, spec))

    return jax.tree.map(with_sharding, boxed, is_leaf=is_boxed), uneven


def of(tree: Any) -> Any:
    """The sharding of each array in a tree."""
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def without(axes: tuple[str, ...], spec: PartitionSpec) -> PartitionSpec:
    """The same spec, but replicated along these mesh axes."""
    entries = []
    for entry in spec:  # Each is None, one axis or a tuple of axes.
        if isinstance(entry, str):
            entry = (entry,)
        remaining = tuple(axis for axis in entry or () if axis not in axes)
        entries.append(remaining or None)
    return PartitionSpec(*entries)


@contextlib.contextmanager
def using(mesh: AnyMesh, but: tuple[str, ...] = ()) -> Iterator[None]:
    """While tracing under this, the layers' sharding constraints take effect, except along the mesh axes in `but`."""
    rules = []
    for name, axes in RULES.items():
        rules.append((name, tuple(axis for axis in axes if axis not in but)))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), nn.logical_axis_rules(tuple(rules)):
        yield
