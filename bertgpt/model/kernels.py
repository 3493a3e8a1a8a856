"""Attention kernels, which compute `softmax(q k^T) v`: plain XLA, cuDNN's for GPUs and Splash for TPUs.

Each takes queries of `[B, H, L, K]`, and keys and values of `[B, G, S, K]`, where G divides H. The mask is given as
segments, a causal flag and a sliding window, so that a fused kernel can skip what it hides.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from bertgpt.model import dropout, partition
from bertgpt.model.arch import SPLASH_MULTIPLE, Splash
from bertgpt.model.context import AttentionContext
from bertgpt.model.matmul import matmul, on_cpu

# (q, k, v, context, window, scale, dropout_rate) -> [B, H, L, K]
Kernel = Callable[[Array, Array, Array, AttentionContext, int, float, float], Array]

NO_WINDOW = 0
MASKED_SCORE = -1e30  # Finite, so that a query with no visible key gives no NaN.
SAVED = "attention"  # Under this name, a remat policy can keep what Splash's backward pass needs.
LONG = 1024  # With more queries than this, the XLA kernel takes them a block at a time.
QUERY_BLOCK = 512
_MIN_LENGTH_TO_HALVE = 256
_DEFAULT_BLOCKS = Splash()


def named(name: str, blocks: Splash = _DEFAULT_BLOCKS) -> Kernel:
    """The kernel called "xla", "cudnn", "splash", "splash-interpreted" (which runs anywhere, slowly) or "textbook"."""
    if name.startswith("splash"):
        return functools.partial(splash, blocks=blocks, interpret=name == "splash-interpreted")
    return {"xla": xla, "cudnn": cudnn, "textbook": _softmax_attention}[name]


def attend(
    kernel: Kernel,
    q: Array,
    k: Array,
    v: Array,
    context: AttentionContext,
    window: int,
    scale: float,
    dropout_rate: float,
) -> Array:
    """Runs a kernel on each device's own rows and heads.

    Under `mesh.context` the devices first trade their stretch of every head for the whole length of a few heads, and
    trade back afterwards (Jacobs et al. 2023). So no kernel needs to know of it, and causal work is evenly shared.
    """
    # A dropout mask depends on a head's index among all the heads, which a device's shard does not know.
    has_dropout = dropout_rate > 0 and context.dropout_keys_B is not None
    if has_dropout or not partition.is_split():
        return kernel(q, k, v, context, window, scale, dropout_rate)

    H = q.shape[1]
    G = k.shape[1]
    head_shards = partition.shards("kernel_heads")
    heads_split_evenly = H % head_shards == 0
    if heads_split_evenly and G % head_shards != 0:
        # Each device needs its own copy of the keys and values that its queries share.
        copies = math.lcm(G, head_shards) // G
        k = k.repeat(copies, axis=1)
        v = v.repeat(copies, axis=1)

    by_row_and_head = partition.spec(q.shape, "batch", "kernel_heads" if heads_split_evenly else None)
    row_axes, head_axes = by_row_and_head
    in_specs = (by_row_and_head, PartitionSpec(row_axes), PartitionSpec(head_axes))

    @jax.shard_map(in_specs=in_specs, out_specs=by_row_and_head, check_vma=False)
    def on_one_device(qkv: tuple[Array, Array, Array], row_fields: dict[str, Any], bias_HR: Array | None) -> Array:
        local_context = dataclasses.replace(context, **row_fields, bias_HR=bias_HR, dropout_keys_B=None, memory=None)
        return kernel(*qkv, local_context, window, scale, 0.0)

    row_fields = {
        "positions_BL": context.positions_BL,
        "segments_BL": context.segments_BL,
        "key_segments_BS": context.key_segments_BS,
        "prefix_BS": context.prefix_BS,
    }
    return on_one_device((q, k, v), row_fields, context.bias_HR)


def xla(
    q: Array, k: Array, v: Array, context: AttentionContext, window: int, scale: float, dropout_rate: float
) -> Array:
    """Attention in plain JAX operations. It runs anywhere, and is the only kernel with attention dropout."""
    L = q.shape[2]
    S = k.shape[2]
    if L > LONG:
        return _in_query_blocks(_softmax_attention, q, k, v, context, window, scale, dropout_rate)
    is_square_and_causal = context.causal and L == S and context.prefix_BS is None
    if on_cpu() and is_square_and_causal and L >= _MIN_LENGTH_TO_HALVE and not dropout_rate:
        return _in_causal_halves(q, k, v, context, window, scale)
    return _softmax_attention(q, k, v, context, window, scale, dropout_rate)


def _softmax_attention(
    q: Array, k: Array, v: Array, context: AttentionContext, window: int, scale: float, dropout_rate: float
) -> Array:
    """The textbook formula, with all L x S scores in memory.

    On a CPU, plain matmuls with heads before length are much faster than `jax.nn.dot_product_attention`.
    """
    B, H, L, _ = q.shape
    _, G, S, _ = k.shape
    scores_BHLS = _masked_scores(q, k, context, window, scale)

    # The softmax's division comes after the second matmul, where there is less to divide.
    max_score = jax.lax.stop_gradient(scores_BHLS.max(-1, keepdims=True))
    weights_BHLS = jnp.exp(scores_BHLS - max_score)
    kept_BHLS = context.dropout(weights_BHLS.astype(v.dtype), dropout_rate, dropout.ATTENTION_WEIGHTS)
    out_BHLK = matmul("bgqs,bgsk->bgqk", kept_BHLS.reshape(B, G, -1, S), v, jnp.float32).reshape(B, H, L, -1)
    return (out_BHLK / weights_BHLS.sum(-1, keepdims=True)).astype(v.dtype)


def _masked_scores(q: Array, k: Array, context: AttentionContext, window: int, scale: float) -> Array:
    """`[B, H, L, S]`: the attention logits, in float32."""
    B, H, L, K = q.shape
    _, G, S, _ = k.shape
    grouped_q = (q * scale).reshape(B, G, -1, K)  # Heads that share keys become more queries for those keys.
    scores_BHLS = matmul("bgqk,bgsk->bgqs", grouped_q, k, jnp.float32).reshape(B, H, L, S)
    if context.bias_HR is not None:
        scores_BHLS += context.bias(L, S)
    mask_BLS = context.visible(window, L, S)
    return jnp.where(mask_BLS[:, None], scores_BHLS, MASKED_SCORE)


def weights(
    q: Array, k: Array, v: Array, context: AttentionContext, window: int, scale: float, dropout_rate: float
) -> Array:
    """In a kernel's place, it gives the attention map, `[B, H, L, S]`."""
    return jax.nn.softmax(_masked_scores(q, k, context, window, scale))


def largest_logits(
    q: Array, k: Array, v: Array, context: AttentionContext, window: int, scale: float, dropout_rate: float
) -> Array:
    """In a kernel's place, it gives each query's largest logit, `[B, H, L, 1]`."""
    if q.shape[2] > LONG:
        return _in_query_blocks(largest_logits, q, k, v, context, window, scale, dropout_rate)
    return _masked_scores(q, k, context, window, scale).max(-1, keepdims=True)


def _in_query_blocks(
    kernel: Kernel,
    q: Array,
    k: Array,
    v: Array,
    context: AttentionContext,
    window: int,
    scale: float,
    dropout_rate: float,
) -> Array:
    """Takes `QUERY_BLOCK` queries at a time. The last block repeats the last query to fill itself."""
    B, H, L, _ = q.shape

    @jax.checkpoint  # So that only one block's scores ever exist.
    def one_block(start: Array) -> Array:
        def take_block(x: Array, axis: int) -> Array:
            return jnp.take(x, start + jnp.arange(QUERY_BLOCK), axis, mode="clip")

        block_context = dataclasses.replace(
            context,
            dropout_keys_B=dropout.fold_in(context.dropout_keys_B, dropout.FIRST_QUERY_BLOCK + start),
            offset=context.offset + start,
            segments_BL=None if context.segments_BL is None else take_block(context.segments_BL, axis=1),
        )
        return kernel(take_block(q, axis=2), k, v, block_context, window, scale, dropout_rate)

    blocks = jax.lax.map(one_block, jnp.arange(0, L, QUERY_BLOCK))
    return jnp.moveaxis(blocks, 0, 2).reshape(B, H, -1, blocks.shape[-1])[:, :, :L]


def _in_causal_halves(q: Array, k: Array, v: Array, context: AttentionContext, window: int, scale: float) -> Array:
    """Causal self-attention that skips a quarter of the scores: those of the early queries with the late keys."""
    L = q.shape[2]
    halves = []
    for start, end in ((0, L // 2), (L // 2, L)):
        half_context = dataclasses.replace(
            context,
            offset=start,
            segments_BL=None if context.segments_BL is None else context.segments_BL[:, start:end],
            key_segments_BS=None if context.key_segments_BS is None else context.key_segments_BS[:, :end],
        )
        half = _softmax_attention(q[:, :, start:end], k[:, :, :end], v[:, :, :end], half_context, window, scale, 0)
        halves.append(half)
    return jnp.concatenate(halves, axis=2)


def cudnn(
    q: Array, k: Array, v: Array, context: AttentionContext, window: int, scale: float, dropout_rate: float
) -> Array:
    """NVIDIA's fused (flash) attention. Segments and two-sided windows reach it as a dense mask, which is slower."""
    assert not dropout_rate and context.prefix_BS is None
    L = q.shape[2]
    S = k.shape[2]
    q_BLHK = q.swapaxes(1, 2)
    k_BSGK = k.swapaxes(1, 2)
    v_BSGK = v.swapaxes(1, 2)

    bias = None
    if context.bias_HR is not None:
        bias = context.bias(L, S)[None].astype(q.dtype)

    mask = None
    local_window = None
    has_two_sided_window = window and not context.causal
    if context.key_segments_BS is not None or has_two_sided_window:
        mask = _give_every_query_a_key(context).visible(window, L, S)[:, None]
    elif window:
        local_window = (window - 1, 0)

    out_BLHK = jax.nn.dot_product_attention(
        q_BLHK,
        k_BSGK,
        v_BSGK,
        bias=bias,
        mask=mask,
        is_causal=context.causal,
        local_window_size=local_window,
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
    dropout_rate: float,
    blocks: Splash = _DEFAULT_BLOCKS,
    interpret: bool = False,
) -> Array:
    """The TPU's fused (flash) attention. It skips the blocks that the mask hides."""
    from jax.experimental.pallas.ops.tpu import splash_attention

    assert not dropout_rate and context.bias_HR is None and context.prefix_BS is None
    _, H, L, _ = q.shape
    q, k, v, context = _pad_lengths(q, k, v, context, SPLASH_MULTIPLE)
    mask_shape = (q.shape[2], k.shape[2])

    mask: splash_attention.Mask
    if window:
        keys_ahead = 0 if context.causal else window - 1
        mask = splash_attention.LocalMask(mask_shape, (window - 1, keys_ahead), offset=0)
    elif context.causal:
        mask = splash_attention.CausalMask(mask_shape)
    else:
        mask = splash_attention.FullMask(mask_shape)

    block_q, block_kv = blocks.sizes(*mask_shape)
    block_sizes = splash_attention.BlockSizes(
        block_q=block_q,
        block_kv=block_kv,
        block_q_dkv=block_q,
        block_kv_dkv=block_kv,
        block_q_dq=None if blocks.fused_backward else block_q,
        block_kv_dq=None if blocks.fused_backward else block_kv,
        use_fused_bwd_kernel=blocks.fused_backward,
    )
    one_row = splash_attention.make_splash_mha_single_device(
        splash_attention.MultiHeadMask([mask] * H),
        block_sizes=block_sizes,
        residual_checkpoint_name=SAVED,
        interpret=interpret,
    )

    context = _give_every_query_a_key(context)
    segments = None
    if context.segments_BL is not None and context.key_segments_BS is not None:
        segments = splash_attention.SegmentIds(context.segments_BL, context.key_segments_BS)
    padded_out = jax.vmap(one_row)(q * scale, k, v, segments)
    return padded_out[:, :, :L]


def _give_every_query_a_key(context: AttentionContext) -> AttentionContext:
    """Moves a query whose segment has no key (padding, in cross-attention) into the first key's segment.

    Its output means nothing under any kernel, but a fused one would also give wrong gradients for the other queries.
    """
    key_segments_BS = context.key_segments_BS
    if key_segments_BS is None:
        return context
    segments_BL = jnp.ones_like(context.positions_BL) if context.segments_BL is None else context.segments_BL
    has_key_BL = (segments_BL[:, :, None] == key_segments_BS[:, None]).any(2)
    segments_BL = jnp.where(has_key_BL, segments_BL, key_segments_BS[:, :1])
    return dataclasses.replace(context, segments_BL=segments_BL)


def _pad_lengths(
    q: Array, k: Array, v: Array, context: AttentionContext, multiple: int
) -> tuple[Array, Array, Array, AttentionContext]:
    """Pads L and S up to a multiple, with a segment of its own. Validation's lengths may not suit the kernel."""
    B, _, L, _ = q.shape
    S = k.shape[2]
    if L % multiple == 0 and S % multiple == 0:
        return q, k, v, context

    def pad_length(x_BHLK: Array) -> Array:
        missing = -x_BHLK.shape[2] % multiple
        return jnp.pad(x_BHLK, [(0, 0), (0, 0), (0, missing), (0, 0)])

    def pad_segments(segments: Array | None, length: int) -> Array:
        if segments is None:
            segments = jnp.ones((B, length), jnp.int32)
        missing = -length % multiple
        return jnp.pad(segments, [(0, 0), (0, missing)], constant_values=-1)

    # Where the keys have no segments, the mask ignores those of the queries.
    segments_BL = None if context.key_segments_BS is None else context.segments_BL
    context = dataclasses.replace(
        context,
        segments_BL=pad_segments(segments_BL, L),
        key_segments_BS=pad_segments(context.key_segments_BS, S),
    )
    return pad_length(q), pad_length(k), pad_length(v), context
