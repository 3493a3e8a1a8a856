"""Lion (Chen et al. 2023), written from scratch: each step is the sign of a blend of momentum and gradient.

bertgpt train --config modern_gpt --workdir runs/lion --config.optim.name=examples/lion.py:lion --config.optim.lr=1e-3
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax


def lion(learning_rate: float, b1: float = 0.9, b2: float = 0.99, dtype: str = "bfloat16") -> Any:
    """`dtype` is the momentum's. The train step adds clipping, weight decay and the groups' rates."""

    def init(params: Any) -> Any:
        return jax.tree.map(lambda param: jnp.zeros_like(param, dtype), params)

    def update(grads: Any, momentum: Any, params: Any) -> tuple[Any, Any]:
        momentum = optax.tree.cast(momentum, jnp.float32)
        updates = jax.tree.map(lambda g, m: -learning_rate * jnp.sign(b1 * m + (1 - b1) * g), grads, momentum)
        momentum = jax.tree.map(lambda g, m: (b2 * m + (1 - b2) * g).astype(dtype), grads, momentum)
        return updates, momentum

    return optax.GradientTransformation(init, update)
