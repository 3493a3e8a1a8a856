"""The `valid/` metrics of a run."""

import functools
import math

import jax
import numpy as np

from bertgpt import console, metrics
from bertgpt.data.keyed import mix
from bertgpt.model import adapting
from bertgpt.model.arch import Compute
from bertgpt.model.stack import Params
from bertgpt.model.transformer import Transformer
from bertgpt.supply.text import ValidationBatches
from bertgpt.tasks.labelled import Subject
from bertgpt.training.job import Job
from bertgpt.training.meter import Sums
from bertgpt.training.prefetch import Feed
from bertgpt.training.step import State, Trainer
from bertgpt.training.tuning import Tuning


def validate(job: Job, trainer: Trainer, state: State) -> metrics.Line:
    params = adapting.merge(trainer.adapter, state.params, state.frozen)
    return _on_examples(job, trainer, params) if isinstance(job, Tuning) else _on_text(job, trainer, params)


def _on_examples(job: Tuning, trainer: Trainer, params: Params) -> metrics.Line:
    """As `eval` scores them. `eval.tokens` goes by the training examples' length."""
    tokens_each = job.batches.tokens_per_step * job.batches.steps_per_epoch / len(job.train)
    sample = np.argsort(mix(np.arange(len(job.valid))))[: math.ceil(job.settings.eval.tokens / tokens_each)]
    chosen = [job.valid[index] for index in np.sort(sample)]
    if len(chosen) < len(job.valid):
        console.say_once(
            f"While training, eval.tokens allows {len(chosen):,} of {len(job.valid):,} validation examples."
        )
    module = Transformer(job.model.arch, job.model.heads, Compute(trainer.model.compute.dtype))
    scores = job.task.score(Subject(job.form, module, params, job.generation), chosen)
    return {f"valid/{name}": value for name, value in scores.metrics().items()}


def _on_text(job: Job, trainer: Trainer, params: Params) -> metrics.Line:
    """Sources share `eval.tokens` in proportion to their size, and each target weighs the same."""
    settings, streams = job.settings, job.streams.valid
    share = settings.eval.tokens / sum(stream.tokens for stream in streams.values())
    total, size, line, batch_size = Sums(), 0.0, {}, settings.batch_size // settings.accumulate
    feed = Feed(trainer.mesh, batch_size)
    for name, stream in streams.items():
        results = []
        batches = ValidationBatches(stream, job.task, job.layout, share * stream.tokens, batch_size)
        for rows in feed(functools.partial(batches.at, rows=feed.rows), range(len(batches))):
            results.append(trainer.evaluate(params, rows.batch))
            size += rows.bytes
        results = jax.device_get(results)
        line[f"valid/loss/{name}"] = Sums().add(results).loss()
        total.add(results)
    if job.task.for_validation().scores_all_text:
        size = feed.total(size)
        line["valid/bits_per_byte"] = total.losses["tokens"] / math.log(2) / size if size else math.nan
    return {"valid/loss": total.loss(), **line}
