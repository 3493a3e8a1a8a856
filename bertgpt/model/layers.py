"""Projection and norm. Parameters are float32 and name their logical axes."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from bertgpt.model import partition
from bertgpt.model.arch import Filled
from bertgpt.model.matmul import as_rows, matmul, project
from bertgpt.model.partition import Gathered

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


def look_up(table_ND: Array, ids_BL: Array, rows: str = "table") -> Array:
    """`rows` is the logical axis of the table's rows. The table travels, so that the far larger result need not."""
    if partition.shards("batch", "length") > 1 and partition.mesh_axes("embed"):
        is_even = len(table_ND) % partition.shards(rows) == 0
        table_ND = partition.constrain(table_ND, rows if is_even else None, None)
    return partition.constrain(table_ND[partition.constrain(ids_BL, "batch", "length")], "batch", "length", "stream")


class Dense(nn.Module):
    arch: Filled
    features: int
    axes: tuple[str, str]
    residual: bool = False  # Whether it writes to the residual stream.
    bias: bool | None = None
    gain: float = 1.0  # On the size of the first weights.

    @nn.compact
    def __call__(self, x: Array | Gathered) -> Array:
        arch = self.arch
        fan_in = (x.x_TBLD if isinstance(x, Gathered) else x).shape[-1]
        std = self.gain * (fan_in**-0.5 if arch.init_std is None else arch.init_std)
        if self.residual:
            std *= {"same": 1, "scaled": (2 * arch.layers) ** -0.5, "zero": 0}[arch.residual_init]
        kernel = normal(self, "kernel", std, **{self.axes[0]: fan_in, self.axes[1]: self.features})
        y = _by_shards(x.x_TBLD, kernel) if isinstance(x, Gathered) else project(x, kernel)
        if self.residual:
            y = partition.scatter(y)
        if arch.bias if self.bias is None else self.bias:
            # Added in float32, so that its gradient is summed in float32.
            bias = vector(self, "bias", 0.0, self.features, self.axes[1].replace("embed", "stream"))
            y = (as_rows(y) + bias).astype(y.dtype).reshape(y.shape)
        return checkpoint_name(y, str(self.name))


def _by_shards(x_TBLD: Array, kernel_DN: Array) -> Array:
    """Each device multiplies its own copy of the input by its own columns."""
    T, B, L, D = x_TBLD.shape
    if kernel_DN.shape[1] % T:
        return project(x_TBLD[0], kernel_DN)
    y_BLTN = matmul("tbld,dtn->bltn", x_TBLD, kernel_DN.reshape(D, T, -1))
    return partition.constrain(y_BLTN, "batch", "length", "stream").reshape(B, L, -1)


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
