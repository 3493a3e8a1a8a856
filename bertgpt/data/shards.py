"""Tokenizes one part of a source into shards. Each is a function of the text alone, so work is never done twice."""

import collections
import io
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bertgpt.data import corpus, passages, verifying
from bertgpt.data.corpus import FORMAT, SIDES
from bertgpt.data.sources import Unit, read_all
from bertgpt.data.token_files import Tokenized
from bertgpt.data.tokenizers import Tokenizer
from bertgpt.data.validation_split import HoldOut
from bertgpt.utils import console, records, storage
from bertgpt.utils.errors import UserError

SHARD_CHARACTERS = 2**24

_CORES = os.cpu_count() or 1
_BATCH_CHARACTERS = 2**18 * _CORES
_CALLS_IN_FLIGHT = 2

COUNTS = ("documents", "tokens", "bytes", "skipped", "unknown")
_RECORD_SHAPE = dict.fromkeys(COUNTS, int) | {"last": bool, "train?": corpus.SHARD, "valid?": corpus.SHARD}
Pieces = list[tuple[str, str]]  # A document as (side, text): several if it is cut for validation, and none if blank.
Record = dict[str, Any]  # What a shard's JSON file holds, in `_RECORD_SHAPE`.


class Part(NamedTuple):
    """Successive files of one source: the work of one machine."""

    number: int
    units: list[Unit]
    hold_out: HoldOut
    max_tokens: float
    """The part ends after this many. It may be infinite."""

    @property
    def size(self) -> int:
        return sum(unit.size for unit in self.units)


def dtype(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"


def write_part(directory: Path, tokenizer: Tokenizer, part: Part, verify: bool = False) -> Iterator[Record]:
    """Yields the record of each of the part's shards, and tokenizes only the shards that are not there."""
    documents = read_all(part.units, tokenizer)
    to_skip = 0  # The documents in the shards that were there already, which the reader has yet to pass.
    tokens_left = part.max_tokens
    for number in itertools.count():
        name = f"{part.number:05}-{number:05}"
        record = _stored_record(directory, name, tokenizer)
        if (
            record is None
            or record["tokens"] > tokens_left
            or (verify and not _is_unchanged(directory, record, tokenizer))
        ):
            unwritten = itertools.islice(documents, to_skip, None)
            record = _write_shard(directory, name, tokenizer, unwritten, part.hold_out, tokens_left)
            to_skip = 0
        else:
            to_skip += record["documents"] + record["skipped"]
        yield record
        tokens_left -= record["tokens"]
        if record["last"] or tokens_left <= 0:
            return


def files_of(record: Record) -> list[dict[str, Any]]:
    """The entries for a shard's files: one for each side that has text."""
    return [record[side] for side in SIDES if side in record]


def _stored_record(directory: Path, name: str, tokenizer: Tokenizer) -> Record | None:
    """A shard's record, or None if it or one of its files is missing, damaged or short."""
    width = np.dtype(dtype(tokenizer)).itemsize
    try:
        sealed = records.read(directory / f"{name}.json", FORMAT, _RECORD_SHAPE)
        del sealed["format"]
        record = records.unseal(sealed)
        for entry in files_of(record):
            if storage.describe(directory / entry["file"]).size != entry["tokens"] * width:
                return None
    except (UserError, ValueError, FileNotFoundError):
        return None
    return record


def _is_unchanged(directory: Path, record: Record, tokenizer: Tokenizer) -> bool:
    """Whether the shard's files still have the hashes in its record."""
    for entry in files_of(record):
        path = directory / entry["file"]
        if not verifying.is_unchanged(path, entry, dtype(tokenizer), tokenizer.special.end):
            console.warn(f"{path} has changed since it was written, so it is made again")
            return False
    return True


@dataclass
class _TokenFile:
    """One side of a shard, while it is being filled."""

    content: io.BytesIO = field(default_factory=io.BytesIO)  # It gives its bytes without a copy.
    documents: int = 0
    tokens: int = 0
    text_bytes: int = 0
    hash: int = 0

    def add(self, text: str, ids: np.ndarray) -> None:
        self.content.write(ids.data)
        self.documents += 1
        self.tokens += len(ids)
        self.text_bytes += passages.utf8_size(text)
        self.hash = corpus.extend_hash(self.hash, ids)


def _write_shard(
    directory: Path, name: str, tokenizer: Tokenizer, documents: Iterator[str], hold_out: HoldOut, tokens_left: float
) -> Record:
    """Tokenizes one shard's worth of the documents, and writes its files and then its record."""

    def tokenize(batch: list[Pieces]) -> list[tuple[Pieces, list[np.ndarray]]]:
        encoded = iter(encode(tokenizer, [text for pieces in batch for _, text in pieces]))
        return [(pieces, list(itertools.islice(encoded, len(pieces)))) for pieces in batch]

    record: Record = {"documents": 0, "skipped": 0, "unknown": 0, "last": True}
    files = collections.defaultdict[str, _TokenFile](_TokenFile)
    batches = _map_ahead(tokenize, _batches(documents, hold_out, record))
    for pieces, ids_by_piece in itertools.chain.from_iterable(batches):
        record["documents" if pieces else "skipped"] += 1
        for (side, text), ids in zip(pieces, ids_by_piece, strict=True):
            if len(ids) > tokens_left:
                ids = np.append(ids[: int(tokens_left) - 1], ids[-1])  # It keeps its end token.
                text = tokenizer.decode(ids.tolist())
            files[side].add(text, ids)
            record["unknown"] += int(np.count_nonzero(ids == tokenizer.special.unknown))
            tokens_left -= len(ids)
            if not tokens_left:
                break
        if not tokens_left:
            record["last"] = True
            break

    for side, file in sorted(files.items()):
        file_name = f"{name}.{side}"
        content = file.content.getvalue()
        storage.write_whole(directory / file_name, content)
        record[side] = {
            "file": file_name,
            "documents": file.documents,
            "tokens": file.tokens,
            "bytes": file.text_bytes,
            "hash": f"{file.hash:032x}",
            "crc32c": verifying.checksum(content),
        }
    record["tokens"] = sum(file.tokens for file in files.values())
    record["bytes"] = sum(file.text_bytes for file in files.values())
    records.write(directory / f"{name}.json", FORMAT, records.seal(record))
    return record


def _batches(documents: Iterator[str], hold_out: HoldOut, record: Record) -> Iterator[list[Pieces]]:
    """Batches of documents, until the shard is full. In that case it notes in `record` that more may follow."""
    batch: list[Pieces] = []
    batch_characters = 0
    shard_characters = 0
    for document in documents:
        is_blank = not document or document.isspace()
        batch.append([] if is_blank else list(hold_out.split(document)))
        batch_characters += len(document)
        shard_characters += len(document)
        if shard_characters >= SHARD_CHARACTERS:
            record["last"] = False
            break
        if batch_characters >= _BATCH_CHARACTERS or len(batch) >= _BATCH_CHARACTERS:
            yield batch
            batch = []
            batch_characters = 0
    yield batch


def _map_ahead(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """`map` with prefetch, so that the tokenizer's own threads stay busy while Python reads and stores."""
    with ThreadPoolExecutor(_CALLS_IN_FLIGHT, "tokenize") as pool:
        running = collections.deque[Future[Any]]()
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > _CALLS_IN_FLIGHT:
                yield running.popleft().result()
        for future in running:
            yield future.result()


def encode(tokenizer: Tokenizer, documents: Sequence[str]) -> list[np.ndarray]:
    """The ids of each document as a corpus holds them: in its dtype, and closed by the end token."""
    end = np.array([tokenizer.special.end], np.int32)
    corpus_dtype = dtype(tokenizer)
    texts = [document for document in documents if not isinstance(document, Tokenized)]
    passages_by_text = passages.encode(tokenizer, texts)
    encoded = []
    for document in documents:
        stretches = [document.ids] if isinstance(document, Tokenized) else next(passages_by_text)
        encoded.append(np.concatenate([*stretches, end], dtype=corpus_dtype, casting="unsafe"))
    return encoded
