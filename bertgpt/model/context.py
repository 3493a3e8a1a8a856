"""What a layer needs to know besides its input: positions, the attention mask, dropout keys, the encoder's output."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
from jax import Array

from bertgpt.batch import Tokens
from bertgpt.model import dropout
from bertgpt.model.arch import Compute, Filled
from bertgpt.model.positions import apply_rope, toeplitz


class Memory(NamedTuple):
    """The encoder's output, which the decoder's cross-attention reads."""

    x_BSD: Any
    """As `partition.gather` returns it. None while decoding, once its keys and values are in the KV cache."""
    segments_BS: Array | None


@flax.struct.dataclass
class AttentionContext:
    """The `context` that every layer is called with.

    L counts queries and S counts keys. They differ while decoding, and in cross-attention.
    """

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
    arch: Filled = flax.struct.field(pytree_node=False, default=None)
    """With the parts of this layer."""
    compute: Compute = flax.struct.field(pytree_node=False, default=Compute())
    block: Any = flax.struct.field(pytree_node=False, default=None)
    """The layer's Flax module. It holds what `attend` and `look_back` cache and report."""
    uses: collections.Counter[str] = flax.struct.field(pytree_node=False, default_factory=collections.Counter)
    value_embeddings_BLV: Array | None = None
    """With `model.value_embeddings`, what `attend` adds to the values of all the heads."""
    prefix_BS: Array | None = None
    """True for the keys that a causal mask does not hide, as in a prefix LM."""

    @property
    def positions(self) -> Array:
        """`[B, L]`: each token's position in its document."""
        return self.positions_BL

    @property
    def segments(self) -> Array:
        """`[B, L]`: which of its row's documents each token belongs to. 0 is padding."""
        return jnp.ones_like(self.positions_BL) if self.segments_BL is None else self.segments_BL

    @property
    def mask(self) -> Array:
        """`[B or 1, L, S]`: true where a query may attend to a key in this layer."""
        queries = self.positions_BL.shape[1]
        keys = queries if self.key_segments_BS is None else self.key_segments_BS.shape[1]
        windows, index = self.distinct_windows()
        return jnp.stack([self.visible(window, queries, keys) for window in windows])[index]

    def distinct_windows(self) -> tuple[list[int], int | Array]:
        """Each size in `model.windows` once, and which of them is this layer's. That is traced in a scanned layer."""
        windows = sorted(set(self.arch.windows))
        index_by_place = [windows.index(window) for window in self.arch.windows]
        place = self.layer % len(index_by_place)
        return windows, index_by_place[place] if isinstance(place, int) else jnp.array(index_by_place)[place]

    @property
    def branch_scale(self) -> float:
        """What a `Block` multiplies each residual branch by, under the transfer rules."""
        return self.arch.branch_scale if getattr(self.block, "scales_branches", False) else 1.0

    @property
    def training(self) -> bool:
        return self.dropout_keys_B is not None

    @property
    def decoding(self) -> bool:
        """Whether the input is only the newest tokens, with the earlier ones in the cache."""
        return self.collects("cache")

    def collects(self, collection: str) -> bool:
        """Whether the caller of the model has asked for this Flax collection."""
        return self.block.is_mutable_collection(collection) and not self.block.is_initializing()

    def next_use(self, what: str) -> int:
        """0, then 1, and so on, to tell apart several uses of one thing in a layer."""
        self.uses[what] += 1
        return self.uses[what] - 1

    def for_layer(self, layer: int | Array, arch: Filled, block: Any) -> "AttentionContext":
        keys_B = dropout.fold_in(self.dropout_keys_B, layer)
        uses = collections.Counter[str]()
        return dataclasses.replace(self, layer=layer, arch=arch, block=block, dropout_keys_B=keys_B, uses=uses)

    def for_cross_attention(self) -> "AttentionContext":
        """Each of the decoder's segments attends to the whole of the encoder's segment with the same id."""
        assert self.memory is not None
        return dataclasses.replace(
            self,
            key_segments_BS=self.memory.segments_BS,
            causal=False,
            prefix_BS=None,
            offset=0,
            bias_HR=None,
            dropout_keys_B=dropout.fold_in(self.dropout_keys_B, dropout.CROSS_ATTENTION),
        )

    def dropout(self, x: Array, rate: float, site: int | None = None) -> Array:
        """Dropout, while training. The rows must be `x`'s first axis. Each call with no `site` draws its own mask."""
        if site is None:
            site = dropout.FIRST_OWN_SITE + self.next_use("dropout")
        keys_B = dropout.fold_in(self.dropout_keys_B, site)
        return dropout.dropout(x, rate, keys_B, self.compute.dropout_bits)

    def rope(self, x_BLHK: Array) -> Array:
        """Applies RoPE to queries or keys, if `model.positions` is `rotary`."""
        if self.arch.positions != "rotary":
            return x_BLHK
        return apply_rope(x_BLHK, self.positions_BL, self.for_this_layer(self.arch.rotary_bases))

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
        if self.prefix_BS is not None:
            mask |= self.prefix_BS[:, None]
        if window:
            mask &= jnp.abs(distance) < window
        if self.key_segments_BS is not None:
            key_segments = self.key_segments_BS[:, None]
            query_segments = 1 if self.segments_BL is None else self.segments_BL[..., None]
            mask &= key_segments == query_segments
        return mask


Context = AttentionContext  # Its public name.


def self_attention_context(
    positions_BL: Array, segments_BS: Array | None, causal: bool, offset: int | Array = 0
) -> AttentionContext:
    """While decoding, `segments_BS` spans the whole KV cache, and the queries are the L slots from `offset` on."""
    L = positions_BL.shape[1]
    segments_BL = None
    if segments_BS is not None:
        segments_BL = jax.lax.dynamic_slice_in_dim(segments_BS, offset, L, axis=1)
    return AttentionContext(positions_BL, segments_BL, segments_BS, causal, offset=offset)


def read_both_ways(tokens: Tokens, arch: Filled) -> Tokens:
    """Makes each text one prefix, if the model is a decoder that can attend ahead."""
    return tokens if arch.bidirectional == "never" else tokens.with_prefix(tokens.segments > 0)
