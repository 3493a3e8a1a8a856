"""What this machine is good at: the choices behind `auto`, its peak FLOP/s, and process set-up."""

import contextlib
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
import numpy as np
from jax.sharding import Mesh

from bertgpt import allocator, console, sharding, storage, tpus
from bertgpt.errors import UserError, require
from bertgpt.model import cost
from bertgpt.model.arch import Compute, Filled
from bertgpt.model.products import product
from bertgpt.model.transformer import Transformer
from bertgpt.settings import Settings

GPU_TFLOPS = {"NVIDIA H100 80GB HBM3": 989}  # Dense bfloat16, from the data sheet.


def has_fast_bfloat16(device: Any) -> bool:
    if device.platform != "cpu":
        return device.platform == "tpu" or float(getattr(device, "compute_capability", 0)) >= 8
    cpuinfo = Path("/proc/cpuinfo")
    flags = cpuinfo.read_text() if cpuinfo.exists() else ""
    return "avx512_bf16" in flags or "amx_bf16" in flags


def choose(settings: Settings, model: Transformer, target_len: int, mesh: Mesh) -> Compute:
    """Settles each `auto`. For a TPU it asks the devices nothing, so a plan chooses what the run will."""
    device, arch = mesh.devices.flat[0], model.arch
    dtype: str = settings.precision
    if dtype == "auto":
        dtype = "bfloat16" if has_fast_bfloat16(device) else "float32"
    kernel, cross_kernel = _choose_kernels(settings, arch, (settings.seq_len, target_len), mesh, dtype)

    remat: str = settings.remat
    if remat == "auto":
        # Rough bytes that the backward pass keeps per device under each policy (Korthikanti et al. 2022).
        tokens = settings.batch_size // settings.accumulate * settings.seq_len / mesh.size
        unit = tokens * arch.layers * jnp.dtype(dtype).itemsize
        projections = 2 * arch.width + 4 * arch.heads * arch.head_size + (1 + arch.gated) * arch.mlp_width
        scores = 3 * arch.heads * settings.seq_len * (kernel == "xla")
        needs = {"none": unit * (3 * projections + scores), "minimal": unit * projections}
        state = 16 * sum(cost.parameters(model).values()) * mesh.shape["data"] / mesh.size  # With Adam and gradients.
        remat = next((name for name, size in needs.items() if size < (_memory(device) - state) / 2), "full")

    unroll = arch.layers <= 4 if settings.unroll is None else settings.unroll
    chunk = settings.loss_chunk or {"cpu": 512, "gpu": 8192}.get(device.platform, 2048)
    return Compute(dtype, remat, kernel, unroll, chunk * sharding.row_shards(mesh), cross_kernel)


def _memory(device: Any) -> float:
    if chip := tpus.BY_KIND.get(device.device_kind):
        return chip.gigabytes * 2**30 / chip.devices
    return 8e9 if device.platform == "cpu" else (device.memory_stats() or {}).get("bytes_limit", 16e9)


def _choose_kernels(
    settings: Settings, arch: Filled, lengths: tuple[int, int], mesh: Mesh, dtype: str
) -> tuple[str, str]:
    """For self-attention and for cross-attention."""
    device, asked = mesh.devices.flat[0], settings.attention_kernel
    kernel = {"tpu": "splash", "gpu": "cudnn"}.get(device.platform, "xla") if asked == "auto" else asked
    if kernel == "xla":
        return "xla", "xla"
    multiple, rows = 128 if kernel == "splash" else 2, " and ".join(["seq_len", "target_len"][: len(arch.stacks)])
    obstacles: dict[str, Any] = {
        "it has no attention dropout": arch.attention_dropout > 0,
        f"it needs {rows} to be divisible by {multiple}": any(length % multiple for length in lengths),
        "it has no bias for T5's buckets": arch.positions == "buckets" and len(arch.stacks) == 1,
    }
    if kernel == "cudnn":
        obstacles |= {
            "it needs an NVIDIA GPU, Ampere or later": device.platform != "gpu" or not has_fast_bfloat16(device),
            "it needs bfloat16": dtype != "bfloat16",
            "it needs a head size that is a multiple of 8, up to 128": arch.head_size % 8 or arch.head_size > 128,
            "it needs mesh.tensor to divide the heads": arch.kv_heads % mesh.shape["tensor"],
        }
    if reason := next((reason for reason, applies in obstacles.items() if applies), None):
        require(asked == "auto", f"attention_kernel={kernel} cannot be used: {reason}")
        console.say_once(f"Using XLA's attention, not {kernel}: {reason}.")
        return "xla", "xla"
    if arch.positions == "buckets":
        console.say_once(f"Using XLA's self-attention, and {kernel} only across: it has no bias for T5's buckets.")
    kernel += "-interpreted" * (kernel == "splash" and device.platform != "tpu")
    return "xla" if arch.positions == "buckets" else kernel, kernel


@functools.cache
def measured_peak(dtype: str, size: int = 1024) -> float:
    """The FLOP/s of the fastest of several large matrix products on one device."""
    x = jax.device_put(np.random.default_rng(0).standard_normal((size, size), "float32")).astype(dtype)
    multiply, seconds = jax.jit(functools.partial(product, "ij,jk->ik")), []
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
    chip = tpus.BY_KIND.get(device.device_kind)
    tflops = chip.tflops / chip.devices if chip else GPU_TFLOPS.get(device.device_kind)
    return mesh.size * (tflops * 1e12 if tflops else measured_peak(dtype, 8192))


@functools.cache
def prepare_process() -> None:
    """Turns on the persistent compilation cache, and tunes the allocator for XLA on a CPU."""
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
