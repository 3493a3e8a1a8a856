"""Token classification: named entities (NER) or parts of speech. A word's tag is predicted at its first token."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import log_softmax
from tokenizers.pre_tokenizers import BertPreTokenizer

from bertgpt.data.tables.columns import Wanted
from bertgpt.data.tokenizers.huggingface import well_formed
from bertgpt.model.arch import Filled, Head
from bertgpt.tasks.finetuning import schemes, tag_reading
from bertgpt.tasks.finetuning.labelled import EvaluatedModel, Labelled, Predictions, beside, first_stack
from bertgpt.tasks.finetuning.spec import Example, Row, TaskSpec, windows
from bertgpt.utils import console, scores
from bertgpt.utils.errors import require

_UNSPACED = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\u3040-\u30ff\u3400-\u9fff]+")  # Kana and Han, one by one.


@dataclass(frozen=True)
class Tag(Labelled):
    """An example's texts are its words, and its label is a list with a tag for each."""

    labels: tuple[str, ...] = ()  # The names of the tags 0, 1, 2 and so on, for a file whose tags are numbers.

    target = "tag"
    metrics = ("f1", "precision", "recall", "accuracy", "loss")

    def read(self, wanted: Wanted, labelled: bool = True) -> list[Example]:
        return tag_reading.read(wanted, labelled, self.labels)

    def group(self, example: Example) -> str:
        return " ".join(example.texts)

    def body(self, arch: Filled) -> Filled:
        return super().body(first_stack(arch))

    def head(self, examples: Sequence[Example], earlier: Head | None) -> Head:
        tags = {tag for example in examples for tag in example.label}
        scheme = schemes.find(tags)
        tags = scheme.completed(tags)
        require(len(tags) > 1, f"the training data has only one tag, {min(tags)!r}: choose the column with --label")
        if earlier and tags <= set(earlier.labels):
            return earlier
        labels = sorted(tags, key=lambda tag: (tag not in scheme.outside, scheme.type_of(tag), tag))
        return Head(self.target, len(labels), "token", labels=tuple(labels))

    def aligned(self, examples: list[Example], form: TaskSpec) -> list[Example]:
        labels = form.head.labels
        scheme = _scheme_of(labels, examples)
        known_types = dict.fromkeys(map(scheme.type_of, labels))
        unseen = f"was not seen in training, which had {', '.join(known_types)}"
        for example in examples:
            for tag in example.label:
                is_known = tag in scheme.outside or scheme.type_of(tag) in known_types
                require(is_known, f"{example.where}: the tag {tag!r} {unseen}")
        if other_tags := sorted({tag for example in examples for tag in example.label} - set(labels)):
            consequence = "The entities' figures hold, but its words count as wrong in accuracy, and not at all in loss"
            console.warn(f"the model has no tag {other_tags[0]!r}. {consequence}")
        return examples

    def rows(self, examples: Sequence[Example], form: TaskSpec) -> list[Row]:
        """A long text makes overlapping windows. A word is tagged in the one where it has most context on both sides.

        A row's notes are the positions of the words that it tags.
        """
        tag_ids = {tag: tag_id for tag_id, tag in enumerate(form.head.labels)}
        room = form.room()
        overlap = room // 4
        rows = []
        for index, (ids, word_starts) in enumerate(_tokenize_words(examples, form)):
            tags = examples[index].label
            for window in windows(len(ids), room, overlap):
                words = _words_to_tag(window, overlap, word_starts, len(ids))
                text_to_row = len(form.framing.prefix) - window.start
                positions = [word_starts[word] + text_to_row for word in words]
                row = form.row(index, ids[window.start : window.stop], notes=positions)
                labels = np.full(len(row.ids), np.nan)
                if tags:
                    labels[positions] = [tag_ids.get(tags[word], np.nan) for word in words]
                rows.append(row._replace(labels=labels.tolist()))
        return rows

    def predict(self, subject: EvaluatedModel, examples: Sequence[Example]) -> Predictions:
        texts = [example.texts[0] for example in examples]
        word_offsets = [list(_word_offsets(text)) for text in texts]
        split_examples = []
        for text, offsets in zip(texts, word_offsets, strict=True):
            split_examples.append(Example(tuple(text[start:end] for start, end in offsets)))

        labels = subject.form.head.labels
        predictions = []
        for text, offsets, log_p in zip(texts, word_offsets, self._log_p(subject, split_examples), strict=True):
            predictions.append({"entities": _describe_entities(text, offsets, log_p, labels)})
        return predictions

    def score(self, subject: EvaluatedModel, examples: Sequence[Example]) -> scores.Scores:
        labels = subject.form.head.labels
        scheme = _scheme_of(labels, examples)
        stats = []
        predictions = []
        for example, log_p in zip(examples, self._log_p(subject, examples), strict=True):
            true_tags = example.label
            predicted_tags = [labels[tag_id] for tag_id in log_p.argmax(1)]
            true = set(scheme.entities(true_tags))
            predicted = set(scheme.entities(predicted_tags))
            correct_tags = sum(map(str.__eq__, predicted_tags, true_tags))
            nats = -sum(log_p[word, labels.index(tag)] for word, tag in enumerate(true_tags) if tag in labels)
            stats.append((len(true & predicted), len(true), len(predicted), correct_tags, nats, len(predicted_tags)))
            predictions.append({"tags": predicted_tags})
        return scores.Scores(np.array(stats), _summarise, beside(examples, predictions))

    def _log_p(self, subject: EvaluatedModel, examples: Sequence[Example]) -> list[np.ndarray]:
        """For each example, the log-probabilities `[words, tags]`."""
        rows = self.rows(examples, subject.form)
        windows_by_example: list[list[np.ndarray]] = [[] for _ in examples]
        for row, logits in zip(rows, self.run(subject, rows), strict=True):
            windows_by_example[row.example].append(log_softmax(logits, axis=1)[row.notes])
        return [np.concatenate(log_p) for log_p in windows_by_example]


# From words to rows.


def _tokenize_words(examples: Sequence[Example], form: TaskSpec) -> Iterator[tuple[list[int], list[int]]]:
    """For each example, its token ids, and the index of each word's first token."""
    spaced_words: list[str] = []
    for example in examples:
        spaced_words += example.texts[:1]
        spaced_words += [" " + word for word in example.texts[1:]]
    encoded_words = iter(form.encode(spaced_words))

    special = form.tokenizer.special
    placeholder = special.unknown if special.unknown >= 0 else special.pad  # For a word that gives no tokens.
    for example in examples:
        ids: list[int] = []
        word_starts = []
        for word_ids in itertools.islice(encoded_words, len(example.texts)):
            starts_with_lone_space = len(word_ids) > 1 and form.tokenizer.pieces[word_ids[0]] == b" "
            word_starts.append(len(ids) + 1 if starts_with_lone_space else len(ids))
            ids += word_ids or [placeholder]
        yield ids, word_starts


def _words_to_tag(window: range, overlap: int, word_starts: list[int], text_length: int) -> range:
    """The words that this window tags. Neighbouring windows divide their overlap in the middle."""
    start = window.start + overlap // 2 if window.start else 0
    stop = window.stop - overlap + overlap // 2 if window.stop < text_length else text_length
    first_word, stop_word = np.searchsorted(word_starts, [start, stop])
    return range(first_word, stop_word)


def _word_offsets(text: str) -> Iterator[tuple[int, int]]:
    """Where each word of a raw text starts and ends. Words are split at spaces and around punctuation."""
    for word, (start, _) in BertPreTokenizer().pre_tokenize_str(well_formed(text)):
        for part in _UNSPACED.finditer(word):
            yield start + part.start(), start + part.end()


# From tags to entities and metrics.


def _scheme_of(labels: Sequence[str], examples: Sequence[Example]) -> schemes.Scheme:
    return schemes.find(itertools.chain(labels, *(example.label for example in examples)))


def _describe_entities(
    text: str, word_offsets: list[tuple[int, int]], log_p: np.ndarray, labels: Sequence[str]
) -> list[dict[str, Any]]:
    """The predicted entities of one text. An entity's score is the mean probability of its words' tags."""
    tags = [labels[tag_id] for tag_id in log_p.argmax(1)]
    described = []
    for entity_type, first_word, last_word in schemes.find(labels).entities(tags):
        start, _ = word_offsets[first_word]
        _, end = word_offsets[last_word]
        score = float(np.exp(log_p[first_word : last_word + 1].max(1)).mean())
        described.append({"type": entity_type, "text": text[start:end], "start": start, "end": end, "score": score})
    return described


def _summarise(rows: np.ndarray) -> dict[str, float]:
    """F1, precision and recall count whole entities. Accuracy and loss count words."""
    correct_entities, true_entities, predicted_entities, correct_tags, nats, words = rows.sum(0)
    return {
        "f1": scores.share(2 * correct_entities, true_entities + predicted_entities),
        "precision": scores.share(correct_entities, predicted_entities),
        "recall": scores.share(correct_entities, true_entities),
        "accuracy": correct_tags / words,
        "loss": nats / words,
    }
