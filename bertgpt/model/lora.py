"""Freezing, and LoRA (Hu et al. 2022). Both are transforms of the parameter tree, so no layer knows of them."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from bertgpt.model.arch import Adapter, Filled
from bertgpt.model.matmul import matmul
from bertgpt.model.stack import Params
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
        trained["lora"] = _new_lora_params(frozen, adapter.rank, key)
    return trained, frozen


def abstract_parts(model: Transformer, adapter: Adapter) -> tuple[Params, Params]:
    """The shapes and logical axes of what `split` returns."""
    return jax.eval_shape(lambda boxed: split(adapter, model.arch, boxed, jax.random.key(0)), model.abstract_params())


def merge(adapter: Adapter, trained: Params, frozen: Params) -> Params:
    """The whole model's parameters. Under LoRA, each adapted kernel is `kernel + alpha / rank * down @ up`."""
    params = {**frozen, **trained}
    if not adapter.rank:
        return params

    factors = flatten_dict(params.pop("lora"))
    flat_params = flatten_dict(params)
    modules = [path[:-1] for path in factors if path[-1] == "down"]
    for module in modules:
        update = matmul("nir,nro->nio", factors[*module, "down"], factors[*module, "up"])
        flat_params[*module, "kernel"] += adapter.alpha / adapter.rank * update
    return unflatten_dict(flat_params)


def _new_lora_params(frozen: Params, rank: int, key: Array) -> Params:
    """A pair of low-rank factors for each kernel in the layers."""
    flat_params = flatten_dict(frozen)
    kernel_paths = sorted(path for path in flat_params if path[-1] == "kernel" and "layers" in path)
    factors = {}
    for index, path in enumerate(kernel_paths):
        module = path[:-1]
        factors[module] = _new_factors(flat_params[path], rank, jax.random.fold_in(key, index))
    return unflatten_dict(factors)


def _new_factors(kernel: Any, rank: int, key: Array) -> Params:
    """`up` starts at zero, so that the adapted model starts as the frozen one."""
    layers, fan_in, fan_out = kernel.value.shape
    _, input_axis, output_axis = kernel.names
    down = jax.random.normal(key, (layers, fan_in, rank)) * (3 * fan_in) ** -0.5
    up = jnp.zeros((layers, rank, fan_out))
    return {
        "down": nn.Partitioned(down, ("layers", input_axis, "hidden")),
        "up": nn.Partitioned(up, ("layers", "hidden", output_axis)),
    }
