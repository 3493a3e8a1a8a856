"""Cloud TPUs by name, and the H100 to compare them with.

The figures are from the makers' data sheets, and from "How to Scale Your Model" (Austin et al. 2025).
"""

import itertools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from bertgpt.utils.errors import UserError, require

_GIB = 2**30
_TPU_RESERVED_BYTES = _GIB // 4  # A TPU keeps this much for itself.
_GPU_MEMORY_SHARE = 0.75  # JAX takes this much of a GPU's memory.


class Chip(NamedTuple):
    """One generation of accelerator."""

    kinds: tuple[str, ...]  # JAX's `device_kind`, whose spelling depends on the version of libtpu.
    tflops: float  # Dense bfloat16.
    gigabytes: float
    memory_bandwidth: float  # Like the next two, in bytes a second.
    link_bandwidth: float  # One way, over one link to another chip.
    network_bandwidth: float  # A chip's share of its host's, to other slices or nodes.
    max_chips: int  # In the largest slice.
    cloud_name: str = ""
    gke_name: str = ""
    runtime: str | None = None  # The image for a queued resource. None where that API does not offer the chip.
    machine: str | None = None  # Compute Engine's machine type, less its number of chips. None where it has none.
    image_family: str = "ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e"  # For Compute Engine.
    flat: bool = False  # 2-D slices are named by their chips, and 3-D ones by their cores, two to a chip.
    devices: int = 1  # How many devices JAX sees on a chip.
    cores: int = 1  # In each of those devices.
    platform: str = "tpu"

    @property
    def usable_bytes(self) -> int:
        """The memory that a program can use on each device."""
        total = self.gigabytes * _GIB / self.devices
        if self.platform == "tpu":
            return round(total - _TPU_RESERVED_BYTES)
        return round(_GPU_MEMORY_SHARE * total)


CHIPS = {
    "v4": Chip(
        kinds=("TPU v4",),
        tflops=275,
        gigabytes=32,
        memory_bandwidth=1.23e12,
        link_bandwidth=4.5e10,
        network_bandwidth=6.25e9,
        max_chips=4096,
        cloud_name="v4",
        gke_name="tpu-v4-podslice",
        runtime="tpu-ubuntu2204-base",
        cores=2,
    ),
    "v5e": Chip(
        kinds=("TPU v5 lite", "TPU v5e"),
        tflops=197,
        gigabytes=16,
        memory_bandwidth=8.2e11,
        link_bandwidth=5e10,
        network_bandwidth=3.125e9,
        max_chips=256,
        cloud_name="v5litepod",
        gke_name="tpu-v5-lite-podslice",
        runtime="v2-alpha-tpuv5-lite",
        flat=True,
    ),
    "v5p": Chip(
        kinds=("TPU v5", "TPU v5p"),
        tflops=459,
        gigabytes=95,
        memory_bandwidth=2.765e12,
        link_bandwidth=1e11,
        network_bandwidth=6.25e9,
        max_chips=6144,
        cloud_name="v5p",
        gke_name="tpu-v5p-slice",
        runtime="v2-alpha-tpuv5",
        machine="ct5p-hightpu",
        cores=2,
    ),
    "v6e": Chip(
        kinds=("TPU v6 lite", "TPU v6e"),
        tflops=918,
        gigabytes=32,
        memory_bandwidth=1.638e12,
        link_bandwidth=1e11,
        network_bandwidth=1.25e10,
        max_chips=256,
        cloud_name="v6e",
        gke_name="tpu-v6e-slice",
        runtime="v2-alpha-tpuv6e",
        machine="ct6e-standard",
        flat=True,
    ),
    "tpu7x": Chip(
        kinds=("TPU7x",),
        tflops=2307,
        gigabytes=192,
        memory_bandwidth=7.38e12,
        link_bandwidth=1e11,
        network_bandwidth=1.25e10,
        max_chips=9216,
        cloud_name="tpu7x",
        gke_name="tpu7x",
        machine="tpu7x-standard",
        image_family="ubuntu-accel-2404-amd64-tpu-tpu7x",
        devices=2,
    ),
    "h100": Chip(  # The SXM form, in nodes of eight with NVLink inside and InfiniBand between.
        kinds=("NVIDIA H100 80GB HBM3",),
        tflops=989,
        gigabytes=80,
        memory_bandwidth=3.35e12,
        link_bandwidth=4.5e11,
        network_bandwidth=5e10,
        max_chips=4096,
        flat=True,
        cores=132,
        platform="gpu",
    ),
}
BY_KIND = {kind: chip for chip in CHIPS.values() for kind in chip.kinds}

_GPUS_PER_NODE = 8
_MAX_SLICES = 256
_FLAT_TOPOLOGIES = [(1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16)]
_FLAT_POD_SIDE = 16
_CUBE_SIDE = 4  # Larger 3-D slices are built from cubes of 4 x 4 x 4 chips.
_SUB_CUBE_TOPOLOGIES = [(2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4)]


class Tpu(NamedTuple):
    """One or more equal TPU slices, or a set of GPUs."""

    generation: str
    topology: tuple[int, ...]
    slices: int = 1

    @property
    def chip(self) -> Chip:
        return CHIPS[self.generation]

    @property
    def chips(self) -> int:
        """The chips in one slice."""
        return math.prod(self.topology)

    @property
    def size(self) -> int:
        """The number in its name, such as the 8 of v5e-8."""
        return self.chips if self.chip.flat else 2 * self.chips

    @property
    def shape(self) -> str:
        return "x".join(map(str, self.topology))

    @property
    def devices(self) -> int:
        """The devices that JAX sees, in all slices."""
        return self.slices * self.chips * self.chip.devices

    @property
    def interconnect_bandwidth(self) -> float:
        """The bytes a second that a chip can send in a collective that uses all of its links."""
        chip = self.chip
        if chip.platform == "gpu":
            if self.chips <= _GPUS_PER_NODE:
                return chip.link_bandwidth
            return _GPUS_PER_NODE * chip.network_bandwidth  # A node's GPUs share the work of receiving.

        links = 0
        for size in self.topology:
            if size > 1:
                links += 2 if self._wraps_around(size) else 1  # A ring carries data both ways round.
        return max(1, links) * chip.link_bandwidth

    def _wraps_around(self, axis_size: int) -> bool:
        """Whether an axis of this size closes into a ring."""
        if self.chip.flat:
            return axis_size == _FLAT_POD_SIDE
        return min(self.topology) >= _CUBE_SIDE

    def __str__(self) -> str:
        name = f"{self.generation}-{self.size}"
        return f"{self.slices} x {name}" if self.slices > 1 else name


def find(name: str, slices: int = 1) -> Tpu:
    """The accelerator with a name such as `v5e-8`."""
    match = re.fullmatch(r"(?P<generation>\w+)-(?P<size>\d{1,9})", name.lower().replace("v5litepod", "v5e"))
    if not match or match["generation"] not in CHIPS:
        raise UserError(f"{name!r} is no accelerator: name one of {', '.join(CHIPS)} with its size, as in v5e-8")
    generation = match["generation"]
    size = int(match["size"])
    chip = CHIPS[generation]
    require(1 <= slices <= _MAX_SLICES, f"--slices must be from 1 to {_MAX_SLICES}, not {slices}")
    require(slices == 1 or chip.platform == "tpu", f"--slices is for TPUs: name all the GPUs, as in {generation}-32")

    by_size: dict[int, Tpu] = {}
    for topology in _topologies(chip):
        tpu = Tpu(generation, topology, slices)
        if tpu.chips <= chip.max_chips:
            by_size.setdefault(tpu.size, tpu)
    if size not in by_size:
        by_distance = sorted(by_size, key=lambda other: abs(other - size))
        smaller, larger = sorted(by_distance[:2])
        raise UserError(f"there is no {name}: the nearest sizes are {smaller} and {larger}")
    return by_size[size]


def _topologies(chip: Chip) -> Sequence[tuple[int, ...]]:
    """The shapes that a slice can have. Among those of one size, the nearest to a cube comes first."""
    if chip.platform == "gpu":
        whole_nodes = range(_GPUS_PER_NODE, chip.max_chips + 1, _GPUS_PER_NODE)
        return [(count,) for count in (1, 2, 4, *whole_nodes)]
    if chip.flat:
        return _FLAT_TOPOLOGIES
    sides = range(_CUBE_SIDE, 128 + 1, _CUBE_SIDE)
    of_whole_cubes = itertools.combinations_with_replacement(sides, 3)
    return _SUB_CUBE_TOPOLOGIES + sorted(of_whole_cubes, key=sum)
