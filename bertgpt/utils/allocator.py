"""Two opposite tunings of glibc's allocator. With another C library they do nothing."""

import ctypes

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -3, -4, -8


def keep_memory() -> None:
    """For XLA on a CPU. By default glibc unmaps each step's buffers, and the next step faults every page back in."""
    _set(_MMAP_MAX, 0)
    _set(_TRIM_THRESHOLD, 2**31 - 1)
    _set(_ARENA_MAX, 1)  # Other threads' arenas would still map and unmap large blocks.


def return_memory() -> None:
    """For streaming. By default glibc moves large blocks to the heap once it has seen some, and the heap fragments."""
    _set(_MMAP_THRESHOLD, 2**20)
    _set(_TRIM_THRESHOLD, 2**22)  # Or each batch would fault its pages in again.


def _set(option: int, value: int) -> None:
    if hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(option, value)
