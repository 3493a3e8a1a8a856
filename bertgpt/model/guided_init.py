"""`model.guided_init`: starts attention with patterns that would take a small model many steps to find.

A decoder predicts a masked span by finding its sentinel in the encoder, where the sentinel must by then have attended
to its neighbours. From a random start, neither step has a gradient until the other works.
"""

import jax
import jax.numpy as jnp

from bertgpt.model.arch import Filled
from bertgpt.model.positions import relative_position_buckets
from bertgpt.model.stacking import Params

_NEIGHBOUR_BIAS = 5.0  # Added to the attention score of the one neighbour that a head favours.


def apply(arch: Filled, params: Params) -> Params:
    """Returns a guided copy of newly initialised parameters."""
    params = jax.tree.map(lambda leaf: leaf, params)  # New dicts, which the steps below change in place.
    for name in arch.stacks:
        stack = params[name]
        if arch.positions == "buckets":
            _favour_neighbours(arch, stack, arch.is_causal(name) and arch.bidirectional == "never")
        is_patterned = arch.period(arch.depth(name)) > 1
        for blocks in stack["layers"].values() if is_patterned else [stack["layers"]]:
            if {"query", "key"} <= blocks.get("cross", {}).keys():
                _favour_equal_tokens(arch, blocks["cross"])
    return params


def _favour_neighbours(arch: Filled, stack: Params, causal: bool) -> None:
    """Raises each head's relative position bias at one short distance."""
    heads_H = jnp.arange(arch.heads)
    if causal:
        distances_H = heads_H  # 0, 1, 2, ...
    else:
        sizes_H = 1 + heads_H // 2
        signs_H = 1 - 2 * (heads_H % 2)
        distances_H = sizes_H * signs_H  # 1, -1, 2, -2, ...
    buckets_H = relative_position_buckets(distances_H, arch.buckets, arch.bucket_reach, causal)
    stack["buckets"] = stack["buckets"].at[buckets_H, heads_H].add(_NEIGHBOUR_BIAS)


def _favour_equal_tokens(arch: Filled, cross_attention: Params) -> None:
    """With equal query and key matrices, a token scores highest with copies of itself (Trockman and Kolter 2023)."""
    query = cross_attention["query"]
    key_kernel = cross_attention["key"]["kernel"].reshape(-1, arch.width, arch.kv_heads, arch.head_size)
    for_each_query_head = key_kernel.repeat(arch.heads // arch.kv_heads, axis=2).reshape(query["kernel"].shape)
    query["kernel"] = for_each_query_head * arch.head_size**-0.5 / arch.attention_scale
