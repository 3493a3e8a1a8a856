"""Projection, norm and dropout. Parameters are float32 and name their logical axes."""

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from bertgpt.model.arch import Filled
from bertgpt.model.products import product

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    # Written with erf, which is cheaper than the erfc that jax.nn.gelu uses.
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5)),
    "gelu_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
}


def normal(module: nn.Module, name: str, std: float, **axes: int) -> Any:
    """A random parameter whose shape is given by logical axis: `embed=768, mlp=3072`."""
    init = nn.initializers.normal(std) if std else nn.initializers.zeros
    return module.param(name, nn.with_logical_partitioning(init, tuple(axes)), tuple(axes.values()))


def vector(module: nn.Module, name: str, value: float, size: int, axis: str = "hidden") -> Any:
    """A bias or a scale. These are small, so they are split only where the activations that they meet are."""
    return module.param(name, nn.with_logical_partitioning(nn.initializers.constant(value), (axis,)), (size,))


class Dense(nn.Module):
    arch: Filled
    features: int
    axes: tuple[str, str]
    residual: bool = False  # Whether it writes to the residual stream.
    bias: bool | None = None
    gain: float = 1.0  # On the size of the first weights.

    @nn.compact
    def __call__(self, x: Array) -> Array:
        arch, fan_in = self.arch, x.shape[-1]
        std = self.gain * (fan_in**-0.5 if arch.init_std is None else arch.init_std)
        if self.residual:
            std *= {"same": 1, "scaled": (2 * arch.layers) ** -0.5, "zero": 0}[arch.residual_init]
        kernel = normal(self, "kernel", std, **{self.axes[0]: fan_in, self.axes[1]: self.features})
        # XLA's CPU products are much faster on two dimensions than on three.
        y = product("ti,io->to", x.reshape(-1, fan_in), kernel)
        if arch.bias if self.bias is None else self.bias:
            # Added in float32, so that its gradient is summed in float32.
            y = (y + vector(self, "bias", 0.0, self.features, self.axes[1].replace("embed", "stream"))).astype(x.dtype)
        return y.reshape(*x.shape[:-1], self.features)


class Norm(nn.Module):
    """LayerNorm or RMSNorm over the last axis, in float32."""

    arch: Filled
    axis: str = "stream"

    @nn.compact
    def __call__(self, x: Array) -> Array:
        y = x.astype(jnp.float32)
        if self.arch.norm == "layer":
            y -= y.mean(-1, keepdims=True)
        y *= jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.arch.norm_eps)
        y *= vector(self, "scale", 1.0, x.shape[-1], self.axis)
        if self.arch.norm == "layer" and self.arch.bias:
            y += vector(self, "bias", 0.0, x.shape[-1], self.axis)
        return y.astype(x.dtype)


def fold_in(keys_B: Array | None, number: int | Array) -> Any:
    return None if keys_B is None else jax.vmap(jax.random.fold_in, (0, None))(keys_B, number)


def dropout(x: Array, rate: float, keys_B: Array | None) -> Array:
    """Each row draws from its own key, so the result does not depend on which rows share a batch."""
    if keys_B is None or not rate:
        return x
    # Two 16-bit draws from each random word halve the cost of threefry.
    size = math.prod(x.shape[1:])
    words = jax.vmap(lambda key: jax.random.bits(key, (-(-size // 2),), jnp.uint32))(keys_B)
    draws = jax.lax.bitcast_convert_type(words, jnp.uint16).reshape(len(x), -1)[:, :size]
    keep = draws.reshape(x.shape) >= jnp.uint16(rate * 2**16)
    return jnp.where(keep, x / (1 - rate), 0)
