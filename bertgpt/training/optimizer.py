"""AdamW, Muon and Adafactor; and for any optimizer, gradient clipping, groups and decoupled weight decay."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from bertgpt.model import roles as parameter_roles
from bertgpt.model.stacking import Params, Path, is_stacked, map_with_path
from bertgpt.settings import Optim
from bertgpt.training import groups, muon, own_optimizer


def init(optim: Optim, params: Params, roles: Params) -> Any:
    if optim.function:
        return own_optimizer.init(optim, params, roles)
    return direction(optim, roles=roles).init(params)


def update(
    optim: Optim,
    params: Params,
    state: Any,
    grads: Params,
    lr: jax.Array,
    dtype: str = "float32",
    shardings: Any = None,
    roles: Params | None = None,
    loss: Any = 0.0,
    rate_factors: Params | None = None,
) -> tuple[Params, Any, jax.Array]:
    """New parameters and optimizer state, and the gradient's norm before clipping.

    `rate_factors` are the transfer rules'. They scale the updates and leave the weight decay as it is.
    """
    roles = roles or parameter_roles.of(params)
    grad_norm = optax.tree.norm(grads)
    if optim.clip:
        grads = optax.tree.scale(optim.clip / jnp.maximum(grad_norm, optim.clip), grads)
    if optim.function:
        updates, state = own_optimizer.descent(optim, params, state, grads, lr, loss, roles)
    else:
        updates, state = direction(optim, dtype, shardings, roles).update(grads, state, params)
    if rate_factors:
        updates = jax.tree.map(jnp.multiply, updates, rate_factors)

    def apply(param: jax.Array, update: jax.Array, rule: groups.Rule) -> jax.Array:
        if optim.function:  # Its update has the learning rate in it already.
            return param - rule.lr_scale * (update + lr * rule.weight_decay * param)
        if rule.weight_decay:
            update += rule.weight_decay * param
        return param - lr * rule.lr_scale * update

    return jax.tree.map(apply, params, updates, groups.rules(optim, roles)), state, grad_norm


def direction(
    optim: Optim, dtype: str = "float32", shardings: Any = None, roles: Params | None = None
) -> optax.GradientTransformation:
    """A built-in optimizer. It turns gradients into updates, before weight decay and the learning rate.

    `dtype` and the parameters' `shardings` are for Muon's matmuls. With no `roles`, they follow from the shapes.
    """
    if optim.name == "adafactor":
        return _adafactor(optim)
    adam = optax.scale_by_adam(optim.beta1, optim.beta2, optim.eps)
    if optim.name == "adamw":
        return adam

    def labels(params: Params) -> Params:
        return map_with_path(muon_or_adam, roles or parameter_roles.of(params))

    return optax.partition({"muon": _muon(optim, dtype, shardings), "adam": adam}, labels)


def _adafactor(optim: Optim) -> optax.GradientTransformation:
    """Its update clipping and relative step go layer by layer. Optax's would take a whole stack for one matrix."""

    def clip_and_scale(path: tuple[Any, ...], update: jax.Array, param: jax.Array) -> jax.Array:
        first_axis = 1 if is_stacked(tuple(entry.key for entry in path)) else 0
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

    def update_momentum(updates: Any, state: Any, params: Any = None) -> Any:
        # Optax merges the leading axes. Unless the sharded axis of experts is the first, that would gather them.
        return _swap_layers_and_experts(momentum.update(*_swap_layers_and_experts((updates, state))))

    return optax.chain(optax.GradientTransformation(momentum.init, update_momentum), optax.stateless(orthogonalise))


def _swap_layers_and_experts(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.swapaxes(0, 1) if x.ndim > 3 else x, tree)


def muon_or_adam(path: Path, role: str) -> str:
    """Muon takes the layers' matrices, but not LoRA's thin factors."""
    return "muon" if role == "matrices" and path[0] != "lora" else "adam"


def _rms(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    return jnp.sqrt(jnp.square(x).mean(axes, keepdims=True))
