"""Trains and loads tokenizers."""

import heapq
import json
import random
from collections.abc import Iterable, Iterator
from pathlib import Path

from bertgpt import storage
from bertgpt.errors import require
from bertgpt.settings import TokenizerSettings
from bertgpt.tokenizers import huggingface, sentencepiece
from bertgpt.tokenizers.tokenizer import FORMAT, RECORD, Tokenizer

__all__ = ["Tokenizer", "exists", "load", "train"]

TRAINER = 1  # Part of the cache key. Raise it when the same text would give another tokenizer.
_PASSAGE = 2000  # Characters.


def exists(directory: Path) -> bool:
    return (directory / RECORD).is_file()


def load(directory: Path) -> Tokenizer:
    require(exists(directory), f"{directory} holds no tokenizer")
    record = storage.read_record(directory / RECORD, FORMAT)
    files = {name: (directory / name).read_bytes() for name in record["files"] if (directory / name).is_file()}
    intact = storage.fingerprint(b"".join(files.values())) == record["fingerprint"]
    require(intact, f"the tokenizer in {directory} is damaged: {' or '.join(record['files'])} has changed")
    if record["kind"] == huggingface.HuggingFace.kind:
        return huggingface.HuggingFace(files[huggingface.FILE].decode(), json.loads(files[huggingface.ROLES]))
    return sentencepiece.SentencePiece(files[sentencepiece.FILE])


def train(documents: Iterable[str], settings: TokenizerSettings) -> Tokenizer:
    """Trains on an even sample of the text: 1,000 characters for each piece, and at least 4 million."""
    return sentencepiece.train(sample(documents, max(4_000_000, 1000 * settings.vocab_size)), settings.vocab_size)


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
