"""Parameters and FLOPs, counted from shapes alone."""

import collections
import math

import flax.linen as nn
from flax.traverse_util import flatten_dict

from bertgpt.model.transformer import Transformer


def _sizes(model: Transformer) -> dict[tuple[str, ...], int]:
    shapes = flatten_dict(nn.unbox(model.abstract_params()))
    return {path: math.prod(leaf.shape) for path, leaf in shapes.items()}


def _part(path: tuple[str, ...]) -> str:
    if path[-1] in ("embedding", "positions", "buckets", "types", "table") or path == ("output", "bias"):
        return "embeddings"
    if path[0] not in ("encoder", "decoder"):
        return "heads"
    if path[1] != "layers" or path[2].endswith("_norm"):
        return "norms"
    return "mlp" if path[2] == "mlp" else "attention"


def parameters(model: Transformer) -> dict[str, int]:
    """By part. Tied matrices count once; an untied output matrix counts among the embeddings."""
    arch, parts = model.arch, collections.Counter[str]()
    for path, size in _sizes(model).items():
        if path[1:3] == ("layers", "self_norm") and arch.embedding_norm and arch.norm_position == "pre":
            size -= arch.width  # The stack has a slot for the first layer's norm, which nothing uses.
        parts[_part(path)] += size
    return dict(parts)


def parameters_per_layer(model: Transformer) -> int:
    return sum(size for path, size in _sizes(model).items() if "layers" in path) // model.arch.layers


def flops_per_token(model: Transformer, seq_len: int, predicted: float, target_len: int | None = None) -> float:
    """Training FLOPs per position of a `seq_len` row: matrix products, forward and backward, without recomputation.

    `predicted` is the share of the last stack's positions whose logits are computed.
    """
    arch = model.arch
    lengths = dict.fromkeys(arch.stacks, seq_len) | {arch.stacks[-1]: target_len or seq_len}
    kernels = {path: size for path, size in _sizes(model).items() if path[-1] == "kernel"}
    output = arch.vocab_size * arch.width + kernels.get(("transform", "dense", "kernel"), 0)
    total = predicted * output * lengths[arch.stacks[-1]]
    for path, size in kernels.items():
        if "layers" in path:
            total += size * (seq_len if path[2:4] in (("cross", "key"), ("cross", "value")) else lengths[path[0]])
    for stack, length in lengths.items():
        for layer in range(getattr(arch, f"{stack}_layers")):
            reach = min(arch.windows[layer % len(arch.windows)] or length, length)
            keys = reach - reach**2 / (2 * length)  # On one side: length / 2 with no window.
            keys *= 1 if arch.causal and stack == arch.stacks[-1] else 2
            keys += seq_len if stack != arch.stacks[0] else 0
            total += 2 * arch.heads * arch.head_size * keys * length
    return 6 * total / seq_len
