"""Dropout. Each row draws from its own key, so the result does not depend on which rows share a batch or a device."""

import math

import jax
import jax.numpy as jnp
from jax import Array

# Dropout sites. A row's key is folded with its layer's index and then with a site, so each site has its own mask.
# The values are part of the run format: with others, a resumed run would draw different masks.
ATTENTION_WEIGHTS = 0
SELF_ATTENTION_OUTPUT = 1
MLP_OUTPUT = 2
CROSS_ATTENTION_OUTPUT = 3
FIRST_OWN_SITE = 2**30  # Those of a user's layer count up from here.
# These are folded in on the way to a site, to tell apart two uses of it.
CROSS_ATTENTION = 4  # Before ATTENTION_WEIGHTS.
FIRST_QUERY_BLOCK = 5  # Plus the position of the block's first query, before ATTENTION_WEIGHTS.
DECODER = 2**31 - 1  # Before the layer's index, which the encoder's layers also use.
GENERATOR = 2**31 - 2  # The same, for ELECTRA's generator.

_DRAW_BITS = 16  # Each element is kept or dropped by a random integer of this size.


def embedding_site(depth: int) -> int:
    """The embeddings are in no layer, so they take the first number that is not a layer's index."""
    return depth


def fold_in(keys_B: Array | None, number: int | Array) -> Array | None:
    """`jax.random.fold_in` for each row's key. None, which turns dropout off, stays None."""
    if keys_B is None:
        return None
    return jax.vmap(jax.random.fold_in, (0, None))(keys_B, number)


def dropout(x: Array, rate: float, keys_B: Array | None, bits: str = "threefry") -> Array:
    """Zeroes a share `rate` of `x`, and scales up the rest. `bits` names the generator. No keys means no dropout."""
    if keys_B is None or not rate:
        return x
    generator = {"threefry": _threefry_draws, "hash": _hash_draws}[bits]
    draws = generator(keys_B, x.shape)
    threshold = jnp.asarray(int(rate * 2**_DRAW_BITS), draws.dtype)
    keep = draws >= threshold
    return jnp.where(keep, x / (1 - rate), 0)


def _threefry_draws(keys_B: Array, shape: tuple[int, ...]) -> Array:
    """Takes two 16-bit draws from each of JAX's 32-bit random words, which halves the cost."""
    draws_per_row = math.prod(shape[1:])
    words_per_row = math.ceil(draws_per_row / 2)
    words = jax.vmap(lambda key: jax.random.bits(key, (words_per_row,), jnp.uint32))(keys_B)
    draws = jax.lax.bitcast_convert_type(words, jnp.uint16).reshape(len(keys_B), -1)
    return draws[:, :draws_per_row].reshape(shape)


def _hash_draws(keys_B: Array, shape: tuple[int, ...]) -> Array:
    """16 bits from a hash of each element's index in its row: two rounds of multiplying, where threefry has twenty.

    The hash is elementwise, so it fuses with its neighbours, and a device computes only its own shard.
    """
    index = jnp.uint32(0)
    for axis in range(1, len(shape)):
        index = index * shape[axis] + jax.lax.broadcasted_iota(jnp.uint32, shape, axis)

    one_per_row = (len(keys_B),) + (1,) * (len(shape) - 1)
    first_word, second_word = jax.random.key_data(keys_B).T.reshape(2, *one_per_row)

    # The shifts and multipliers are those of MurmurHash3's finaliser.
    x = index + first_word
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B) + second_word
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x >> (32 - _DRAW_BITS)
