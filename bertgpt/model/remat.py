"""Remat (activation checkpointing) policies: what the backward pass keeps of each layer, and does not recompute."""

from typing import Any

import jax

from bertgpt.model import kernels

_QKV = ("query", "key", "value")

# The projections whose outputs each policy keeps, by their modules' names. From the most memory to the least.
KEPT: dict[str, tuple[str, ...]] = {
    "minimal": (*_QKV, kernels.SAVED, "out", "up", "gate", "down"),
    "save_attention": (*_QKV, kernels.SAVED, "out"),
    "save_qkv": _QKV,
    "full": (),
}
POLICIES = ("none", *KEPT)


def policy(name: str) -> Any:
    """The `jax.checkpoint` policy for one of the names in `KEPT`."""
    by_name = jax.checkpoint_policies.save_only_these_names(*KEPT[name])
    if kernels.SAVED not in KEPT[name]:
        return by_name
    return jax.checkpoint_policies.save_from_both_policies(by_name, _is_cudnn_attention)


def _is_cudnn_attention(primitive: Any, *_: Any, **__: Any) -> bool:
    """Unlike Splash, cuDNN's wrapper cannot give a name to what its backward pass needs."""
    return primitive.name.startswith("dot_product_attention_fwd")
