"""A gated short convolution in place of attention, as in LFM2 (Liquid AI 2025). Here it takes every other layer.

bertgpt train --config modern_gpt --workdir runs/convolution --config.model.attention.layers=1,0 \\
    --config.model.attention.name=examples/short_convolution.py:ShortConvolution
"""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

import bertgpt


class ShortConvolution(nn.Module):
    arch: bertgpt.Arch
    size: int = 3  # How many tokens the convolution spans.

    has_cache = True  # Tokens meet only in `look_back`, which keeps the last few.

    @nn.compact
    def __call__(self, x_BLD: Array, context: bertgpt.Context) -> Array:
        D = self.arch.width
        input_gate_BLD = bertgpt.Dense(self.arch, D, name="input_gate")(x_BLD)
        output_gate_BLD = bertgpt.Dense(self.arch, D, name="output_gate")(x_BLD)
        values_BLD = bertgpt.Dense(self.arch, D, name="value")(x_BLD)

        # One filter for each channel. It is no matrix, so Muon, LoRA and weight decay should leave it alone.
        init = bertgpt.with_role(nn.initializers.normal(self.size**-0.5), "vectors")
        filters_ND = self.param("filters", init, (self.size, D))
        recent_BLND = bertgpt.look_back(input_gate_BLD * values_BLD, self.size, context)
        mixed_BLD = jnp.sum(recent_BLND * filters_ND, axis=2).astype(x_BLD.dtype)
        return bertgpt.Dense(self.arch, D, residual=True, name="out")(output_gate_BLD * mixed_BLD)
