"""Checksums of a checkpoint's arrays, and the forms in which Orbax can store them. An optimizer may keep any dtype."""

from typing import Any

import jax
import jax.numpy as jnp

from bertgpt.devices import sharding


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def storable(tree: Any) -> Any:
    """The tree, real or abstract, with each PRNG key as its integers and each empty array as one zero."""

    def convert(leaf: Any) -> jax.Array:
        return jax.random.key_data(leaf) if _is_key(leaf) else jnp.zeros((), leaf.dtype)

    def one_leaf(leaf: Any) -> Any:
        if leaf.size and not _is_key(leaf):
            return leaf
        replicated = sharding.replicated(leaf.sharding.mesh)
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return jax.eval_shape(convert, leaf).update(sharding=replicated)
        return jax.jit(convert, out_shardings=replicated)(leaf)

    return jax.tree.map(one_leaf, tree)


def from_storable(tree: Any, like: Any) -> Any:
    def one_leaf(stored: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
        if _is_key(like):
            return jax.jit(jax.random.wrap_key_data, out_shardings=like.sharding)(stored)
        return stored if like.size else jnp.zeros(like.shape, like.dtype, device=like.sharding)

    return jax.tree.map(one_leaf, tree, like)


@jax.jit
def checksums_and_soundness(trees: dict[str, Any]) -> tuple[dict[str, jax.Array], jax.Array]:
    """Returns a checksum of each tree, and whether its numbers are sound. Integer sums do not depend on the mesh."""

    def checksum(tree: Any) -> jax.Array:
        return jnp.stack([_bits(leaf).sum(dtype=jnp.uint32) for leaf in jax.tree.leaves(tree)]).sum(dtype=jnp.uint32)

    checksums = {name: checksum(tree) for name, tree in trees.items()}
    is_sound = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(trees.get("params"))]
    # An optimizer may hold infinity on purpose, as the best loss so far.
    is_sound += [~jnp.isnan(leaf).any() for leaf in jax.tree.leaves(trees) if not _is_key(leaf)]
    return checksums, jnp.stack(is_sound).all()


def _bits(leaf: jax.Array) -> jax.Array:
    """Each element's bits, as an unsigned 32-bit integer."""
    if _is_key(leaf):
        return jax.random.key_data(leaf)
    if jnp.iscomplexobj(leaf):
        return _bits(leaf.real) + _bits(leaf.imag)
    if jnp.issubdtype(leaf.dtype, jnp.floating):
        leaf = jax.lax.bitcast_convert_type(leaf, f"uint{8 * leaf.dtype.itemsize}")
    return leaf.astype(jnp.uint32)
