"""What the devices are good at: the choices behind each `auto` setting, and their peak FLOP/s."""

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
from bertgpt.model import cost, remat
from bertgpt.model.arch import SPLASH_MULTIPLE, Compute, Filled
from bertgpt.model.matmul import matmul
from bertgpt.model.transformer import Transformer
from bertgpt.settings import Settings
from bertgpt.utils import console
from bertgpt.utils.errors import require

_AMPERE = 8  # The first NVIDIA compute capability with bfloat16.
_CPU_BYTES = 8 * 10**9
_UNKNOWN_DEVICE_BYTES = 16 * 10**9
_MAX_UNROLLED_DEPTH = 4
_LOSS_CHUNKS = {"cpu": 512, "gpu": 8192}
_DEFAULT_LOSS_CHUNK = 2048
_FUSED_KERNELS = {"tpu": "splash", "gpu": "cudnn"}
_GATHER_ONCE_MEMORY_SHARE = 1 / 8  # The most of a device's memory that `auto` spends on `gather_once`.
_PEAK_TRIALS = 12


def has_fast_bfloat16(device: Any) -> bool:
    if device.platform == "tpu" or device.device_kind in tpus.BY_KIND:
        return True
    if device.platform != "cpu":
        return float(getattr(device, "compute_capability", 0)) >= _AMPERE
    cpuinfo = Path("/proc/cpuinfo")
    flags = cpuinfo.read_text() if cpuinfo.exists() else ""
    return "avx512_bf16" in flags or "amx_bf16" in flags


def usable_bytes(device: Any) -> int:
    """A device's memory. A known chip's comes from the table, so that `plan` makes the same choices as `train`."""
    if chip := tpus.BY_KIND.get(device.device_kind):
        return chip.usable_bytes
    if device.platform == "cpu":
        return _CPU_BYTES
    stats = jax.local_devices()[0].memory_stats() or {}
    return stats.get("bytes_limit", _UNKNOWN_DEVICE_BYTES)


def capacity_bytes(mesh: Mesh) -> int:
    """What each device really has. A CPU's devices share the machine's memory."""
    device = sharding.device(mesh)
    if device.platform != "cpu":
        return usable_bytes(device)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // len(mesh.local_devices)


def choose(settings: Settings, model: Transformer, target_len: int, mesh: sharding.AnyMesh) -> Compute:
    """How to compute the model on this mesh: the settings, with a choice made for each that is `auto` or unset."""
    device = sharding.device(mesh)
    arch = model.arch

    dtype: str = settings.precision
    if dtype == "auto":
        dtype = "bfloat16" if has_fast_bfloat16(device) else "float32"
    dropout_bits: str = settings.dropout_bits
    if dropout_bits == "auto":
        dropout_bits = "threefry" if device.platform == "cpu" else "hash"
    unroll = settings.unroll
    if unroll is None:
        unroll = max(arch.encoder_layers, arch.decoder_layers) <= _MAX_UNROLLED_DEPTH
    kernel, cross_kernel = _choose_kernels(settings, arch, target_len, device, dtype)
    compute = Compute(
        dtype=dtype,
        kernel=kernel,
        cross_kernel=cross_kernel,
        unroll=unroll,
        loss_chunk=settings.loss_chunk or _LOSS_CHUNKS.get(device.platform, _DEFAULT_LOSS_CHUNK),
        splash=settings.splash,
        dropout_bits=dropout_bits,
        routes_tokens=cost.routes_tokens(arch),
    )

    # The last two choices depend on the memory that those before them take.
    gather_once = _choose_gather_once(settings, model.clone(compute=compute), target_len, mesh)
    compute = dataclasses.replace(compute, gather_once=gather_once)
    policy = _choose_remat(settings, model.clone(compute=compute), target_len, mesh)
    return dataclasses.replace(compute, remat=policy)


def _choose_gather_once(settings: Settings, model: Transformer, target_len: int, mesh: sharding.AnyMesh) -> bool:
    if not model.compute.can_map_replicas:
        obstacle = (
            "experts: unset it" if model.compute.routes_tokens else "cuDNN: unset it, or set attention_kernel=xla"
        )
        require(not settings.gather_once, f"gather_once=true cannot be used with {obstacle}")
        return False
    would_gather_repeatedly = settings.accumulate > 1 and mesh.shape["fsdp"] > 1
    if not would_gather_repeatedly:
        return False
    if settings.gather_once is not None:
        return settings.gather_once
    # It takes three unsharded copies: the parameters, a micro-batch's gradients and their sum.
    unsharded_bytes = memory.Footprint(settings, model, target_len, mesh).parameters * mesh.shape["fsdp"]
    return 3 * unsharded_bytes < _GATHER_ONCE_MEMORY_SHARE * usable_bytes(sharding.device(mesh))


def _choose_remat(settings: Settings, model: Transformer, target_len: int, mesh: sharding.AnyMesh) -> str:
    """`auto` is the policy that recomputes the least among those that fit in memory."""
    if settings.remat != "auto":
        return settings.remat
    available = usable_bytes(sharding.device(mesh))
    for policy in remat.POLICIES:
        candidate = model.clone(compute=dataclasses.replace(model.compute, remat=policy))
        peak = memory.Footprint(settings, candidate, target_len, mesh).peak
        if peak * memory.MARGIN <= available:
            return policy
    return "full"


def _choose_kernels(settings: Settings, arch: Filled, target_len: int, device: Any, dtype: str) -> tuple[str, str]:
    """The attention kernels for self-attention and for cross-attention."""
    is_auto = settings.attention_kernel == "auto"
    kernel = _FUSED_KERNELS.get(device.platform, "xla") if is_auto else settings.attention_kernel
    if kernel == "xla":
        return "xla", "xla"

    reason = _why_unusable(kernel, arch, (settings.seq_len, target_len), device, dtype)
    if reason:
        require(is_auto, f"attention_kernel={kernel} cannot be used: {reason}")
        console.say_once(f"Using XLA's attention, not {kernel}: {reason}.")
        return "xla", "xla"
    if kernel != "splash":
        return kernel, kernel

    splash = "splash" if device.platform == "tpu" else "splash-interpreted"
    if arch.positions == "buckets":
        console.say_once("Using XLA's self-attention, and splash only across: it has no bias for T5's buckets.")
        return "xla", splash
    return splash, splash


def _why_unusable(kernel: str, arch: Filled, lengths: tuple[int, int], device: Any, dtype: str) -> str | None:
    """The first reason that a fused kernel can serve none of this model's attention, if there is one."""
    has_one_stack = len(arch.stacks) == 1
    if arch.attention_dropout > 0:
        return "it has no attention dropout"
    if arch.bidirectional != "never":
        return "its causal mask cannot differ between rows, as model.bidirectional needs"
    multiple = SPLASH_MULTIPLE if kernel == "splash" else 2
    if any(length % multiple for length in lengths):
        keys = "seq_len" if has_one_stack else "seq_len and target_len"
        return f"it needs {keys} to be divisible by {multiple}"
    if kernel == "splash" and arch.positions == "buckets" and has_one_stack:
        return "it has no bias for T5's buckets"
    if kernel == "cudnn":
        if device.platform != "gpu" or not has_fast_bfloat16(device):
            return "it needs an NVIDIA GPU, Ampere or later"
        if dtype != "bfloat16":
            return "it needs bfloat16"
        if arch.head_size % 8 != 0 or arch.head_size > 128:
            return "it needs a head size that is a multiple of 8, up to 128"
    return None


def wait_if_simulated(mesh: Mesh, result: Any) -> None:
    """Call it after each step of a loop that queues steps. On several CPU devices, a long queue can deadlock.

    XLA's CPU client has as few as one thread for each device, and a collective needs them all. Once 32 programs are
    queued, the next one takes those threads while it waits for room.
    """
    if sharding.device(mesh).platform == "cpu" and len(mesh.local_devices) > 1:
        jax.block_until_ready(result)


@functools.cache
def measured_peak(dtype: str, size: int = 1024) -> float:
    """The FLOP/s of the fastest of several square matmuls on one device."""
    values = np.random.default_rng(0).standard_normal((size, size), "float32")
    x = jax.device_put(values).astype(dtype)
    multiply = jax.jit(functools.partial(matmul, "ij,jk->ik"))
    seconds = []
    for _ in range(_PEAK_TRIALS):
        start = time.perf_counter()
        multiply(x, x).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def peak_flops(mesh: Mesh, dtype: str) -> float:
    """The mesh's peak FLOP/s, the denominator of MFU: from the data sheet where we have one, and measured elsewhere."""
    device = sharding.device(mesh)
    if device.platform == "cpu":
        return measured_peak(dtype)  # Simulated devices share the same cores.
    if chip := tpus.BY_KIND.get(device.device_kind):
        return mesh.size * chip.tflops * 1e12 / chip.devices
    return mesh.size * measured_peak(dtype, size=8192)


def describe(mesh: Mesh) -> dict[str, Any]:
    """The devices, as `run.json` records them."""
    device = sharding.device(mesh)
    description = {"kind": device.device_kind, "count": mesh.size}
    if device.platform == "cpu":
        # On a CPU the order of sums, and so their rounding, depends on the number of cores.
        description["cores"] = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return description
