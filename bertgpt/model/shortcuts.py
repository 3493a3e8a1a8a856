"""Ways for a layer to learn of nearby tokens without attention. Each costs no matmul, and is off by default.

Bigram and value embeddings and the embedding shortcut come from modded-nanogpt and nanochat. The token shift is a
Canon layer (Allen-Zhu 2025).
"""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from bertgpt.model import roles
from bertgpt.model.arch import Filled
from bertgpt.model.context import AttentionContext
from bertgpt.model.kv_cache import look_back
from bertgpt.model.layers import embedding_lookup, normal_param, vector_param
from bertgpt.utils import console

# Odd multipliers that spread pairs of ids over the rows. They are part of the run format.
_HASH_MULTIPLIERS = (2_654_435_761, 2_246_822_519)


def bigram_embeddings(stack: nn.Module, arch: Filled, ids_BL: Array, context: AttentionContext) -> Array:
    """`[B, L, D]`: the row of a table that each token and the one before it hash to."""
    rows = arch.bigram_embeddings * arch.vocab_size
    table_ND = normal_param(stack, "bigrams", 0.0, vocab=rows, embed=arch.width)
    # Counting from 1 tells token 0 from the zero that stands before a document.
    pairs_BL2 = look_back(ids_BL[..., None] + 1, 2, context.for_layer(0, arch, stack))[..., 0]
    products_BL2 = pairs_BL2.astype(jnp.uint32) * jnp.asarray(_HASH_MULTIPLIERS, jnp.uint32)
    hashes_BL = (products_BL2[..., 0] ^ products_BL2[..., 1]) >> 1
    return embedding_lookup(table_ND, hashes_BL.astype(jnp.int32) % rows, "vocab")


def warn_if_unused(context: AttentionContext) -> None:
    """After a layer has run. A user's own gets two of the options only through the parts that apply them."""
    for option, part in {"token_shift": "Block.sublayer", "value_embeddings": "bertgpt.attend"}.items():
        if getattr(context.arch, option) and not context.uses[option]:
            console.say_once(f"warning: model.{option} has no effect in a layer that does not call {part}")


@dataclasses.dataclass(frozen=True)
class Shortcuts:
    """What goes from a stack's input straight to each of its N layers."""

    arch: Filled
    embeddings_BLD: Array
    stream_gains_N: Array | None = None
    embedding_gains_N: Array | None = None
    values_BLV: Array | None = None
    value_gains_N: Array | None = None

    @classmethod
    def of(cls, stack: nn.Module, arch: Filled, depth: int, ids_BL: Array, embeddings_BLD: Array) -> "Shortcuts":
        """Its parameters become the stack's."""
        fields = {}
        if arch.embedding_shortcut:
            fields["stream_gains_N"] = vector_param(stack, "stream_gains", 0.0, depth)
            fields["embedding_gains_N"] = vector_param(stack, "embedding_gains", 0.1, depth)
        if arch.value_embeddings:
            size = arch.kv_heads * arch.head_size
            table_NV = normal_param(stack, "values", arch.embedding_std, vocab=arch.vocab_size, embed=size)
            fields["values_BLV"] = embedding_lookup(table_NV, ids_BL, "vocab").astype(embeddings_BLD.dtype)
            fields["value_gains_N"] = vector_param(stack, "value_gains", 1.0, depth)
        return cls(arch, embeddings_BLD, **fields)

    def mix_into_stream(self, x_BLD: Array, layer: int | Array) -> Array:
        """A layer's input. The change is a residual branch, so the transfer rules scale it as one."""
        if self.stream_gains_N is None or self.embedding_gains_N is None:
            return x_BLD
        branch_BLD = self.stream_gains_N[layer] * x_BLD + self.embedding_gains_N[layer] * self.embeddings_BLD
        return (x_BLD + self.arch.branch_scale * branch_BLD).astype(x_BLD.dtype)

    def value_embeddings(self, layer: int | Array) -> Array | None:
        """What a layer's self-attention adds to its values."""
        if self.values_BLV is None or self.value_gains_N is None:
            return None
        return (self.value_gains_N[layer] * self.values_BLV).astype(self.values_BLV.dtype)


class TokenShift(nn.Module):
    """Adds to each channel a learned share of that channel in the last few tokens: a causal, depthwise convolution."""

    size: int

    @nn.compact
    def __call__(self, x_BLD: Array, context: AttentionContext) -> Array:
        init = nn.with_logical_partitioning(nn.initializers.zeros, ("table", "stream"))
        shares_WD = self.param("shares", roles.with_role(init, "vectors"), (self.size, x_BLD.shape[-1]))
        context.next_use("token_shift")
        window_BLWD = look_back(x_BLD, self.size, context)
        mixed_BLD = sum(window_BLWD[:, :, place] * shares_WD[place] for place in range(self.size))
        return (x_BLD + mixed_BLD).astype(x_BLD.dtype)
