"""A whole model's parameters and FLOPs, with nothing allocated."""

import collections
import functools
import math

import flax.linen as nn
from flax.traverse_util import flatten_dict

from bertgpt.model import flops, generator
from bertgpt.model.arch import Filled
from bertgpt.model.stacking import Path, inside_block, is_stacked, layer_indices
from bertgpt.model.transformer import Transformer


def parameters(model: Transformer) -> dict[str, int]:
    """The parameter count of each part. Tied matrices count once; an untied LM head counts among the embeddings."""
    arch = model.arch
    skips_first_norm = arch.embedding_norm and arch.norm_position == "pre"
    counts = collections.Counter[str]()
    for path, size in _sizes(model).items():
        is_first_norm = is_stacked(path) and inside_block(path)[0] == "self_norm" and 0 in layer_indices(path, 1)
        if skips_first_norm and is_first_norm:
            size -= arch.width  # The stack has a slot for the first layer's norm, which nothing uses.
        counts[_part_of(path)] += size
    return dict(counts)


def total_parameters(model: Transformer) -> int:
    return sum(parameters(model).values())


def active_parameters(model: Transformer) -> int:
    """Those that one token meets, which is all but the experts that it is not sent to."""
    idle = sum(count.idle_parameters for count in _routed_layers(model.arch))
    return total_parameters(model) - round(idle)


def scaling_parameters(model: Transformer) -> int:
    """Those that a token is multiplied by: the layers' and the LM head's, but not the lookup tables."""
    arch = model.arch
    return active_parameters(model) - parameters(model)["embeddings"] + arch.vocab_size * arch.width


def routes_tokens(arch: Filled) -> bool:
    return bool(_routed_layers(arch))


def routed_width(arch: Filled) -> float:
    """The hidden units that one token meets in a layer of experts."""
    matrices = 3 if arch.gated else 2
    return max(count.grouped_multiply_adds for count in _routed_layers(arch)) / (arch.context * arch.width * matrices)


@functools.lru_cache(maxsize=16)
def _routed_layers(arch: Filled) -> list[flops.Count]:
    if not arch.own_parts:
        return []
    lengths = dict.fromkeys(arch.stacks, arch.context)
    counts = [_of_layer(arch, stack, layer, lengths) for stack in arch.stacks for layer in range(arch.depth(stack))]
    return [count for count in counts if count.grouped_multiply_adds]


def parameters_per_layer(model: Transformer) -> int:
    in_layers = sum(size for path, size in _sizes(model).items() if is_stacked(path) and path[0] != "generator")
    return in_layers // model.arch.layers


def flops_per_token(model: Transformer, seq_len: int, predicted: float, target_len: int | None = None) -> float:
    """Training FLOPs for each position of a `seq_len` row: the matmuls, forward and backward, without remat.

    `predicted` is the share of the last stack's positions whose logits are computed.
    """
    arch = model.arch
    last_stack = arch.stacks[-1]
    lengths = dict.fromkeys(arch.stacks, seq_len)
    lengths[last_stack] = target_len or seq_len

    # The LM head. Like the layers' terms, this counts the multiply-adds of one row's forward pass.
    lm_head_size = arch.vocab_size * arch.width
    if arch.output_transform:
        lm_head_size += arch.width**2
    multiply_adds = predicted * lm_head_size * lengths[last_stack]

    for stack, length in lengths.items():
        for layer in range(arch.depth(stack)):
            count = _of_layer(arch, stack, layer, lengths)
            keys = _mean_visible_keys(arch, stack, layer, length)
            multiply_adds += count.multiply_adds + count.masked_multiply_adds / length * keys
    return flops.FLOPS_PER_MULTIPLY_ADD * multiply_adds / seq_len


def generator_flops_per_token(arch: Filled, seq_len: int, predicted: float) -> float:
    """The same for ELECTRA's generator, which predicts that share of the positions."""
    narrow = generator.stack_arch(arch)
    layers = flops_per_token(Transformer(narrow), seq_len, predicted=0)
    projection = arch.width * narrow.width
    return layers + flops.FLOPS_PER_MULTIPLY_ADD * (
        projection + predicted * (projection + arch.vocab_size * arch.width)
    )


def _of_layer(arch: Filled, stack: str, layer: int, lengths: dict[str, int]) -> flops.Count:
    encoder_length = 0 if stack == arch.stacks[0] else lengths["encoder"]
    return flops.of_layer(arch.at_layer(layer), arch.is_causal(stack), lengths[stack], encoder_length)


def _mean_visible_keys(arch: Filled, stack: str, layer: int, length: int) -> float:
    """How many keys the self-attention mask shows a query, on average."""
    window = arch.windows[layer % len(arch.windows)]
    reach = min(window or length, length)
    on_one_side = reach - reach**2 / (2 * length)  # With no window, this is length / 2.
    is_one_way = arch.is_causal(stack) and arch.bidirectional == "never"  # Any row may be read both ways.
    return on_one_side if is_one_way else 2 * on_one_side


def _sizes(model: Transformer) -> dict[Path, int]:
    """The number of elements in each parameter, by its path."""
    shapes = flatten_dict(nn.unbox(model.abstract_params()))
    return {path: math.prod(leaf.shape) for path, leaf in shapes.items()}


def _part_of(path: Path) -> str:
    if path[0].startswith("generator"):
        return "generator"
    if is_stacked(path):
        sublayer = inside_block(path)[0]
        if sublayer.endswith("norm"):
            return "norms"
        return {"self": "attention", "cross": "attention", "mlp": "mlp"}.get(sublayer, "blocks")
    if path[0] in ("embedding", "output"):
        return "embeddings"
    if path[0] in ("encoder", "decoder"):
        return "norms" if path[1].endswith("_norm") else "embeddings"
    return "heads"
