"""The KV cache: each attention layer's keys and values, kept from one decoding step to the next.

It lives in two Flax variable collections. Applying the model with `mutable=COLLECTIONS` turns it on, and the first
such call allocates it. `inference/decoding/loop.py` carries it between steps.
"""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from bertgpt.model.context import AttentionContext

SELF_ATTENTION = "cache"  # Gains one position with each new token.
CROSS_ATTENTION = "memory"  # Projected from the encoder's output once, and then only read.
COLLECTIONS = (SELF_ATTENTION, CROSS_ATTENTION)

KeysAndValues = tuple[Array, Array]  # Each is [B, kv_heads, S, K].
KVCache = dict[str, Any]  # Every layer's `KeysAndValues`, by collection.


def append(new: KeysAndValues, context: AttentionContext) -> KeysAndValues:
    """Writes self-attention's new keys and values at `context.offset`, and returns the layer's whole cache.

    The cache has one slot for each of the context's key segments. The causal mask hides the slots not yet written.
    """
    assert context.key_segments_BS is not None
    S = context.key_segments_BS.shape[1]

    def empty(new_BGLK: Array) -> Array:
        B, G, _, K = new_BGLK.shape
        return jnp.zeros((B, G, S, K), new_BGLK.dtype)

    def write(cached: Array, update: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(cached, update, context.offset, axis=2)

    name = f"keys_and_values_{context.next_use('append')}"
    cached = context.block.get_variable(SELF_ATTENTION, name, jax.tree.map(empty, new))
    cached = jax.tree.map(write, cached, new)
    context.block.put_variable(SELF_ATTENTION, name, cached)
    return cached


def look_back(x_BLD: Array, size: int, context: AttentionContext) -> Array:
    """`[B, L, size, D]`: for each token, its own vector and those of the `size - 1` before it, the oldest first.

    What lies before the start of its document is zero. While decoding, the earlier vectors come from the cache.
    """
    B, L, D = x_BLD.shape
    earlier = jnp.zeros((B, size - 1, D), x_BLD.dtype), jnp.zeros((B, size - 1), context.segments.dtype)
    name = f"look_back_{context.next_use('look_back')}"
    if context.decoding:
        earlier = context.block.get_variable(SELF_ATTENTION, name, earlier)
    earlier_x, earlier_segments = earlier
    all_x = jnp.concatenate([earlier_x, x_BLD], axis=1)
    all_segments = jnp.concatenate([earlier_segments, context.segments], axis=1)
    if context.decoding:
        context.block.put_variable(SELF_ATTENTION, name, (all_x[:, L:], all_segments[:, L:]))

    shifted = []
    for start in range(size):
        in_document_BL = all_segments[:, start : start + L] == context.segments
        shifted.append(jnp.where(in_document_BL[..., None], all_x[:, start : start + L], 0))
    return jnp.stack(shifted, axis=2)


def project_once(layer: nn.Module, project: Callable[[], KeysAndValues]) -> KeysAndValues:
    """Cross-attention's keys and values. The first step calls `project`, and later steps reuse its result."""
    return layer.variable(CROSS_ATTENTION, "encoder", project).value


def reorder(cache: KVCache, parents_B: Array) -> KVCache:
    """For beam search: gives each row the cache of the beam that it continues.

    The beams of one prompt share an encoder output, so cross-attention's part needs no reordering.
    """
    reordered = jax.tree.map(lambda x_B: x_B[parents_B], cache.get(SELF_ATTENTION, {}))
    return {**cache, SELF_ATTENTION: reordered} if reordered else cache
