"""The `valid/` metrics of a run."""

import functools
import math
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from bertgpt.data.corpus import Stream
from bertgpt.data.keyed import mix
from bertgpt.devices import hardware
from bertgpt.inference.decoding.options import Generation
from bertgpt.loaders.prefetch import Prefetcher
from bertgpt.loaders.text import ValidationLoader
from bertgpt.model.arch import Compute
from bertgpt.model.stack import Params
from bertgpt.model.transformer import Transformer
from bertgpt.settings import Settings
from bertgpt.tasks import Labelled, Layout
from bertgpt.tasks.finetuning.labelled import EvaluatedModel
from bertgpt.tasks.finetuning.spec import Example, TaskSpec
from bertgpt.training import metrics
from bertgpt.training.meter import Sums
from bertgpt.training.step import Trainer
from bertgpt.utils import console


def on_text(
    trainer: Trainer, params: Params, streams: Mapping[str, Stream], layout: Layout, settings: Settings
) -> metrics.Line:
    """Sources share `eval.tokens` in proportion to their size, and each target weighs the same."""
    share = settings.eval.tokens / sum(stream.tokens for stream in streams.values())
    batch_size = settings.batch_rows // trainer.accumulate
    prefetcher = Prefetcher(trainer.mesh, batch_size)
    total = Sums()
    host_bytes = 0.0
    line = {}
    for name, stream in streams.items():
        loader = ValidationLoader(stream, trainer.task, layout, share * stream.tokens, batch_size, settings.data.tuning)
        build = functools.partial(loader.at, rows=prefetcher.rows)
        results = []
        for loaded in prefetcher(build, range(len(loader))):
            results.append(trainer.evaluate(params, loaded.batch))
            hardware.wait_if_simulated(trainer.mesh, results[-1])
            host_bytes += loaded.bytes
        results = jax.device_get(results)
        line[f"valid/loss/{name}"] = Sums().add(results).loss()
        total.add(results)

    if trainer.task.for_validation().scores_all_text:
        bits = total.losses["tokens"] / math.log(2)
        text_bytes = prefetcher.total(host_bytes)
        line["valid/bits_per_byte"] = bits / text_bytes if text_bytes else math.nan
    return {"valid/loss": total.loss(), **line}


def on_examples(
    trainer: Trainer, params: Params, examples: Sequence[Example], limit: int, spec: TaskSpec, generation: Generation
) -> metrics.Line:
    """As `eval` scores them. Every validation takes the same `limit` of them."""
    assert isinstance(trainer.task, Labelled)
    shuffled = np.argsort(mix(np.arange(len(examples))))
    chosen = [examples[index] for index in np.sort(shuffled[:limit])]
    if len(chosen) < len(examples):
        console.say_once(
            f"While training, eval.tokens allows {len(chosen):,} of {len(examples):,} validation examples."
        )
    module = Transformer(spec.arch, spec.heads, Compute(trainer.model.compute.dtype))
    scores = trainer.task.score(EvaluatedModel(spec, module, params, generation), chosen)
    return {f"valid/{name}": value for name, value in scores.metrics().items()}
