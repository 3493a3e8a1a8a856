"""Multi-label classification: a text or a pair may have any number of labels, each with its own sigmoid."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import optax
from jax import Array
from scipy.special import expit

from bertgpt.batch import Batch
from bertgpt.data.tables import columns, lists, missing
from bertgpt.data.tables.columns import Columns, Wanted
from bertgpt.model.arch import Head
from bertgpt.model.transformer import Transformer
from bertgpt.tasks.finetuning.classify import MOST_CLASSES, WholeText, in_order, match_labels
from bertgpt.tasks.finetuning.labelled import EvaluatedModel, Predictions, beside
from bertgpt.tasks.finetuning.spec import Example, Row, TaskSpec
from bertgpt.utils import console, scores
from bertgpt.utils.errors import require

_LABEL_COLUMNS = (*columns.LABELS, "tags", "categories", "topics", "classes", "emotions")
_TRUTHS = {"0": False, "1": True, "false": False, "true": True}
_SEPARATORS = "|;,"  # Between the labels in one cell. The first that the column has is the one.


@dataclass(frozen=True)
class MultiLabel(WholeText):
    """An example's label is a list of names, which may be empty. The loss is the mean binary cross-entropy."""

    labels: tuple[str, ...] = ()
    """The label names, in the order of the head's outputs. If empty, they are the training data's labels, sorted."""
    threshold: float = 0.5  # The probability above which a label is predicted.

    metrics = ("f1", "f1_macro", "accuracy", "loss")
    real_valued = True

    def __post_init__(self) -> None:
        require(0 < self.threshold < 1, f"task.threshold must be between 0 and 1, not {self.threshold}")

    def read(self, wanted: Wanted, labelled: bool = True) -> list[Example]:
        table = wanted.open(also=_LABEL_COLUMNS)
        label_columns = _label_columns(table) if labelled else []
        text_counts = (wanted.count,) if wanted.count else (1, 2)
        text_columns = table.texts(but=label_columns or table.usual(_LABEL_COLUMNS), counts=text_counts)
        has_flags = len(label_columns) > 1 or any(_is_one_flag(table, name) for name in label_columns)
        if not labelled:
            may_be_blank = text_columns
        elif has_flags:
            may_be_blank = []
        else:
            may_be_blank = label_columns  # A blank cell is an empty list of labels.
        no_gold = {"-1"} if wanted.no_label is None else set()
        markers = {name: values | no_gold for name, values in table.no_number(*label_columns).items()}
        rows = list(table.rows({"text": text_columns, "labels": label_columns}, may_be_blank, markers))

        label_cells = [(where, cells[len(text_columns) :]) for where, cells in rows]
        all_labels: Sequence[list[str] | None] = [None] * len(rows)
        if has_flags:
            all_labels = [_named_by_flags(label_columns, cells, where) for where, cells in label_cells]
        elif labelled:
            all_labels = _listed([(where, cell) for where, (cell,) in label_cells])
        examples = []
        for (where, cells), labels in zip(rows, all_labels, strict=True):
            texts = tuple(columns.as_text(cell, where).strip() for cell in cells[: len(text_columns)])
            examples.append(Example(texts, labels, where))
        return self._with_gold(examples, wanted) if labelled and not has_flags else examples

    def _with_gold(self, examples: list[Example], wanted: Wanted) -> list[Example]:
        distinct = {label for example in examples for label in example.label or ()}
        markers = wanted.markers(distinct, self.labels) | set(filter(missing.is_spreadsheet_error, distinct))
        kept = [example for example in examples if example.label is not None and markers.isdisjoint(example.label)]
        listed = ", ".join(map(repr, sorted(markers & distinct))) or "null"
        require(kept, f"{wanted.files[0]} has no gold labels: every row has {listed}")
        if len(kept) < len(examples):
            console.warn(f"dropped {len(examples) - len(kept):,} of {len(examples):,} rows whose label is {listed}")
        return kept

    def head(self, examples: Sequence[Example], earlier: Head | None) -> Head:
        labels = self.labels or in_order(label for example in examples for label in example.label)
        require(0 < len(labels) <= MOST_CLASSES, f"the training data has {len(labels):,} labels: choose with --label")
        if earlier and earlier.multi_label and not self.labels and set(labels) <= set(earlier.labels):
            return earlier
        return Head(self.target, len(labels), labels=labels, multi_label=True)

    def aligned(self, examples: list[Example], form: TaskSpec) -> list[Example]:
        singly = [example._replace(label=label) for example in examples for label in example.label]
        names = match_labels(singly, form.head.labels, by_number=form.framing.texts is None) if singly else {}
        return [example._replace(label=[names[label] for label in example.label]) for example in examples]

    def rows(self, examples: Sequence[Example], form: TaskSpec) -> list[Row]:
        truth = _multi_hot(examples, form.head.labels)
        return [row._replace(labels=truth[row.example]) for row in form.cut_rows(examples)]

    def loss(self, model: Transformer, x_BLD: Array, batch: Batch) -> dict[str, Array]:
        target = batch.targets[self.target]
        losses_BC = optax.sigmoid_binary_cross_entropy(self.outputs(model, x_BLD, batch), target.labels)
        return {self.target: (losses_BC * target.weights).sum()}

    def predict(self, subject: EvaluatedModel, examples: Sequence[Example]) -> Predictions:
        return self._verdicts(subject.form.head.labels, self._logits(subject, examples))

    def _verdicts(self, labels: Sequence[str], logits_NC: np.ndarray) -> Predictions:
        predictions = []
        for probabilities in expit(logits_NC).tolist():
            by_label = dict(zip(labels, probabilities, strict=True))
            chosen = [label for label in labels if by_label[label] > self.threshold]
            predictions.append({"labels": chosen, "scores": by_label})
        return predictions

    def score(self, subject: EvaluatedModel, examples: Sequence[Example]) -> scores.Scores:
        labels = subject.form.head.labels
        logits_NC = self._logits(subject, examples)
        true_NC = _multi_hot(examples, labels)
        predicted_NC = expit(logits_NC) > self.threshold
        losses_N1 = (np.logaddexp(0, logits_NC) - true_NC * logits_NC).mean(1, keepdims=True)
        stats = np.hstack([true_NC, predicted_NC, losses_N1])
        return scores.Scores(stats, _summarise, beside(examples, self._verdicts(labels, logits_NC)))


def _summarise(rows: np.ndarray) -> dict[str, float]:
    """`f1` is the micro average. `accuracy` counts the examples whose labels are all right."""
    true_NC, predicted_NC = np.hsplit(rows[:, :-1], 2)
    hits_C = (true_NC * predicted_NC).sum(0)
    counts_C = true_NC.sum(0) + predicted_NC.sum(0)
    occurs_C = counts_C > 0
    return {
        "f1": scores.share(2 * hits_C.sum(), counts_C.sum()),
        "f1_macro": scores.share((2 * hits_C[occurs_C] / counts_C[occurs_C]).sum(), occurs_C.sum()),
        "accuracy": (true_NC == predicted_NC).all(1).mean(),
        "loss": rows[:, -1].mean(),
    }


def _multi_hot(examples: Sequence[Example], labels: Sequence[str]) -> np.ndarray:
    index_of = {label: index for index, label in enumerate(labels)}
    truth_NC = np.zeros((len(examples), len(labels)), np.float32)
    for row, example in enumerate(examples):
        truth_NC[row, [index_of[label] for label in example.label]] = 1
    return truth_NC


def _label_columns(table: Columns) -> list[str]:
    """One column that lists each row's labels, or a column of 0 and 1 for each label."""
    asked = table.wanted.label
    if asked:
        return [table.exactly(name) for name in ([asked] if table.named(asked) else asked.split(","))]
    flags = [name for name, cells in table.table.columns.items() if _holds_flags(cells)]
    usual = table.usual(_LABEL_COLUMNS)
    if len(flags) > 1 and set(usual) <= set(flags):
        return flags
    return [table.one(usual, "label", "COL[,COL]")]


def _is_one_flag(table: Columns, name: str) -> bool:
    """Whether a lone column of 0 and 1 is named for its label. Under a name such as `labels`, they number labels."""
    return name not in table.usual(_LABEL_COLUMNS) and _holds_flags(table.table.columns[name])


def _holds_flags(cells: Sequence[Any]) -> bool:
    """Whether nearly all are 0 and 1, or false and true. A stray value must be refused, and not hide its label."""
    if any(isinstance(cell, list | dict) for cell in cells):
        return False
    filled = [cell for cell in cells if not columns.is_blank(cell) and not missing.is_spreadsheet_error(cell)]
    counts = collections.Counter(filled)
    values = {cell: columns.as_label(cell, "") for cell in counts}
    markers = {"-1", *missing.among_numbers(values.values())}
    flags = sum(counts[cell] for cell, value in values.items() if value in _TRUTHS)
    others = sum(counts[cell] for cell, value in values.items() if value not in _TRUTHS and value not in markers)
    return flags > 2 * others


def _named_by_flags(names: Sequence[str], cells: Sequence[Any], where: str) -> list[str]:
    flags = [columns.as_label(cell, where) for cell in cells]
    for name, flag in zip(names, flags, strict=True):
        require(flag in _TRUTHS, f"{where}: {name!r} must be 0 or 1, not {flag[:40]!r}")
    return [name for name, flag in zip(names, flags, strict=True) if _TRUTHS[flag]]


def _listed(cells: Sequence[tuple[str, Any]]) -> list[list[str] | None]:
    """Each row's labels, from a list of names or numbers, from names between separators, or from a multi-hot list.

    None is for a row with no gold labels.
    """
    texts = [cell for _, cell in cells if isinstance(cell, str)]
    separator = next((mark for mark in _SEPARATORS if any(mark in text for text in texts)), _SEPARATORS[0])
    rows = [[columns.as_label(item, where) for item in _as_items(cell, separator)] for where, cell in cells]
    with_gold = [items for items in rows if any(items) and "-1" not in items and not missing.among_numbers(items)]
    lengths = {len(items) for items in with_gold}
    if len(lengths) == 1 and min(lengths) > 1 and all(item in _TRUTHS for items in with_gold for item in items):
        console.say("Reading each list as a 0 or a 1 for each of the labels 0, 1, 2 and so on.")
        return [_from_multi_hot(items) for items in rows]
    named = [list(in_order(filter(None, items))) for items in rows]
    return [None if cell is None else labels for (_, cell), labels in zip(cells, named, strict=True)]


def _from_multi_hot(items: list[str]) -> list[str] | None:
    if not items or not all(item in _TRUTHS for item in items):
        return None
    return [str(index) for index, item in enumerate(items) if _TRUTHS[item]]


def _as_items(cell: Any, separator: str) -> list[Any]:
    if not isinstance(cell, str):
        return columns.as_list(cell)
    if (items := lists.parse(cell)) is not None:
        return items
    unbracketed = lists.inside(cell) if cell.lstrip().startswith("[") else None
    return (unbracketed or cell).split(separator)
