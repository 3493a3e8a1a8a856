"""The parallel block of GPT-J and PaLM: attention and the MLP read one normalised input, side by side.

bertgpt train --config modern_gpt --workdir runs/parallel --config.model.block.name=examples/parallel_block.py:Parallel
"""

import flax.linen as nn
from jax import Array

import bertgpt


class Parallel(bertgpt.Block):
    has_cache = True  # It mixes no tokens itself, so it decodes as its sublayers do.

    @nn.compact
    def __call__(self, x_BLD: Array, context: bertgpt.Context) -> Array:
        is_pre_norm = self.arch.norm_position == "pre"
        norm = bertgpt.Norm(self.arch, name="norm")
        input_BLD = norm(x_BLD) if is_pre_norm else x_BLD

        x_BLD += self.sublayer("self", input_BLD, context) + self.sublayer("mlp", input_BLD, context)
        if context.memory is not None:  # The decoder of an encoder-decoder.
            x_BLD += self.sublayer("cross", input_BLD, context)
        return x_BLD if is_pre_norm else norm(x_BLD)
