"""The one Transformer block that every family is built from."""

import flax.errors
import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from bertgpt.model import dropout, partition
from bertgpt.model.arch import Filled, Part
from bertgpt.model.attention import Attention, CrossAttention
from bertgpt.model.context import AttentionContext
from bertgpt.model.layers import Norm
from bertgpt.model.mlp import Mlp
from bertgpt.model.shortcuts import TokenShift
from bertgpt.utils.errors import UserError, require


class Block(nn.Module):
    """Self-attention, cross-attention if there is an encoder to read, then an MLP."""

    arch: Filled
    has_cache = True
    scales_branches = True  # By `context.branch_scale`. For any other block, the stack scales its whole change.

    @nn.compact
    def __call__(self, x_BLD: Array, context: AttentionContext) -> Array:
        x_BLD = self.residual("self", x_BLD, context)
        if context.memory is not None:
            x_BLD = self.residual("cross", x_BLD, context)
        return self.residual("mlp", x_BLD, context)

    def residual(self, name: str, x_BLD: Array, context: AttentionContext) -> Array:
        """Pre-norm is `x + sublayer(norm(x))`, and post-norm is `norm(x + sublayer(x))`."""
        arch = self.arch
        norm = Norm(arch, name=f"{name}_norm")

        input_BLD = x_BLD
        if arch.norm_position == "pre":
            input_BLD = norm(x_BLD)
            if arch.embedding_norm and name == "self":
                # As in ModernBERT: the embedding norm has already normalised the first layer's input.
                input_BLD = jnp.where(context.layer == 0, x_BLD, input_BLD)

        x_BLD += self.sublayer(name, input_BLD, context)
        if arch.norm_position == "post":
            x_BLD = norm(x_BLD)
        return partition.constrain(x_BLD, "batch", "length", "stream")

    def sublayer(self, name: str, x_BLD: Array, context: AttentionContext) -> Array:
        """Runs the config's self-attention ("self"), cross-attention ("cross") or MLP ("mlp"), then dropout."""
        arch = self.arch
        part, standard, dropout_site = {
            "self": (arch.attention, Attention, dropout.SELF_ATTENTION_OUTPUT),
            "cross": (Part(), CrossAttention, dropout.CROSS_ATTENTION_OUTPUT),
            "mlp": (arch.mlp, Mlp, dropout.MLP_OUTPUT),
        }[name]
        x_BLD = partition.constrain(x_BLD, "batch", "length", "stream")
        if arch.token_shift and name != "cross":
            x_BLD = TokenShift(arch.token_shift, name=f"{name}_shift")(x_BLD, context)
        output_BLD = call(part.build(standard, arch, name), x_BLD, context)
        if context.branch_scale != 1:
            output_BLD *= context.branch_scale
        return context.dropout(output_BLD, arch.dropout, dropout_site)


def call(layer: nn.Module, x_BLD: Array, context: AttentionContext) -> Array:
    """Calls a layer, which may be a user's. Plain Flax answers bfloat16 with float32, so the result is cast."""
    try:
        output_BLD = layer(x_BLD, context)
    except flax.errors.InvalidRngError:  # Such draws would depend on the mesh and on accumulation.
        raise UserError(f"{type(layer).__name__} draws from an RNG stream: use context.dropout(x, rate)") from None
    shape = getattr(output_BLD, "shape", type(output_BLD).__name__)
    require(
        shape == x_BLD.shape,
        f"{type(layer).__name__} must return one array of its input's shape, {x_BLD.shape}, not {shape}",
    )
    return output_BLD.astype(x_BLD.dtype)
