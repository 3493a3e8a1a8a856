"""Tokenizes long documents in passages, which shares them among the cores in little memory and changes no id."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from bertgpt.data.tokenizers import Tokenizer

PASSAGE = 2**14  # Characters.
_CALL_BYTES = 2**17 * (os.cpu_count() or 1)  # The `tokenizers` library takes over 100 bytes for each token in a call.
_WORD_END = re.compile(r"(?<=[^\s]) (?=[^\s])")
# Text without spaces is best cut at a line end or at punctuation. Failing that, any place is tried.
_OTHER_PLACES = (re.compile(r"(?<=\S)(?=\s)|(?<=\n)(?=\S)"), re.compile(r"(?<=\w)(?=[^\w\s])"), re.compile(""))
_TRIES = 8  # For each kind of place.
_CONTEXT = 256  # The characters on each side of a cut that are tokenized to try it.


def encode(tokenizer: Tokenizer, documents: Sequence[str]) -> Iterator[list[np.ndarray]]:
    """For each document, the ids of each of its passages."""
    passages_by_document = [_passages(text, tokenizer) for text in documents]
    groups = _in_groups(itertools.chain.from_iterable(passages_by_document))
    encoded = itertools.chain.from_iterable(map(tokenizer.encode_all, groups))
    for passages in passages_by_document:
        yield list(itertools.islice(encoded, len(passages)))


def utf8_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))


def _in_groups(passages: Iterable[str]) -> Iterator[list[str]]:
    group: list[str] = []
    size = 0
    for passage in passages:
        group.append(passage)
        size += utf8_size(passage)
        if size >= _CALL_BYTES:
            yield group
            group = []
            size = 0
    if group:
        yield group


def _passages(text: str, tokenizer: Tokenizer) -> list[str]:
    starts = [0]
    place = PASSAGE
    while place < len(text):
        if cut := _next_cut(text, place, tokenizer):
            starts.append(cut)
        place = (cut or place) + PASSAGE
    return [text[start:end] for start, end in itertools.pairwise([*starts, len(text)])]


def _next_cut(text: str, start: int, tokenizer: Tokenizer) -> int | None:
    """A place within a passage of `start` where the two parts give the same ids as the whole."""
    stop = min(start + PASSAGE, len(text) - 1)
    if tokenizer.splits_at_spaces and (space := _WORD_END.search(text, start, stop + 1)):
        return space.start()
    for pattern in _OTHER_PLACES:
        for match in itertools.islice(pattern.finditer(text, start, stop), _TRIES):
            before = text[max(0, match.start() - _CONTEXT) : match.start()]
            after = text[match.start() : match.start() + _CONTEXT]
            whole, *parts = tokenizer.encode_all([before + after, before, after])
            # In a run of one character, the tokens depend on where the run began, however far back that was.
            if before[-1] != after[0] and np.array_equal(whole, np.concatenate(parts)):
                return match.start()
    return None
