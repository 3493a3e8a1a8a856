"""The roofline of a train step: it takes at least as long as its FLOPs, its memory traffic or its collectives."""

from typing import NamedTuple

from bertgpt.devices import sharding
from bertgpt.devices.memory import FLOAT32, Footprint
from bertgpt.devices.tpus import Tpu
from bertgpt.model import remat
from bertgpt.training import muon

_BFLOAT16_PASSES_PER_FLOAT32_MATMUL = 6


class Roofline(NamedTuple):
    exchanges: dict[str, float]
    """The bytes that a device sends in a step, by the mesh axis whose collectives send them."""
    seconds: dict[str, float]
    """The time that each resource would take by itself, at the data sheet's rate."""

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
    peak_flops = chip.tflops * 1e12
    if step.model.compute.dtype == "float32":
        peak_flops /= _BFLOAT16_PASSES_PER_FLOAT32_MATMUL
    chip_seconds = {
        "compute": _flops(step, flops_per_token) / peak_flops,
        "memory": _memory_traffic(step) / chip.memory_bandwidth,
        "interconnect": sum(sent.values()) / tpu.interconnect_bandwidth,
        "network": between_slices / chip.network_bandwidth,
    }
    return Roofline(sent, {name: seconds * chip.devices for name, seconds in chip_seconds.items()})


def exchanges(step: Footprint) -> dict[str, float]:
    """The bytes that a device sends in a step, by mesh axis."""
    return {
        "data": _data_parallel_bytes(step),
        "fsdp": _fsdp_bytes(step),
        "tensor": _tensor_parallel_bytes(step),
        "context": _context_parallel_bytes(step),
        "expert": _expert_parallel_bytes(step),
    }


def _has_gradients(step: Footprint) -> bool:
    """False with a frozen body, since an adapter's gradients are too few to count."""
    return not step.settings.adapter.freezes


def _all_gather(size: float, devices: int) -> float:
    """What each device sends in an all-gather, reduce-scatter or all-to-all of an array of this whole size."""
    return size * (devices - 1) / devices


def _all_reduce(size: float, devices: int) -> float:
    return 2 * _all_gather(size, devices)


def _layers_by_stack(step: Footprint) -> dict[str, int]:
    arch = step.model.arch
    return {stack: arch.depth(stack) for stack in arch.stacks}


def _layer_parameters(step: Footprint) -> float:
    """The number of parameters of all the layers, once they are gathered."""
    return sum(layers * step.layer_parameters(stack) for stack, layers in _layers_by_stack(step).items())


def _passes(step: Footprint) -> int:
    """The passes through each layer: forward, backward, and with remat the forward pass again."""
    return 2 if step.model.compute.remat == "none" else 3


def _is_recomputed(step: Footprint, name: str) -> bool:
    policy = step.model.compute.remat
    return policy != "none" and name not in remat.KEPT[policy]


def _data_parallel_bytes(step: Footprint) -> float:
    """Gradients are all-reduced after each micro-batch, or only once where each replica accumulates its own."""
    if not _has_gradients(step):
        return 0
    all_reduces = 1 if "data" in step.model.compute.replica_axes else step.settings.accumulate
    return all_reduces * _all_reduce(step.parameters, step.mesh.shape["data"])


def _fsdp_bytes(step: Footprint) -> float:
    """Matrices are all-gathered for the forward and the backward pass, and their gradients are reduce-scattered."""
    arch = step.model.arch
    mesh = step.mesh.shape
    shards = sharding.shards(mesh, "expert_embed" if step.model.compute.routes_tokens else "embed")
    table_parameters = arch.vocab_size * arch.width / mesh["tensor"]
    embedding_bytes = table_parameters * 2 * FLOAT32
    lm_head_bytes = table_parameters * (step.itemsize + FLOAT32) if arch.token_head else 0
    micro_batch_bytes = 3 * _layer_parameters(step) * step.itemsize + embedding_bytes + lm_head_bytes

    if step.model.compute.gather_once:
        sent = 2 * _all_gather(step.parameters * mesh["fsdp"], mesh["fsdp"])
        sent += step.settings.accumulate * _all_gather(micro_batch_bytes, mesh["context"])
    else:
        sent = step.settings.accumulate * _all_gather(micro_batch_bytes, shards)
    if step.settings.optim.name == "muon":  # An all-to-all turns shards into whole matrices, and another back.
        sent += 2 * _all_gather(_layer_parameters(step) / shards * step.itemsize, shards * mesh["tensor"])
    return sent


def _tensor_parallel_bytes(step: Footprint) -> float:
    """In each pass, each sublayer all-gathers the residual stream and reduce-scatters its output."""
    collectives_per_sublayer = 2 * _passes(step)
    sent = 0.0
    for stack, layers in _layers_by_stack(step).items():
        sublayers = layers * (3 if step.has_cross_attention(stack) else 2)
        stream_bytes = step.tokens(stack) * step.model.arch.width * step.itemsize
        sent += sublayers * collectives_per_sublayer * _all_gather(stream_bytes, step.mesh.shape["tensor"])
    return step.settings.accumulate * sent


def _context_parallel_bytes(step: Footprint) -> float:
    """Around attention, all-to-alls turn a split of the sequence into a split of the heads, and back."""
    sent = 0.0
    for stack, layers in _layers_by_stack(step).items():
        projection_bytes = step.projections(stack)
        exchanged_bytes = 2 * projection_bytes["query"] + projection_bytes["key"] + projection_bytes["value"]
        sent += layers * _passes(step) * _all_gather(exchanged_bytes, step.mesh.shape["context"])
    return step.settings.accumulate * sent


def _expert_parallel_bytes(step: Footprint) -> float:
    """In each pass, a layer of experts all-gathers its tokens and reduce-scatters their outputs."""
    if not step.model.compute.routes_tokens:
        return 0
    devices = step.mesh.shape["expert"]
    sent = 0.0
    for stack, layers in _layers_by_stack(step).items():
        gathered_bytes = devices * step.tokens(stack) * step.model.arch.width * step.itemsize
        sent += layers * 2 * _passes(step) * _all_gather(gathered_bytes, devices)
    return step.settings.accumulate * sent


def _flops(step: Footprint, flops_per_token: float) -> float:
    """The FLOPs of one device, including remat's recomputation and Muon's Newton-Schulz iteration."""
    settings = step.settings
    flops = flops_per_token * settings.batch_rows * settings.seq_len / step.mesh.size
    for stack, layers in _layers_by_stack(step).items():
        flops += 2 * settings.accumulate * layers * _recomputed_multiply_adds(step, stack)
    if settings.optim.name == "muon":  # Each iteration has three matmuls, about as deep as the model is wide.
        shards = step.mesh.shape["fsdp"] * step.mesh.shape["context"]
        local_parameters = _layer_parameters(step) / shards
        flops += muon.STEPS * 5 * step.model.arch.width * local_parameters
    return flops


def _recomputed_multiply_adds(step: Footprint, stack: str) -> float:
    """What remat recomputes in one layer, for one micro-batch."""
    arch = step.model.arch
    keys_per_query = step.length(stack) * (0.5 if arch.is_causal(stack) else 1)
    # The multiply-adds behind each element of an output. The backward pass never needs the output of `down`.
    depths = {"attention": 2 * keys_per_query, "out": arch.heads * arch.head_size, "down": 0}
    return sum(
        size_bytes / step.itemsize * depths.get(name, arch.width)
        for name, size_bytes in step.projections(stack).items()
        if _is_recomputed(step, name)
    )


def _memory_traffic(step: Footprint) -> float:
    """The bytes read and written on one device, if everything between two matmuls is fused."""
    activation_bytes = sum(
        layers * (sum(step.projections(stack).values()) + step.scores(stack))
        for stack, layers in _layers_by_stack(step).items()
    )
    accesses = 2 * _passes(step)  # Each pass writes an activation and reads it.
    micro_batch_bytes = accesses * activation_bytes + 3 * _layer_parameters(step) * step.itemsize
    update_bytes = 3 * step.parameters + 2 * step.optimizer
    return step.settings.accumulate * micro_batch_bytes + update_bytes
