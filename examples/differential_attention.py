"""Differential attention (Ye et al. 2024): the difference of two softmax maps, which cancels their common noise.

bertgpt train --config modern_gpt --workdir runs/differential \\
    --config.model.attention.name=examples/differential_attention.py:DifferentialAttention
"""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

import bertgpt


class DifferentialAttention(nn.Module):
    arch: bertgpt.Arch
    lambda_std: float = 0.1  # The standard deviation of the initial vectors behind lambda.

    has_cache = True  # Tokens meet only in `attend`, which keeps the keys and values.

    @nn.compact
    def __call__(self, x_BLD: Array, context: bertgpt.Context) -> Array:
        B, L, D = x_BLD.shape
        H = self.arch.heads
        K = context.arch.head_size

        q_BLHK = bertgpt.Dense(self.arch, H * K, name="query")(x_BLD).reshape(B, L, H, K)
        k_BLHK = bertgpt.Dense(self.arch, H * K, name="key")(x_BLD).reshape(B, L, H, K)
        if self.arch.qk_norm:
            q_BLHK = nn.RMSNorm(name="query_norm")(q_BLHK)
            k_BLHK = nn.RMSNorm(name="key_norm")(k_BLHK)
        # Each pair of heads shares values of twice the head size.
        values = bertgpt.Dense(self.arch, H * K, name="value")(x_BLD).reshape(B, L, H // 2, 2 * K)
        heads = bertgpt.attend(context.rope(q_BLHK), context.rope(k_BLHK), values.repeat(2, axis=2), context)

        lambda_init = 0.8 - 0.6 * jnp.exp(-0.3 * context.layer)
        init = bertgpt.with_role(nn.initializers.normal(self.lambda_std), "vectors")
        q1, k1, q2, k2 = self.param("lambdas", init, (4, K))
        lambda_ = jnp.exp(q1 @ k1) - jnp.exp(q2 @ k2) + lambda_init
        self.sow("metrics", "lambda", lambda_)

        difference = heads[:, :, 0::2] - lambda_ * heads[:, :, 1::2]
        difference = nn.RMSNorm(name="head_norm")(difference) * (1 - lambda_init)
        joined_heads = difference.reshape(B, L, H * K).astype(x_BLD.dtype)
        return bertgpt.Dense(self.arch, D, residual=True, name="out")(joined_heads)
