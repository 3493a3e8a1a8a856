"""Trains a small part of a model. LoRA (Hu et al. 2022) is a transform of the parameter tree: no layer knows of it."""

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
    """From a whole model's parameters, boxed with their axes: those to train, and those that stay as they are."""
    body = ["embedding", "encoder", "decoder", *["output", "transform", "pooler"] * arch.token_head]
    frozen = {name: part for name, part in boxed.items() if name in body and adapter.freezes}
    trained = {name: part for name, part in boxed.items() if name not in frozen}
    if adapter.rank:
        flat = flatten_dict(frozen)
        kernels = sorted(path for path in flat if path[-1] == "kernel" and "layers" in path)
        factors = {
            path[:-1]: _factors(flat[path], adapter.rank, jax.random.fold_in(key, n)) for n, path in enumerate(kernels)
        }
        trained["lora"] = unflatten_dict(factors)
    return trained, frozen


def abstract_parts(model: Transformer, adapter: Adapter) -> tuple[Params, Params]:
    """The shapes and logical axes of what `split` gives."""
    return jax.eval_shape(lambda boxed: split(adapter, model.arch, boxed, jax.random.key(0)), model.abstract_params())


def _factors(kernel: Any, rank: int, key: Array) -> Params:
    (layers, inputs, outputs), (_, input_axis, output_axis) = kernel.value.shape, kernel.names
    down = jax.random.normal(key, (layers, inputs, rank)) * (3 * inputs) ** -0.5
    return {
        "down": nn.Partitioned(down, ("layers", input_axis, "hidden")),
        "up": nn.Partitioned(jnp.zeros((layers, rank, outputs)), ("layers", "hidden", output_axis)),
    }


def merge(adapter: Adapter, trained: Params, frozen: Params) -> Params:
    """The whole model's parameters."""
    if not adapter.rank:
        return {**frozen, **trained}
    params, factors = flatten_dict({**frozen, **trained}), flatten_dict(trained["lora"])
    for *module, name in factors:
        if name == "down":
            change = matmul("nir,nro->nio", factors[*module, "down"], factors[*module, "up"])
            params[*module, "kernel"] += adapter.alpha / adapter.rank * change
    return unflatten_dict({path: leaf for path, leaf in params.items() if path[0] != "lora"})
