"""The basic layers: activations, embedding lookup, the linear projection and the norm.

Parameters are float32, and name their logical axes so that they can be sharded.
"""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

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


def normal_param(module: nn.Module, name: str, std: float, **axes: int) -> Any:
    """A parameter that starts as Gaussian noise. Its shape is given by logical axis: `embed=768, mlp=3072`."""
    init = nn.initializers.normal(std) if std else nn.initializers.zeros
    shape = tuple(axes.values())
    return module.param(name, nn.with_logical_partitioning(init, tuple(axes)), shape)


def vector_param(module: nn.Module, name: str, value: float, size: int, axis: str = "hidden") -> Any:
    """A bias or a scale that starts at `value`. It is small, so it is sharded only as the activations it meets are."""
    init = nn.initializers.constant(value)
    return module.param(name, nn.with_logical_partitioning(init, (axis,)), (size,))


def embedding_lookup(table_ND: Array, ids_BL: Array, row_axis: str = "table") -> Array:
    """`table[ids]`, where `row_axis` is the logical axis of the table's rows."""
    ids_BL = partition.constrain(ids_BL, "batch", "length")
    row_shards = partition.shards(row_axis)
    if row_shards > 1 and len(table_ND) % row_shards == 0:
        x_BLD = _vocab_parallel_lookup(table_ND, ids_BL, row_axis)
    elif partition.shards("batch", "length") > 1:
        # The devices gather the table, so that they need not exchange the far larger result.
        x_BLD = partition.constrain(table_ND, None, None)[ids_BL]
    else:
        x_BLD = table_ND[ids_BL]
    return partition.constrain(x_BLD, "batch", "length", "stream")


def _vocab_parallel_lookup(table_ND: Array, ids_BL: Array, row_axis: str) -> Array:
    """Each device looks up the ids that fall in its own rows of the table, and the results are summed.

    The partitioner could derive this, but JAX 0.10's returns wrong rows when the ids are split along two other axes.
    """
    row_axes = partition.mesh_axes(row_axis)
    by_token = partition.spec(ids_BL.shape, "batch", "length")

    @jax.shard_map(in_specs=(PartitionSpec(row_axes), by_token), out_specs=by_token)
    def on_one_device(rows_ND: Array, ids_BL: Array) -> Array:
        local_ids_BL = ids_BL - jax.lax.axis_index(row_axes) * len(rows_ND)
        x_BLD = rows_ND.at[local_ids_BL].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return jax.lax.psum(x_BLD, row_axes)

    return on_one_device(table_ND, ids_BL)


class Dense(nn.Module):
    """A linear projection, `x @ kernel + bias`."""

    arch: Filled
    features: int
    axes: tuple[str, str] | None = None
    """The logical axes of the kernel's input and output. With None, `mesh.tensor` does not split it."""
    residual: bool = False  # Whether it writes to the residual stream.
    bias: bool | None = None  # None follows `arch.bias`.
    init_gain: float = 1.0  # Multiplies the standard deviation of the initial kernel.

    @nn.compact
    def __call__(self, x: Array | Gathered) -> Array:
        default_axes = ("hidden", "embed") if self.residual else ("embed", "hidden")
        input_axis, output_axis = self.axes or default_axes
        fan_in = x.x_TBLD.shape[-1] if isinstance(x, Gathered) else x.shape[-1]
        shape = {input_axis: fan_in, output_axis: self.features}
        kernel = normal_param(self, "kernel", init_std(self.arch, fan_in, self.residual, self.init_gain), **shape)

        y = _project_gathered(x.x_TBLD, kernel) if isinstance(x, Gathered) else project(x, kernel)
        if self.residual:
            y = partition.scatter(y)

        has_bias = self.arch.bias if self.bias is None else self.bias
        if has_bias:
            bias_axis = "stream" if output_axis == "embed" else output_axis
            bias = vector_param(self, "bias", 0.0, self.features, bias_axis)
            # Added in float32, so that its gradient is summed in float32.
            y = (as_rows(y) + bias).astype(y.dtype).reshape(y.shape)
        return checkpoint_name(y, str(self.name))  # Remat policies choose what to keep by this name.


def init_std(arch: Filled, fan_in: int, residual: bool = False, gain: float = 1.0) -> float:
    """The standard deviation of a new matrix. `residual` is whether it writes to the residual stream."""
    std = fan_in**-0.5 if arch.init_std is None else arch.init_std
    std *= gain
    if residual:
        base_layers = arch.layers * arch.branch_scale
        factors = {"same": 1, "scaled": (2 * base_layers) ** -0.5, "zero": 0}
        std *= factors[arch.residual_init]
    return std


def _project_gathered(x_TBLD: Array, kernel_DN: Array) -> Array:
    """Tensor parallelism: each of the T devices multiplies its copy of the input by its columns of the kernel."""
    T, B, L, D = x_TBLD.shape
    columns_split_evenly = kernel_DN.shape[1] % T == 0
    if not columns_split_evenly:
        return project(x_TBLD[0], kernel_DN)
    y_BLTN = matmul("tbld,dtn->bltn", x_TBLD, kernel_DN.reshape(D, T, -1))
    return partition.constrain(y_BLTN, "batch", "length", "stream").reshape(B, L, -1)


class Norm(nn.Module):
    """LayerNorm or RMSNorm over the last axis, computed in float32."""

    arch: Filled
    axis: str = "stream"  # The logical name of that axis: "hidden", unless it is the residual stream's.

    @nn.compact
    def __call__(self, x: Array) -> Array:
        is_layer_norm = self.arch.norm == "layer"
        size = x.shape[-1]

        y = x.astype(jnp.float32)
        if is_layer_norm:
            y -= y.mean(-1, keepdims=True)
        mean_square = jnp.square(y).mean(-1, keepdims=True)
        y *= jax.lax.rsqrt(mean_square + self.arch.norm_eps)
        y *= vector_param(self, "scale", 1.0, size, self.axis)
        if is_layer_norm and self.arch.bias:
            y += vector_param(self, "bias", 0.0, size, self.axis)
        return y.astype(x.dtype)
