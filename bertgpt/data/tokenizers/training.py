"""Trains a tokenizer of any kind from documents and settings."""

import heapq
import random
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

import tokenizers
from tokenizers import normalizers

from bertgpt.data.tokenizers import merging, sentencepiece
from bertgpt.data.tokenizers.huggingface import HuggingFace, well_formed
from bertgpt.data.tokenizers.sizes import Size
from bertgpt.data.tokenizers.tokenizer import ROLES, SPECIALS, Tokenizer
from bertgpt.settings import TokenizerSettings
from bertgpt.utils.errors import require

TRAINER = 1  # Part of the cache key. Raise it when the same text would give another tokenizer.
_ROLES = {role: name for role, name in ROLES.items() if role != "unknown"}

# The sample of the text that a tokenizer learns from, in characters.
_SAMPLE_PER_PIECE = 1000
_SMALLEST_SAMPLE = 4_000_000
_LARGEST_SAMPLE = 100_000_000
_PASSAGE = 2000


def train(documents: Iterable[str], settings: TokenizerSettings, merges: int | None = None) -> Tokenizer:
    """Trains on an even sample of the text. With `merges`, that count sets the size in place of `vocab_size`."""
    require(merges is None or settings.kind != "unigram", "a unigram tokenizer has no merges: give --vocab-size")
    for name in settings.special:
        require(
            re.fullmatch(r"[^\s,]{2,}", name),
            f"a special token is 2 or more characters, with no space or comma: {name!r}",
        )
        require(not re.fullmatch("<0x..>", name), f"{name} spells a byte, so it cannot be a special token")
    pieces = settings.vocab_size if merges is None else merges
    characters = min(_LARGEST_SAMPLE, max(_SMALLEST_SAMPLE, _SAMPLE_PER_PIECE * pieces))
    passages = sample(documents, characters)
    require(any(map(str.strip, passages)), "there is too little text to train a tokenizer on")

    tokenizer = _interruptibly(lambda: _train(passages, settings, Size(settings.vocab_size, merges)))
    for name in settings.special:
        special_id = tokenizer.encode_prompt(name)[0]
        require(
            special_id not in tokenizer.encode(name),
            f"the special token {name} is also a piece of this text: spell it as in <{name}>",
        )
    return tokenizer


def _interruptibly(function: Callable[[], Tokenizer]) -> Tokenizer:
    """Calls `function` on another thread.

    Python runs signal handlers only between native calls, so on the main thread Ctrl-C would seem dead.
    """
    future = Future[Tokenizer]()

    def work() -> None:
        try:
            future.set_result(function())
        except BaseException as error:  # `tokenizers` raises a panic as one.
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future.result()


def plain_bytes() -> Tokenizer:
    """The tokenizer with one token for each byte. It needs no text."""
    backend = merging.byte_level([], Size(0, merges=0), SPECIALS)
    return HuggingFace(backend.to_str(), _ROLES)


def _train(passages: list[str], settings: TokenizerSettings, size: Size) -> Tokenizer:
    normalizing = _normalizers(settings)
    passages = list(map(well_formed, passages))
    if normalizing:
        passages = list(map(normalizers.Sequence(normalizing).normalize_str, passages))
    specials = list(dict.fromkeys([*SPECIALS, *settings.special]))

    wordpiece_merges: merging.Merges = []  # The other kinds keep theirs in `tokenizer.json`.
    if settings.kind == "byte-bpe":
        backend = merging.byte_level(passages, size, specials)
    elif settings.kind == "bpe":
        backend, _ = merging.by_words(passages, settings.kind, size, specials)
    elif settings.kind == "wordpiece":
        backend, wordpiece_merges = merging.by_words(passages, settings.kind, size, specials)
    else:
        lossless = sentencepiece.train(passages, settings.kind, size, specials[len(SPECIALS) :])
        if not normalizing:
            return lossless
        backend = tokenizers.Tokenizer.from_str(lossless.as_json())  # This library keeps offsets through a normaliser.

    if normalizing:
        if backend.normalizer:
            normalizing.append(backend.normalizer)
        backend.normalizer = normalizers.Sequence(normalizing)
    return HuggingFace(backend.to_str(), _ROLES, wordpiece_merges)


def _normalizers(settings: TokenizerSettings) -> list[Any]:
    steps: list[Any] = []
    if settings.normalize == "nfc":
        steps.append(normalizers.NFC())
    elif settings.normalize == "nfkc":
        steps.append(normalizers.NFKC())
    if settings.lowercase:
        steps.append(normalizers.Lowercase())
    return steps


def sample(documents: Iterable[str], characters: int) -> list[str]:
    """Up to `characters` of passages, drawn evenly from all of the text in one pass (reservoir sampling)."""
    generator = random.Random(0)
    reservoir: list[tuple[float, str]] = []  # A heap, with the lowest priority first.
    size = 0
    for document in documents:
        for passage in _passages(document):
            heapq.heappush(reservoir, (generator.random(), passage))
            size += len(passage)
            while size > characters:
                _, dropped = heapq.heappop(reservoir)
                size -= len(dropped)
    return [passage for _, passage in sorted(reservoir)]


def _passages(document: str) -> Iterator[str]:
    """Cuts a document into passages, before a space where there is one, since no piece crosses such a point."""
    start = 0
    while start < len(document):
        end = start + _PASSAGE
        if end < len(document):
            last_space = document.rfind(" ", start + 1, end)
            if last_space > 0:
                end = last_space
        yield document[start:end]
        start = end
