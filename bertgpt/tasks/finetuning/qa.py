"""Extractive question answering. A long context is read in overlapping windows."""

import collections
import dataclasses
import functools
import re
import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import log_softmax

from bertgpt.batch import Batch
from bertgpt.data.tables import columns
from bertgpt.data.tables.columns import Wanted
from bertgpt.data.tokenizers.template import TokenTemplate
from bertgpt.model import loss
from bertgpt.model.arch import Head
from bertgpt.model.transformer import Transformer
from bertgpt.tasks.finetuning.labelled import EvaluatedModel, Labelled, Predictions, beside
from bertgpt.tasks.finetuning.spec import Example, Row, TaskSpec, windows
from bertgpt.utils import console, scores
from bertgpt.utils.errors import require

_ANSWERS = ("answers.text", "answer", "answers", "answer.text", "answer_text", "label")
_STARTS = ("answers.answer_start", "answer_start", "answer.answer_start", "start")
_PUNCTUATION = str.maketrans("", "", string.punctuation)


class Answers(NamedTuple):
    texts: list[str]
    """Empty if the question has no answer."""
    start: int = -1
    """Of the first in the context, if it is there."""


@dataclass(frozen=True)
class Qa(Labelled):
    """An example's texts are a question and its context."""

    overlap: int = 128  # Context tokens that neighbouring windows share; at most half of a window's.
    longest_answer: int = 30  # In tokens.

    target = "qa"
    metrics = ("f1", "exact_match", "loss")
    per_row = 2

    def __post_init__(self) -> None:
        require(self.overlap >= 0 < self.longest_answer, "task.overlap must be 0 or more, and task.longest_answer 1")

    def read(self, wanted: Wanted, labelled: bool = True) -> list[Example]:
        found = wanted.open(also=("context", *_ANSWERS))
        label = [found.label(_ANSWERS, list)] if labelled else []
        start, texts = found.usual(_STARTS)[:1] * labelled, found.texts(but=label, counts=(2,))
        roles = {"question": texts[:1], "context": texts[1:], "answer": label, "its start": start}
        examples = []
        for where, cells in found.rows(roles, may_be_blank=label + start if labelled else texts):
            question, context = (columns.as_text(cell, where) for cell in cells[:2])
            answers = _locate(context, where, *cells[2:]) if labelled else None
            examples.append(Example((question.strip(), context), answers, where))
        return examples

    def group(self, example: Example) -> str:
        return example.texts[1]

    def head(self, examples: Sequence[Example], earlier: Head | None) -> Head:
        return earlier or Head(self.target, 2, "token", labels=("start", "end"))

    def framed(self, form: TaskSpec, examples: Sequence[Example]) -> TokenTemplate:
        separator, suffix = (form.tokenizer.special.separator,), form.framing.suffix
        return dataclasses.replace(
            form.framing,
            between=form.between or separator,
            suffix=suffix or separator,  # In a decoder, this is where "no answer" is said.
            abstains=any(not example.label.texts for example in examples),
        )

    def rows(self, examples: Sequence[Example], form: TaskSpec) -> list[Row]:
        rows = list(self._windows(examples, form, teaching=True))
        if lost := sorted(set(range(len(examples))) - {row.example for row in rows}):
            why = f"their answer is not in their context, or fills more than a window ({examples[lost[0]].where})"
            console.warn(f"dropped {len(lost):,} of {len(examples):,} questions: {why}")
        return rows

    def _windows(self, examples: Sequence[Example], form: TaskSpec, teaching: bool = False) -> Iterator[Row]:
        """A row's notes are the character offsets of its stretch of the context."""
        encode, cut = functools.lru_cache(64)(form.tokenizer.encode_with_offsets), list[Example]()
        questions = form.encode([example.texts[0] for example in examples])
        for index, (example, question) in enumerate(zip(examples, questions, strict=True)):
            ids, offsets = encode(example.texts[1])
            if len(question) > (most := max(form.room(2) // 2, form.room(2) - len(ids))):
                question, cut = question[:most], [*cut, example]
            room, answer = form.room(2) - len(question), _tokens_of(example.label, offsets)
            stretches = windows(len(ids), room, min(self.overlap, room // 2))
            if teaching and example.label.texts and not any(_holds(stretch, answer) for stretch in stretches):
                if not 0 < len(answer) <= room:
                    continue
                start = max(0, answer.start - (room - len(answer)) // 2)
                stretches.append(range(start, min(len(ids), start + room)))
            for stretch in stretches:
                part = slice(stretch.start, stretch.stop)
                row = form.row(index, question, ids[part], notes=np.array(offsets[part], np.int32))
                ends = [row.second + place - stretch.start for place in (answer.start, answer.stop - 1)]
                yield row._replace(labels=ends if _holds(stretch, answer) else [_nowhere(row, form)] * 2)
        form.report_cuts(cut, len(examples))

    def outputs(self, model: Transformer, x_BLD: Array, batch: Batch) -> Array:
        """`[B, 2, L]`: the logits of the answer's first token, and of its last."""
        logits = model.logits(x_BLD, name=self.target).swapaxes(1, 2)
        return jnp.where(batch.last.segments[:, None] > 0, logits, -1e9)

    def loss(self, model: Transformer, x_BLD: Array, batch: Batch) -> dict[str, Array]:
        target = batch.targets[self.target]
        return {
            self.target: (loss.cross_entropy(self.outputs(model, x_BLD, batch), target.labels) * target.weights).sum()
        }

    def predict(self, subject: EvaluatedModel, examples: Sequence[Example]) -> Predictions:
        return self._answer(subject, examples, subject.form.framing.abstains)[0]

    def score(self, subject: EvaluatedModel, examples: Sequence[Example]) -> scores.Scores:
        expected = [example._replace(label=example.label.texts) for example in examples]
        abstains = subject.form.framing.abstains or not all(example.label for example in expected)
        if abstains and not subject.form.framing.abstains:
            console.say_once("Some of these questions have no answer, so the model may give none.")
        found, losses = self._answer(subject, examples, abstains)
        compared = [
            [_compare(one["answer"], text) for text in e.label or [""]] for e, one in zip(expected, found, strict=True)
        ]
        exact, f1 = np.array([np.max(each, axis=0) for each in compared]).T
        return scores.means(beside(expected, found), exact_match=exact, f1=f1, loss=losses)

    def _answer(
        self, subject: EvaluatedModel, examples: Sequence[Example], abstains: bool
    ) -> tuple[Predictions, np.ndarray]:
        """The span with the highest start logit + end logit in any window; and each example's mean loss."""
        rows = list(self._windows(examples, subject.form))
        best = [(-np.inf, 0, 0, 0.0)] * len(examples)
        nothing, losses = [(np.inf, 0, 0, 0.0)] * len(examples), []
        for row, logits in zip(rows, self.run(subject, rows), strict=True):
            log_p, nowhere, size = log_softmax(logits, 1), _nowhere(row, subject.form), len(row.notes)
            losses.append(-log_p[[0, 1], row.labels].mean())
            nothing[row.example] = min(nothing[row.example], (logits[:, nowhere].sum(), 0, 0, log_p[:, nowhere].sum()))
            if size:
                length = np.arange(size) - np.arange(size)[:, None]
                sums = np.add.outer(*logits[:, row.second :][:, :size])
                sums[(length < 0) | (length >= self.longest_answer)] = -np.inf
                first, last = divmod(int(sums.argmax()), size)
                chance = log_p[0, row.second + first] + log_p[1, row.second + last]
                best[row.example] = max(
                    best[row.example], (sums.max(), row.notes[first, 0], row.notes[last, 1], chance)
                )
        found = []
        for example, span, none in zip(examples, best, nothing, strict=True):
            _, start, end, chance = max(span, none) if abstains or np.isinf(span[0]) else span
            text = example.texts[1][start:end]
            start, text = int(end - len(text.lstrip())), text.strip()
            found.append({"answer": text, "start": start, "end": start + len(text), "score": float(np.exp(chance))})
        owners = [row.example for row in rows]
        return found, np.bincount(owners, losses) / np.bincount(owners)


def _locate(context: str, where: str, answers: Any, starts: Any = None) -> Answers:
    """A stated offset is often a little out, so this takes the occurrence nearest to it."""
    texts = [text for cell in columns.as_list(answers) if (text := columns.as_text(cell, where).strip())]
    stated = re.match(r"\d{1,9}", str([*columns.as_list(starts), ""][0]).strip())
    places = [found.start() for found in re.finditer(f"(?={re.escape(texts[0])})", context)] if texts else []
    return Answers(texts, min(places, key=lambda place: abs(place - int(stated[0] if stated else 0)), default=-1))


def _tokens_of(answers: Answers | None, offsets: list[tuple[int, int]]) -> range:
    if not answers or answers.start < 0:
        return range(0)
    end = answers.start + len(answers.texts[0])
    inside = [place for place, (low, high) in enumerate(offsets) if low < end and high > answers.start]
    return range(inside[0], inside[-1] + 1) if inside else range(0)


def _holds(stretch: range, answer: range) -> bool:
    return bool(answer) and answer[0] in stretch and answer[-1] in stretch


def _nowhere(row: Row, form: TaskSpec) -> int:
    """The position that stands for no answer. It must see the whole row."""
    return len(row.ids) - 1 if form.arch.stacks == ("decoder",) else 0


def _compare(found: str, expected: str) -> tuple[float, float]:
    """SQuAD's exact match and F1: in lower case, without ASCII punctuation or articles."""
    a, b = (re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_PUNCTUATION)).split() for text in (found, expected))
    shared = (collections.Counter(a) & collections.Counter(b)).total()
    return float(a == b), 2 * shared / (len(a) + len(b)) if a and b else float(a == b)
