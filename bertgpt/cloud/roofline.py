"""The least time that a step can take: that of its FLOPs, its memory traffic or its exchanges, whichever is longest."""

import math
from typing import NamedTuple

from bertgpt.devices.memory import FLOAT32, Footprint
from bertgpt.devices.tpus import Tpu
from bertgpt.model import remat
from bertgpt.training import muon


class Roofline(NamedTuple):
    exchanges: dict[str, float]
    """The bytes that a device sends in a step, by the mesh axis that calls for them."""
    seconds: dict[str, float]
    """What each resource would take by itself, at the data sheet's rate."""

    @property
    def exchange_bytes(self) -> int:
        return round(sum(self.exchanges.values()))

    @property
    def limited_by(self) -> str:
        return max(self.seconds, key=self.seconds.__getitem__)

    @property
    def step_seconds(self) -> float:
        return self.seconds[self.limited_by]


def estimate(step: Footprint, flops_per_token: float, tpu: Tpu) -> Roofline:
    chip = tpu.chip
    sent = exchanges(step)
    between_slices = _all_reduce(step.parameters, tpu.slices) if _has_gradients(step) else 0
    # A product in float32 takes six passes in bfloat16.
    peak_flops = chip.tflops * 1e12 / (6 if step.model.compute.dtype == "float32" else 1)
    chip_seconds = {
        "compute": _flops(step, flops_per_token) / peak_flops,
        "memory": _memory_traffic(step) / chip.memory_bandwidth,
        "interconnect": sum(sent.values()) / tpu.interconnect_bandwidth,
        "network": between_slices / chip.network_bandwidth,
    }
    return Roofline(sent, {name: seconds * chip.devices for name, seconds in chip_seconds.items()})


def exchanges(step: Footprint) -> dict[str, float]:
    sums = 1 if "data" in step.model.compute.replica_axes else step.settings.accumulate
    return {
        "data": sums * _all_reduce(step.parameters, step.mesh.shape["data"]) if _has_gradients(step) else 0,
        "fsdp": _parameter_exchanges(step),
        "tensor": _stream_exchanges(step),
        "context": _head_exchanges(step),
    }


def _has_gradients(step: Footprint) -> bool:
    """An adapter's are too few to count."""
    return not step.settings.adapter.freezes


def _gather(size: float, devices: int) -> float:
    """What each device sends in an all-gather, a reduce-scatter or an all-to-all of an array of this whole size."""
    return size * (devices - 1) / devices


def _all_reduce(size: float, devices: int) -> float:
    return 2 * _gather(size, devices)


def _layers(step: Footprint) -> dict[str, int]:
    arch = step.model.arch
    return {stack: getattr(arch, f"{stack}_layers") for stack in arch.stacks}


def _matrices(step: Footprint) -> float:
    """The parameters of all the layers, once they are gathered."""
    return sum(count * step.layer_parameters(stack) for stack, count in _layers(step).items())


def _is_recomputed(step: Footprint, name: str) -> bool:
    policy = step.model.compute.remat
    return policy != "none" and name not in remat.KEPT[policy]


def _parameter_exchanges(step: Footprint) -> float:
    """Matrices are gathered for the forward pass and for the backward pass, and their gradients are scattered."""
    arch, sizes = step.model.arch, step.mesh.shape
    shards = sizes["fsdp"] * sizes["context"]
    table = arch.vocab_size * arch.width / sizes["tensor"]
    embedding = table * 2 * FLOAT32
    output = table * (step.itemsize + FLOAT32) if arch.token_head else 0
    micro_batch = 3 * _matrices(step) * step.itemsize + embedding + output

    if step.model.compute.gather_once:
        sent = 2 * _gather(step.parameters * sizes["fsdp"], sizes["fsdp"])
        sent += step.settings.accumulate * _gather(micro_batch, sizes["context"])
    else:
        sent = step.settings.accumulate * _gather(micro_batch, shards)
    if step.settings.optim.name == "muon":  # Shards are traded for whole matrices, and back.
        sent += 2 * _gather(_matrices(step) / shards * step.itemsize, shards * sizes["tensor"])
    return sent


def _stream_exchanges(step: Footprint) -> float:
    """Each sublayer gathers its input and scatters its output: forward, backward, and when it is recomputed."""
    per_sublayer = 4 if step.model.compute.remat == "none" else 6
    sent = 0.0
    for stack, count in _layers(step).items():
        sublayers = count * (2 + step.has_cross_attention(stack))
        stream = step.tokens(stack) * step.model.arch.width * step.itemsize
        sent += sublayers * per_sublayer * _gather(stream, step.mesh.shape["tensor"])
    return step.settings.accumulate * sent


def _head_exchanges(step: Footprint) -> float:
    """Attention trades stretches of rows for heads, and back."""
    passes = 2 if step.model.compute.remat == "none" else 3
    sent = 0.0
    for stack, count in _layers(step).items():
        outputs = step.projections(stack)
        traded = 2 * outputs["query"] + outputs["key"] + outputs["value"]
        sent += count * passes * _gather(traded, step.mesh.shape["context"])
    return step.settings.accumulate * sent


def _flops(step: Footprint, flops_per_token: float) -> float:
    """On one device, with what is recomputed and Muon's iteration."""
    arch, settings = step.model.arch, step.settings
    flops = flops_per_token * settings.batch_size * settings.seq_len / step.mesh.size
    for stack, count in _layers(step).items():
        outputs = {name: size / step.itemsize for name, size in step.projections(stack).items()}
        keys = step.length(stack) * (0.5 if arch.causal and stack == arch.stacks[-1] else 1)
        # Multiply-adds for each output. The backward pass never needs the output of `down`.
        depths = {"attention": 2 * keys, "out": arch.heads * arch.head_size, "down": 0}
        again = sum(size * depths.get(name, arch.width) for name, size in outputs.items() if _is_recomputed(step, name))
        flops += 2 * settings.accumulate * count * again
    if settings.optim.name == "muon":  # Each iteration has three products, about as deep as the model is wide.
        own = _matrices(step) / math.prod(step.mesh.shape[axis] for axis in ("fsdp", "context"))
        flops += muon.STEPS * 5 * arch.width * own
    return flops


def _memory_traffic(step: Footprint) -> float:
    """Bytes read and written on one device, if everything between two products is fused."""
    passes = 4 if step.model.compute.remat == "none" else 6  # Written and read: forward, backward, recomputed.
    activations = sum(
        count * (sum(step.projections(stack).values()) + step.scores(stack)) for stack, count in _layers(step).items()
    )
    micro_batch = passes * activations + 3 * _matrices(step) * step.itemsize
    update = 3 * step.parameters + 2 * step.optimizer
    return step.settings.accumulate * micro_batch + update
