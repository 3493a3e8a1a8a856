"""Fills in the `finetune` recipe for one model, trains, and scores the best checkpoint."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax

from bertgpt import config, parts
from bertgpt.checkpoints import formats, runs
from bertgpt.model import cost
from bertgpt.model.arch import Adapter, Filled
from bertgpt.training import loop, record
from bertgpt.training.job import Job
from bertgpt.training.job.architecture import NOT_INHERITED
from bertgpt.training.job.data import Data
from bertgpt.utils import schema
from bertgpt.utils.scores import Scores
from bertgpt.utils.usercode import Code

_HIGHEST_RATE = 3e-3
_BERT_EMBEDDING_STD = 0.02


class Outcome(NamedTuple):
    scores: Scores
    facts: dict[str, Any]


def learning_rate(arch: Filled, adapter: Adapter) -> float:
    """In inverse proportion to the width: 5e-5 for BERT-base, and 3e-4 at a width of 128."""
    if adapter.frozen and not adapter.rank:  # Only a head is trained.
        return _HIGHEST_RATE
    width = arch.width
    if arch.base_width and not adapter.rank:  # The transfer rules scale the rate on from there.
        width = arch.base_width
    rate = 0.04 / width
    if arch.positions == "buckets":  # T5's weights are far larger than others'.
        rate *= 4
    if adapter.rank:
        rate *= 8
    return float(f"{min(rate, _HIGHEST_RATE):.2g}")


def embedding_rate_scale(arch: Filled, adapter: Adapter) -> float:
    """The dial's untied embeddings are far larger than BERT's, and would hardly move at the other weights' rate."""
    if arch.base_width and not arch.tied and not adapter.freezes:
        return max(1.0, arch.embedding_std / _BERT_EMBEDDING_STD)
    return 1.0


def recipe(model: str, task: str, overrides: schema.Flat, run: runs.Run, code: Code = ()) -> record.Recipe:
    """A resume takes the values that the run began with, and so does not need the model."""
    if run.exists():
        return record.recipe(f"finetune:{task}", run, code)
    return fitted_recipe(model, task, overrides, code)


def fitted_recipe(model: str, task: str, overrides: schema.Flat, code: Code = ()) -> record.Recipe:
    generic = record.recipe(f"finetune:{task}", None, code)
    arch = formats.find_model(model, code).arch
    adapter = schema.build(Adapter, overrides, "adapter.")
    rows_per_device = math.ceil(generic.values["batch_size"] / jax.device_count())
    fitted = {
        "optim.lr": learning_rate(arch, adapter),
        "optim.groups.embedding.lr_scale": embedding_rate_scale(arch, adapter),
        "seq_len": min(generic.values["seq_len"], arch.context),
        "batch_size": rows_per_device * jax.device_count(),
    }
    # With the model's own values in the recipe, a `model.*` key that differs is one that the user set.
    own_keys = [f"model.{name}" for name in (*NOT_INHERITED, "context")]
    inherited = {key: value for key, value in parts.arch_keys(arch).items() if key not in own_keys}
    return generic._replace(values=generic.values | inherited | fitted)


def finetune(
    model: str,
    task: str,
    overrides: schema.Flat,
    run: runs.Run,
    test: Sequence[str] = (),
    allow_code_change: bool = False,
    limit: int | None = None,
    code: Code = (),
) -> Outcome:
    """`overrides` name the data. It scores `test` or else the validation data, up to `limit` examples."""
    filled = recipe(model, task, overrides, run, code)
    resolved = config.resolve(config.override(filled.values, {"init": model, **overrides}))
    seen: list[tuple[Data, Iterable[Any]]] = []

    def read_test(job: Job) -> None:  # Now, so that a fault in it does not wait for the end of training.
        seen.append((job.data, job.data.test_set(test)))

    best = loop.run_job(resolved, run, filled, allow_code_change, read_test, code)
    [(data, test_set)] = seen
    facts: dict[str, Any] = {
        "train_examples": data.train_size,
        "scored_on": "test" if test else "valid",
        "step": best.step,
        "parameters": cost.total_parameters(best.module),
        "trained_parameters": run.record()["trained_parameters"],
    }
    if best.layer_weights:
        facts["layer_weights"] = best.layer_weights
    return Outcome(data.score(best, itertools.islice(test_set, limit)), facts)
