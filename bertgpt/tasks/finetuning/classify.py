"""Classification and regression, of texts or of pairs."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from jax import Array
from scipy.special import log_softmax

from bertgpt.batch import Batch
from bertgpt.data.tables import columns
from bertgpt.data.tables.columns import Wanted
from bertgpt.data.tokenizers.template import TokenTemplate
from bertgpt.model import loss
from bertgpt.model.arch import Head
from bertgpt.model.transformer import Transformer, pool
from bertgpt.tasks.finetuning.labelled import EvaluatedModel, Labelled, Predictions, beside
from bertgpt.tasks.finetuning.spec import Example, Row, TaskSpec
from bertgpt.utils import console, scores
from bertgpt.utils.errors import UserError, require

MOST_CLASSES = 10_000


@dataclass(frozen=True)
class _WholeText(Labelled):
    target = "classify"  # As in `transformers`, a regression is a classifier with one output.
    per_row = 1

    def read(self, wanted: Wanted, labelled: bool = True) -> list[Example]:
        found = wanted.open()
        usual, guess = (columns.SCORES, found.numbers) if self.real_valued else (columns.LABELS, found.classes)
        label = [found.label(usual, guess)] if labelled else []
        texts = found.texts(label or found.usual(usual), (wanted.count,) if wanted.count else (1, 2))
        return [
            Example(tuple(columns.as_text(cell, where).strip() for cell in cells[: len(texts)]), cells[-1], where)
            for where, cells in found.rows({"text": texts, "label": label}, () if labelled else texts)
        ]

    def framed(self, form: TaskSpec, examples: Sequence[Example]) -> TokenTemplate:
        return dataclasses.replace(
            form.framing, between=form.between or (form.tokenizer.special.separator,), texts=len(examples[0].texts)
        )

    def outputs(self, model: Transformer, x_BLD: Array, batch: Batch) -> Array:
        return model.logits(pool(x_BLD, batch.last.segments, model.heads[0].pooling), name=self.target)

    def _logits(self, subject: EvaluatedModel, examples: Sequence[Example]) -> np.ndarray:
        if (count := subject.form.framing.texts) and any(len(example.texts) != count for example in examples):
            console.warn(f"this model was trained on {'pairs' if count > 1 else 'single texts'}, which these are not")
        return np.array(self.run(subject, subject.form.cut_rows(examples)))


@dataclass(frozen=True)
class Classify(_WholeText):
    labels: tuple[str, ...] = ()  # The classes, in the head's order. With none, those of the training data, sorted.

    metrics = ("accuracy", "f1", "matthews", "loss")

    def read(self, wanted: Wanted, labelled: bool = True) -> list[Example]:
        found = super().read(wanted, labelled)
        return (
            [example._replace(label=columns.as_label(example.label, example.where)) for example in found]
            if labelled
            else found
        )

    def head(self, examples: Sequence[Example], earlier: Head | None) -> Head:
        labels = self.labels or in_order(example.label for example in examples)
        where = examples[0].where.rpartition(",")[0]
        require(len(labels) > 1, f"{where} has only one label, {labels[0]!r}: a classifier needs two")
        many = len(labels) > MOST_CLASSES or len(labels) > 50 + len(examples) / 2
        require(not many, f"{where} has {len(labels):,} different labels: choose another --label, or --task regress")
        spellings = collections.Counter(label.casefold() for label in labels)
        if twins := [label for label in labels if spellings[label.casefold()] > 1]:
            console.warn(f"the labels {', '.join(map(repr, twins))} differ only in letter case, and are kept apart")
        if earlier and not self.labels and set(labels) <= set(earlier.labels):
            return earlier
        return Head(self.target, len(labels), labels=labels)

    def aligned(self, examples: list[Example], form: TaskSpec) -> list[Example]:
        names = match_labels(examples, form.head.labels, by_number=form.framing.texts is None)
        return [example._replace(label=names[example.label]) for example in examples]

    def rows(self, examples: Sequence[Example], form: TaskSpec) -> list[Row]:
        numbers = {label: number for number, label in enumerate(form.head.labels)}
        return [row._replace(labels=[numbers[examples[row.example].label]]) for row in form.cut_rows(examples)]

    def loss(self, model: Transformer, x_BLD: Array, batch: Batch) -> dict[str, Array]:
        target = batch.targets[self.target]
        losses = loss.cross_entropy(self.outputs(model, x_BLD, batch)[:, None], target.labels)
        return {self.target: (losses * target.weights).sum()}

    def predict(self, subject: EvaluatedModel, examples: Sequence[Example]) -> Predictions:
        return verdicts(subject.form.head.labels, log_softmax(self._logits(subject, examples), 1))

    def score(self, subject: EvaluatedModel, examples: Sequence[Example]) -> scores.Scores:
        labels, log_p = subject.form.head.labels, log_softmax(self._logits(subject, examples), 1)
        true = [labels.index(example.label) for example in examples]
        return scores.classification(beside(examples, verdicts(labels, log_p)), true, log_p)


@dataclass(frozen=True)
class Regress(_WholeText):
    metrics = ("spearman", "pearson", "rmse", "loss")
    real_valued = True

    def read(self, wanted: Wanted, labelled: bool = True) -> list[Example]:
        found = super().read(wanted, labelled)
        values = columns.as_numbers([(example.where, example.label) for example in found]) if labelled else ()
        return [example._replace(label=value) for example, value in zip(found, values, strict=False)] or found

    def head(self, examples: Sequence[Example], earlier: Head | None) -> Head:
        values = np.array([example.label for example in examples])
        require(values.std() > 0, f"every training example has the value {values[0]:g}, so there is nothing to learn")
        if earlier and earlier.classes == 1:
            return earlier
        return Head(self.target, 1, labels=("score",), scale=float(values.std()), shift=float(values.mean()))

    def rows(self, examples: Sequence[Example], form: TaskSpec) -> list[Row]:
        return [row._replace(labels=[examples[row.example].label]) for row in form.cut_rows(examples)]

    def loss(self, model: Transformer, x_BLD: Array, batch: Batch) -> dict[str, Array]:
        target = batch.targets[self.target]
        errors = (self.outputs(model, x_BLD, batch) - target.labels) / model.heads[0].scale
        return {self.target: (errors**2 * target.weights).sum()}

    def predict(self, subject: EvaluatedModel, examples: Sequence[Example]) -> Predictions:
        return [{"score": value} for value in self._logits(subject, examples)[:, 0].tolist()]

    def score(self, subject: EvaluatedModel, examples: Sequence[Example]) -> scores.Scores:
        from scipy.stats import rankdata

        def summarise(rows: np.ndarray) -> dict[str, float]:
            squared = np.square(rows[:, 0] - rows[:, 1]).mean()
            return {
                "spearman": _correlation(rankdata(rows, axis=0)),
                "pearson": _correlation(rows),
                "rmse": squared**0.5,
                "loss": squared / subject.form.head.scale**2,
            }

        found = self.predict(subject, examples)
        stats = np.array([(example.label, one["score"]) for example, one in zip(examples, found, strict=True)])
        return scores.Scores(stats, summarise, beside(examples, found))


def _correlation(pairs: np.ndarray) -> float:
    return (pairs - pairs.mean(0)).prod(1).mean() / pairs.std(0).prod()


def in_order(labels: Iterable[str]) -> tuple[str, ...]:
    """Each once. Whole numbers go by their value."""
    return tuple(sorted(set(labels), key=lambda label: (len(label) if label.isdecimal() else np.inf, label)))


def verdicts(labels: Sequence[str], log_p: np.ndarray) -> Predictions:
    return [
        {"label": labels[row.argmax()], "scores": dict(zip(labels, np.exp(row).tolist(), strict=True))} for row in log_p
    ]


def match_labels(examples: Sequence[Example], known: Sequence[str], by_number: bool) -> dict[str, str]:
    """Each label in the data, as it is known: by its name in any letter case, or else by its number.

    Only an imported head is numbered as its data was. Ours are in sorted order, which a file's numbers need not be.
    """
    names = {name.casefold(): name for name in known} | {name: name for name in known}
    first = {example.label: example.where for example in reversed(examples)}
    if by_number and not any(map(str.isdecimal, known)) and all(map(str.isdecimal, first)):
        names = {str(number): name for number, name in enumerate(known)}
        console.say(f"Reading the labels as {', '.join(f'{number} = {name}' for number, name in names.items())}.")
    found = {label: names.get(label, names.get(label.casefold(), "")) for label in first}
    if unseen := [label for label, name in found.items() if not name][::-1]:
        raise UserError(
            f"{first[unseen[0]]}: the label {', '.join(map(repr, unseen[:5]))} was not seen in training, which had "
            f"{', '.join(map(repr, known[:20]))}: correct it, or train with all of them in task.labels"
        )
    return found
