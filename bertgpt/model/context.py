"""What a layer needs to know besides its input."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
from jax import Array

from bertgpt.model.dropout import dropout, fold_in
from bertgpt.model.positions import toeplitz


class Memory(NamedTuple):
    """The encoder's output, for the decoder to read."""

    x_BSD: Any
    """As `partition.gather` gives it. None while decoding, once its keys and values are cached."""
    segments_BS: Array | None


@flax.struct.dataclass
class AttentionContext:
    """L counts queries and S keys. They differ while decoding, and in cross-attention."""

    positions_BL: Array
    segments_BL: Array | None
    key_segments_BS: Array | None
    causal: bool = flax.struct.field(pytree_node=False)
    keys_B: Array | None = None
    """For dropout, which None turns off."""
    offset: int | Array = 0
    """While decoding, the cache slot of the first query."""
    bias_HR: Array | None = None
    """T5's, for each head and each distance from -(R // 2) to R // 2. Keys that are farther take the last."""
    memory: Memory | None = None
    layer: int | Array = 0
    """A Python int when layers are unrolled, and traced when they are scanned."""
    dropout_bits: str = flax.struct.field(pytree_node=False, default="threefry")

    def at(self, layer: int | Array) -> "AttentionContext":
        return dataclasses.replace(self, layer=layer, keys_B=fold_in(self.keys_B, layer))

    def across(self) -> "AttentionContext":
        """For cross-attention: each segment reads the encoder's segment of the same number."""
        assert self.memory is not None
        return dataclasses.replace(
            self,
            key_segments_BS=self.memory.segments_BS,
            causal=False,
            offset=0,
            bias_HR=None,
            keys_B=fold_in(self.keys_B, 4),
        )

    def dropout(self, x: Array, rate: float, site: int) -> Array:
        """Each `site` in a layer draws its own bits."""
        return dropout(x, rate, fold_in(self.keys_B, site), self.dropout_bits)

    def pick(self, pattern: Sequence[float]) -> Array:
        """This layer's entry in a pattern that repeats over the layers."""
        return jnp.asarray(pattern)[self.layer % len(pattern) if len(pattern) > 1 else 0]

    def distances(self, queries: int, keys: int) -> Array:
        """`[L, S]`: how far each key lies behind each query."""
        return (self.offset + jnp.arange(queries))[:, None] - jnp.arange(keys)

    def bias(self, queries: int, keys: int) -> Array:
        """`[H, L, S]`. It is the same along each diagonal, so only the diagonals are looked up."""
        assert self.bias_HR is not None
        farthest = self.bias_HR.shape[1] // 2
        distances = self.offset + queries - 1 - jnp.arange(queries + keys - 1)
        return toeplitz(self.bias_HR[:, farthest + jnp.clip(distances, -farthest, farthest)], queries)

    def visible(self, window: int, queries: int, keys: int) -> Array:
        """`[B or 1, L, S]`: which keys each query sees."""
        distance = self.distances(queries, keys)[None]
        mask = distance >= 0 if self.causal else jnp.ones_like(distance, bool)
        if window:
            mask &= jnp.abs(distance) < window
        if self.key_segments_BS is not None:
            mask &= self.key_segments_BS[:, None] == (1 if self.segments_BL is None else self.segments_BL[..., None])
        return mask


def self_attention_context(
    positions_BL: Array, segments_BS: Array | None, causal: bool, offset: int | Array = 0
) -> AttentionContext:
    """While decoding, `segments_BS` spans the cache, and the queries are those from `offset` on."""
    L = positions_BL.shape[1]
    own = None if segments_BS is None else jax.lax.dynamic_slice_in_dim(segments_BS, offset, L, axis=1)
    return AttentionContext(positions_BL, own, segments_BS, causal, offset=offset)
