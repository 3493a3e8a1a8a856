"""The one Transformer block that every family is built from."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from bertgpt.model import dropout, partition
from bertgpt.model.arch import Compute, Filled
from bertgpt.model.attention import Attention
from bertgpt.model.context import AttentionContext
from bertgpt.model.layers import Norm
from bertgpt.model.mlp import Mlp


class Block(nn.Module):
    """Self-attention, cross-attention if there is an encoder to read, then an MLP."""

    arch: Filled
    compute: Compute

    @nn.compact
    def __call__(self, x_BLD: Array, context: AttentionContext) -> Array:
        self_attention = Attention(self.arch, self.compute, name="self")
        x_BLD = self.residual(self_attention, x_BLD, context, dropout.SELF_ATTENTION_OUTPUT)

        if context.memory is not None:
            cross_attention = Attention(self.arch, self.compute, cross=True, name="cross")
            x_BLD = self.residual(cross_attention, x_BLD, context, dropout.CROSS_ATTENTION_OUTPUT)

        mlp = Mlp(self.arch, name="mlp")
        return self.residual(mlp, x_BLD, context, dropout.MLP_OUTPUT)

    def residual(self, sublayer: nn.Module, x_BLD: Array, context: AttentionContext, dropout_site: int) -> Array:
        """Pre-norm is `x + dropout(sublayer(norm(x)))`, and post-norm is `norm(x + dropout(sublayer(x)))`."""
        arch = self.arch
        norm = Norm(arch, name=f"{sublayer.name}_norm")

        input_BLD = x_BLD
        if arch.norm_position == "pre":
            input_BLD = norm(x_BLD)
            if arch.embedding_norm and sublayer.name == "self":
                # As in ModernBERT: the embedding norm has already normalised the first layer's input.
                input_BLD = jnp.where(context.layer == 0, x_BLD, input_BLD)
        input_BLD = partition.constrain(input_BLD, "batch", "length", "stream")

        output_BLD = sublayer(input_BLD, context)
        x_BLD += context.dropout(output_BLD, arch.dropout, dropout_site)
        if arch.norm_position == "post":
            x_BLD = norm(x_BLD)
        return partition.constrain(x_BLD, "batch", "length", "stream")
