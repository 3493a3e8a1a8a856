"""Matmuls, each in the form that its device is fast at. All the special cases are for CPUs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

# Before JAX 0.12, XLA's CPU kernels for bfloat16 took neither a transposed left operand nor a single row.
_OLD_CPU_KERNELS = jax.__version_info__ < (0, 12)


def matmul(spec: str, a: Array, b: Array, dtype: Any = None) -> Array:
    """An einsum in `a`'s precision, with a result of `dtype`, which defaults to `a`'s.

    On a single CPU device, the operands must be two matrices, or two stacks of matrices with the same leading axes.
    """
    dtype = dtype or a.dtype
    if a.dtype == jnp.bfloat16 and on_single_cpu():
        return _cpu_bfloat16_matmul(spec, dtype, a, b)

    b = b.astype(a.dtype)
    if a.dtype == jnp.bfloat16 and on_cpu():
        # The CPU's bfloat16 kernels take few layouts. Widening the operands gives the same values.
        return jnp.einsum(spec, a.astype(jnp.float32), b.astype(jnp.float32)).astype(dtype)

    is_single_row = a.shape[:-1] == (1,)
    if is_single_row and on_single_cpu() and not _OLD_CPU_KERNELS:
        # Decoding multiplies single rows, and without the barriers it is several times slower.
        a = jax.lax.optimization_barrier(a)
        return jax.lax.optimization_barrier(jnp.einsum(spec, a, b))

    precision = "highest" if a.dtype == jnp.float32 else None  # Accelerators would otherwise round the operands.
    return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=dtype)


def matmul_precision(dtype: str) -> Any:
    """A context manager for matmuls that name no precision, as Splash's do. A TPU would round float32 to bfloat16."""
    return jax.default_matmul_precision("highest" if dtype == "float32" else None)


def project(x: Array, matrix: Array, dtype: Any = None, transposed: bool = False) -> Array:
    """`x @ matrix`, or `x @ matrix.T` if `transposed`, for an `x` with up to four leading axes."""
    rows = as_rows(x)
    letters = "abct"
    leading_axes = letters[len(letters) - (rows.ndim - 1) :]
    matrix_axes = "oi" if transposed else "io"
    y = matmul(f"{leading_axes}i,{matrix_axes}->{leading_axes}o", rows, matrix, dtype)
    return y.reshape(*x.shape[:-1], -1)


def as_rows(x: Array) -> Array:
    """Flattens `x` to one row for each token on a single CPU device, where 2-D matmuls are much faster than 3-D ones.

    Elsewhere the axes stay apart, since a mesh may shard each of them.
    """
    return x.reshape(-1, x.shape[-1]) if on_single_cpu() else x


def platform() -> str:
    """Where what is being traced will run: "cpu", "gpu" or "tpu"."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    if not device:
        return jax.default_backend()
    if device.device_kind == "cpu":
        return "cpu"
    return "tpu" if device.device_kind.startswith("TPU") else "gpu"


def on_cpu() -> bool:
    return platform() == "cpu"


def on_single_cpu() -> bool:
    """False for a mesh of CPU devices, which gets an accelerator's shapes so that it is partitioned like one."""
    return on_cpu() and jax.sharding.get_abstract_mesh().size <= 1


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _cpu_bfloat16_matmul(spec: str, dtype: Any, a: Array, b: Array) -> Array:
    """A CPU is fast only from two bfloat16 operands to float32, and JAX's own gradient has a float32 operand."""
    a_axes, b_axes, out_axes = _parse(spec)
    return _einsum_to_float32(a_axes, b_axes, out_axes, a, b.astype(a.dtype)).astype(dtype)


def _forward(spec: str, dtype: Any, a: Array, b: Array) -> tuple[Array, tuple[Array, Array]]:
    return _cpu_bfloat16_matmul(spec, dtype, a, b), (a, b)


def _backward(spec: str, dtype: Any, operands: tuple[Array, Array], d_out: Array) -> tuple[Array, Array]:
    a_axes, b_axes, out_axes = _parse(spec)
    a, b = operands
    d_out = d_out.astype(a.dtype)
    d_a = _einsum_to_float32(out_axes, b_axes, a_axes, d_out, b.astype(a.dtype))
    # The operand that has b's rows goes on the left, so that the result needs no transpose.
    if b_axes[-2] in a_axes:
        d_b = _einsum_to_float32(a_axes, out_axes, b_axes, a, d_out)
    else:
        d_b = _einsum_to_float32(out_axes, a_axes, b_axes, d_out, a)
    return d_a.astype(a.dtype), d_b.astype(b.dtype)


_cpu_bfloat16_matmul.defvjp(_forward, _backward)


def _parse(spec: str) -> list[str]:
    """The three lists of axes in an einsum's "ab,bc->ac"."""
    return spec.replace("->", ",").split(",")


def _einsum_to_float32(a_axes: str, b_axes: str, out_axes: str, a: Array, b: Array) -> Array:
    # The barriers keep XLA from undoing these two workarounds.
    if _OLD_CPU_KERNELS:
        is_transposed = a_axes[-1] in out_axes
        if is_transposed:
            a = jax.lax.optimization_barrier(a.mT)
            a_axes = a_axes[:-2] + a_axes[-1] + a_axes[-2]
        is_single_row = a.ndim == 2 and len(a) == 1
        if is_single_row:
            two_rows = jax.lax.optimization_barrier(a.repeat(2, 0))
            return _einsum_to_float32(a_axes, b_axes, out_axes, two_rows, b)[:1]
    return jnp.einsum(f"{a_axes},{b_axes}->{out_axes}", a, b, preferred_element_type=jnp.float32)
