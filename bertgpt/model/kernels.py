"""Attention proper. Every kernel takes segments, a causal flag and a window, and `[B, H, L, K]` arrays."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from bertgpt.model import partition
from bertgpt.model.arch import Splash
from bertgpt.model.context import AttentionContext
from bertgpt.model.dropout import fold_in
from bertgpt.model.matmul import matmul, on_cpu

Kernel = Callable[[Array, Array, Array, AttentionContext, int, float, float], Array]

SAVED = "attention"  # Under this name, a remat policy can keep what Splash's backward pass needs.
LONG, QUERY_BLOCK = 1024, 512  # XLA takes more than LONG queries a block at a time.
_BLOCKS = Splash()


def named(name: str, blocks: Splash = _BLOCKS) -> Kernel:
    """`splash-interpreted` runs anywhere, slowly."""
    if name.startswith("splash"):
        return functools.partial(splash, blocks=blocks, interpret=name == "splash-interpreted")
    return {"xla": xla, "cudnn": cudnn}[name]


def attend(
    kernel: Kernel, q: Array, k: Array, v: Array, context: AttentionContext, window: int, scale: float, rate: float
) -> Array:
    """Runs a kernel on each device's own rows and heads.

    Under `mesh.context` the devices first trade their stretch of every head for the whole length of a few heads, and
    trade back afterwards (Jacobs et al. 2023). So no kernel needs to know of it, and causal work is evenly shared.
    """
    drops = rate > 0 and context.keys_B is not None
    if not partition.is_split() or drops:  # Dropout's bits go by a head's number among all the heads.
        return kernel(q, k, v, context, window, scale, rate)

    head_shards = partition.shards("kernel_heads")
    heads = "kernel_heads" if q.shape[1] % head_shards == 0 else None
    if heads and k.shape[1] % head_shards:  # Each device needs its own copy of the keys that its queries share.
        copies = math.lcm(k.shape[1], head_shards) // k.shape[1]
        k, v = k.repeat(copies, axis=1), v.repeat(copies, axis=1)
    by_row_and_head = partition.spec(q.shape, "batch", heads)
    by_row, by_head = map(PartitionSpec, by_row_and_head)
    per_row = {name: getattr(context, name) for name in ("positions_BL", "segments_BL", "key_segments_BS")}

    @jax.shard_map(in_specs=(by_row_and_head, by_row, by_head), out_specs=by_row_and_head, check_vma=False)
    def on_one_device(qkv: tuple[Array, Array, Array], per_row: dict[str, Any], bias_HR: Array | None) -> Array:
        own = dataclasses.replace(context, **per_row, bias_HR=bias_HR, keys_B=None, memory=None)
        return kernel(*qkv, own, window, scale, 0.0)

    return on_one_device((q, k, v), per_row, context.bias_HR)


def xla(q: Array, k: Array, v: Array, context: AttentionContext, window: int, scale: float, rate: float) -> Array:
    B, H, L, K = q.shape
    if on_cpu() and context.causal and not rate and 256 <= L == k.shape[2] <= LONG:
        return _by_halves(q, k, v, context, window, scale)
    if L <= LONG:
        return _at_once(q, k, v, context, window, scale, rate)

    @jax.checkpoint  # So that only one block's scores ever exist.
    def block(start: Array) -> Array:
        def part(x: Any, axis: int) -> Any:
            return None if x is None else jnp.take(x, start + jnp.arange(QUERY_BLOCK), axis, mode="clip")

        keys_B = fold_in(context.keys_B, 5 + start)
        own = dataclasses.replace(
            context, offset=context.offset + start, keys_B=keys_B, segments_BL=part(context.segments_BL, 1)
        )
        return _at_once(part(q, 2), k, v, own, window, scale, rate)

    blocks = jax.lax.map(block, jnp.arange(0, L, QUERY_BLOCK))
    return jnp.moveaxis(blocks, 0, 2).reshape(B, H, -1, K)[:, :, :L]


def _at_once(q: Array, k: Array, v: Array, context: AttentionContext, window: int, scale: float, rate: float) -> Array:
    B, H, L, K = q.shape
    G, S = k.shape[1:3]
    # Heads that share keys become more queries for them. Plain products with heads before length are
    # much faster on a CPU than jax.nn.dot_product_attention.
    scores = matmul("bgqk,bgsk->bgqs", (q * scale).reshape(B, G, -1, K), k, jnp.float32).reshape(B, H, L, S)
    if context.bias_HR is not None:
        scores += context.bias(L, S)
    scores = jnp.where(context.visible(window, L, S)[:, None], scores, -1e30)
    # A softmax whose division comes after the product, where there is less to divide.
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    kept = context.dropout(weights.astype(v.dtype), rate, site=0).reshape(B, G, -1, S)
    out = matmul("bgqs,bgsk->bgqk", kept, v, jnp.float32).reshape(q.shape)
    return (out / weights.sum(-1, keepdims=True)).astype(v.dtype)


def _by_halves(q: Array, k: Array, v: Array, context: AttentionContext, window: int, scale: float) -> Array:
    """Causal self-attention that skips a quarter of the scores: the early queries' with the late keys."""
    blocks = []
    for start, end in itertools.pairwise([0, q.shape[2] // 2, q.shape[2]]):
        own, past = slice(start, end), slice(end)
        indices = {"segments_BL": own, "key_segments_BS": past}
        parts = {name: x[:, index] for name, index in indices.items() if (x := getattr(context, name)) is not None}
        part = dataclasses.replace(context, offset=start, **parts)
        blocks.append(_at_once(q[:, :, own], k[:, :, past], v[:, :, past], part, window, scale, 0))
    return jnp.concatenate(blocks, axis=2)


def _with_keys(context: AttentionContext) -> AttentionContext:
    """A query whose segment has no key (padding, in cross-attention) borrows the first key's segment.

    Its output means nothing under any kernel, but a fused one would also give wrong gradients for the other queries.
    """
    keys_BS = context.key_segments_BS
    if keys_BS is None:
        return context
    own_BL = jnp.ones_like(context.positions_BL) if context.segments_BL is None else context.segments_BL
    found_BL = (own_BL[:, :, None] == keys_BS[:, None]).any(2)
    return dataclasses.replace(context, segments_BL=jnp.where(found_BL, own_BL, keys_BS[:, :1]))


def cudnn(q: Array, k: Array, v: Array, context: AttentionContext, window: int, scale: float, rate: float) -> Array:
    """NVIDIA's fused kernel. Segments and two-sided windows reach it as a dense mask, which is slower."""
    assert not rate
    L, S = q.shape[2], k.shape[2]
    dense = context.key_segments_BS is not None or (window and not context.causal)
    out_BLHK = jax.nn.dot_product_attention(
        q.swapaxes(1, 2),
        k.swapaxes(1, 2),
        v.swapaxes(1, 2),
        bias=None if context.bias_HR is None else context.bias(L, S)[None].astype(q.dtype),
        mask=_with_keys(context).visible(window, L, S)[:, None] if dense else None,
        is_causal=context.causal,
        local_window_size=(window - 1, 0) if window and not dense else None,
        scale=scale,
        implementation="cudnn",
    )
    return out_BLHK.swapaxes(1, 2)


def splash(
    q: Array,
    k: Array,
    v: Array,
    context: AttentionContext,
    window: int,
    scale: float,
    rate: float,
    blocks: Splash = _BLOCKS,
    interpret: bool = False,
) -> Array:
    """The TPU's fused kernel. It skips the blocks that the mask hides."""
    from jax.experimental.pallas.ops.tpu import splash_attention as library

    assert not rate and context.bias_HR is None
    L = q.shape[2]
    q, k, v, context = _padded(q, k, v, context, multiple=128)
    shape = q.shape[2], k.shape[2]
    mask: library.Mask = library.CausalMask(shape) if context.causal else library.FullMask(shape)
    if window:
        mask = library.LocalMask(shape, (window - 1, 0 if context.causal else window - 1), offset=0)
    queries, keys = blocks.sizes(*shape)
    sizes = library.BlockSizes(
        block_q=queries,
        block_kv=keys,
        block_q_dkv=queries,
        block_kv_dkv=keys,
        block_q_dq=None if blocks.fused_backward else queries,
        block_kv_dq=None if blocks.fused_backward else keys,
        use_fused_bwd_kernel=blocks.fused_backward,
    )
    kernel = library.make_splash_mha_single_device(
        library.MultiHeadMask([mask] * q.shape[1]),
        block_sizes=sizes,
        residual_checkpoint_name=SAVED,
        interpret=interpret,
    )
    context = _with_keys(context)
    segments = None
    if context.segments_BL is not None and context.key_segments_BS is not None:
        segments = library.SegmentIds(context.segments_BL, context.key_segments_BS)
    return jax.vmap(kernel)(q * scale, k, v, segments)[:, :, :L]


def _padded(
    q: Array, k: Array, v: Array, context: AttentionContext, multiple: int
) -> tuple[Array, Array, Array, AttentionContext]:
    """Validation chooses its own lengths, which may not suit the kernel. The padding is a segment of its own."""
    B, _, L, _ = q.shape
    S = k.shape[2]
    if L % multiple == 0 and S % multiple == 0:
        return q, k, v, context

    def pad_length(x_BHLK: Array) -> Array:
        return jnp.pad(x_BHLK, [(0, 0), (0, 0), (0, -x_BHLK.shape[2] % multiple), (0, 0)])

    def pad_segments(segments: Array | None, length: int) -> Array:
        segments = jnp.ones((B, length), jnp.int32) if segments is None else segments
        return jnp.pad(segments, [(0, 0), (0, -length % multiple)], constant_values=-1)

    queries_BL = pad_segments(None if context.key_segments_BS is None else context.segments_BL, L)
    context = dataclasses.replace(
        context, segments_BL=queries_BL, key_segments_BS=pad_segments(context.key_segments_BS, S)
    )
    return pad_length(q), pad_length(k), pad_length(v), context
