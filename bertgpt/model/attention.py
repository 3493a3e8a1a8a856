"""Multi-head attention: projections, rotary positions and the decoding caches."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from bertgpt.model import kernels, partition
from bertgpt.model.arch import Compute, Filled
from bertgpt.model.context import AttentionContext
from bertgpt.model.layers import Dense, Norm
from bertgpt.model.partition import Gathered
from bertgpt.model.positions import apply_rope

KeysAndValues = tuple[Array, Array]  # Each [B, kv_heads, S, K].


class Attention(nn.Module):
    arch: Filled
    compute: Compute
    cross: bool = False  # Whether keys and values come from the encoder.

    @nn.compact
    def __call__(self, x_BLD: Array, context: AttentionContext) -> Array:
        arch = self.arch
        decoding = self.is_mutable_collection("cache") and not self.is_initializing()
        x = partition.gather(x_BLD)
        q = self.project("query", x, context)
        windows: tuple[int, ...]
        if context.memory and self.cross:
            read = functools.partial(self.keys_and_values, context.memory.x_BSD, context)
            k, v = self.variable("memory", "encoder", read).value if decoding else read()
            context, windows = context.across(), (0,)
        else:
            new, windows = self.keys_and_values(x, context), arch.windows
            k, v = self.remember(new, context) if decoding else new

        kernel = kernels.named(self.compute.cross_kernel if self.cross else self.compute.kernel, self.compute.splash)
        options: dict[str, Any] = {"context": context, "scale": arch.attention_scale, "rate": arch.attention_dropout}
        kinds = [functools.partial(kernels.attend, kernel, window=window, **options) for window in windows]
        kind = context.layer % len(kinds)
        out_BHLK = kinds[kind](q, k, v) if isinstance(kind, int) else jax.lax.switch(kind, kinds, q, k, v)
        out = partition.constrain(out_BHLK.swapaxes(1, 2).reshape(*x_BLD.shape[:2], -1), "batch", "length", "heads")
        return Dense(arch, arch.width, ("heads", "embed"), residual=True, name="out")(out)

    def project(self, name: str, x: Array | Gathered, context: AttentionContext) -> Array:
        arch, heads = self.arch, self.arch.heads if name == "query" else self.arch.kv_heads
        # Where scores are not scaled (T5), the queries start that much smaller.
        gain = arch.head_size**-0.5 / arch.attention_scale if name == "query" else 1.0
        y = Dense(arch, heads * arch.head_size, ("embed", "heads"), gain=gain, name=name)(x)
        y_BLHK = partition.constrain(y, "batch", "length", "heads").reshape(*y.shape[:2], heads, -1)
        if name != "value" and arch.qk_norm:
            y_BLHK = Norm(arch, "hidden", name=f"{name}_norm")(y_BLHK)
        if name != "value" and arch.positions == "rotary" and not self.cross:
            y_BLHK = apply_rope(y_BLHK, context.positions_BL, context.pick(arch.rotary_bases))
        # Or under `mesh.context` the rotation's halves would each be exchanged by themselves.
        split = "heads" if heads % partition.shards("heads") == 0 else None
        return partition.constrain(y_BLHK, "batch", "length", split).swapaxes(1, 2)

    def keys_and_values(self, x: Array | Gathered, context: AttentionContext) -> KeysAndValues:
        return self.project("key", x, context), self.project("value", x, context)

    def remember(self, new: KeysAndValues, context: AttentionContext) -> KeysAndValues:
        """Writes keys and values at `view.offset`, and returns all that the cache holds."""
        assert context.key_segments_BS is not None
        B, G, _, K = new[0].shape
        empty = jnp.zeros((B, G, context.key_segments_BS.shape[1], K), new[0].dtype)
        cache = self.variable("cache", "past", lambda: (empty, empty))
        write = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=context.offset, axis=2)
        cache.value = jax.tree.map(write, cache.value, new)
        return cache.value
