"""Runs one of Optax's optimizers, or a user's. It sees each layer's parameters apart, as in any Flax model."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.extend import core

from bertgpt.model.stacking import Params, Path, is_stacked, map_with_path, repeat_for_layers, restack, unstack
from bertgpt.parts import RATE_ARGUMENTS
from bertgpt.settings import Optim
from bertgpt.utils import console
from bertgpt.utils.errors import UserError, one_line, require

_MINIATURE_SIZE = 8


def init(optim: Optim, params: Params, roles: Params) -> Any:
    state = _build(optim, params, roles, optim.lr).init(unstack(params))
    return jax.tree.map(jnp.asarray, state)


def descent(
    optim: Optim, params: Params, state: Any, grads: Params, lr: jax.Array, loss: jax.Array, roles: Params
) -> tuple[Params, Any]:
    """What to subtract from each parameter, and the new state."""
    transformation = optax.with_extra_args_support(_build(optim, params, roles, lr))
    updates, new_state = transformation.update(unstack(grads), state, unstack(params), value=loss)
    # With a learning rate, Optax's updates are to be added. Without one, they point up the gradient.
    factor = -1 if _rate_argument(optim) else lr
    # Arithmetic with float32 gradients widens a bfloat16 state, and the next step needs the dtypes that this one had.
    new_state = jax.tree.map(_cast_like, new_state, state)
    return optax.tree.scale(factor, restack(updates, params)), new_state


def _cast_like(new: Any, old: jax.Array) -> jax.Array:
    new = jnp.asarray(new)
    return new if new.dtype == old.dtype else new.astype(old.dtype)


def _rate_argument(optim: Optim) -> str | None:
    parameters = inspect.signature(optim.function).parameters
    return next((name for name in RATE_ARGUMENTS if name in parameters), None)


def _build(optim: Optim, params: Params, roles: Params, lr: Any) -> Any:
    arguments = dict(optim.args)
    if name := _rate_argument(optim):
        arguments[name] = lr
    if "roles" in inspect.signature(optim.function).parameters:
        arguments["roles"] = repeat_for_layers(roles, params)
    transformation = optim.function(**arguments)
    is_optimizer = hasattr(transformation, "init") and hasattr(transformation, "update")
    require(is_optimizer, f"optim.name={optim.name} must return an optax.GradientTransformation")
    return transformation


def check(optim: Optim, params: Params, roles: Params) -> None:
    """Traces a step on abstract parameters, to refuse an optimizer that cannot run here before anything is written."""

    def first_step(lr: jax.Array, params: Params, state: Any) -> Params:
        return descent(optim, params, state, params, lr, jnp.zeros(()), roles)[0]

    try:
        state = jax.eval_shape(lambda params: init(optim, params, roles), params)
        program = jax.make_jaxpr(first_step)(0.0, params, state).jaxpr
    except (TypeError, ValueError, AttributeError) as error:
        if not optim.name.startswith("optax:"):  # The user needs the traceback of their own code.
            raise
        raise UserError(f"optim.name={optim.name} cannot be used with these optim.args: {one_line(error)}") from None

    if not _rate_argument(optim):
        advice = "give it an argument learning_rate, or return updates that have the gradient's sign"
        require(not _ascends(optim, params, roles), f"optim.name={optim.name} would climb the gradient: {advice}")
    if not _first_input_matters(program):
        console.warn(f"{optim.name} reads its learning rate only once, so the warmup and the schedule have no effect")
    if "schedule_free" in optim.name:
        console.warn(f"{optim.name} is validated and saved at the weights that it trains, not at its own average")


def _ascends(optim: Optim, params: Params, roles: Params) -> bool:
    """Takes a first step on a miniature of the parameters, with every gradient positive."""

    def miniature(path: Path, param: Any) -> jax.Array:
        layers = param.shape[:1] if is_stacked(path) else ()
        return jnp.ones((*layers, *(min(size, _MINIATURE_SIZE) for size in param.shape[len(layers) :])))

    def total_descent() -> jax.Array:
        ones = map_with_path(miniature, params)
        steps, _ = descent(optim, ones, init(optim, ones, roles), ones, jnp.ones(()), jnp.ones(()), roles)
        return optax.tree.sum(steps)

    try:
        return bool(jax.jit(total_descent)() < 0)
    except (TypeError, ValueError):  # It has been traced at the true shapes, and needs those.
        return False


def _first_input_matters(program: Any) -> bool:
    affected = {program.invars[0]}

    def is_affected(variable: Any) -> bool:
        return not isinstance(variable, core.Literal) and variable in affected

    for equation in program.eqns:
        if any(map(is_affected, equation.invars)):
            affected.update(equation.outvars)
    return any(map(is_affected, program.outvars))
