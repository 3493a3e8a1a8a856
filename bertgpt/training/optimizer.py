"""AdamW, Muon and Adafactor, with gradient clipping and decoupled weight decay."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from bertgpt.model.stack import Params
from bertgpt.settings import Optim
from bertgpt.training import muon


def _names(path: tuple[Any, ...]) -> list[str]:
    return [entry.key for entry in path]


def _group(path: tuple[Any, ...], _: Any) -> str:
    """Muon takes the layers' matrices. Stacked norm scales and embeddings are also 2-D, so rank cannot tell."""
    return "muon" if "layers" in _names(path) and _names(path)[-1] == "kernel" else "adam"


def _scale_each_layer(relative: bool, updates: Any, params: Any) -> Any:
    """Adafactor's update clipping and relative step. Optax's would take a whole stack for one matrix."""

    def scale(path: tuple[Any, ...], update: jax.Array, param: jax.Array) -> jax.Array:
        axes = tuple(range("layers" in _names(path), update.ndim))
        update_rms, param_rms = (jnp.sqrt(jnp.square(x).mean(axes, keepdims=True)) for x in (update, param))
        return update / jnp.maximum(1, update_rms) * (jnp.maximum(1e-3, param_rms) if relative else 1)

    return jax.tree.map_with_path(scale, updates, params)


def direction(optim: Optim, dtype: str = "float32", shardings: Any = None) -> optax.GradientTransformation:
    """Turns gradients into the direction of the update. Its state is the checkpoints' `optimizer`.

    `shardings` are the parameters'.
    """
    adam = optax.scale_by_adam(optim.beta1, optim.beta2, optim.eps)
    if optim.name == "adamw":
        return adam
    if optim.name == "adafactor":
        scale = optax.stateless(functools.partial(_scale_each_layer, optim.relative))
        return optax.chain(optax.scale_by_factored_rms(), scale)

    def last_two_axes(matrices: Any) -> Any:
        return jax.tree.map(lambda _: optax.contrib.MuonDimensionNumbers(-2, -1), matrices)

    def to_adams_size(update: jax.Array) -> jax.Array:
        # An orthogonal matrix has an RMS of max(shape) ** -0.5. Matching Adam's lets the two share one
        # learning rate (Liu et al. 2025).
        return update * optim.muon_rms * max(update.shape[-2:]) ** 0.5

    def finish(updates: Any, _: Any) -> Any:
        return jax.tree.map(to_adams_size, muon.orthogonalise(updates, dtype, shardings))

    momentum = optax.contrib.scale_by_muon(ns_steps=0, beta=optim.momentum, weight_dimension_numbers=last_two_axes)
    groups = {"muon": optax.chain(momentum, optax.stateless(finish)), "adam": adam}
    return optax.partition(groups, lambda tree: jax.tree.map_with_path(_group, tree))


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
    norm = optax.tree.norm(grads)
    if optim.clip:
        grads = optax.tree.scale(optim.clip / jnp.maximum(norm, optim.clip), grads)
    directions, state = direction(optim, dtype, shardings).update(grads, state, params)

    def move(path: tuple[Any, ...], param: jax.Array, towards: jax.Array) -> jax.Array:
        decays = _names(path)[-1] not in ("bias", "scale")
        return param - lr * (towards + optim.weight_decay * param if decays else towards)

    return jax.tree.map_with_path(move, params, directions), state, norm
