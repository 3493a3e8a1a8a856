"""For `log.layers`: the sizes of each layer's gradient and update. The layers sow the rest themselves."""

import collections

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jax import Array

from bertgpt.model.sown import layer_metric
from bertgpt.model.stacking import Params, is_stacked, layer_indices


def of_update(old: Params, new: Params, grads: Params, roles: Params) -> dict[str, Array]:
    param_norms = _norms(old, roles)
    update_norms = _norms(jax.tree.map(jnp.subtract, new, old), roles)
    metrics = {}
    for where, grad_norm in _norms(grads, roles).items():
        metrics[layer_metric("grad_norm", where)] = grad_norm
        metrics[layer_metric("update_norm", where)] = update_norms[where]
        metrics[layer_metric("update_ratio", where)] = update_norms[where] / param_norms[where]
    return metrics


def _norms(tree: Params, roles: Params) -> dict[str, Array]:
    """The L2 norm of each layer's arrays. Those outside the layers go by their role."""
    flat_roles = flatten_dict(roles)
    squares = collections.defaultdict(list)
    for path, array in flatten_dict(tree).items():
        if not is_stacked(path):
            squares[flat_roles[path]].append(jnp.square(array).sum())
            continue
        stack = path[path.index("layers") - 1]
        by_layer = jnp.square(array).sum(range(1, array.ndim))
        for layer, square in zip(layer_indices(path, len(array)), by_layer, strict=True):
            squares[f"{stack}.{layer}"].append(square)
    return {where: jnp.sqrt(jnp.stack(values).sum()) for where, values in squares.items()}
