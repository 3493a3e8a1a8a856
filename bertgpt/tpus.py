"""Cloud TPUs by name, with figures from Google's data sheets."""

import itertools
import math
import re
from typing import NamedTuple

from bertgpt.errors import UserError, require


class Chip(NamedTuple):
    kind: str  # JAX's `device_kind`.
    tflops: float  # Dense bfloat16.
    gigabytes: float
    cloud_name: str
    gke_name: str
    runtime: str | None  # The image for a queued resource. None where only GKE offers the chip.
    most: int  # Chips in the largest slice.
    flat: bool = False  # Flat slices are named by their chips; the others by their cores, two to a chip.
    devices: int = 1  # That JAX sees on a chip.


CHIPS = {
    "v4": Chip("TPU v4", 275, 32, "v4", "tpu-v4-podslice", "tpu-ubuntu2204-base", 4096),
    "v5e": Chip("TPU v5 lite", 197, 16, "v5litepod", "tpu-v5-lite-podslice", "v2-alpha-tpuv5-lite", 256, flat=True),
    "v5p": Chip("TPU v5", 459, 95, "v5p", "tpu-v5p-slice", "v2-alpha-tpuv5", 6144),
    "v6e": Chip("TPU v6 lite", 918, 32, "v6e", "tpu-v6e-slice", "v2-alpha-tpuv6e", 256, flat=True),
    "tpu7x": Chip("TPU7x", 2307, 192, "tpu7x", "tpu7x", None, 9216, devices=2),
}
BY_KIND = {chip.kind: chip for chip in CHIPS.values()} | {"TPU v5p": CHIPS["v5p"]}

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

    def __str__(self) -> str:
        return f"{self.slices} x " * (self.slices > 1) + f"{self.generation}-{self.size}"


def find(name: str, slices: int = 1) -> Tpu:
    """From a name such as `v5e-8`."""
    parts = re.fullmatch(r"(\w+)-(\d{1,9})", name.lower().replace("v5litepod", "v5e"))
    if not parts or parts[1] not in CHIPS:
        raise UserError(f"{name!r} is not a TPU: name one of {', '.join(CHIPS)} with its size, as in v5e-8")
    require(1 <= slices <= 256, f"--slices must be from 1 to 256, not {slices}")
    chip = CHIPS[parts[1]]
    cubes = sorted(itertools.combinations_with_replacement(range(4, 132, 4), 3), key=sum)  # Nearest to a cube first.
    sizes: dict[int, Tpu] = {}
    for topology in _FLAT if chip.flat else _SMALL + cubes:
        if (tpu := Tpu(parts[1], topology, slices)).chips <= chip.most:
            sizes.setdefault(tpu.size, tpu)
    near = sorted(sorted(sizes, key=lambda size: abs(size - int(parts[2])))[:2])
    require(int(parts[2]) in sizes, f"there is no {name}: the nearest sizes are {near[0]} and {near[1]}")
    return sizes[int(parts[2])]
