"""Attention proper. Every kernel takes segments, a causal flag and a window, and `[B, H, L, K]` arrays."""

import dataclasses
import functools
import itertools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from bertgpt.model.layers import dropout, fold_in
from bertgpt.model.products import on_cpu, product
from bertgpt.model.view import View

SAVED = "attention"  # Under this name, a remat policy can keep what Splash's backward pass needs.
LONG, QUERY_BLOCK = 1024, 512  # XLA takes more than LONG queries a block at a time.


def xla(q: Array, k: Array, v: Array, view: View, window: int, scale: float, rate: float) -> Array:
    B, H, L, K = q.shape
    if on_cpu() and view.causal and not rate and 256 <= L == k.shape[2] <= LONG:
        return _by_halves(q, k, v, view, window, scale)
    if L <= LONG:
        return _at_once(q, k, v, view, window, scale, rate)

    @jax.checkpoint  # So that only one block's scores ever exist.
    def block(start: Array) -> Array:
        def part(x: Any, axis: int) -> Any:
            return None if x is None else jnp.take(x, start + jnp.arange(QUERY_BLOCK), axis, mode="clip")

        parts = {"segments_BL": part(view.segments_BL, 1), "bias_HLS": part(view.bias_HLS, 1)}
        own = dataclasses.replace(view, offset=view.offset + start, keys_B=fold_in(view.keys_B, 5 + start), **parts)
        return _at_once(part(q, 2), k, v, own, window, scale, rate)

    blocks = jax.lax.map(block, jnp.arange(0, L, QUERY_BLOCK))
    return jnp.moveaxis(blocks, 0, 2).reshape(B, H, -1, K)[:, :, :L]


def _at_once(q: Array, k: Array, v: Array, view: View, window: int, scale: float, rate: float) -> Array:
    B, H, L, K = q.shape
    G, S = k.shape[1:3]
    # Heads that share keys become more queries for them. Plain products with heads before length are
    # much faster on a CPU than jax.nn.dot_product_attention.
    scores = product("bgqk,bgsk->bgqs", (q * scale).reshape(B, G, -1, K), k, jnp.float32)
    scores = scores.reshape(B, H, L, S) + (0 if view.bias_HLS is None else view.bias_HLS)
    mask = view.visible(window, L, S)[:, None]
    scores = jnp.where(mask, scores, -1e30)
    # A softmax whose division comes after the product, where there is less to divide.
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    kept = dropout(weights.astype(v.dtype), rate, fold_in(view.keys_B, 0)).reshape(B, G, -1, S)
    out = product("bgqs,bgsk->bgqk", kept, v, jnp.float32).reshape(q.shape)
    return (out / weights.sum(-1, keepdims=True)).astype(v.dtype)


def _by_halves(q: Array, k: Array, v: Array, view: View, window: int, scale: float) -> Array:
    """Causal self-attention that skips a quarter of the scores: the early queries' with the late keys."""
    blocks = []
    for start, end in itertools.pairwise([0, q.shape[2] // 2, q.shape[2]]):
        own, past = slice(start, end), slice(end)
        indices = {"segments_BL": (..., own), "key_segments_BS": (..., past), "bias_HLS": (..., own, past)}
        parts = {name: x[index] for name, index in indices.items() if (x := getattr(view, name)) is not None}
        part = dataclasses.replace(view, offset=start, **parts)
        blocks.append(_at_once(q[:, :, own], k[:, :, past], v[:, :, past], part, window, scale, 0))
    return jnp.concatenate(blocks, axis=2)


def _with_keys(view: View) -> View:
    """A query whose segment has no key (padding, in cross-attention) borrows the first key's segment.

    Its output means nothing under any kernel, but a fused one would also give wrong gradients for the other queries.
    """
    keys_BS = view.key_segments_BS
    if keys_BS is None:
        return view
    own_BL = jnp.ones_like(view.positions_BL) if view.segments_BL is None else view.segments_BL
    found_BL = (own_BL[:, :, None] == keys_BS[:, None]).any(2)
    return dataclasses.replace(view, segments_BL=jnp.where(found_BL, own_BL, keys_BS[:, :1]))


def cudnn(q: Array, k: Array, v: Array, view: View, window: int, scale: float, rate: float) -> Array:
    """NVIDIA's fused kernel. Segments and two-sided windows reach it as a dense mask, which is slower."""
    assert not rate and view.bias_HLS is None
    dense = view.key_segments_BS is not None or (window and not view.causal)
    out_BLHK = jax.nn.dot_product_attention(
        q.swapaxes(1, 2),
        k.swapaxes(1, 2),
        v.swapaxes(1, 2),
        mask=_with_keys(view).visible(window, q.shape[2], k.shape[2])[:, None] if dense else None,
        is_causal=view.causal,
        local_window_size=(window - 1, 0) if window and not dense else None,
        scale=scale,
        implementation="cudnn",
    )
    return out_BLHK.swapaxes(1, 2)


def splash(
    q: Array, k: Array, v: Array, view: View, window: int, scale: float, rate: float, interpret: bool = False
) -> Array:
    """The TPU's fused kernel, on each device's own rows and heads. It skips the blocks that the mask hides."""
    from jax.experimental.pallas.ops.tpu import splash_attention as library

    assert not rate and view.bias_HLS is None
    shape = q.shape[2], k.shape[2]
    mask: library.Mask = library.CausalMask(shape) if view.causal else library.FullMask(shape)
    if window:
        mask = library.LocalMask(shape, (window - 1, 0 if view.causal else window - 1), offset=0)
    queries, keys = (next(size for size in (512, 256, 128) if length % size == 0) for length in shape)
    blocks = library.BlockSizes(queries, keys, keys, queries, keys, keys, queries, keys)

    def attend(q: Array, k: Array, v: Array, segments: Any) -> Any:
        kernel = library.make_splash_mha_single_device(
            library.MultiHeadMask([mask] * q.shape[1]),
            block_sizes=blocks,
            residual_checkpoint_name=SAVED,
            interpret=interpret,
        )
        return jax.vmap(kernel)(q, k, v, segments)

    view = _with_keys(view)
    segments = None
    if view.segments_BL is not None and view.key_segments_BS is not None:
        segments = library.SegmentIds(view.segments_BL, view.key_segments_BS)
    if not (mesh := jax.sharding.get_abstract_mesh()).empty:
        rows, heads = nn.logical_to_mesh_axes(("batch", "heads"))  # type: ignore[misc]
        split = PartitionSpec(rows, heads if k.shape[1] % mesh.shape[heads] == 0 else None)
        specs = split, split, split, PartitionSpec(rows)
        attend = jax.shard_map(attend, mesh=mesh, in_specs=specs, out_specs=split, check_vma=False)
    return attend(q * scale, k, v, segments)


KERNELS: dict[str, Any] = {
    "xla": xla,
    "cudnn": cudnn,
    "splash": splash,
    "splash-interpreted": functools.partial(splash, interpret=True),  # Runs anywhere, slowly.
}
