"""The tasks that learn from labelled examples. They share the train step with pretraining."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jax import Array

from bertgpt.batch import Batch, Target, Tokens
from bertgpt.data.packing import pad_rows
from bertgpt.data.tables.columns import Wanted
from bertgpt.data.tokenizers.template import TokenTemplate
from bertgpt.devices import sharding
from bertgpt.inference import data_parallel
from bertgpt.inference.decoding.options import Generation
from bertgpt.model.arch import Filled, Head
from bertgpt.model.stack import Params
from bertgpt.model.transformer import Transformer
from bertgpt.tasks.finetuning.spec import Example, Row, TaskSpec
from bertgpt.tasks.task import Task
from bertgpt.utils.scores import Scores

Predictions = list[dict[str, Any]]


class EvaluatedModel(NamedTuple):
    """A model to ask."""

    form: TaskSpec
    module: Transformer
    params: Params
    generation: Generation = Generation()


@dataclass(frozen=True)
class Labelled(Task):
    target: ClassVar[str]
    """The name of its target, and of its head if it has one."""
    metrics: ClassVar[tuple[str, ...]]
    """Those that can judge a checkpoint. The first is the default."""
    per_row: ClassVar[int] = 0
    """How many labels a row has, if they belong to no position."""
    real_valued: ClassVar[bool] = False
    couples_rows: ClassVar[bool] = False
    """Whether a row's loss depends on the others in its batch."""

    def read(self, wanted: Wanted, labelled: bool = True) -> list[Example]:
        raise NotImplementedError

    def group(self, example: Example) -> str:
        """Examples of one group are held out together."""
        return example.texts[0]

    def body(self, arch: Filled) -> Filled:
        """What it keeps of a pretrained model."""
        return dataclasses.replace(arch, token_head=False, pooler=None)

    def head(self, examples: Sequence[Example], earlier: Head | None) -> Head | None:
        """`earlier` is the pretrained model's head of this name, to be kept if it will do."""
        return None

    def framed(self, form: TaskSpec, examples: Sequence[Example]) -> TokenTemplate:
        """How the trained model expects its text."""
        return form.framing

    def generation(self, form: TaskSpec, rows: Sequence[Row]) -> Generation:
        return Generation()

    def aligned(self, examples: list[Example], form: TaskSpec) -> list[Example]:
        """With labels as the head spells them. It refuses one that the head cannot give."""
        return examples

    def rows(self, examples: Sequence[Example], form: TaskSpec) -> list[Row]:
        """To train on."""
        raise NotImplementedError

    def outputs(self, model: Transformer, x_BLD: Array, batch: Batch) -> Array:
        return model.logits(x_BLD, name=self.target)

    def predict(self, subject: EvaluatedModel, examples: Sequence[Example]) -> Predictions:
        raise NotImplementedError

    def score(self, subject: EvaluatedModel, examples: Sequence[Example]) -> Scores:
        raise NotImplementedError

    def inputs(self, rows: Sequence[Row], form: TaskSpec, multiple: int = 1) -> Batch:
        """Padded to one of a few lengths."""
        pad, start = form.tokenizer.special.pad, form.framing.decoder_start or 0
        tokens = pad_rows([row.ids for row in rows], pad, multiple=multiple)
        if form.arch.token_types > 1:
            tokens = tokens._replace(types=in_second(rows, tokens))
        if len(form.arch.stacks) == 1:
            return Batch(decoder=tokens) if form.arch.decoder_layers else Batch(encoder=tokens)
        return Batch(tokens, pad_rows([row.decoder or [start, *row.ids[:-1]] for row in rows], pad, multiple=multiple))

    def collate(self, rows: Sequence[Row], form: TaskSpec, size: int, multiple: int = 1) -> Batch:
        """A batch of `size` rows. Repeats that weigh nothing fill it out."""
        real, rows = len(rows), [*rows, *[rows[-1]] * (size - len(rows))]
        batch = self.inputs(rows, form, multiple)
        at = None if rows[0].at is None else pad_rows([row.at or () for row in rows], 0).ids
        labels = np.full((size, self.per_row or (batch.last.ids if at is None else at).shape[1]), np.nan)
        for index, row in enumerate(rows[:real]):
            labels[index, : len(row.labels)] = row.labels
        values = np.nan_to_num(labels).astype(np.float32 if self.real_valued else np.int32)
        return batch._replace(targets={self.target: Target(at, values, np.isfinite(labels).astype(np.float32))})

    def run(self, subject: EvaluatedModel, rows: Sequence[Row]) -> list[np.ndarray]:
        """`outputs` for each row."""
        found: list[Any] = [None] * len(rows)
        for indices in data_parallel.in_batches(subject.params, [len(row.ids) for row in rows]):
            batch = self.inputs([rows[index] for index in indices], subject.form)
            outputs = sharding.to_host(_outputs(self, subject.module, subject.params, batch))
            for index, output in zip(indices, outputs, strict=True):
                found[index] = output.astype(float)
        return found


@data_parallel.over_mesh
@functools.partial(jax.jit, static_argnums=(0, 1))
def _outputs(task: Labelled, model: Transformer, params: Params, batch: Batch) -> Array:
    bound = model.bind({"params": params})
    return task.outputs(bound, bound(batch), batch)


def in_second(rows: Sequence[Row], tokens: Tokens) -> np.ndarray:
    """`[B, L]`: 1 in the second text of a pair."""
    starts = np.array([[row.second or len(row.ids)] for row in rows])
    return (np.arange(tokens.ids.shape[1]) >= starts) * tokens.segments


def first_stack(arch: Filled) -> Filled:
    """An encoder-decoder's encoder."""
    return dataclasses.replace(arch, decoder_layers=0, causal=False) if len(arch.stacks) == 2 else arch


def beside(examples: Sequence[Example], predictions: Predictions) -> Predictions:
    """Each prediction, after its example."""
    return [
        {"input": example.texts[0] if len(example.texts) == 1 else example.texts, "expected": example.label, **found}
        for example, found in zip(examples, predictions, strict=True)
    ]
