"""What this machine is good at: the choices behind `auto`, and its peak FLOP/s."""

import functools
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from bertgpt import console, sharding, tpus
from bertgpt.errors import require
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

    unroll = max(arch.encoder_layers, arch.decoder_layers) <= 4 if settings.unroll is None else settings.unroll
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
