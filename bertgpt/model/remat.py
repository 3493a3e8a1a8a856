"""What the backward pass keeps of each layer. It recomputes the rest from the layer's input."""

from typing import Any

import jax

from bertgpt.model.kernels import SAVED

_QKV = ("query", "key", "value")

# The projections whose outputs each policy keeps, by their modules' names. From the most memory to the least.
KEPT: dict[str, tuple[str, ...]] = {
    "minimal": (*_QKV, SAVED, "out", "up", "gate", "down"),
    "save_attention": (*_QKV, SAVED, "out"),
    "save_qkv": _QKV,
    "full": (),
}
POLICIES = ("none", *KEPT)


def policy(name: str) -> Any:
    by_name = jax.checkpoint_policies.save_only_these_names(*KEPT[name])
    return jax.checkpoint_policies.save_from_both_policies(by_name, _is_cudnn) if SAVED in KEPT[name] else by_name


def _is_cudnn(primitive: Any, *_: Any, **__: Any) -> bool:
    """Unlike Splash, cuDNN's wrapper cannot give a name to what its backward pass needs."""
    return primitive.name.startswith("dot_product_attention_fwd")
