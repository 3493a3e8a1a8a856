"""The base class of the tasks that learn from labelled examples. They share the train step with pretraining."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jax import Array

from bertgpt.batch import Batch, Target, Tokens
from bertgpt.data.packing import pad_rows, with_prompts
from bertgpt.data.tables.columns import Wanted
from bertgpt.data.tokenizers.template import TokenTemplate
from bertgpt.devices import sharding
from bertgpt.inference import data_parallel
from bertgpt.inference.decoding.options import Generation
from bertgpt.model.arch import Filled, Head
from bertgpt.model.context import read_both_ways
from bertgpt.model.stacking import Params
from bertgpt.model.transformer import Transformer
from bertgpt.tasks.finetuning.spec import Example, Row, TaskSpec
from bertgpt.tasks.task import Task
from bertgpt.utils.metric import Metric
from bertgpt.utils.scores import Scores

Predictions = list[dict[str, Any]]


class EvaluatedModel(NamedTuple):
    """The model that a task predicts with or scores. Arguments named `subject` hold one."""

    form: TaskSpec
    module: Transformer
    params: Params
    generation: Generation = Generation()


@dataclass(frozen=True)
class Labelled(Task):
    """A fine-tuning task. It reads examples from a table, turns them into rows, and scores a model's predictions."""

    target: ClassVar[str]
    """The name of its target, and of its head if it has one."""
    metrics: ClassVar[tuple[str | Metric, ...]]
    """The metrics that can choose the best checkpoint. The first is the default. Declare your own as a `Metric`."""
    per_row: ClassVar[int] = 0
    """The fewest labels that a row has, if they belong to the whole row and not to its positions."""
    real_valued: ClassVar[bool] = False
    """Whether labels are floats, as in regression."""
    couples_rows: ClassVar[bool] = False
    """Whether a row's loss depends on the others in its batch."""

    def read(self, wanted: Wanted, labelled: bool = True) -> list[Example]:
        """The examples in the user's files. Without `labelled`, the files need no labels."""
        raise NotImplementedError

    def group(self, example: Example) -> str:
        """Examples of one group go to the same side of the validation split."""
        return example.texts[0]

    def body(self, arch: Filled) -> Filled:
        """The part of a pretrained architecture that the task keeps."""
        return dataclasses.replace(arch, token_head=False, pooler=None, generator_share=0)

    def head(self, examples: Sequence[Example], earlier: Head | None) -> Head | None:
        """The head to train. `earlier` is the pretrained model's head of the same name, to be kept if it fits."""
        return None

    def framed(self, form: TaskSpec, examples: Sequence[Example]) -> TokenTemplate:
        """The special-token template of the fine-tuned model."""
        return form.framing

    def generation(self, form: TaskSpec, rows: Sequence[Row]) -> Generation:
        """The generation settings of the fine-tuned model."""
        return Generation()

    def aligned(self, examples: list[Example], form: TaskSpec) -> list[Example]:
        """The examples, with labels spelt as the head spells them. A label that the head lacks is an error."""
        return examples

    def rows(self, examples: Sequence[Example], form: TaskSpec) -> list[Row]:
        """The rows to train on."""
        raise NotImplementedError

    def outputs(self, model: Transformer, x_BLD: Array, batch: Batch) -> Array:
        """The head's logits."""
        return model.logits(x_BLD, name=self.target)

    def predict(self, subject: EvaluatedModel, examples: Sequence[Example]) -> Predictions:
        """One dict for each example."""
        raise NotImplementedError

    def score(self, subject: EvaluatedModel, examples: Sequence[Example]) -> Scores:
        """The task's metrics on labelled examples."""
        raise NotImplementedError

    def inputs(self, rows: Sequence[Row], form: TaskSpec, multiple: int = 1) -> Batch:
        """A batch with no targets. It is padded to one of a few lengths, so that few shapes are compiled."""
        pad = form.tokenizer.special.pad
        tokens = pad_rows([row.ids for row in rows], pad, multiple=multiple)
        if form.arch.token_types > 1:
            tokens = tokens._replace(types=in_second(rows, tokens))
        if not form.arch.token_head:
            tokens = read_both_ways(tokens, form.arch)
        elif form.arch.bidirectional == "prefix":
            tokens = with_prompts(tokens, [row.at[0] if row.at else 0 for row in rows])
        if len(form.arch.stacks) == 1:
            return Batch(decoder=tokens) if form.arch.decoder_layers else Batch(encoder=tokens)

        decoder_start = form.framing.decoder_start or 0
        decoder_rows = [row.decoder or [decoder_start, *row.ids[:-1]] for row in rows]
        return Batch(encoder=tokens, decoder=pad_rows(decoder_rows, pad, multiple=multiple))

    def collate(self, rows: Sequence[Row], form: TaskSpec, size: int, multiple: int = 1) -> Batch:
        """A training batch of `size` rows. A short one is filled up with copies of its last row, of weight 0."""
        filler = [rows[-1]] * (size - len(rows))
        all_rows = [*rows, *filler]
        batch = self.inputs(all_rows, form, multiple)

        at_BP = None
        positions = batch.last.ids.shape[1]
        if rows[0].at is not None:
            at_BP = pad_rows([row.at or () for row in all_rows], 0).ids
            positions = at_BP.shape[1]

        label_count = max(self.per_row, len(rows[0].labels)) if self.per_row else positions
        labels_BP = np.full((size, label_count), np.nan)
        for index, row in enumerate(rows):
            labels_BP[index, : len(row.labels)] = row.labels
        weights_BP = np.isfinite(labels_BP).astype(np.float32)
        dtype = np.float32 if self.real_valued else np.int32
        target = Target(at=at_BP, labels=np.nan_to_num(labels_BP).astype(dtype), weights=weights_BP)
        return batch._replace(targets={self.target: target})

    def run(self, subject: EvaluatedModel, rows: Sequence[Row]) -> list[np.ndarray]:
        """Runs the model on the rows, in batches of like length, and returns `outputs` for each row."""
        row_outputs: list[Any] = [None] * len(rows)
        for indices in data_parallel.in_batches(subject.params, [len(row.ids) for row in rows]):
            batch = self.inputs([rows[index] for index in indices], subject.form)
            outputs = sharding.to_host(_outputs(self, subject.module, subject.params, batch))
            for index, output in zip(indices, outputs, strict=True):
                row_outputs[index] = output.astype(float)
        return row_outputs


@data_parallel.over_mesh
@functools.partial(jax.jit, static_argnums=(0, 1))
def _outputs(task: Labelled, model: Transformer, params: Params, batch: Batch) -> Array:
    bound = model.bind({"params": params})
    return task.outputs(bound, bound(batch), batch)


def in_second(rows: Sequence[Row], tokens: Tokens) -> np.ndarray:
    """`[B, L]`: 1 in the second text of a pair, and 0 elsewhere. These are BERT's token type ids."""
    second_starts_B1 = np.array([[row.second or len(row.ids)] for row in rows])
    positions_L = np.arange(tokens.ids.shape[1])
    return (positions_L >= second_starts_B1) * tokens.segments


def first_stack(arch: Filled) -> Filled:
    """An encoder-decoder's encoder alone. A model with one stack is returned as it is."""
    if len(arch.stacks) == 2:
        return dataclasses.replace(arch, decoder_layers=0, causal=False)
    return arch


def beside(examples: Sequence[Example], predictions: Predictions) -> Predictions:
    """Each prediction, with its example's `input` and `expected` label added."""
    records = []
    for example, prediction in zip(examples, predictions, strict=True):
        shown_input = example.texts[0] if len(example.texts) == 1 else example.texts
        records.append({"input": shown_input, "expected": example.label, **prediction})
    return records
