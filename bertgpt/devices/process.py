"""Sets up a process that will compile: the compiler's flags, JAX's compilation cache, and the allocator."""

import contextlib
import functools
import gc
import importlib.util
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from bertgpt.devices import xla_flags
from bertgpt.utils import allocator, storage
from bertgpt.utils.errors import UserError

MOST_MEMORY_MAPS = 30_000  # Linux's default limit is 65,530.
_MEMORY_MAPS = Path("/proc/self/maps")
_CORRUPT_ENTRY_WARNING = re.compile(r"Error reading persistent compilation cache entry for '(?P<name>[\w.-]+)'")


@functools.cache
def prepare() -> None:
    """Sets the accelerator's flags, turns on the persistent compilation cache, and tunes the allocator for a CPU."""
    xla_flags.apply()
    if _cache_directory() is None:
        with contextlib.suppress(UserError):  # With a read-only home, compile each time.
            _enable_compilation_cache()
    if _will_use_cpu():
        allocator.keep_memory()


def _cache_directory() -> Any:
    return jax.config.jax_compilation_cache_dir  # type: ignore[attr-defined]


def _enable_compilation_cache() -> None:
    directory = storage.default_cache() / "xla"
    storage.make_directory(directory, "")
    min_compile_seconds = 1 if storage.is_remote(directory) else 0.1
    jax.config.update("jax_compilation_cache_dir", str(directory))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", min_compile_seconds)


def _will_use_cpu() -> bool:
    """The allocator must be tuned before JAX starts its threads, so JAX cannot be asked which backend it chooses."""
    has_accelerator = any(importlib.util.find_spec(package) for package in ("libtpu", "jax_plugins"))
    return jax.config.jax_platforms == "cpu" or not has_accelerator  # type: ignore[attr-defined]


def release_old_programs() -> None:
    """Frees JAX's compiled programs once there are very many, as in a long sweep. The cache on disk keeps them.

    On a CPU, each run's programs take hundreds of memory maps, and XLA crashes when Linux allows it no more.
    """
    if _MEMORY_MAPS.exists() and _MEMORY_MAPS.read_bytes().count(b"\n") > MOST_MEMORY_MAPS:
        jax.clear_caches()
        gc.collect()


@contextlib.contextmanager
def mending_compilation_cache() -> Iterator[None]:
    """Deletes any entry of the compilation cache that JAX warns it cannot read, so that JAX writes a new one.

    JAX writes entries in place and never replaces one. An entry that a kill left half-written would otherwise cost
    a warning and a compilation on every later start.
    """
    show_warning = warnings.showwarning

    def delete_entry_or_show(message: Any, *args: Any, **kwargs: Any) -> None:
        corrupt = _CORRUPT_ENTRY_WARNING.match(str(message))
        if not corrupt:
            show_warning(message, *args, **kwargs)
            return
        for entry in storage.to_path(_cache_directory()).glob(f"{corrupt['name']}-*"):
            entry.unlink(missing_ok=True)

    warnings.showwarning = delete_entry_or_show
    try:
        yield
    finally:
        warnings.showwarning = show_warning
