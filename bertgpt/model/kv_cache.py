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


def is_in_use(layer: nn.Module) -> bool:
    return layer.is_mutable_collection(SELF_ATTENTION) and not layer.is_initializing()


def append(layer: nn.Module, new: KeysAndValues, context: AttentionContext) -> KeysAndValues:
    """Writes self-attention's new keys and values at `context.offset`, and returns the layer's whole cache.

    The cache has one slot for each of the context's key segments. The causal mask hides the slots not yet written.
    """
    assert context.key_segments_BS is not None
    new_keys, _ = new
    B, kv_heads, _, K = new_keys.shape
    S = context.key_segments_BS.shape[1]
    empty = jnp.zeros((B, kv_heads, S, K), new_keys.dtype)
    cache = layer.variable(SELF_ATTENTION, "past", lambda: (empty, empty))

    def write(cached: Array, update: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(cached, update, context.offset, axis=2)

    cache.value = jax.tree.map(write, cache.value, new)
    return cache.value


def project_once(layer: nn.Module, project: Callable[[], KeysAndValues]) -> KeysAndValues:
    """Cross-attention's keys and values. The first step calls `project`, and later steps reuse its result."""
    return layer.variable(CROSS_ATTENTION, "encoder", project).value


def reorder(cache: KVCache, parents_B: Array) -> KVCache:
    """For beam search: gives each row the cache of the beam that it continues.

    The beams of one prompt share an encoder output, so cross-attention's part needs no reordering.
    """
    reordered = jax.tree.map(lambda x_B: x_B[parents_B], cache[SELF_ATTENTION])
    return {**cache, SELF_ATTENTION: reordered}
