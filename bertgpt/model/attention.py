"""Multi-head attention: the projections, QK-norm and RoPE. `kernels.py` computes the softmax between them.

G counts the heads of keys and values, which are fewer than H in grouped-query attention, and S counts the keys.
"""

import functools

import flax.linen as nn
import jax
from jax import Array

from bertgpt.model import kernels, kv_cache, partition
from bertgpt.model.arch import Compute, Filled
from bertgpt.model.context import AttentionContext
from bertgpt.model.kv_cache import KeysAndValues
from bertgpt.model.layers import Dense, Norm
from bertgpt.model.partition import Gathered
from bertgpt.model.positions import apply_rope


class Attention(nn.Module):
    """Self-attention, or with `cross`, attention from the decoder to the encoder's output."""

    arch: Filled
    compute: Compute
    cross: bool = False

    @nn.compact
    def __call__(self, x_BLD: Array, context: AttentionContext) -> Array:
        B, L, _ = x_BLD.shape
        x = partition.gather(x_BLD)

        q_BHLK = self.queries(x, context)
        if self.cross:
            k_BGSK, v_BGSK = self.encoder_keys_and_values(context)
            context = context.for_cross_attention()
        else:
            k_BGSK, v_BGSK = self.keys_and_values(x, context)
            if kv_cache.is_in_use(self):
                k_BGSK, v_BGSK = kv_cache.append(self, (k_BGSK, v_BGSK), context)

        out_BHLK = self.attend(q_BHLK, k_BGSK, v_BGSK, context)
        joined_heads = out_BHLK.swapaxes(1, 2).reshape(B, L, -1)
        joined_heads = partition.constrain(joined_heads, "batch", "length", "heads")
        return Dense(self.arch, self.arch.width, ("heads", "embed"), residual=True, name="out")(joined_heads)

    def queries(self, x: Array | Gathered, context: AttentionContext) -> Array:
        arch = self.arch
        # Where scores are not scaled (T5), the queries start that much smaller.
        init_gain = arch.head_size**-0.5 / arch.attention_scale
        q_BLHK = self.project("query", x, arch.heads, init_gain)
        q_BLHK = self.qk_norm_and_rope("query", q_BLHK, context)
        return _heads_first(q_BLHK)

    def keys_and_values(self, x: Array | Gathered, context: AttentionContext) -> KeysAndValues:
        k_BSGK = self.project("key", x, self.arch.kv_heads)
        k_BSGK = self.qk_norm_and_rope("key", k_BSGK, context)
        k_BGSK = _heads_first(k_BSGK)
        v_BSGK = self.project("value", x, self.arch.kv_heads)
        return k_BGSK, _heads_first(v_BSGK)

    def encoder_keys_and_values(self, context: AttentionContext) -> KeysAndValues:
        assert context.memory is not None
        project = functools.partial(self.keys_and_values, context.memory.x_BSD, context)
        if kv_cache.is_in_use(self):
            return kv_cache.project_once(self, project)
        return project()

    def project(self, name: str, x: Array | Gathered, heads: int, init_gain: float = 1.0) -> Array:
        """A linear projection, split into heads: `[B, L, heads, K]`."""
        y = Dense(self.arch, heads * self.arch.head_size, ("embed", "heads"), init_gain=init_gain, name=name)(x)
        y = partition.constrain(y, "batch", "length", "heads")
        B, L, _ = y.shape
        return y.reshape(B, L, heads, -1)

    def qk_norm_and_rope(self, name: str, x_BLHK: Array, context: AttentionContext) -> Array:
        """Applies to queries or keys whichever of the two the architecture has."""
        arch = self.arch
        if arch.qk_norm:
            x_BLHK = Norm(arch, "hidden", name=f"{name}_norm")(x_BLHK)
        if arch.positions == "rotary" and not self.cross:
            base = context.for_this_layer(arch.rotary_bases)
            x_BLHK = apply_rope(x_BLHK, context.positions_BL, base)
        return x_BLHK

    def attend(self, q_BHLK: Array, k_BGSK: Array, v_BGSK: Array, context: AttentionContext) -> Array:
        """Runs the attention kernel, with this layer's sliding window if it has one."""
        arch = self.arch
        kernel_name = self.compute.cross_kernel if self.cross else self.compute.kernel
        kernel = kernels.named(kernel_name, self.compute.splash)
        attend = functools.partial(
            kernels.attend, kernel, context=context, scale=arch.attention_scale, dropout_rate=arch.attention_dropout
        )

        # A kernel's window must be static, but the index of a scanned layer is traced. So each window is a branch.
        windows = (kernels.NO_WINDOW,) if self.cross else arch.windows
        branches = [functools.partial(attend, window=window) for window in windows]
        branch = context.layer % len(branches)
        if isinstance(branch, int):
            return branches[branch](q_BHLK, k_BGSK, v_BGSK)
        return jax.lax.switch(branch, branches, q_BHLK, k_BGSK, v_BGSK)


def _heads_first(x_BLHK: Array) -> Array:
    """`[B, H, L, K]`, the layout that the kernels take."""
    # Without this constraint, `mesh.context` would exchange each half of RoPE's rotation separately.
    heads_split_evenly = x_BLHK.shape[2] % partition.shards("heads") == 0
    x_BLHK = partition.constrain(x_BLHK, "batch", "length", "heads" if heads_split_evenly else None)
    return x_BLHK.swapaxes(1, 2)
