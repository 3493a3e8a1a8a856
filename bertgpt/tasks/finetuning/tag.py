"""Tagging: named entities or parts of speech. A word's tag stands on its first piece."""

import ast
import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import log_softmax
from tokenizers.pre_tokenizers import BertPreTokenizer

from bertgpt.data.tables import columns
from bertgpt.data.tables.columns import Columns, Wanted
from bertgpt.data.tokenizers.huggingface import well_formed
from bertgpt.model.arch import Filled, Head
from bertgpt.tasks.finetuning.labelled import EvaluatedModel, Labelled, Predictions, beside, first_stack
from bertgpt.tasks.finetuning.spec import Example, Row, TaskSpec, windows
from bertgpt.utils import scores
from bertgpt.utils.errors import require

_MARKED = re.compile(r"([BIESLU])[-_](.+)")
_SENTENCE_NUMBERS = ("sentence_id", "sent_id", "sentence")
_UNSPACED = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\u3040-\u30ff\u3400-\u9fff]+")  # Kana and Han, one by one.


@dataclass(frozen=True)
class Tag(Labelled):
    """An example's texts are its words."""

    labels: tuple[str, ...] = ()  # For a file whose tags are numbers: their names, from 0.

    target = "tag"
    metrics = ("f1", "precision", "recall", "accuracy", "loss")

    def read(self, wanted: Wanted, labelled: bool = True) -> list[Example]:
        found = wanted.open(by_word=True)
        if not labelled:
            texts = found.texts(but=(), counts=(1,))
            return [
                Example((columns.as_text(text, where),), None, where)
                for where, (text,) in found.rows({"text": texts}, texts)
            ]
        label = found.label(columns.TAGS, lambda: _tag_column(found))
        others = [name for name, cells in found.table.columns.items() if name != label and _numbers(cells[0]) is False]
        words = found.asked_texts() or found.usual(columns.WORDS, [label])[:1] or others[:1]
        roles = {
            "words": [found.one(words, "text")],
            "tags": [label],
            "sentence": found.usual(_SENTENCE_NUMBERS, words)[:1],
        }
        rows = list(found.rows(roles, may_be_blank=roles["sentence"]))
        examples = [self._example(where, *cells[:2]) for where, cells in rows]
        if len(rows) > 1 and all(
            isinstance(cells[0], str) and len(e.texts) == 1 for (_, cells), e in zip(rows, examples, strict=True)
        ):
            require(
                roles["sentence"],
                f"{found.table.name} has one word in each row: add a sentence_id column, or use CoNLL",
            )
            return _sentences(examples, [str(cells[2] or "").strip() for _, cells in rows])
        return examples

    def _example(self, where: str, *cells: object) -> Example:
        words, tags = (_items(cell, where) for cell in cells)
        require(len(words) == len(tags), f"{where}: {len(words)} words and {len(tags)} tags")
        require(not any(map(columns.is_blank, tags)), f"{where}: a word of this sentence has no tag")
        names = dict(zip(map(str, itertools.count()), self.labels, strict=False))
        tags = [names.get(tag := columns.as_label(cell, where), tag) for cell in tags]
        advice = "numbers do not show where entities are: write the tags out, or list their names in task.labels"
        require(not all(map(str.isdecimal, tags)), f"{where}: {advice}")
        return Example(tuple(columns.as_text(word, where) for word in words), tags, where)

    def group(self, example: Example) -> str:
        return " ".join(example.texts)

    def body(self, arch: Filled) -> Filled:
        return super().body(first_stack(arch))

    def head(self, examples: Sequence[Example], earlier: Head | None) -> Head:
        tags = {tag for example in examples for tag in example.label}
        marked = [found for tag in tags if (found := _MARKED.fullmatch(tag))]
        # A rare type may have shown only its B- tag.
        tags |= {one[0][:2] + other[2] for one in marked for other in marked}
        require(len(tags) > 1, f"the training data has only one tag, {min(tags)!r}: choose the column with --label")
        if earlier and tags <= set(earlier.labels):
            return earlier
        return Head(
            self.target, len(tags), "token", labels=tuple(sorted(tags, key=lambda tag: (tag != "O", _type(tag), tag)))
        )

    def aligned(self, examples: list[Example], form: TaskSpec) -> list[Example]:
        known = dict.fromkeys(map(_type, form.head.labels))
        for example in examples:
            for tag in example.label:
                seen = f"was not seen in training, which had {', '.join(known)}"
                require(_type(tag) in known or tag == "O", f"{example.where}: the tag {tag!r} {seen}")
        return examples

    def rows(self, examples: Sequence[Example], form: TaskSpec) -> list[Row]:
        """Windows overlap, and a word is tagged in the one where it has the most on both sides."""
        numbers, room, lead = {tag: n for n, tag in enumerate(form.head.labels)}, form.room(), len(form.framing.prefix)
        special, overlap, rows = form.tokenizer.special, room // 4, []
        spaced = [" " * bool(n) + word for example in examples for n, word in enumerate(example.texts)]
        encoded = iter(form.encode(spaced))
        for index, example in enumerate(examples):
            ids: list[int] = []
            firsts = []
            for pieces in itertools.islice(encoded, len(example.texts)):
                lone_space = len(pieces) > 1 and form.tokenizer.pieces[pieces[0]] == b" "
                firsts.append(len(ids) + lone_space)
                ids += pieces or [special.unknown if special.unknown >= 0 else special.pad]
            for window in windows(len(ids), room, overlap):
                low = window.start + overlap // 2 if window.start else 0
                high = window.stop - overlap + overlap // 2 if window.stop < len(ids) else len(ids)
                words = range(*np.searchsorted(firsts, [low, high]))
                places = [lead + firsts[word] - window.start for word in words]
                row = form.row(index, ids[window.start : window.stop], notes=places)
                labels = np.full(len(row.ids), np.nan)
                labels[places] = [
                    numbers.get(example.label[word], np.nan) if example.label else np.nan for word in words
                ]
                rows.append(row._replace(labels=labels.tolist()))
        return rows

    def predict(self, subject: EvaluatedModel, examples: Sequence[Example]) -> Predictions:
        texts, labels = [example.texts[0] for example in examples], subject.form.head.labels
        spans = [list(_words(text)) for text in texts]
        split = [Example(tuple(text[a:b] for a, b in words)) for text, words in zip(texts, spans, strict=True)]
        results = []
        for text, words, log_p in zip(texts, spans, self._log_p(subject, split), strict=True):
            found = []
            for kind, first, last in entities([labels[n] for n in log_p.argmax(1)], "O" in labels):
                start, end, score = (
                    words[first][0],
                    words[last][1],
                    float(np.exp(log_p[first : last + 1].max(1)).mean()),
                )
                found.append({"type": kind, "text": text[start:end], "start": start, "end": end, "score": score})
            results.append({"entities": found})
        return results

    def score(self, subject: EvaluatedModel, examples: Sequence[Example]) -> scores.Scores:
        labels, stats, found = subject.form.head.labels, [], []
        for example, log_p in zip(examples, self._log_p(subject, examples), strict=True):
            tags = [labels[n] for n in log_p.argmax(1)]
            true, given = (set(entities(each, "O" in labels)) for each in (example.label, tags))
            loss = -sum(log_p[n, labels.index(tag)] for n, tag in enumerate(example.label) if tag in labels)
            right = sum(map(str.__eq__, tags, example.label))
            stats.append((len(true & given), len(true), len(given), right, loss, len(tags)))
            found.append({"tags": tags})
        return scores.Scores(np.array(stats), _summarise, beside(examples, found))

    def _log_p(self, subject: EvaluatedModel, examples: Sequence[Example]) -> list[np.ndarray]:
        """For each example, `[words, tags]`."""
        rows, found = self.rows(examples, subject.form), [[] for _ in examples]  # type: ignore[var-annotated]
        for row, logits in zip(rows, self.run(subject, rows), strict=True):
            found[row.example].append(log_softmax(logits, 1)[row.notes])
        return list(map(np.concatenate, found))


def _summarise(rows: np.ndarray) -> dict[str, float]:
    shared, true, given, right, loss, words = rows.sum(0)
    return {
        "f1": scores.share(2 * shared, true + given),
        "precision": scores.share(shared, given),
        "recall": scores.share(shared, true),
        "accuracy": right / words,
        "loss": loss / words,
    }


def entities(tags: Sequence[str], has_outside: bool = True) -> list[tuple[str, int, int]]:
    """Each one's type, first word and last word, by conlleval's rules: a stray I- starts one.

    Tags without a mark join their like neighbours, unless there is no O, as with parts of speech.
    """
    found: list[tuple[str, int, int]] = []
    is_open = False
    for place, tag in enumerate(tags):
        marked = _MARKED.fullmatch(tag)
        mark, kind = marked.groups() if marked else ("I" if has_outside else "S", tag)
        if is_open and mark in "IEL" and found[-1][0] == kind and tag != "O":
            found[-1] = kind, found[-1][1], place
        elif tag != "O":
            found.append((kind, place, place))
        is_open = tag != "O" and mark in "BI"
    return found


def _type(tag: str) -> str:
    return marked[2] if (marked := _MARKED.fullmatch(tag)) else tag


def _items(cell: object, where: str) -> list[Any]:
    """A list; one that pandas has written out; or words between spaces."""
    if isinstance(cell, list):
        return cell
    text = columns.as_text(cell, where).strip()
    with contextlib.suppress(ValueError, SyntaxError, MemoryError, RecursionError):
        if re.fullmatch(r"\[.+\]", text, re.DOTALL) and isinstance(listed := ast.literal_eval(text), list):
            return listed
    return [*text.split()]


def _sentences(words: list[Example], numbers: list[str]) -> list[Example]:
    """From one word in each row. A blank number continues the sentence."""
    filled: Iterator[str] = itertools.accumulate(numbers, lambda last, number: number or last)
    groups = (
        [word for _, word in group]
        for _, group in itertools.groupby(zip(filled, words, strict=True), lambda pair: pair[0])
    )
    return [Example(tuple(w.texts[0] for w in own), [w.label[0] for w in own], own[0].where) for own in groups]


def _numbers(cell: object) -> bool:
    """Whether it numbers a sentence's words."""
    return isinstance(cell, list) and list(map(str, cell)) == [str(n + 1) for n in range(len(cell))]


def _tag_column(found: Columns) -> list[str]:
    """The last whose values all look like entity tags; or else, in a file with no names, the last."""

    def is_marked(cells: list[object]) -> bool:
        tags = (str(tag) for cell in cells[:500] for tag in columns.as_list(cell))
        return all(tag == "O" or _MARKED.fullmatch(tag) for tag in tags)

    names = list(found.table.columns)[1:]
    return [name for name in names if is_marked(found.table.columns[name])][-1:] or names[-1:] * (not found.table.named)


def _words(text: str) -> Iterator[tuple[int, int]]:
    """Split at spaces and around punctuation."""
    for word, (start, _) in BertPreTokenizer().pre_tokenize_str(well_formed(text)):
        yield from ((start + part.start(), start + part.end()) for part in _UNSPACED.finditer(word))
