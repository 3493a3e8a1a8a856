"""Fills in the `finetune` recipe for one model, trains, and scores the best checkpoint."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax

from bertgpt import config
from bertgpt.checkpoints import formats, runs
from bertgpt.model import cost
from bertgpt.model.arch import Adapter, Filled
from bertgpt.training import loop, record
from bertgpt.training.job import Job
from bertgpt.training.job.data import Data
from bertgpt.utils import schema
from bertgpt.utils.scores import Scores


class Outcome(NamedTuple):
    scores: Scores
    facts: dict[str, Any]


def learning_rate(arch: Filled, adapter: Adapter) -> float:
    """In inverse proportion to the width: 5e-5 for BERT-base, and 3e-4 at a width of 128."""
    if adapter.frozen and not adapter.rank:
        return 3e-3
    rate = 0.04 / arch.width * (4 if arch.positions == "buckets" else 1)  # T5's weights are far larger than others'.
    return float(f"{min(rate * (8 if adapter.rank else 1), 3e-3):.2g}")


def recipe(model: str, task: str, overrides: schema.Flat, run: runs.Run) -> record.Recipe:
    """A resume takes the values that the run began with, and so does not need the model."""
    found = record.recipe(f"finetune:{task}", run)
    if run.exists():
        return found
    arch, values, devices = formats.find_model(model).arch, found.values, jax.device_count()
    fitted = {
        "optim.lr": learning_rate(arch, schema.build(Adapter, overrides, "adapter.")),
        "seq_len": min(values["seq_len"], arch.context),
        "batch_size": -(-values["batch_size"] // devices) * devices,
    }
    return found._replace(values=values | fitted)


def finetune(
    model: str,
    task: str,
    overrides: schema.Flat,
    run: runs.Run,
    test: Sequence[str] = (),
    allow_code_change: bool = False,
    limit: int | None = None,
) -> Outcome:
    """`overrides` name the data. It scores `test` or else the validation data, up to `limit` examples."""
    filled = recipe(model, task, overrides, run)
    resolved = config.resolve(config.override(filled.values, {"init": model, **overrides}))
    seen: list[tuple[Data, Iterable[Any]]] = []

    def read_test(job: Job) -> None:  # Now, so that a fault in it does not wait for the end of training.
        seen.append((job.data, job.data.test_set(test)))

    best = loop.run_job(resolved, run, filled, allow_code_change, read_test)
    [(data, test_set)] = seen
    facts: dict[str, Any] = {
        "train_examples": data.train_size,
        "scored_on": "test" if test else "valid",
        "step": best.step,
        "parameters": sum(cost.parameters(best.module).values()),
        "trained_parameters": run.record()["trained_parameters"],
    }
    if best.layer_weights:
        facts["layer_weights"] = best.layer_weights
    return Outcome(data.score(best, itertools.islice(test_set, limit)), facts)
