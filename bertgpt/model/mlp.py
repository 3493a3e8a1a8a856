"""The MLP (feed-forward) sublayer."""

import flax.linen as nn
from jax import Array

from bertgpt.model import partition
from bertgpt.model.arch import Filled
from bertgpt.model.context import AttentionContext
from bertgpt.model.layers import ACTIVATIONS, Dense
from bertgpt.model.matmul import as_rows


class Mlp(nn.Module):
    """`down(activation(up(x)))`, or if gated, as in SwiGLU and GeGLU, `down(up(x) * activation(gate(x)))`."""

    arch: Filled
    has_cache = True

    @nn.compact
    def __call__(self, x_BLD: Array, context: AttentionContext) -> Array:
        arch = self.arch
        activation = ACTIVATIONS[arch.activation]

        x = partition.gather(as_rows(x_BLD))
        hidden = Dense(arch, arch.mlp_width, ("embed", "mlp"), name="up")(x)
        if arch.gated:
            gate = Dense(arch, arch.mlp_width, ("embed", "mlp"), name="gate")(x)
            hidden *= activation(gate)
        else:
            hidden = activation(hidden)
        hidden = partition.constrain(hidden, "batch", "length", "mlp")
        out = Dense(arch, arch.width, ("mlp", "embed"), residual=True, name="down")(hidden)
        return out.reshape(x_BLD.shape)
