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
    if path[-1] in ("embedding", "positions", "types", "table") or path == ("output", "bias"):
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


def flops_per_token(model: Transformer, seq_len: int, predicted: float) -> float:
    """Training FLOPs per position of a row: matrix products only, forward and backward, recomputation left out.

    `predicted` is the share of positions whose logits are computed.
    """
    arch = model.arch
    kernels = {path: size for path, size in _sizes(model).items() if path[-1] == "kernel"}
    body = sum(size for path, size in kernels.items() if "layers" in path)
    output = arch.vocab_size * arch.width + kernels.get(("output", "transform", "kernel"), 0)
    attention = 0.0
    for layer in range(arch.layers):
        reach = min(arch.windows[layer % len(arch.windows)] or seq_len, seq_len)
        keys_on_one_side = reach - reach**2 / (2 * seq_len)  # seq_len / 2 with no window.
        attention += 2 * arch.heads * arch.head_size * keys_on_one_side * (1 if arch.causal else 2)
    return 6 * (body + attention + predicted * output)
