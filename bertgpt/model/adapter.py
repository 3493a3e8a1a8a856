"""Trains a small part of a model. LoRA (Hu et al. 2022) is a transform of the parameter tree: no layer knows of it."""

from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from bertgpt.errors import require
from bertgpt.model.arch import Filled
from bertgpt.model.layers import product
from bertgpt.model.stack import Params
from bertgpt.model.transformer import Transformer


@dataclass(frozen=True)
class Adapter:
    """These are the `adapter.*` config keys. The defaults train everything."""

    rank: int = 0  # Above 0, the body is frozen, and each matrix in its layers gains a product of this rank.
    alpha: float = 16.0  # That product is multiplied by alpha / rank.
    frozen: bool = False  # Freeze the body even with no rank, so that only the heads learn.

    def __post_init__(self) -> None:
        require(self.rank >= 0, f"adapter.rank (--lora) must not be negative, and is {self.rank}")
        require(self.alpha > 0, f"adapter.alpha must be positive, not {self.alpha}")

    @property
    def freezes(self) -> bool:
        return self.frozen or self.rank > 0

    def split(self, arch: Filled, boxed: Params, key: Array) -> tuple[Params, Params]:
        """From a whole model's parameters, boxed with their axes: those to train, and those that stay as they are."""
        body = ["embedding", "encoder", "decoder", *["output", "transform", "pooler"] * arch.token_head]
        frozen = {name: part for name, part in boxed.items() if name in body and self.freezes}
        trained = {name: part for name, part in boxed.items() if name not in frozen}
        if self.rank:
            kernels = {
                path: box for path, box in flatten_dict(frozen).items() if path[-1] == "kernel" and "layers" in path
            }
            keys = jax.random.split(key, len(kernels))
            factors = {
                path[:-1]: self._factors(kernels[path], key) for path, key in zip(sorted(kernels), keys, strict=True)
            }
            trained["lora"] = unflatten_dict(factors)
        return trained, frozen

    def _factors(self, kernel: Any, key: Array) -> Params:
        (layers, inputs, outputs), (_, input_axis, output_axis) = kernel.value.shape, kernel.names
        down = jax.random.normal(key, (layers, inputs, self.rank)) * (3 * inputs) ** -0.5
        return {
            "down": nn.Partitioned(down, ("layers", input_axis, "hidden")),
            "up": nn.Partitioned(jnp.zeros((layers, self.rank, outputs)), ("layers", "hidden", output_axis)),
        }

    def merge(self, trained: Params, frozen: Params) -> Params:
        """The whole model's parameters."""
        if not self.rank:
            return {**frozen, **trained}
        params, factors = flatten_dict({**frozen, **trained}), flatten_dict(trained["lora"])
        for *module, name in factors:
            if name == "down":
                change = product("nir,nro->nio", factors[*module, "down"], factors[*module, "up"])
                params[*module, "kernel"] += self.alpha / self.rank * change
        return unflatten_dict({path: leaf for path, leaf in params.items() if path[0] != "lora"})


def abstract_parts(model: Transformer, adapter: Adapter) -> tuple[Params, Params]:
    """The shapes and logical axes of what `Adapter.split` gives."""
    return jax.eval_shape(lambda boxed: adapter.split(model.arch, boxed, jax.random.key(0)), model.abstract_params())
