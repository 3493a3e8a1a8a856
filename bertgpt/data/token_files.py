"""Reads text that another trainer has tokenized: nanoGPT's and llm.c's `.bin`, Megatron's, and rows of `input_ids`.

Its ids are kept as they are. They are decoded as well, since a document's text decides its side of the validation
split, and gives its size in bytes.
"""

import re
import struct
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, NamedTuple, Self

import numpy as np

from bertgpt.data.tokenizers.tokenizer import Tokenizer
from bertgpt.utils import console, storage
from bertgpt.utils.errors import UserError, require

LONGEST_DOCUMENT = 2**20  # In tokens. A longer one is cut.

_PROBE_BYTES = 2**16
_LLM_C_HEADER_BYTES = 1024  # 256 integers: the magic number, the version, the count of tokens, and zeros.
_LLM_C_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # By magic number and version.
_LLM_C_MAGIC_NUMBERS = range(20240000, 20250000)  # Dates. Its checkpoints and evaluation files have others of them.
_INDEX_HEADER = struct.Struct("<9sQBQQ")  # The magic bytes, the version, the dtype, sequences and document bounds.
_INDEX_MAGIC = b"MMIDIDX\0\0"
_INDEX_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_FEWEST_TO_JUDGE_WIDTH = 32
_VALIDATION_NAME = re.compile(r"(?<![a-z])(val|valid|validation|test)(?![a-z])")


class Tokenized(str):
    """A document's text, with the ids that its file has for it."""

    ids: np.ndarray
    tokenizer: Tokenizer

    def __new__(cls, ids: np.ndarray, tokenizer: Tokenizer) -> Self:
        document = super().__new__(cls, tokenizer.decode(ids.tolist()))
        document.ids = ids
        document.tokenizer = tokenizer
        return document

    def part(self, start: int, end: int) -> "Tokenized":
        """The tokens that stand for about these characters."""
        first = start * len(self.ids) // len(self)
        last = end * len(self.ids) // len(self)
        return Tokenized(self.ids[first:last], self.tokenizer)


class Row(NamedTuple):
    """The ids in one record of a JSONL or Parquet file."""

    ids: np.ndarray
    where: str

    def documents(self, tokenizer: Tokenizer) -> Iterator[Tokenized]:
        _require_in_vocabulary(self.ids, tokenizer, self.where)
        return _split(self.ids, tokenizer)


class Binary(NamedTuple):
    """A `.bin` file, with Megatron's `.idx` if it has one."""

    file: storage.File
    index_file: storage.File | None

    @property
    def where(self) -> str:
        return str(self.file.path)

    def documents(self, tokenizer: Tokenizer) -> Iterator[Tokenized]:
        with self.file.path.open("rb") as stream:
            if self.index_file:
                yield from self._indexed_documents(stream, self.index_file, tokenizer)
            else:
                yield from self._running_documents(stream, tokenizer)

    def _indexed_documents(self, stream: IO[bytes], index: storage.File, tokenizer: Tokenizer) -> Iterator[Tokenized]:
        dtype, lengths = _read_index(index)
        self._require_size(int(lengths.sum()), dtype, stated_by=str(index.path))
        for number, length in enumerate(map(int, lengths), 1):
            for start in range(0, length, LONGEST_DOCUMENT):
                ids = _read_ids(stream, dtype, min(LONGEST_DOCUMENT, length - start))
                _require_in_vocabulary(ids, tokenizer, f"{self.where}, document {number}")
                yield from _split(ids, tokenizer)

    def _running_documents(self, stream: IO[bytes], tokenizer: Tokenizer) -> Iterator[Tokenized]:
        """With no index, a document ends at an end token."""
        dtype = self._read_header(stream, tokenizer)
        advice = f"it was read as {8 * dtype.itemsize}-bit integers, so check their width, and "
        unfinished = np.zeros(0, dtype)
        has_boundary = False
        while len(ids := _read_ids(stream, dtype, LONGEST_DOCUMENT - len(unfinished))):
            _require_right_width(ids, self.where, tokenizer)
            _require_in_vocabulary(ids, tokenizer, self.where, advice)
            ids = np.concatenate([unfinished, ids])
            boundaries = _boundaries(ids, tokenizer)
            has_boundary = has_boundary or len(boundaries) > 0
            cut = boundaries[-1] + 1 if len(boundaries) else len(ids)
            if not has_boundary:
                end = tokenizer.spelling(tokenizer.special.end)
                console.say_once(
                    f"warning: {self.where} has no {end} (id {tokenizer.special.end}) in its first tokens: "
                    "either it is one long document, or another tokenizer made it"
                )
            yield from _split(ids[:cut], tokenizer)
            unfinished = ids[cut:]
        yield from _split(unfinished, tokenizer)

    def _read_header(self, stream: IO[bytes], tokenizer: Tokenizer) -> np.dtype:
        """The type of the ids, which the stream is left at. nanoGPT's file has no header, and the narrowest type."""
        header = stream.read(_LLM_C_HEADER_BYTES)
        magic, version, count = struct.unpack_from("<iii", header.ljust(_LLM_C_HEADER_BYTES))
        if stated_dtype := _LLM_C_DTYPES.get((magic, version)):
            dtype = np.dtype(stated_dtype)
            self._require_size(count, dtype, stated_by="its header", header_bytes=_LLM_C_HEADER_BYTES)
            return dtype
        is_other_header = magic in _LLM_C_MAGIC_NUMBERS and header.endswith(bytes(_LLM_C_HEADER_BYTES // 2))
        require(not is_other_header, f"{self.where} has llm.c's header {magic}, version {version}: not one of tokens")

        stream.seek(0)
        dtype = np.dtype("<u2" if _highest_id(tokenizer) < 2**16 else "<u4")
        require(
            self.file.size % dtype.itemsize == 0,
            f"{self.where} has {self.file.size:,} bytes, so it is cut short, or its width is not the "
            f"{8 * dtype.itemsize} bits that a tokenizer of {tokenizer.vocab_size:,} pieces needs",
        )
        return dtype

    def _require_size(self, count: int, dtype: np.dtype, stated_by: str, header_bytes: int = 0) -> None:
        size = self.file.size - header_bytes
        require(
            size == count * dtype.itemsize,
            f"{self.where} has {size:,} bytes of ids, and {stated_by} states {count:,} ids of {8 * dtype.itemsize} "
            "bits: the file is cut short, or its integers have another width",
        )


def is_binary(file: storage.File) -> bool:
    """Whether it is a `.bin` file, and not text under that name. Any id below 256 has a zero byte."""
    if file.path.suffix.lower() != ".bin":
        return False
    with file.path.open("rb") as stream:
        head = stream.read(_PROBE_BYTES)
    return b"\0" in head or head.decode(errors="replace").count("\ufffd") > 1


def warn_of_mixture(source: str, binaries: Collection[storage.File], other_files: int) -> None:
    """A trainer's folder has its validation split and its scripts beside the training tokens."""
    validation = [file for file in binaries if _VALIDATION_NAME.search(file.path.stem)]
    advice = "name only the files to read, as in 'DIR/*train*.bin'"
    if 0 < len(validation) < len(binaries):
        console.say_once(f"warning: {source} has {validation[0].path.name} among its token files: {advice}")
    if binaries and other_files:
        console.say_once(f"warning: {source} has {other_files:,} file(s) of text beside its token files: {advice}")


def index_of(path: Path) -> storage.File | None:
    """Megatron's `.idx` beside a `.bin` file."""
    index_path = path.with_suffix(".idx")
    return storage.describe(index_path) if storage.exists(index_path) else None


def _read_index(index: storage.File) -> tuple[np.dtype, np.ndarray]:
    """The type of the ids, and the length of each document, which may be several of Megatron's sequences."""
    content = storage.read(index.path) or b""
    magic, version, code, sequences, bounds = _INDEX_HEADER.unpack_from(content.ljust(_INDEX_HEADER.size))
    require((magic, version) == (_INDEX_MAGIC, 1), f"{index.path} is not version 1 of Megatron's index (MMIDIDX)")
    require(code in _INDEX_DTYPES, f"{index.path} states the dtype {code}, which is not one of integers")
    dtype = np.dtype(_INDEX_DTYPES[code])

    lengths_at = _INDEX_HEADER.size
    pointers_at = lengths_at + 4 * sequences
    bounds_at = pointers_at + 8 * sequences
    damaged = f"{index.path} is damaged, cut short or multimodal"
    require(len(content) == bounds_at + 8 * bounds, damaged)
    lengths = np.frombuffer(content, "<i4", sequences, lengths_at)
    pointers = np.frombuffer(content, "<i8", sequences, pointers_at)
    first_sequences = np.frombuffer(content, "<i8", bounds, bounds_at)  # Of each document, and then the end.

    starts = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    require((lengths >= 0).all(), damaged)
    require(np.array_equal(pointers, starts[:-1] * dtype.itemsize), f"{damaged}, or its integers have another width")
    first_sequences = np.concatenate([[0], first_sequences, [sequences]])
    require((np.diff(first_sequences) >= 0).all(), damaged)
    return dtype, np.diff(starts[np.unique(first_sequences)])


def _read_ids(stream: IO[bytes], dtype: np.dtype, count: int) -> np.ndarray:
    return np.frombuffer(stream.read(count * dtype.itemsize), dtype)


def _require_right_width(ids: np.ndarray, where: str, tokenizer: Tokenizer) -> None:
    """Wider integers, read as narrower ones, have a zero in every second place."""
    if len(ids) >= _FEWEST_TO_JUDGE_WIDTH and not (ids[::2].any() and ids[1::2].any()):
        bits = 8 * ids.itemsize
        raise UserError(
            f"{where}: every second id is 0, so its integers have a greater width than the {bits} bits of a "
            f"tokenizer of {tokenizer.vocab_size:,} pieces: save it as uint{bits}"
        )


def _require_in_vocabulary(ids: np.ndarray, tokenizer: Tokenizer, where: str, advice: str = "") -> None:
    outside = ids[(ids < 0) | (ids.astype(np.int64) >= tokenizer.vocab_size)]
    if len(outside):
        raise UserError(
            f"{where}: the id {outside[0]} is outside the tokenizer, which has {tokenizer.vocab_size:,} pieces: "
            f"{advice}name the tokenizer that made it"
        )


def _highest_id(tokenizer: Tokenizer) -> int:
    """That a file can have. A mask or a sentinel, which a task may have appended, does not count."""
    last_of_text = next(token for token in reversed(range(tokenizer.vocab_size)) if tokenizer.pieces[token])
    return max(last_of_text, tokenizer.special.end)


def _has_own_pad(tokenizer: Tokenizer) -> bool:
    special = tokenizer.special
    return special.pad not in (special.start, special.end, special.unknown) and not tokenizer.pieces[special.pad]


def _boundaries(ids: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    """Some trainers put EOS after each document, and some put EOS or BOS before it."""
    return np.flatnonzero((ids == tokenizer.special.end) | (ids == tokenizer.special.start))


def _split(ids: np.ndarray, tokenizer: Tokenizer) -> Iterator[Tokenized]:
    """The documents between the boundaries, which are left out, as padding is."""
    if _has_own_pad(tokenizer):
        ids = ids[ids != tokenizer.special.pad]
    start = 0
    for end in [*_boundaries(ids, tokenizer), len(ids)]:
        if end > start:
            yield Tokenized(ids[start:end], tokenizer)
        start = end + 1
