"""Two opposite tunings of glibc's allocator. With another C library they do nothing."""

import ctypes

# The options of `mallopt`, as numbered in malloc.h.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_MMAP_MAX = -4
_ARENA_MAX = -8


def keep_memory() -> None:
    """Keeps freed memory in the process, for XLA on a CPU.

    By default glibc unmaps each step's buffers, and the next step faults every page back in.
    """
    _mallopt(_MMAP_MAX, 0)
    _mallopt(_TRIM_THRESHOLD, 2**31 - 1)
    _mallopt(_ARENA_MAX, 1)  # Other threads' arenas would still map and unmap large blocks.


def return_memory() -> None:
    """Returns freed memory to the system, for streaming a corpus.

    By default glibc moves large blocks to the heap once it has seen some, and the heap fragments.
    """
    _mallopt(_MMAP_THRESHOLD, 2**20)
    _mallopt(_TRIM_THRESHOLD, 2**22)  # With less, each batch would fault its pages in again.


def _mallopt(option: int, value: int) -> None:
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):
        libc.mallopt(option, value)
