"""From documents and settings to a tokenizer of any kind."""

import heapq
import random
import re
import threading
from collections.abc import Iterable, Iterator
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
_PASSAGE = 2000  # Characters.
_ROLES = {role: name for role, name in ROLES.items() if role != "unknown"}


def train(documents: Iterable[str], settings: TokenizerSettings, merges: int | None = None) -> Tokenizer:
    """Trains on an even sample of the text: 1,000 characters for each piece, from 4 to 100 million in all."""
    require(merges is None or settings.kind != "unigram", "a unigram tokenizer has no merges: give --vocab-size")
    for name in settings.special:
        require(
            re.fullmatch(r"[^\s,]{2,}", name),
            f"a special token is 2 or more characters, with no space or comma: {name!r}",
        )
        require(not re.fullmatch("<0x..>", name), f"{name} spells a byte, so it cannot be a special token")
    passages = sample(
        documents, min(100_000_000, max(4_000_000, 1000 * (settings.vocab_size if merges is None else merges)))
    )
    require(any(map(str.strip, passages)), "there is too little text to train a tokenizer on")
    result = Future[Tokenizer]()

    def work() -> None:
        try:
            result.set_result(_train(passages, settings, Size(settings.vocab_size, merges)))
        except BaseException as error:  # `tokenizers` raises a panic as one.
            result.set_exception(error)

    # Python runs signal handlers only between native calls, so on the main thread Ctrl-C would seem dead.
    threading.Thread(target=work, daemon=True).start()
    tokenizer = result.result()
    for name in settings.special:
        produced = tokenizer.encode_prompt(name)[0] in tokenizer.encode(name)
        require(not produced, f"the special token {name} is also a piece of this text: spell it as in <{name}>")
    return tokenizer


def plain_bytes() -> Tokenizer:
    """One token for each byte. It needs no text."""
    return HuggingFace(merging.byte_level([], Size(0, merges=0), SPECIALS).to_str(), _ROLES)


def _train(passages: list[str], settings: TokenizerSettings, size: Size) -> Tokenizer:
    forms: dict[str, list[Any]] = {"none": [], "nfc": [normalizers.NFC()], "nfkc": [normalizers.NFKC()]}
    steps = forms[settings.normalize] + [normalizers.Lowercase()] * settings.lowercase
    passages = list(map(well_formed, passages))
    if steps:
        passages = list(map(normalizers.Sequence(steps).normalize_str, passages))
    specials, merges = list(dict.fromkeys([*SPECIALS, *settings.special])), merging.Merges()
    if settings.kind == "byte-bpe":
        backend = merging.byte_level(passages, size, specials)
    elif settings.kind in ("bpe", "wordpiece"):
        backend, merges = merging.by_words(passages, settings.kind, size, specials)
    else:
        plain = sentencepiece.train(passages, settings.kind, size, specials[len(SPECIALS) :])
        if not steps:
            return plain
        backend = tokenizers.Tokenizer.from_str(plain.as_json())  # Which keeps offsets through a normaliser.
    if steps:
        backend.normalizer = normalizers.Sequence([*steps, *filter(None, [backend.normalizer])])
    return HuggingFace(backend.to_str(), _ROLES, merges if settings.kind == "wordpiece" else ())


def sample(documents: Iterable[str], characters: int) -> list[str]:
    """Passages drawn evenly from all of the text, in one pass and bounded memory."""
    draw, size = random.Random(0).random, 0
    kept: list[tuple[float, str]] = []
    for document in documents:
        for passage in _passages(document):
            heapq.heappush(kept, (draw(), passage))
            size += len(passage)
            while size > characters:
                size -= len(heapq.heappop(kept)[1])
    return [passage for _, passage in sorted(kept)]


def _passages(document: str) -> Iterator[str]:
    """Cuts before a space where there is one, since no piece crosses such a point."""
    start = 0
    while start < len(document):
        end = start + _PASSAGE
        if end < len(document) and (space := document.rfind(" ", start + 1, end)) > 0:
            end = space
        yield document[start:end]
        start = end
