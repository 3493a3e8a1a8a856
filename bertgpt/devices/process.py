"""Sets up a process that will compile: the compiler's flags, JAX's compilation cache, and the allocator."""

import contextlib
import functools
import importlib.util
import re
import warnings
from collections.abc import Iterator
from typing import Any

import jax

from bertgpt.devices import xla_flags
from bertgpt.utils import allocator, storage
from bertgpt.utils.errors import UserError


@functools.cache
def prepare() -> None:
    """Sets the accelerator's flags, turns on the persistent compilation cache, and tunes the allocator for a CPU."""
    xla_flags.apply()
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        with contextlib.suppress(UserError):  # With a read-only home, compile each time.
            cache = storage.default_cache() / "xla"
            storage.make_directory(cache, "")
            jax.config.update("jax_compilation_cache_dir", str(cache))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 1 if storage.is_remote(cache) else 0.1)
    # This must come before JAX starts its threads, so JAX cannot be asked which backend it will choose.
    has_accelerator = any(map(importlib.util.find_spec, ("libtpu", "jax_plugins")))
    on_cpu = jax.config.jax_platforms == "cpu" or not has_accelerator  # type: ignore[attr-defined]
    if on_cpu:
        allocator.keep_memory()


@contextlib.contextmanager
def mending_compilation_cache() -> Iterator[None]:
    """JAX writes cache entries in place and never replaces one, so an entry torn by a kill would cost a
    warning and a compilation on every later start. Deleting it when JAX complains makes it write a new one."""
    show = warnings.showwarning

    def mend(message: Any, *args: Any, **kwargs: Any) -> None:
        torn = re.match(r"Error reading persistent compilation cache entry for '([\w.-]+)'", str(message))
        if not torn:
            return show(message, *args, **kwargs)
        for entry in storage.to_path(jax.config.jax_compilation_cache_dir).glob(f"{torn[1]}-*"):  # type: ignore[attr-defined]
            entry.unlink(missing_ok=True)

    warnings.showwarning = mend
    try:
        yield
    finally:
        warnings.showwarning = show
