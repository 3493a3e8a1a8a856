"""The one block that every family is built from."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from bertgpt.model import partition
from bertgpt.model.arch import Compute, Filled
from bertgpt.model.attention import Attention
from bertgpt.model.context import AttentionContext
from bertgpt.model.layers import ACTIVATIONS, Dense, Norm
from bertgpt.model.matmul import as_rows


class Mlp(nn.Module):
    arch: Filled

    @nn.compact
    def __call__(self, x_BLD: Array, context: AttentionContext) -> Array:
        arch = self.arch
        x = partition.gather(as_rows(x_BLD))
        hidden = Dense(arch, arch.mlp_width, ("embed", "mlp"), name="up")(x)
        if arch.gated:
            hidden *= ACTIVATIONS[arch.activation](Dense(arch, arch.mlp_width, ("embed", "mlp"), name="gate")(x))
        else:
            hidden = ACTIVATIONS[arch.activation](hidden)
        hidden = partition.constrain(hidden, "batch", "length", "mlp")
        return Dense(arch, arch.width, ("mlp", "embed"), residual=True, name="down")(hidden).reshape(x_BLD.shape)


class Block(nn.Module):
    """Self-attention, cross-attention if there is an encoder to read, then an MLP."""

    arch: Filled
    compute: Compute

    @nn.compact
    def __call__(self, x_BLD: Array, context: AttentionContext) -> Array:
        x_BLD = self.residual(Attention(self.arch, self.compute, name="self"), x_BLD, context, site=1)
        if context.memory:
            x_BLD = self.residual(Attention(self.arch, self.compute, cross=True, name="cross"), x_BLD, context, site=3)
        return self.residual(Mlp(self.arch, name="mlp"), x_BLD, context, site=2)

    def residual(self, sublayer: nn.Module, x_BLD: Array, context: AttentionContext, site: int) -> Array:
        """Adds a sublayer's output to the stream, with a norm before the sublayer or after the sum."""
        arch, norm = self.arch, Norm(self.arch, name=f"{sublayer.name}_norm")
        y_BLD = norm(x_BLD) if arch.norm_position == "pre" else x_BLD
        if arch.norm_position == "pre" and arch.embedding_norm and sublayer.name == "self":
            y_BLD = jnp.where(context.layer == 0, x_BLD, y_BLD)
        y_BLD = partition.constrain(y_BLD, "batch", "length", "stream")
        x_BLD += context.dropout(sublayer(y_BLD, context), arch.dropout, site)
        x_BLD = norm(x_BLD) if arch.norm_position == "post" else x_BLD
        return partition.constrain(x_BLD, "batch", "length", "stream")
