"""AdamW, Muon and Adafactor, with gradient clipping and decoupled weight decay."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from bertgpt.model.stack import Params
from bertgpt.settings import Optim
from bertgpt.training import muon

Path = tuple[Any, ...]  # To a leaf of the parameter tree.


def update(
    optim: Optim,
    params: Params,
    state: Any,
    grads: Params,
    lr: jax.Array,
    dtype: str = "float32",
    shardings: Any = None,
) -> tuple[Params, Any, jax.Array]:
    """New parameters and optimizer state, and the gradient's norm before clipping."""
    grad_norm = optax.tree.norm(grads)
    if optim.clip:
        grads = optax.tree.scale(optim.clip / jnp.maximum(grad_norm, optim.clip), grads)
    updates, state = direction(optim, dtype, shardings).update(grads, state, params)

    def apply(path: Path, param: jax.Array, update: jax.Array) -> jax.Array:
        if _has_weight_decay(path):
            update += optim.weight_decay * param
        return param - lr * update

    return jax.tree.map_with_path(apply, params, updates), state, grad_norm


def direction(optim: Optim, dtype: str = "float32", shardings: Any = None) -> optax.GradientTransformation:
    """Turns gradients into updates, before weight decay and the learning rate. Checkpoints hold its state.

    `dtype` and the parameters' `shardings` are for Muon's matmuls.
    """
    if optim.name == "adafactor":
        return _adafactor(optim)
    adam = optax.scale_by_adam(optim.beta1, optim.beta2, optim.eps)
    if optim.name == "adamw":
        return adam
    groups = {"muon": _muon(optim, dtype, shardings), "adam": adam}
    return optax.partition(groups, lambda params: jax.tree.map_with_path(_muon_or_adam, params))


def _adafactor(optim: Optim) -> optax.GradientTransformation:
    """Its update clipping and relative step go layer by layer. Optax's would take a whole stack for one matrix."""

    def clip_and_scale(path: Path, update: jax.Array, param: jax.Array) -> jax.Array:
        first_axis = 1 if _is_stacked(path) else 0
        axes = tuple(range(first_axis, update.ndim))
        update /= jnp.maximum(1, _rms(update, axes))
        if optim.relative:
            update *= jnp.maximum(1e-3, _rms(param, axes))
        return update

    def each_parameter(updates: Any, params: Any) -> Any:
        return jax.tree.map_with_path(clip_and_scale, updates, params)

    return optax.chain(optax.scale_by_factored_rms(), optax.stateless(each_parameter))


def _muon(optim: Optim, dtype: str, shardings: Any) -> optax.GradientTransformation:
    """Optax keeps the momentum and normalises it, and `muon.py` does the Newton-Schulz iteration."""

    def last_two_axes(matrices: Any) -> Any:
        return jax.tree.map(lambda _: optax.contrib.MuonDimensionNumbers(-2, -1), matrices)

    def match_adams_rms(update: jax.Array) -> jax.Array:
        # An orthogonal matrix has an RMS of max(shape) ** -0.5. Matching Adam's lets the two share one
        # learning rate (Liu et al. 2025).
        return update * optim.muon_rms * max(update.shape[-2:]) ** 0.5

    def orthogonalise(updates: Any, _: Any) -> Any:
        return jax.tree.map(match_adams_rms, muon.orthogonalise(updates, dtype, shardings))

    momentum = optax.contrib.scale_by_muon(ns_steps=0, beta=optim.momentum, weight_dimension_numbers=last_two_axes)
    return optax.chain(momentum, optax.stateless(orthogonalise))


def _muon_or_adam(path: Path, _: Any) -> str:
    """Muon takes the layers' matrices. Stacked norm scales and embeddings are also 2-D, so rank cannot tell."""
    return "muon" if _is_stacked(path) and path[-1].key == "kernel" else "adam"


def _is_stacked(path: Path) -> bool:
    """Whether the parameter's first axis counts layers."""
    return any(entry.key == "layers" for entry in path)


def _has_weight_decay(path: Path) -> bool:
    return path[-1].key not in ("bias", "scale")


def _rms(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    return jnp.sqrt(jnp.square(x).mean(axes, keepdims=True))
