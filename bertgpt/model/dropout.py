"""Dropout. Each row draws from its own key, so the result does not depend on which rows share a batch or a device."""

import math

import jax
import jax.numpy as jnp
from jax import Array


def fold_in(keys_B: Array | None, number: int | Array) -> Array | None:
    return None if keys_B is None else jax.vmap(jax.random.fold_in, (0, None))(keys_B, number)


def dropout(x: Array, rate: float, keys_B: Array | None, bits: str = "threefry") -> Array:
    """With no keys, it is off."""
    if keys_B is None or not rate:
        return x
    draws = {"threefry": _threefry, "hash": _hash}[bits](keys_B, x.shape)
    keep = draws >= jnp.asarray(int(rate * 2**16), draws.dtype)
    return jnp.where(keep, x / (1 - rate), 0)


def _threefry(keys_B: Array, shape: tuple[int, ...]) -> Array:
    """Two 16-bit draws from each random word halve the cost."""
    size = math.prod(shape[1:])
    words = jax.vmap(lambda key: jax.random.bits(key, (-(-size // 2),), jnp.uint32))(keys_B)
    return jax.lax.bitcast_convert_type(words, jnp.uint16).reshape(len(keys_B), -1)[:, :size].reshape(shape)


def _hash(keys_B: Array, shape: tuple[int, ...]) -> Array:
    """16 bits from a hash of each element's index in its row: two rounds of multiplying, where threefry has twenty.

    It is elementwise, so it fuses with its neighbours, and a device computes only its own part.
    """
    index = jnp.uint32(0)
    for axis in range(1, len(shape)):
        index = index * shape[axis] + jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
    first_word, second_word = jax.random.key_data(keys_B).T.reshape(2, -1, *[1] * (len(shape) - 1))
    # The shifts and multipliers are those of MurmurHash3's finaliser.
    x = index + first_word
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B) + second_word
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x >> 16
