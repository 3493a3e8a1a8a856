"""What this machine is good at: the choices behind `auto`, and its peak FLOP/s."""

import dataclasses
import functools
import os
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from bertgpt.devices import memory, sharding, tpus
from bertgpt.model import remat
from bertgpt.model.arch import Compute, Filled
from bertgpt.model.matmul import matmul
from bertgpt.model.transformer import Transformer
from bertgpt.settings import Settings
from bertgpt.utils import console
from bertgpt.utils.errors import require


def has_fast_bfloat16(device: Any) -> bool:
    if device.platform == "tpu" or device.device_kind in tpus.BY_KIND:
        return True
    if device.platform != "cpu":
        return float(getattr(device, "compute_capability", 0)) >= 8
    cpuinfo = Path("/proc/cpuinfo")
    flags = cpuinfo.read_text() if cpuinfo.exists() else ""
    return "avx512_bf16" in flags or "amx_bf16" in flags


def usable_bytes(device: Any) -> int:
    """A chip that we know is not asked, so that a plan chooses what the run will."""
    if chip := tpus.BY_KIND.get(device.device_kind):
        return chip.usable_bytes
    if device.platform == "cpu":
        return 8 * 10**9
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 16 * 10**9)


def choose(settings: Settings, model: Transformer, target_len: int, mesh: sharding.AnyMesh) -> Compute:
    """Settles each `auto`."""
    device = sharding.device(mesh)
    arch = model.arch
    dtype: str = settings.precision
    if dtype == "auto":
        dtype = "bfloat16" if has_fast_bfloat16(device) else "float32"
    dropout_bits: str = settings.dropout_bits
    if dropout_bits == "auto":
        dropout_bits = "threefry" if device.platform == "cpu" else "hash"
    kernel, cross_kernel = _choose_kernels(settings, arch, (settings.seq_len, target_len), device, dtype)
    is_shallow = max(arch.encoder_layers, arch.decoder_layers) <= 4
    compute = Compute(
        dtype=dtype,
        kernel=kernel,
        cross_kernel=cross_kernel,
        unroll=is_shallow if settings.unroll is None else settings.unroll,
        loss_chunk=settings.loss_chunk or {"cpu": 512, "gpu": 8192}.get(device.platform, 2048),
        splash=settings.splash,
        dropout_bits=dropout_bits,
    )

    def footprint(compute: Compute) -> memory.Footprint:
        return memory.Footprint(settings, model.clone(compute=compute), target_len, mesh)

    def fits(policy: str) -> bool:
        return footprint(dataclasses.replace(compute, remat=policy)).peak * memory.MARGIN <= usable_bytes(device)

    gather_once = settings.gather_once
    if kernel == "cudnn":
        require(not gather_once, "gather_once=true cannot be used with cuDNN: unset it, or set attention_kernel=xla")
        gather_once = False
    elif gather_once is None:  # It takes three whole copies: the parameters, their gradients and the sum of those.
        gather_once = 3 * footprint(compute).parameters * mesh.shape["fsdp"] < usable_bytes(device) / 8
    is_gathered_again = settings.accumulate > 1 and mesh.shape["fsdp"] > 1
    compute = dataclasses.replace(compute, gather_once=gather_once and is_gathered_again)
    policy = next(filter(fits, remat.POLICIES), "full") if settings.remat == "auto" else settings.remat
    return dataclasses.replace(compute, remat=policy)


def _choose_kernels(
    settings: Settings, arch: Filled, lengths: tuple[int, int], device: Any, dtype: str
) -> tuple[str, str]:
    """For self-attention and for cross-attention."""
    asked = settings.attention_kernel
    kernel = {"tpu": "splash", "gpu": "cudnn"}.get(device.platform, "xla") if asked == "auto" else asked
    if kernel == "xla":
        return "xla", "xla"
    multiple = 128 if kernel == "splash" else 2
    rows = "seq_len" if len(arch.stacks) == 1 else "seq_len and target_len"
    lacks_bias = kernel == "splash" and arch.positions == "buckets"
    obstacles: dict[str, Any] = {
        "it has no attention dropout": arch.attention_dropout > 0,
        f"it needs {rows} to be divisible by {multiple}": any(length % multiple for length in lengths),
        "it has no bias for T5's buckets": lacks_bias and len(arch.stacks) == 1,
    }
    if kernel == "cudnn":
        obstacles |= {
            "it needs an NVIDIA GPU, Ampere or later": device.platform != "gpu" or not has_fast_bfloat16(device),
            "it needs bfloat16": dtype != "bfloat16",
            "it needs a head size that is a multiple of 8, up to 128": arch.head_size % 8 or arch.head_size > 128,
        }
    if reason := next((reason for reason, applies in obstacles.items() if applies), None):
        require(asked == "auto", f"attention_kernel={kernel} cannot be used: {reason}")
        console.say_once(f"Using XLA's attention, not {kernel}: {reason}.")
        return "xla", "xla"
    if lacks_bias:
        console.say_once(f"Using XLA's self-attention, and {kernel} only across: it has no bias for T5's buckets.")
    if kernel == "splash" and device.platform != "tpu":
        kernel = "splash-interpreted"
    return "xla" if lacks_bias else kernel, kernel


@functools.cache
def measured_peak(dtype: str, size: int = 1024) -> float:
    """The FLOP/s of the fastest of several large matrix products on one device."""
    x = jax.device_put(np.random.default_rng(0).standard_normal((size, size), "float32")).astype(dtype)
    multiply, seconds = jax.jit(functools.partial(matmul, "ij,jk->ik")), []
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
    if chip := tpus.BY_KIND.get(device.device_kind):
        return mesh.size * chip.tflops * 1e12 / chip.devices
    return mesh.size * measured_peak(dtype, 8192)


def describe(mesh: Mesh) -> dict[str, Any]:
    """For `run.json`. On a CPU the order of sums, and so their rounding, depends on the number of cores."""
    device = sharding.device(mesh)
    facts = {"kind": device.device_kind, "count": mesh.size}
    if device.platform == "cpu":
        facts["cores"] = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return facts
