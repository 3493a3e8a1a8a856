"""Attention proper. Every kernel takes segments, a causal flag and a window, and `[B, H, L, K]` arrays."""

import jax
import jax.numpy as jnp
from jax import Array

from bertgpt.model.layers import dropout, fold_in, product
from bertgpt.model.view import View


def xla(q: Array, k: Array, v: Array, view: View, window: int, scale: float, rate: float) -> Array:
    B, H, L, K = q.shape
    G, S = k.shape[1:3]
    # Heads that share keys become more queries for them. Plain products with heads before length are
    # much faster on a CPU than jax.nn.dot_product_attention.
    scores = product("bgqk,bgsk->bgqs", (q * scale).reshape(B, G, -1, K), k, jnp.float32)
    scores = scores.reshape(B, H, L, S) + (0 if view.bias_HLS is None else view.bias_HLS)
    mask = view.visible(window, L, S)[:, None]
    weights = jax.nn.softmax(jnp.where(mask, scores, -1e30)).astype(v.dtype)
    weights = dropout(weights, rate, fold_in(view.keys_B, 0))
    return product("bgqs,bgsk->bgqk", weights.reshape(B, G, -1, S), v).reshape(q.shape)


def cudnn(q: Array, k: Array, v: Array, view: View, window: int, scale: float, rate: float) -> Array:
    """NVIDIA's fused kernel. Segments and two-sided windows reach it as a dense mask, which is slower."""
    assert not rate and view.bias_HLS is None
    dense = view.key_segments_BS is not None or (window and not view.causal)
    out_BLHK = jax.nn.dot_product_attention(
        q.swapaxes(1, 2),
        k.swapaxes(1, 2),
        v.swapaxes(1, 2),
        mask=view.visible(window, q.shape[2], k.shape[2])[:, None] if dense else None,
        is_causal=view.causal,
        local_window_size=(window - 1, 0) if window and not dense else None,
        scale=scale,
        implementation="cudnn",
    )
    return out_BLHK.swapaxes(1, 2)


KERNELS = {"xla": xla, "cudnn": cudnn}
