"""Multi-head attention: the projections, QK-norm and RoPE, then `attend`. `kernels.py` computes the softmax.

G counts the heads of keys and values, which are fewer than H in grouped-query attention, and S counts the keys.
"""

import functools

import flax.linen as nn
import jax
from jax import Array

from bertgpt.model import kernels, kv_cache, partition, sown
from bertgpt.model.arch import Filled
from bertgpt.model.context import AttentionContext
from bertgpt.model.kv_cache import KeysAndValues
from bertgpt.model.layers import Dense, Norm
from bertgpt.model.partition import Gathered
from bertgpt.utils.errors import require


class Attention(nn.Module):
    """Self-attention."""

    arch: Filled
    has_cache = True

    @nn.compact
    def __call__(self, x_BLD: Array, context: AttentionContext) -> Array:
        x = partition.gather(x_BLD)
        q_BLHK = context.rope(self.queries(x))
        k_BSGK = context.rope(self.keys(x))
        v_BSGK = self.values(x)
        return self.output(attend(q_BLHK, k_BSGK, v_BSGK, context, self.arch.attention_scale))

    def queries(self, x: Array | Gathered) -> Array:
        arch = self.arch
        # Where scores are not scaled (T5), the queries start that much smaller.
        init_gain = arch.head_size**-0.5 / arch.attention_scale
        return self.qk_norm("query", self.project("query", x, arch.heads, init_gain))

    def keys(self, x: Array | Gathered) -> Array:
        return self.qk_norm("key", self.project("key", x, self.arch.kv_heads))

    def values(self, x: Array | Gathered) -> Array:
        return self.project("value", x, self.arch.kv_heads)

    def output(self, heads_BLHK: Array) -> Array:
        """Joins the heads, and projects them back to the residual stream."""
        B, L, _, _ = heads_BLHK.shape
        joined_heads = partition.constrain(heads_BLHK.reshape(B, L, -1), "batch", "length", "heads")
        return Dense(self.arch, self.arch.width, ("heads", "embed"), residual=True, name="out")(joined_heads)

    def project(self, name: str, x: Array | Gathered, heads: int, init_gain: float = 1.0) -> Array:
        """A linear projection, split into heads: `[B, L, heads, K]`."""
        y = Dense(self.arch, heads * self.arch.head_size, ("embed", "heads"), init_gain=init_gain, name=name)(x)
        y = partition.constrain(y, "batch", "length", "heads")
        B, L, _ = y.shape
        return y.reshape(B, L, heads, -1)

    def qk_norm(self, name: str, x_BLHK: Array) -> Array:
        if not self.arch.qk_norm:
            return x_BLHK
        return Norm(self.arch, "hidden", name=f"{name}_norm")(x_BLHK)


class CrossAttention(Attention):
    """Attention from the decoder to the encoder's output."""

    @nn.compact
    def __call__(self, x_BLD: Array, context: AttentionContext) -> Array:
        memory = context.memory
        assert memory is not None

        def project_memory() -> KeysAndValues:
            return _heads_first(self.keys(memory.x_BSD)), _heads_first(self.values(memory.x_BSD))

        q_BHLK = _heads_first(self.queries(partition.gather(x_BLD)))
        k_BGSK, v_BGSK = kv_cache.project_once(self, project_memory) if context.decoding else project_memory()
        context = context.for_cross_attention()
        out_BHLK = _run_kernel((q_BHLK, k_BGSK, v_BGSK), context, self.arch.attention_scale, cross=True)
        return self.output(out_BHLK.swapaxes(1, 2))


def attend(q_BLHK: Array, k_BSGK: Array, v_BSGK: Array, context: AttentionContext, scale: float | None = None) -> Array:
    """`softmax(scale * q k^T) v`, as `[B, L, H, K]`. G must divide H, and the values may have a head size of their own.

    It applies the layer's mask and window, T5's bias and attention dropout, in the device's fused kernel. While
    decoding, it keeps the keys and values in the cache. The default `scale` is 1 / sqrt(head size).
    """
    if scale is None:
        scale = q_BLHK.shape[-1] ** -0.5
    if context.bias_HR is not None:
        heads = len(context.bias_HR)
        require(q_BLHK.shape[2] == heads, f"with model.positions=buckets, attend needs all {heads} heads of queries")
    if context.value_embeddings_BLV is not None:
        fits = context.value_embeddings_BLV.size == v_BSGK.size
        require(fits, "with model.value_embeddings, attend needs values of model.kv_heads x model.head_size")
        context.next_use("value_embeddings")
        v_BSGK += context.value_embeddings_BLV.reshape(v_BSGK.shape)

    q_BHLK, k_BGSK, v_BGSK = (_heads_first(x.astype(context.compute.dtype)) for x in (q_BLHK, k_BSGK, v_BSGK))
    if context.decoding:
        k_BGSK, v_BGSK = kv_cache.append((k_BGSK, v_BGSK), context)
    return _run_kernel((q_BHLK, k_BGSK, v_BGSK), context, scale, cross=False).swapaxes(1, 2)


def _run_kernel(qkv: tuple[Array, Array, Array], context: AttentionContext, scale: float, cross: bool) -> Array:
    """Runs the attention kernel with this layer's sliding window, and reports on it if that is asked for."""
    arch = context.arch
    windows, branch = ([kernels.NO_WINDOW], 0) if cross else context.distinct_windows()

    def run(kernel: kernels.Kernel, qkv: tuple[Array, Array, Array], dropout_rate: float = 0.0) -> Array:
        attend = functools.partial(kernels.attend, kernel, context=context, scale=scale, dropout_rate=dropout_rate)
        # A kernel's window must be static, but the index of a scanned layer is traced. So each window is a branch.
        branches = [functools.partial(attend, window=window) for window in windows]
        if isinstance(branch, int):
            return branches[branch](*qkv)
        return jax.lax.switch(branch, branches, *qkv)

    if context.collects(sown.MAXIMA):
        largest_BHL1 = run(kernels.largest_logits, jax.lax.stop_gradient(qkv))
        context.block.sow(sown.MAXIMA, "max_attention_logit", largest_BHL1.max((1, 3)))
    if context.collects(sown.ATTENTION_MAPS):
        context.block.sow(sown.ATTENTION_MAPS, "cross_attention" if cross else "attention", run(kernels.weights, qkv))

    name = context.compute.cross_kernel if cross else context.compute.kernel
    _, k_BGSK, v_BGSK = qkv
    has_usual_heads = k_BGSK.shape[-1] == v_BGSK.shape[-1] == arch.head_size
    if name == "cudnn" and not has_usual_heads:  # It was chosen for `arch.head_size`, and takes few others.
        name = "xla"
    return run(kernels.named(name, context.compute.splash), qkv, arch.attention_dropout)


def _heads_first(x_BLHK: Array) -> Array:
    """`[B, H, L, K]`, the layout that the kernels take."""
    # Without this constraint, `mesh.context` would exchange each half of RoPE's rotation separately.
    heads_split_evenly = x_BLHK.shape[2] % partition.shards("heads") == 0
    x_BLHK = partition.constrain(x_BLHK, "batch", "length", "heads" if heads_split_evenly else None)
    return x_BLHK.swapaxes(1, 2)
