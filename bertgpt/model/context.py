"""What a layer needs to know besides its input: positions, the attention mask, dropout keys, the encoder's output."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
from jax import Array

from bertgpt.model import dropout
from bertgpt.model.positions import toeplitz


class Memory(NamedTuple):
    """The encoder's output, which the decoder's cross-attention reads."""

    x_BSD: Any
    """As `partition.gather` returns it. None while decoding, once its keys and values are in the KV cache."""
    segments_BS: Array | None


@flax.struct.dataclass
class AttentionContext:
    """L counts queries and S counts keys. They differ while decoding, and in cross-attention."""

    positions_BL: Array
    segments_BL: Array | None
    """A query attends only to keys with the same segment id. None makes each row one segment."""
    key_segments_BS: Array | None
    causal: bool = flax.struct.field(pytree_node=False)
    dropout_keys_B: Array | None = None
    """One PRNG key for each row. None turns dropout off."""
    offset: int | Array = 0
    """The index of the first query among the keys. While decoding, that is its slot in the KV cache."""
    bias_HR: Array | None = None
    """T5's relative position bias, for each head and each distance from -(R // 2) to R // 2.

    Longer distances take the value at that end."""
    memory: Memory | None = None
    layer: int | Array = 0
    """The layer's index: a Python int when layers are unrolled, and traced when they are scanned."""
    dropout_bits: str = flax.struct.field(pytree_node=False, default="threefry")

    def for_layer(self, layer: int | Array) -> "AttentionContext":
        return dataclasses.replace(self, layer=layer, dropout_keys_B=dropout.fold_in(self.dropout_keys_B, layer))

    def for_cross_attention(self) -> "AttentionContext":
        """Each of the decoder's segments attends to the whole of the encoder's segment with the same id."""
        assert self.memory is not None
        return dataclasses.replace(
            self,
            key_segments_BS=self.memory.segments_BS,
            causal=False,
            offset=0,
            bias_HR=None,
            dropout_keys_B=dropout.fold_in(self.dropout_keys_B, dropout.CROSS_ATTENTION),
        )

    def dropout(self, x: Array, rate: float, site: int) -> Array:
        """Applies dropout with the mask of `site`, one of those that `dropout.py` lists."""
        keys_B = dropout.fold_in(self.dropout_keys_B, site)
        return dropout.dropout(x, rate, keys_B, self.dropout_bits)

    def for_this_layer(self, pattern: Sequence[float]) -> Array:
        """This layer's entry in a pattern that repeats over the layers."""
        values = jnp.asarray(pattern)
        if len(pattern) == 1:
            return values[0]
        return values[self.layer % len(pattern)]

    def distances(self, queries: int, keys: int) -> Array:
        """`[L, S]`: how far each key lies behind each query."""
        query_indices_L = self.offset + jnp.arange(queries)
        return query_indices_L[:, None] - jnp.arange(keys)

    def bias(self, queries: int, keys: int) -> Array:
        """`[H, L, S]`: T5's bias on the scores. It is constant along each diagonal, so only those are looked up."""
        assert self.bias_HR is not None
        max_distance = self.bias_HR.shape[1] // 2
        last_query = self.offset + queries - 1
        distances_N = last_query - jnp.arange(queries + keys - 1)
        diagonals_HN = self.bias_HR[:, max_distance + jnp.clip(distances_N, -max_distance, max_distance)]
        return toeplitz(diagonals_HN, queries)

    def visible(self, window: int, queries: int, keys: int) -> Array:
        """The attention mask, `[B or 1, L, S]`: true where a query may attend to a key."""
        distance = self.distances(queries, keys)[None]
        mask = distance >= 0 if self.causal else jnp.ones_like(distance, bool)
        if window:
            mask &= jnp.abs(distance) < window
        if self.key_segments_BS is not None:
            key_segments = self.key_segments_BS[:, None]
            query_segments = 1 if self.segments_BL is None else self.segments_BL[..., None]
            mask &= key_segments == query_segments
        return mask


def self_attention_context(
    positions_BL: Array, segments_BS: Array | None, causal: bool, offset: int | Array = 0
) -> AttentionContext:
    """While decoding, `segments_BS` spans the whole KV cache, and the queries are the L slots from `offset` on."""
    L = positions_BL.shape[1]
    segments_BL = None
    if segments_BS is not None:
        segments_BL = jax.lax.dynamic_slice_in_dim(segments_BS, offset, L, axis=1)
    return AttentionContext(positions_BL, segments_BL, segments_BS, causal, offset=offset)
