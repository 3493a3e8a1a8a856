"""Freezing, and LoRA (Hu et al. 2022). Both are transforms of the parameter tree, so no layer knows of them."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from bertgpt.model import roles
from bertgpt.model.arch import Adapter, Filled
from bertgpt.model.matmul import matmul
from bertgpt.model.stacking import Params, is_stacked
from bertgpt.model.transformer import Transformer


def split(adapter: Adapter, arch: Filled, boxed: Params, key: Array) -> tuple[Params, Params]:
    """Splits a model's parameters, boxed with their axes, into the trained and the frozen. LoRA adds to the trained."""
    frozen_names = []
    if adapter.freezes:
        frozen_names = ["embedding", "encoder", "decoder"]
        if arch.token_head:
            frozen_names += ["output", "transform", "pooler"]
    frozen = {name: part for name, part in boxed.items() if name in frozen_names}
    trained = {name: part for name, part in boxed.items() if name not in frozen_names}
    if adapter.rank:
        trained["lora"] = _new_lora_params(arch, frozen, adapter.rank, key)
    return trained, frozen


def abstract_parts(model: Transformer, adapter: Adapter) -> tuple[Params, Params]:
    """The shapes and logical axes of what `split` returns."""
    return jax.eval_shape(lambda boxed: split(adapter, model.arch, boxed, jax.random.key(0)), model.abstract_params())


def merge(adapter: Adapter, trained: Params, frozen: Params) -> Params:
    """The whole model's parameters. Under LoRA, each adapted matrix is `matrix + alpha / rank * down @ up`."""
    params = {**frozen, **trained}
    if not adapter.rank:
        return params

    factors = flatten_dict(params.pop("lora"))
    flat_params = flatten_dict(params)
    for owner in [path[:-1] for path in factors if path[-1] == "down"]:
        path = owner if owner in flat_params else (*owner, "kernel")
        down = factors[*owner, "down"]
        up = factors[*owner, "up"]
        update = matmul("nir,nro->nio", jax.lax.collapse(down, 0, -2), jax.lax.collapse(up, 0, -2))
        flat_params[path] += adapter.alpha / adapter.rank * update.reshape(flat_params[path].shape)
    return unflatten_dict(flat_params)


def _new_lora_params(arch: Filled, frozen: Params, rank: int, key: Array) -> Params:
    """A pair of low-rank factors for each matrix in the layers, under the matrix's own path.

    With standard layers every matrix is a `kernel`, and the run format leaves that name out.
    """
    flat_params = flatten_dict(frozen)
    flat_roles = flatten_dict(roles.of(frozen))
    matrix_paths = sorted(path for path, role in flat_roles.items() if role == "matrices" and is_stacked(path))
    factors = {}
    for index, path in enumerate(matrix_paths):
        owner = path if arch.own_parts else path[:-1]
        factors[owner] = _new_factors(flat_params[path], rank, jax.random.fold_in(key, index))
    return unflatten_dict(factors)


def _new_factors(matrix: Any, rank: int, key: Array) -> Params:
    """`up` starts at zero, so that the adapted model starts as the frozen one."""
    *leading, fan_in, fan_out = matrix.value.shape
    *leading_axes, input_axis, output_axis = matrix.names
    down = jax.random.normal(key, (*leading, fan_in, rank)) * (3 * fan_in) ** -0.5
    up = jnp.zeros((*leading, rank, fan_out))
    return {
        "down": nn.Partitioned(down, (*leading_axes, input_axis, "hidden")),
        "up": nn.Partitioned(up, (*leading_axes, "hidden", output_axis)),
    }
