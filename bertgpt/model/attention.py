"""Multi-head attention: projections, rotary positions and the decoding cache."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from bertgpt.model.arch import Compute, Filled
from bertgpt.model.kernels import KERNELS
from bertgpt.model.layers import Dense, Norm
from bertgpt.model.view import Cache, View


def rotate(x_BLHK: Array, positions_BL: Array, base: Array) -> Array:
    """Rotary positions (Su et al. 2021), pairing dimension i with i + K/2."""
    half = x_BLHK.shape[-1] // 2
    angles = positions_BL[:, :, None, None] / base ** (jnp.arange(half) / half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    a, b = jnp.split(x_BLHK.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x_BLHK.dtype)


class Attention(nn.Module):
    arch: Filled
    compute: Compute

    @nn.compact
    def __call__(self, x_BLD: Array, view: View) -> Array:
        arch = self.arch

        def project(name: str, heads: int) -> Array:
            y = Dense(arch, heads * arch.head_size, ("embed", "heads"), name=name)(x_BLD)
            y = nn.with_logical_constraint(y, ("batch", None, "heads"))
            y_BLHK = y.reshape(*y.shape[:2], heads, arch.head_size)
            if name != "value" and arch.qk_norm:
                y_BLHK = Norm(arch, name=f"{name}_norm")(y_BLHK)
            if name != "value" and arch.positions == "rotary":
                y_BLHK = rotate(y_BLHK, view.positions_BL, view.pick(arch.rotary_bases))
            return y_BLHK.swapaxes(1, 2)

        q, k, v = project("query", arch.heads), project("key", arch.kv_heads), project("value", arch.kv_heads)
        if self.is_mutable_collection("cache") and not self.is_initializing():
            k, v = self.remember(Cache(k, v), view)

        kernel = functools.partial(
            KERNELS[self.compute.kernel], view=view, scale=arch.attention_scale, rate=arch.attention_dropout
        )
        kinds = [functools.partial(kernel, window=window) for window in arch.windows]
        kind = view.layer % len(kinds)
        out_BHLK = kinds[kind](q, k, v) if isinstance(kind, int) else jax.lax.switch(kind, kinds, q, k, v)
        out = out_BHLK.swapaxes(1, 2).reshape(*x_BLD.shape[:2], -1)
        return Dense(arch, arch.width, ("heads", "embed"), residual=True, name="out")(out)

    def remember(self, new: Cache, view: View) -> Cache:
        """Writes keys and values at `view.offset`, and returns all that the cache holds."""
        assert view.segments_BL is not None
        B, G, _, K = new.keys.shape
        empty = jnp.zeros((B, G, view.segments_BL.shape[1], K), new.keys.dtype)
        cache = self.variable("cache", "past", lambda: Cache(empty, empty))
        write = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=view.offset, axis=2)
        cache.value = jax.tree.map(write, cache.value, new)
        return cache.value
