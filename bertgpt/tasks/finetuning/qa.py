"""Extractive question answering, as in SQuAD. A long context is read in overlapping windows."""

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

_ANSWER_COLUMNS = ("answers.text", "answer", "answers", "answer.text", "answer_text", "label")
_START_COLUMNS = ("answers.answer_start", "answer_start", "answer.answer_start", "start")
_DROP_PUNCTUATION = str.maketrans("", "", string.punctuation)


class Answers(NamedTuple):
    texts: list[str]
    """Empty if the question has no answer."""
    start: int = -1
    """The character offset of the first answer in the context. -1 if it is not there."""


class _Candidate(NamedTuple):
    """A possible answer. Candidates compare by their first field."""

    logit_sum: float  # The start logit plus the end logit.
    start: int = 0  # Character offsets in the context. Both are 0 for "no answer".
    end: int = 0
    log_p: float = 0.0


@dataclass(frozen=True)
class Qa(Labelled):
    """An example's texts are a question and its context. The model predicts the answer's first and last token."""

    overlap: int = 128
    """How many tokens neighbouring windows of a long context share. It is capped at half of a window's context."""
    longest_answer: int = 30  # The longest answer that the model may predict, in tokens.

    target = "qa"
    metrics = ("f1", "exact_match", "loss")
    per_row = 2

    def __post_init__(self) -> None:
        require(self.overlap >= 0, f"task.overlap must be 0 or more, not {self.overlap}")
        require(self.longest_answer >= 1, f"task.longest_answer must be at least 1, not {self.longest_answer}")

    def read(self, wanted: Wanted, labelled: bool = True) -> list[Example]:
        table = wanted.open(also=("context", *_ANSWER_COLUMNS))
        answer_columns = [table.label(_ANSWER_COLUMNS, guess=lambda: [])] if labelled else []
        start_columns = table.usual(_START_COLUMNS)[:1] if labelled else []
        question_column, context_column = table.texts(but=answer_columns, counts=(2,))
        roles = {
            "question": [question_column],
            "context": [context_column],
            "answer": answer_columns,
            "its start": start_columns,
        }
        may_be_blank = answer_columns + start_columns if labelled else [question_column, context_column]

        examples = []
        for where, (question_cell, context_cell, *answer_cells) in table.rows(roles, may_be_blank):
            question = columns.as_text(question_cell, where).strip()
            context = columns.as_text(context_cell, where)
            answers = _locate(context, where, *answer_cells) if labelled else None
            examples.append(Example((question, context), answers, where))
        return examples

    def group(self, example: Example) -> str:
        return example.texts[1]  # The context.

    def head(self, examples: Sequence[Example], earlier: Head | None) -> Head:
        return earlier or Head(self.target, 2, "token", labels=("start", "end"))

    def framed(self, form: TaskSpec, examples: Sequence[Example]) -> TokenTemplate:
        separator = (form.tokenizer.special.separator,)
        return dataclasses.replace(
            form.framing,
            between=form.between or separator,
            suffix=form.framing.suffix or separator,  # In a decoder, this token stands for "no answer".
            abstains=any(not example.label.texts for example in examples),
        )

    def rows(self, examples: Sequence[Example], form: TaskSpec) -> list[Row]:
        rows = list(self._window_rows(examples, form, training=True))
        has_rows = {row.example for row in rows}
        dropped = [example for index, example in enumerate(examples) if index not in has_rows]
        if dropped:
            why = f"their answer is not in their context, or fills more than a window ({dropped[0].where})"
            console.warn(f"dropped {len(dropped):,} of {len(examples):,} questions: {why}")
        return rows

    def _window_rows(self, examples: Sequence[Example], form: TaskSpec, training: bool = False) -> Iterator[Row]:
        """A row for each window of each context. Its notes are the character offsets of its context tokens."""
        encode_context = functools.lru_cache(64)(form.tokenizer.encode_with_offsets)  # Questions share contexts.
        questions = form.encode([example.texts[0] for example in examples])
        truncated = []
        for index, (example, question) in enumerate(zip(examples, questions, strict=True)):
            context, offsets = encode_context(example.texts[1])
            room = form.room(texts=2)
            longest_question = max(room // 2, room - len(context))
            if len(question) > longest_question:
                question = question[:longest_question]
                truncated.append(example)

            context_room = room - len(question)
            context_windows = windows(len(context), context_room, min(self.overlap, context_room // 2))
            answer = _answer_tokens(example.label, offsets)
            if training and example.label.texts and not any(_holds(window, answer) for window in context_windows):
                if not 0 < len(answer) <= context_room:
                    continue
                # The answer crosses from one window into the next, so add a window with the answer in its middle.
                start = max(0, answer.start - (context_room - len(answer)) // 2)
                context_windows.append(range(start, min(len(context), start + context_room)))

            for window in context_windows:
                window_offsets = np.array(offsets[window.start : window.stop], np.int32)
                row = form.row(index, question, context[window.start : window.stop], notes=window_offsets)
                yield row._replace(labels=_answer_positions(row, window, answer, form))
        form.report_cuts(truncated, len(examples))

    def outputs(self, model: Transformer, x_BLD: Array, batch: Batch) -> Array:
        """`[B, 2, L]`: the start logits and the end logits."""
        logits_B2L = model.logits(x_BLD, name=self.target).swapaxes(1, 2)
        return jnp.where(batch.last.segments[:, None] > 0, logits_B2L, -1e9)

    def loss(self, model: Transformer, x_BLD: Array, batch: Batch) -> dict[str, Array]:
        target = batch.targets[self.target]
        losses_B2 = loss.cross_entropy(self.outputs(model, x_BLD, batch), target.labels)
        return {self.target: (losses_B2 * target.weights).sum()}

    def predict(self, subject: EvaluatedModel, examples: Sequence[Example]) -> Predictions:
        predictions, _ = self._answer(subject, examples, subject.form.framing.abstains)
        return predictions

    def score(self, subject: EvaluatedModel, examples: Sequence[Example]) -> scores.Scores:
        may_abstain = subject.form.framing.abstains
        if not may_abstain and any(not example.label.texts for example in examples):
            console.say_once("Some of these questions have no answer, so the model may give none.")
            may_abstain = True
        predictions, losses = self._answer(subject, examples, may_abstain)

        best_matches = []
        for example, prediction in zip(examples, predictions, strict=True):
            references = example.label.texts or [""]
            matches = [_compare(prediction["answer"], reference) for reference in references]
            best_matches.append(np.max(matches, axis=0))
        exact_match, f1 = np.array(best_matches).T

        shown = [example._replace(label=example.label.texts) for example in examples]
        return scores.means(beside(shown, predictions), exact_match=exact_match, f1=f1, loss=losses)

    def _answer(
        self, subject: EvaluatedModel, examples: Sequence[Example], may_abstain: bool
    ) -> tuple[Predictions, np.ndarray]:
        """For each example, the best span in any of its windows, and the mean loss of those windows."""
        rows = list(self._window_rows(examples, subject.form))
        best_spans = [_Candidate(-np.inf)] * len(examples)
        no_answers = [_Candidate(np.inf)] * len(examples)
        row_losses = []
        for row, logits_2L in zip(rows, self.run(subject, rows), strict=True):
            log_p_2L = log_softmax(logits_2L, axis=1)
            row_losses.append(-log_p_2L[[0, 1], row.labels].mean())

            # Every window that lacks the answer says "no answer", so the one that is least sure of it counts.
            nowhere = _nowhere(row, subject.form)
            no_answer = _Candidate(logits_2L[:, nowhere].sum(), log_p=log_p_2L[:, nowhere].sum())
            no_answers[row.example] = min(no_answers[row.example], no_answer)
            if len(row.notes):
                best_spans[row.example] = max(best_spans[row.example], self._best_span(row, logits_2L, log_p_2L))

        predictions = []
        for example, span, no_answer in zip(examples, best_spans, no_answers, strict=True):
            context_is_empty = np.isinf(span.logit_sum)
            chosen = max(span, no_answer) if may_abstain or context_is_empty else span
            predictions.append(_as_prediction(chosen, context=example.texts[1]))

        row_examples = [row.example for row in rows]
        mean_losses = np.bincount(row_examples, weights=row_losses) / np.bincount(row_examples)
        return predictions, mean_losses

    def _best_span(self, row: Row, logits_2L: np.ndarray, log_p_2L: np.ndarray) -> _Candidate:
        """The span of the row's context that has the highest start logit + end logit."""
        offsets = row.notes
        size = len(offsets)
        start_logits, end_logits = logits_2L[:, row.second : row.second + size]
        logit_sums = np.add.outer(start_logits, end_logits)  # By first token, then last token.
        last_minus_first = np.arange(size) - np.arange(size)[:, None]
        logit_sums[(last_minus_first < 0) | (last_minus_first >= self.longest_answer)] = -np.inf

        first, last = divmod(int(logit_sums.argmax()), size)
        log_p = log_p_2L[0, row.second + first] + log_p_2L[1, row.second + last]
        return _Candidate(logit_sums.max(), start=offsets[first, 0], end=offsets[last, 1], log_p=log_p)


def _as_prediction(candidate: _Candidate, context: str) -> dict[str, Any]:
    """The candidate's text and offsets, without the white space around it."""
    text = context[candidate.start : candidate.end]
    start = int(candidate.end - len(text.lstrip()))
    answer = text.strip()
    return {"answer": answer, "start": start, "end": start + len(answer), "score": float(np.exp(candidate.log_p))}


def _locate(context: str, where: str, answers: Any, starts: Any = None) -> Answers:
    """Finds the first answer in the context. A stated offset is often a little out, so the nearest occurrence wins."""
    stripped = [columns.as_text(cell, where).strip() for cell in columns.as_list(answers)]
    texts = [text for text in stripped if text]
    if not texts:
        return Answers([])

    start_cells = columns.as_list(starts)
    digits = re.match(r"\d{1,9}", str(start_cells[0]).strip()) if start_cells else None
    stated_start = int(digits[0]) if digits else 0
    # A lookahead also finds occurrences that overlap.
    occurrences = [match.start() for match in re.finditer(f"(?={re.escape(texts[0])})", context)]
    return Answers(texts, min(occurrences, key=lambda start: abs(start - stated_start), default=-1))


def _answer_tokens(answers: Answers | None, offsets: list[tuple[int, int]]) -> range:
    """The context tokens that the first answer touches. Empty if there is no answer, or it is not in the context."""
    if not answers or answers.start < 0:
        return range(0)
    answer_end = answers.start + len(answers.texts[0])
    touched = [token for token, (start, end) in enumerate(offsets) if start < answer_end and end > answers.start]
    return range(touched[0], touched[-1] + 1) if touched else range(0)


def _holds(window: range, answer: range) -> bool:
    """Whether there is an answer, and all of it lies in the window."""
    return bool(answer) and answer[0] in window and answer[-1] in window


def _answer_positions(row: Row, window: range, answer: range, form: TaskSpec) -> list[int]:
    """A row's labels: where the answer's first and last tokens are, or the position for "no answer" twice."""
    if not _holds(window, answer):
        return [_nowhere(row, form)] * 2
    context_to_row = row.second - window.start
    return [answer[0] + context_to_row, answer[-1] + context_to_row]


def _nowhere(row: Row, form: TaskSpec) -> int:
    """The position that stands for "no answer". It must see the whole row, so in a decoder it is the last."""
    return len(row.ids) - 1 if form.arch.stacks == ("decoder",) else 0


def _compare(predicted: str, expected: str) -> tuple[float, float]:
    """SQuAD's exact match and F1."""
    predicted_words = _normalised_words(predicted)
    expected_words = _normalised_words(expected)
    exact_match = float(predicted_words == expected_words)
    if not predicted_words or not expected_words:
        return exact_match, exact_match
    shared = (collections.Counter(predicted_words) & collections.Counter(expected_words)).total()
    return exact_match, 2 * shared / (len(predicted_words) + len(expected_words))


def _normalised_words(text: str) -> list[str]:
    """SQuAD's normalisation: lower case, without ASCII punctuation or articles."""
    text = text.lower().translate(_DROP_PUNCTUATION)
    return re.sub(r"\b(a|an|the)\b", " ", text).split()
