"""What layers report with Flax's `sow`, and its means over the tokens of a batch."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jax import Array

from bertgpt.batch import Batch
from bertgpt.model.stacking import unstack
from bertgpt.utils.errors import require

# Flax collections. A user's layer sows into the first two, and `log.layers` asks for the next two.
LOSSES = "losses"
METRICS = "metrics"
MEANS = "layer_means"
MAXIMA = "layer_maxima"
ATTENTION_MAPS = "attention_maps"
Z_LOSS = "z_loss"


class Sown(NamedTuple):
    stack: str
    layer: int
    name: str
    value: Array

    @property
    def layer_metric(self) -> str:
        return layer_metric(self.name, f"{self.stack}.{self.layer}")


class Summary(NamedTuple):
    """Over the micro-batches of a batch, `loss` and `means` add up."""

    loss: Array | float
    means: dict[str, Array]
    """By their names in `metrics.jsonl`."""
    maxima: dict[str, Array]


def layer_metric(quantity: str, where: str) -> str:
    return f"layers/{quantity}/{where}"


def check_collections(variables: Mapping[str, Any]) -> None:
    """Refuses a collection that the train step would drop, such as `batch_stats` or a misspelt `losses`."""
    for collection in variables:
        require(
            collection in ("params", LOSSES, METRICS, "intermediates", "cache"),
            f"a layer uses the Flax collection {collection!r}: it may have parameters, and sow `losses` and `metrics`",
        )


def by_layer(variables: Mapping[str, Any], collection: str) -> Iterator[Sown]:
    """Each array in a collection, whether the layers were scanned or unrolled."""
    for (stack, layer, *_, name), values in flatten_dict(unstack(variables.get(collection, {}))).items():
        for value in jax.tree.leaves(values):
            yield Sown(stack, int(layer.removeprefix("layer_")), name, jnp.asarray(value, jnp.float32))


def real_tokens(batch: Batch) -> dict[str, Array]:
    """`[B, L]` for each stack: false at padding, and in a row with no target, such as one that fills a batch up."""
    has_target_B = jnp.stack([target.weights.any(1) for target in batch.targets.values()]).any(0)
    real = {}
    for stack, tokens in (("encoder", batch.encoder), ("decoder", batch.decoder)):
        if tokens is not None:
            is_text_BL = jnp.ones(tokens.ids.shape, bool) if tokens.segments is None else tokens.segments > 0
            real[stack] = is_text_BL & has_target_B[:, None]
    return real


def summarise(variables: Mapping[str, Any], batch: Batch, tokens: Mapping[str, Array], each_layer: bool) -> Summary:
    """Sums the layers' losses, and averages their metrics. `tokens` counts each stack's in the whole global batch."""
    real = real_tokens(batch)

    def rows_of(sown: Sown) -> str:
        return "encoder" if sown.stack == "generator" else sown.stack

    def mean(sown: Sown) -> Array:
        real_BL = real[rows_of(sown)]
        require(
            sown.value.shape in ((), real_BL.shape),
            f"a layer sows {sown.name} with the shape {sown.value.shape}: sow one value for each token, or one scalar",
        )
        return jnp.where(real_BL, sown.value, 0).sum() / jnp.maximum(tokens[rows_of(sown)], 1)

    losses = collections.defaultdict(list)
    for sown in by_layer(variables, LOSSES):
        losses[f"train/{sown.name}_loss"].append(mean(sown))

    metrics = collections.defaultdict(list)
    for sown in by_layer(variables, METRICS):
        name = f"train/{sown.name}"
        require(name not in ("train/loss", *losses), f"a layer sows the metric {sown.name}, and {name} is taken")
        metrics[name].append(mean(sown))
        if each_layer:
            metrics[sown.layer_metric].append(mean(sown))
    for sown in by_layer(variables, MEANS):
        metrics[sown.layer_metric].append(mean(sown))

    maxima = collections.defaultdict(list)
    for sown in by_layer(variables, MAXIMA):
        maxima[sown.layer_metric].append(jnp.where(real[rows_of(sown)], sown.value, -jnp.inf).max())

    summed_losses = {name: jnp.stack(values).sum() for name, values in losses.items()}
    return Summary(
        loss=sum(summed_losses.values(), 0.0),
        means=summed_losses | {name: jnp.stack(values).mean() for name, values in metrics.items()},
        maxima={name: jnp.stack(values).max() for name, values in maxima.items()},
    )
