"""Matrix products, in the form that the device is fast at."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

# Before this, XLA's CPU kernels for bfloat16 took neither a transposed left operand nor a single row.
_PICKY = jax.__version_info__ < (0, 12)


def matmul(spec: str, a: Array, b: Array, dtype: Any = None) -> Array:
    """An einsum in `a`'s precision. On a lone CPU it must be of two matrices, or of two like stacks of them."""
    dtype = dtype or a.dtype
    if a.dtype == jnp.bfloat16 and on_lone_cpu():
        return _in_bfloat16(spec, dtype, a, b)
    b = b.astype(a.dtype)
    if a.dtype == jnp.bfloat16 and on_cpu():  # Its bfloat16 kernels take few layouts. The values are the same.
        return jnp.einsum(spec, a.astype(jnp.float32), b.astype(jnp.float32)).astype(dtype)
    if (
        not _PICKY and a.shape[:-1] == (1,) and on_lone_cpu()
    ):  # As in decoding, which is otherwise several times slower.
        return jax.lax.optimization_barrier(jnp.einsum(spec, jax.lax.optimization_barrier(a), b))
    precision = "highest" if a.dtype == jnp.float32 else None  # Or accelerators would round the operands.
    return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=dtype)


def matmul_precision(dtype: str) -> Any:
    """A context. Splash's products name no precision, so a TPU would otherwise round float32 operands to bfloat16."""
    return jax.default_matmul_precision("highest" if dtype == "float32" else None)


def project(x: Array, matrix: Array, dtype: Any = None, transposed: bool = False) -> Array:
    """`x @ matrix`, for an `x` with any leading axes."""
    rows = as_rows(x)
    leading = "abct"[1 - rows.ndim :] if rows.ndim > 1 else ""
    y = matmul(f"{leading}i,{'oi' if transposed else 'io'}->{leading}o", rows, matrix, dtype)
    return y.reshape(*x.shape[:-1], -1)


def as_rows(x: Array) -> Array:
    """One row for each token on a lone CPU, whose products are much faster on two dimensions than on three.

    Elsewhere the axes stay apart, since a mesh may split each of them.
    """
    return x.reshape(-1, x.shape[-1]) if on_lone_cpu() else x


def on_cpu() -> bool:
    """Whether what is being traced will run on one."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return (device.device_kind if device else jax.default_backend()) == "cpu"


def on_lone_cpu() -> bool:
    """A mesh of CPU devices gets the shapes that accelerators get, so that it is partitioned as they are."""
    return on_cpu() and jax.sharding.get_abstract_mesh().size <= 1


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _in_bfloat16(spec: str, dtype: Any, a: Array, b: Array) -> Array:
    """A CPU is fast only from two bfloat16 operands to float32, and JAX's own gradient of that has a float32 one."""
    left, right, out = spec.replace("->", ",").split(",")
    return _multiply(left, right, out, a, b.astype(a.dtype)).astype(dtype)


def _backward(spec: str, dtype: Any, operands: tuple[Array, Array], d_out: Array) -> tuple[Array, Array]:
    (left, right, out), (a, b) = spec.replace("->", ",").split(","), operands
    d_out = d_out.astype(a.dtype)
    d_a = _multiply(out, right, left, d_out, b.astype(a.dtype))
    d_b = _multiply(left, out, right, a, d_out) if right[-2] in left else _multiply(out, left, right, d_out, a)
    return d_a.astype(a.dtype), d_b.astype(b.dtype)


_in_bfloat16.defvjp(lambda spec, dtype, a, b: (_in_bfloat16(spec, dtype, a, b), (a, b)), _backward)


def _multiply(left: str, right: str, out: str, a: Array, b: Array) -> Array:
    # The barriers keep XLA from undoing these two.
    if _PICKY and left[-1] in out:
        a, left = jax.lax.optimization_barrier(a.mT), left[:-2] + left[-1] + left[-2]
    if _PICKY and a.ndim == 2 and len(a) == 1:
        return _multiply(left, right, out, jax.lax.optimization_barrier(a.repeat(2, 0)), b)[:1]
    return jnp.einsum(f"{left},{right}->{out}", a, b, preferred_element_type=jnp.float32)
