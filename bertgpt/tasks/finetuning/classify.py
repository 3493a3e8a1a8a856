"""Classification and regression, of texts or of pairs."""

import collections
import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jax import Array
from scipy.special import log_softmax

from bertgpt.batch import Batch
from bertgpt.data.tables import columns, numbers
from bertgpt.data.tables.columns import Columns, Wanted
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
class WholeText(Labelled):
    """What classification and regression share: one label for a whole text or pair, predicted from a pooled vector."""

    target = "classify"  # As in `transformers`, a regression is a classifier with one output.
    per_row = 1

    def _examples(
        self, table: Columns, label_columns: list[str], label_names: Sequence[str], markers: Mapping[str, set[str]]
    ) -> list[Example]:
        """With their label cells as the file has them. With no `label_columns`, none is dropped."""
        text_counts = (table.wanted.count,) if table.wanted.count else (1, 2)
        text_columns = table.texts(but=label_columns or table.usual(label_names), counts=text_counts)
        roles = {"text": text_columns, "label": label_columns}
        examples = []
        for where, cells in table.rows(roles, () if label_columns else text_columns, markers):
            texts = tuple(columns.as_text(cell, where).strip() for cell in cells[: len(text_columns)])
            examples.append(Example(texts, cells[-1], where))
        return examples

    def framed(self, form: TaskSpec, examples: Sequence[Example]) -> TokenTemplate:
        between = form.between or (form.tokenizer.special.separator,)
        return dataclasses.replace(form.framing, between=between, texts=len(examples[0].texts))

    def outputs(self, model: Transformer, x_BLD: Array, batch: Batch) -> Array:
        pooled_BD = pool(x_BLD, batch.last.segments, model.heads[0].pooling)
        return model.logits(pooled_BD, name=self.target)

    def _logits(self, subject: EvaluatedModel, examples: Sequence[Example]) -> np.ndarray:
        """`[examples, outputs]`."""
        texts_in_training = subject.form.framing.texts
        if texts_in_training and any(len(example.texts) != texts_in_training for example in examples):
            kind = "pairs" if texts_in_training > 1 else "single texts"
            console.warn(f"this model was trained on {kind}, which these are not")
        return np.array(self.run(subject, subject.form.cut_rows(examples)))


@dataclass(frozen=True)
class Classify(WholeText):
    """Predicts one class for each text or pair, and is trained with cross-entropy."""

    labels: tuple[str, ...] = ()
    """The class names, in the order of the head's outputs. If empty, they are the training data's labels, sorted."""

    metrics = ("accuracy", "f1", "matthews", "loss")

    def read(self, wanted: Wanted, labelled: bool = True) -> list[Example]:
        table = wanted.open()
        if not labelled:
            return self._examples(table, [], columns.LABELS, {})
        label_column = table.label(columns.LABELS, table.classes)
        examples = self._examples(table, [label_column], columns.LABELS, table.no_class(label_column, self.labels))
        return [example._replace(label=columns.as_label(example.label, example.where)) for example in examples]

    def head(self, examples: Sequence[Example], earlier: Head | None) -> Head:
        labels = self.labels or in_order(example.label for example in examples)
        _check_labels(labels, examples)
        if earlier and not earlier.multi_label and not self.labels and set(labels) <= set(earlier.labels):
            return earlier
        return Head(self.target, len(labels), labels=labels)

    def aligned(self, examples: list[Example], form: TaskSpec) -> list[Example]:
        head_is_imported = form.framing.texts is None
        names = match_labels(examples, form.head.labels, by_number=head_is_imported)
        return [example._replace(label=names[example.label]) for example in examples]

    def rows(self, examples: Sequence[Example], form: TaskSpec) -> list[Row]:
        class_ids = {label: class_id for class_id, label in enumerate(form.head.labels)}
        return [row._replace(labels=[class_ids[examples[row.example].label]]) for row in form.cut_rows(examples)]

    def loss(self, model: Transformer, x_BLD: Array, batch: Batch) -> dict[str, Array]:
        target = batch.targets[self.target]
        logits_BC = self.outputs(model, x_BLD, batch)
        losses_B1 = loss.cross_entropy(logits_BC[:, None], target.labels)
        return {self.target: (losses_B1 * target.weights).sum()}

    def predict(self, subject: EvaluatedModel, examples: Sequence[Example]) -> Predictions:
        log_p = log_softmax(self._logits(subject, examples), axis=1)
        return verdicts(subject.form.head.labels, log_p)

    def score(self, subject: EvaluatedModel, examples: Sequence[Example]) -> scores.Scores:
        labels = subject.form.head.labels
        log_p = log_softmax(self._logits(subject, examples), axis=1)
        true_classes = [labels.index(example.label) for example in examples]
        return scores.classification(beside(examples, verdicts(labels, log_p)), true_classes, log_p)


@dataclass(frozen=True)
class Regress(WholeText):
    """Predicts one number for each text or pair. The loss is the squared error, in units of the labels' variance."""

    metrics = ("spearman", "pearson", "rmse", "loss")
    real_valued = True

    def read(self, wanted: Wanted, labelled: bool = True) -> list[Example]:
        table = wanted.open()
        if not labelled:
            return self._examples(table, [], columns.SCORES, {})
        label_column = table.label(columns.SCORES, table.numbers)
        examples = self._examples(table, [label_column], columns.SCORES, table.no_number(label_column))
        values = numbers.read([(example.where, example.label) for example in examples], table.table.notation)
        require(set(values) != {-1}, f"{table.table.name} has no gold scores: every one is -1, as in a test set")
        if {value for value in values if value < 0} == {-1} and max(values) > 1:
            console.warn("taking -1 for a score, though no other is negative. If it means none, pass --no-label=-1")
        return [example._replace(label=value) for example, value in zip(examples, values, strict=True)]

    def head(self, examples: Sequence[Example], earlier: Head | None) -> Head:
        values = np.array([example.label for example in examples])
        require(values.std() > 0, f"every training example has the value {values[0]:g}, so there is nothing to learn")
        if earlier and earlier.classes == 1 and not earlier.multi_label:
            return earlier
        return Head(self.target, 1, labels=("score",), scale=float(values.std()), shift=float(values.mean()))

    def rows(self, examples: Sequence[Example], form: TaskSpec) -> list[Row]:
        return [row._replace(labels=[examples[row.example].label]) for row in form.cut_rows(examples)]

    def loss(self, model: Transformer, x_BLD: Array, batch: Batch) -> dict[str, Array]:
        target = batch.targets[self.target]
        errors_B1 = (self.outputs(model, x_BLD, batch) - target.labels) / model.heads[0].scale
        return {self.target: (errors_B1**2 * target.weights).sum()}

    def predict(self, subject: EvaluatedModel, examples: Sequence[Example]) -> Predictions:
        values = self._logits(subject, examples)[:, 0]
        return [{"score": value} for value in values.tolist()]

    def score(self, subject: EvaluatedModel, examples: Sequence[Example]) -> scores.Scores:
        from scipy.stats import rankdata

        def summarise(pairs: np.ndarray) -> dict[str, float]:
            true, predicted = pairs.T
            mean_squared_error = np.square(true - predicted).mean()
            return {
                "spearman": _pearson(rankdata(pairs, axis=0)),
                "pearson": _pearson(pairs),
                "rmse": mean_squared_error**0.5,
                "loss": mean_squared_error / subject.form.head.scale**2,
            }

        predictions = self.predict(subject, examples)
        pairs = [
            (example.label, prediction["score"]) for example, prediction in zip(examples, predictions, strict=True)
        ]
        return scores.Scores(np.array(pairs), summarise, beside(examples, predictions))


def _pearson(pairs: np.ndarray) -> float:
    """The correlation between the two columns."""
    covariance = (pairs - pairs.mean(0)).prod(1).mean()
    return covariance / pairs.std(0).prod()


def _check_labels(labels: Sequence[str], examples: Sequence[Example]) -> None:
    """Refuses a column that cannot be a set of classes, and warns about labels that may be typos."""
    file, _, _ = examples[0].where.rpartition(",")
    require(len(labels) > 1, f"{file} has only one label, {labels[0]!r}: a classifier needs two")

    most_classes = min(MOST_CLASSES, 50 + len(examples) / 2)
    require(
        len(labels) <= most_classes,
        f"{file} has {len(labels):,} different labels: choose another --label, or --task regress",
    )

    for label in labels:
        parts = re.split(r"\s*[|;,]\s*", label)
        if len(parts) > 1 and set(parts) <= set(labels):
            console.warn(f"the label {label!r} lists others, and is taken for one class: see --task multilabel")
            break

    spellings = collections.Counter(label.casefold() for label in labels)
    lookalikes = [label for label in labels if spellings[label.casefold()] > 1]
    if lookalikes:
        console.warn(f"the labels {', '.join(map(repr, lookalikes))} differ only in letter case, and are kept apart")


def in_order(labels: Iterable[str]) -> tuple[str, ...]:
    """The distinct labels, sorted. Whole numbers come first, and go by their value."""

    def sort_key(label: str) -> tuple[float, str]:
        digits = len(label) if label.isdecimal() else np.inf
        return digits, label

    return tuple(sorted(set(labels), key=sort_key))


def verdicts(labels: Sequence[str], log_p: np.ndarray) -> Predictions:
    """For each row of log-probabilities, the likeliest `label` and every label's probability in `scores`."""
    predictions = []
    for row in log_p:
        probabilities = dict(zip(labels, np.exp(row).tolist(), strict=True))
        predictions.append({"label": labels[row.argmax()], "scores": probabilities})
    return predictions


def match_labels(examples: Sequence[Example], known: Sequence[str], by_number: bool) -> dict[str, str]:
    """Maps each label in the data to one of the head's `known` labels: by name in any letter case, or by number.

    Only an imported head is numbered as its data was. Ours are in sorted order, which a file's numbers need not be.
    """
    first_seen = {example.label: example.where for example in reversed(examples)}
    names = {name.casefold(): name for name in known} | {name: name for name in known}
    if by_number and all(map(str.isdecimal, first_seen)) and not any(map(str.isdecimal, known)):
        names = {str(number): name for number, name in enumerate(known)}
        console.say(f"Reading the labels as {', '.join(f'{number} = {name}' for number, name in names.items())}.")

    matches = {label: names.get(label, names.get(label.casefold(), "")) for label in first_seen}
    unseen = [label for label in reversed(matches) if not matches[label]]
    if unseen:
        raise UserError(
            f"{first_seen[unseen[0]]}: the label {', '.join(map(repr, unseen[:5]))} was not seen in training, which "
            f"had {', '.join(map(repr, known[:20]))}: correct it, or train with all of them in task.labels"
        )
    return matches
