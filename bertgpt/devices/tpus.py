"""Cloud TPUs by name, and the H100 to compare them with.

The figures are from the makers' data sheets, and from "How to Scale Your Model" (Austin et al. 2025).
"""

import itertools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from bertgpt.utils.errors import UserError, require


class Chip(NamedTuple):
    kinds: tuple[str, ...]  # JAX's `device_kind`, whose spelling depends on the version of libtpu.
    tflops: float  # Dense bfloat16.
    gigabytes: float
    memory_bandwidth: float  # Like the next two, in bytes a second.
    link_bandwidth: float  # One way, over one link to another chip.
    network_bandwidth: float  # A chip's share of its host's, to other slices or nodes.
    most: int  # Chips in the largest slice.
    cloud_name: str = ""
    gke_name: str = ""
    runtime: str | None = None  # The image for a queued resource. None where only GKE offers the chip.
    flat: bool = False  # Flat slices are named by their chips; the others by their cores, two to a chip.
    devices: int = 1  # That JAX sees on a chip.
    cores: int = 1  # In each of those.
    platform: str = "tpu"

    @property
    def usable_bytes(self) -> int:
        """On each device. A TPU keeps a quarter of a GiB for itself, and JAX takes three quarters of a GPU."""
        whole = self.gigabytes * 2**30 / self.devices
        return round(whole - 2**28 if self.platform == "tpu" else 0.75 * whole)


CHIPS = {
    "v4": Chip(
        kinds=("TPU v4",),
        tflops=275,
        gigabytes=32,
        memory_bandwidth=1.23e12,
        link_bandwidth=4.5e10,
        network_bandwidth=6.25e9,
        most=4096,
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
        most=256,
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
        most=6144,
        cloud_name="v5p",
        gke_name="tpu-v5p-slice",
        runtime="v2-alpha-tpuv5",
        cores=2,
    ),
    "v6e": Chip(
        kinds=("TPU v6 lite", "TPU v6e"),
        tflops=918,
        gigabytes=32,
        memory_bandwidth=1.638e12,
        link_bandwidth=1e11,
        network_bandwidth=1.25e10,
        most=256,
        cloud_name="v6e",
        gke_name="tpu-v6e-slice",
        runtime="v2-alpha-tpuv6e",
        flat=True,
    ),
    "tpu7x": Chip(
        kinds=("TPU7x",),
        tflops=2307,
        gigabytes=192,
        memory_bandwidth=7.38e12,
        link_bandwidth=1e11,
        network_bandwidth=1.25e10,
        most=9216,
        cloud_name="tpu7x",
        gke_name="tpu7x",
        devices=2,
    ),
    "h100": Chip(  # The SXM form, in nodes of eight with NVLink inside and InfiniBand between.
        kinds=("NVIDIA H100 80GB HBM3",),
        tflops=989,
        gigabytes=80,
        memory_bandwidth=3.35e12,
        link_bandwidth=4.5e11,
        network_bandwidth=5e10,
        most=4096,
        flat=True,
        cores=132,
        platform="gpu",
    ),
}
BY_KIND = {kind: chip for chip in CHIPS.values() for kind in chip.kinds}

_NODE = 8  # GPUs.
_FLAT = [(1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16)]
_SMALL = [(2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4)]


class Tpu(NamedTuple):
    """One or more equal slices."""

    generation: str
    topology: tuple[int, ...]
    slices: int = 1

    @property
    def chip(self) -> Chip:
        return CHIPS[self.generation]

    @property
    def chips(self) -> int:
        """In one slice."""
        return math.prod(self.topology)

    @property
    def size(self) -> int:
        """The number in its name."""
        return self.chips * (1 if self.chip.flat else 2)

    @property
    def shape(self) -> str:
        return "x".join(map(str, self.topology))

    @property
    def devices(self) -> int:
        """That JAX sees, in all slices."""
        return self.slices * self.chips * self.chip.devices

    @property
    def interconnect_bandwidth(self) -> float:
        """The bytes a second that a chip can send in a collective that uses all of its links."""
        chip = self.chip
        if chip.platform == "gpu":  # Between nodes, the GPUs of one share the work of receiving.
            return chip.link_bandwidth if self.chips <= _NODE else _NODE * chip.network_bandwidth
        # An axis that closes into a ring carries data both ways round.
        is_cubes = not chip.flat and min(self.topology) >= 4
        links = sum(2 if is_cubes or (chip.flat and size == 16) else 1 for size in self.topology if size > 1)
        return max(1, links) * chip.link_bandwidth

    def __str__(self) -> str:
        return f"{self.slices} x " * (self.slices > 1) + f"{self.generation}-{self.size}"


def _topologies(chip: Chip) -> Sequence[tuple[int, ...]]:
    if chip.platform == "gpu":
        return [(count,) for count in (1, 2, 4, *range(_NODE, chip.most + 1, _NODE))]
    if chip.flat:
        return _FLAT
    cubes = itertools.combinations_with_replacement(range(4, 132, 4), 3)
    return _SMALL + sorted(cubes, key=sum)  # Nearest to a cube first.


def find(name: str, slices: int = 1) -> Tpu:
    """From a name such as `v5e-8`."""
    parts = re.fullmatch(r"(\w+)-(\d{1,9})", name.lower().replace("v5litepod", "v5e"))
    if not parts or parts[1] not in CHIPS:
        raise UserError(f"{name!r} is no accelerator: name one of {', '.join(CHIPS)} with its size, as in v5e-8")
    require(1 <= slices <= 256, f"--slices must be from 1 to 256, not {slices}")
    chip = CHIPS[parts[1]]
    require(slices == 1 or chip.platform == "tpu", f"--slices is for TPUs: name all the GPUs, as in {parts[1]}-32")
    sizes: dict[int, Tpu] = {}
    for topology in _topologies(chip):
        if (tpu := Tpu(parts[1], topology, slices)).chips <= chip.most:
            sizes.setdefault(tpu.size, tpu)
    near = sorted(sorted(sizes, key=lambda size: abs(size - int(parts[2])))[:2])
    require(int(parts[2]) in sizes, f"there is no {name}: the nearest sizes are {near[0]} and {near[1]}")
    return sizes[int(parts[2])]
