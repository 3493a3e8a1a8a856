"""The coordinate check: how far a few steps move each activation. Under the right rules, width does not matter."""

import collections
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict

from bertgpt.batch import Batch
from bertgpt.devices import sharding
from bertgpt.model.stacking import Params, unstack
from bertgpt.model.transformer import Transformer
from bertgpt.pretrained import Model
from bertgpt.training import setup
from bertgpt.training.job import Job

STEPS = 4
MAX_SLOPE = 0.25  # Of log(change) against log(width). A missing rule gives 0.5 or more.
_SUBLAYERS = {"self": "attention", "cross": "cross-attention", "mlp": "MLP"}


def probe(model: Model, trial: Any) -> dict[str, float]:
    """A sweep's `Probe`: the RMS change of each kind of activation, on the first batch, since the run began."""
    job = Job(trial.config)
    first_params = sharding.local(setup.make_trainer(job).new_state(np.uint32(trial.seed)).params)
    batch = job.data.loader.at(0).batch
    before = _activations(model.module, first_params, batch)
    after = _activations(model.module, model.params, batch)
    return {name: float(np.sqrt(np.square(after[name] - before[name]).mean())) for name in before}


@jax.jit(static_argnums=0)
def _activations(module: Transformer, params: Params, batch: Batch) -> dict[str, jax.Array]:
    """The outputs of the layers and of their sublayers, each joined over depth, and the logits."""

    def forward(model: Transformer) -> jax.Array:
        return model.logits(model(batch), batch.targets["tokens"].at)

    def is_watched(layer: nn.Module, method: str) -> bool:
        return method == "__call__" and (layer.name in _SUBLAYERS or str(layer.name).startswith("layer_"))

    variables = {"params": unstack(params)}
    logits, captured = module.apply(
        variables, method=forward, capture_intermediates=is_watched, mutable="intermediates"
    )
    outputs: dict[str, list[jax.Array]] = collections.defaultdict(list)
    for (stack, *_, name, method), values in flatten_dict(captured["intermediates"]).items():
        if method == "__call__":
            outputs[f"{stack} {_SUBLAYERS.get(name, 'layers')}"] += values
    return {name: jnp.stack(values) for name, values in outputs.items()} | {"logits": logits}


def slope(changes_by_width: Mapping[int, float]) -> float:
    """The power of the width with which a change grows."""
    widths = list(changes_by_width)
    changes = np.maximum(list(changes_by_width.values()), np.finfo(float).tiny)
    return float(np.polyfit(np.log(widths), np.log(changes), 1)[0])
