"""What a layer needs to know besides its input."""

from collections.abc import Sequence
from typing import NamedTuple

import flax.struct
import jax.numpy as jnp
from jax import Array

from bertgpt.model.layers import fold_in


@flax.struct.dataclass
class View:
    positions_BL: Array
    segments_BL: Array | None
    """Of the keys: while decoding, it spans the cache."""
    causal: bool = flax.struct.field(pytree_node=False)
    keys_B: Array | None = None
    """For dropout, which None turns off."""
    layer: int | Array = 0
    """A Python int when layers are unrolled, and traced when they are scanned."""
    offset: int | Array = 0
    """While decoding, the cache slot of the first query."""

    def at(self, layer: int | Array) -> "View":
        return self.replace(layer=layer, keys_B=fold_in(self.keys_B, layer))  # type: ignore[attr-defined]

    def pick(self, pattern: Sequence[float]) -> Array:
        """This layer's entry in a pattern that repeats over the layers."""
        return jnp.asarray(pattern)[self.layer % len(pattern) if len(pattern) > 1 else 0]


class Cache(NamedTuple):
    """One layer's past keys and values, each `[B, kv_heads, slots, K]`."""

    keys: Array
    values: Array
