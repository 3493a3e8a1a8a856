"""Parameters and FLOPs, counted from shapes alone."""

import collections
import math

import flax.linen as nn
from flax.traverse_util import flatten_dict

from bertgpt.model.arch import Filled
from bertgpt.model.transformer import Transformer

_FLOPS_PER_MULTIPLY_ADD = 6  # Two in the forward pass, and four in the backward pass.


def parameters(model: Transformer) -> dict[str, int]:
    """The parameter count of each part. Tied matrices count once; an untied LM head counts among the embeddings."""
    arch = model.arch
    skips_first_norm = arch.embedding_norm and arch.norm_position == "pre"
    counts = collections.Counter[str]()
    for path, size in _sizes(model).items():
        if skips_first_norm and path[1:3] == ("layers", "self_norm"):
            size -= arch.width  # The stack has a slot for the first layer's norm, which nothing uses.
        counts[_part_of(path)] += size
    return dict(counts)


def parameters_per_layer(model: Transformer) -> int:
    in_layers = sum(size for path, size in _sizes(model).items() if "layers" in path)
    return in_layers // model.arch.layers


def flops_per_token(model: Transformer, seq_len: int, predicted: float, target_len: int | None = None) -> float:
    """Training FLOPs for each position of a `seq_len` row: the matmuls, forward and backward, without remat.

    `predicted` is the share of the last stack's positions whose logits are computed.
    """
    arch = model.arch
    last_stack = arch.stacks[-1]
    lengths = dict.fromkeys(arch.stacks, seq_len)
    lengths[last_stack] = target_len or seq_len
    kernel_sizes = {path: size for path, size in _sizes(model).items() if path[-1] == "kernel"}

    # The LM head. Like the terms below, this counts the multiply-adds of one row's forward pass.
    lm_head_size = arch.vocab_size * arch.width + kernel_sizes.get(("transform", "dense", "kernel"), 0)
    multiply_adds = predicted * lm_head_size * lengths[last_stack]

    # The layers' projections.
    for path, size in kernel_sizes.items():
        if "layers" in path:
            stack = path[0]
            reads_encoder = path[2:4] in (("cross", "key"), ("cross", "value"))
            multiply_adds += size * (seq_len if reads_encoder else lengths[stack])

    # Attention's two matmuls: queries by keys, and weights by values.
    for stack, length in lengths.items():
        for layer in range(getattr(arch, f"{stack}_layers")):
            keys = _mean_visible_keys(arch, stack, layer, length)
            has_cross_attention = stack != arch.stacks[0]
            if has_cross_attention:
                keys += seq_len
            multiply_adds += 2 * arch.heads * arch.head_size * keys * length

    return _FLOPS_PER_MULTIPLY_ADD * multiply_adds / seq_len


def _mean_visible_keys(arch: Filled, stack: str, layer: int, length: int) -> float:
    """How many keys the self-attention mask shows a query, on average."""
    window = arch.windows[layer % len(arch.windows)]
    reach = min(window or length, length)
    on_one_side = reach - reach**2 / (2 * length)  # With no window, this is length / 2.
    is_causal = arch.causal and stack == arch.stacks[-1]
    return on_one_side if is_causal else 2 * on_one_side


def _sizes(model: Transformer) -> dict[tuple[str, ...], int]:
    """The number of elements in each parameter, by its path."""
    shapes = flatten_dict(nn.unbox(model.abstract_params()))
    return {path: math.prod(leaf.shape) for path, leaf in shapes.items()}


def _part_of(path: tuple[str, ...]) -> str:
    if path[-1] in ("embedding", "positions", "buckets", "types", "table") or path == ("output", "bias"):
        return "embeddings"
    if path[0] not in ("encoder", "decoder"):
        return "heads"
    if path[1] != "layers" or path[2].endswith("_norm"):
        return "norms"
    return "mlp" if path[2] == "mlp" else "attention"
