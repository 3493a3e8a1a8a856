"""What this machine is good at: the choices behind `auto`, its peak FLOP/s, and process set-up."""

import contextlib
import ctypes
import functools
import importlib.util
import re
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from bertgpt import console, storage
from bertgpt.errors import require
from bertgpt.model.arch import Compute, Filled
from bertgpt.settings import Settings

# Dense bfloat16 TFLOP/s per JAX device, from the makers' data sheets, by the start of `device_kind`.
PEAK_TFLOPS = {
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5": 459,
    "TPU v6 lite": 918,
    "TPU7x": 2307 / 2,
    "NVIDIA H100 80GB HBM3": 989,
}


def has_fast_bfloat16(device: Any) -> bool:
    if device.platform != "cpu":
        return device.platform == "tpu" or float(getattr(device, "compute_capability", 0)) >= 8
    cpuinfo = Path("/proc/cpuinfo")
    flags = cpuinfo.read_text() if cpuinfo.exists() else ""
    return jax.__version_info__ >= (0, 12) and ("avx512_bf16" in flags or "amx_bf16" in flags)


def choose(settings: Settings, arch: Filled, mesh: Mesh) -> Compute:
    """Settles each `auto`."""
    device, row_shards = mesh.devices.flat[0], mesh.size // mesh.shape["tensor"]
    dtype: str = settings.precision
    if dtype == "auto":
        dtype = "bfloat16" if has_fast_bfloat16(device) else "float32"
    kernel = _choose_kernel(settings, arch, mesh, dtype)

    remat: str = settings.remat
    if remat == "auto":
        # Rough bytes that the backward pass keeps per device under each policy (Korthikanti et al. 2022).
        tokens = settings.batch_size // settings.accumulate * settings.seq_len / mesh.size
        unit = tokens * arch.layers * jnp.dtype(dtype).itemsize
        projections = 6 * arch.width + (1 + arch.gated) * arch.mlp_width
        scores = 3 * arch.heads * settings.seq_len * (kernel == "xla")
        needs = {"none": unit * (3 * projections + scores), "minimal": unit * projections}
        memory = 8e9 if device.platform == "cpu" else (device.memory_stats() or {}).get("bytes_limit", 16e9)
        remat = next((name for name, size in needs.items() if size < memory / 2), "full")

    unroll = arch.layers <= 4 if settings.unroll is None else settings.unroll
    chunk = settings.loss_chunk or {"cpu": 512, "gpu": 8192}.get(device.platform, 2048)
    return Compute(dtype, remat, kernel, unroll, chunk * row_shards)


def _choose_kernel(settings: Settings, arch: Filled, mesh: Mesh, dtype: str) -> str:
    device = mesh.devices.flat[0]
    if settings.attention_kernel == "xla" or (settings.attention_kernel == "auto" and device.platform != "gpu"):
        return "xla"
    obstacles = {
        "it needs an NVIDIA GPU, Ampere or later": device.platform != "gpu" or not has_fast_bfloat16(device),
        "it needs bfloat16": dtype != "bfloat16",
        "it is not used for T5's buckets or cross-attention": arch.positions == "buckets" or len(arch.stacks) > 1,
        "it has no attention dropout": arch.attention_dropout > 0,
        "it needs a head size that is a multiple of 8, up to 128": arch.head_size % 8 or arch.head_size > 128,
        "it needs an even seq_len": settings.seq_len % 2,
        "it needs mesh.tensor to divide the heads": arch.kv_heads % mesh.shape["tensor"],
    }
    if reason := next((reason for reason, applies in obstacles.items() if applies), None):
        require(settings.attention_kernel == "auto", f"attention_kernel=cudnn cannot be used: {reason}")
        console.say(f"Using XLA's attention, not cuDNN's: {reason}.")
        return "xla"
    return "cudnn"


@functools.cache
def measured_peak(dtype: str, size: int = 1024) -> float:
    """The FLOP/s of the fastest of several large matrix products on one device."""
    x = jax.random.normal(jax.random.key(0), (size, size), dtype)
    multiply, seconds = jax.jit(jnp.matmul), []
    for _ in range(12):
        start = time.perf_counter()
        multiply(x, x).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def peak_flops(mesh: Mesh, dtype: str) -> float:
    """The denominator of `mfu`: from the data sheet where we have one, and measured elsewhere."""
    device = mesh.devices.flat[0]
    if device.platform == "cpu":
        return measured_peak(dtype)  # Simulated devices share the same cores.
    listed = [tflops * 1e12 for kind, tflops in PEAK_TFLOPS.items() if device.device_kind.startswith(kind)]
    return mesh.size * (listed[0] if listed else measured_peak(dtype, 8192))


@functools.cache
def prepare_process() -> None:
    """Turns on the persistent compilation cache, and tunes the allocator for XLA on a CPU."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        with contextlib.suppress(OSError):  # With a read-only home, compile each time.
            cache = storage.default_cache() / "xla"
            cache.mkdir(parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(cache))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    # This must come before JAX starts its threads, so JAX cannot be asked which backend it will choose.
    has_accelerator = any(map(importlib.util.find_spec, ("libtpu", "jax_plugins")))
    on_cpu = jax.config.jax_platforms == "cpu" or not has_accelerator  # type: ignore[attr-defined]
    if on_cpu and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        # By default glibc unmaps each step's buffers, and the next step faults every page back in.
        m_trim_threshold, m_mmap_max, m_arena_max = -1, -4, -8
        libc.mallopt(m_mmap_max, 0)
        libc.mallopt(m_trim_threshold, 2**31 - 1)
        libc.mallopt(m_arena_max, 1)  # Other threads' arenas would still map and unmap large blocks.


@contextlib.contextmanager
def mending_compilation_cache() -> Iterator[None]:
    """JAX writes cache entries in place and never replaces one, so an entry torn by a kill would cost a
    warning and a compilation on every later start. Deleting it when JAX complains makes it write a new one."""
    show = warnings.showwarning

    def mend(message: Any, *args: Any, **kwargs: Any) -> None:
        torn = re.match(r"Error reading persistent compilation cache entry for '([\w.-]+)'", str(message))
        if not torn:
            return show(message, *args, **kwargs)
        for entry in Path(jax.config.jax_compilation_cache_dir).glob(f"{torn[1]}-*"):  # type: ignore[attr-defined]
            entry.unlink(missing_ok=True)

    warnings.showwarning = mend
    try:
        yield
    finally:
        warnings.showwarning = show
