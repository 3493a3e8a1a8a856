"""The corpus store: tokens in flat, write-once shard files, and a manifest of their sizes."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bertgpt.data import tokenizers
from bertgpt.utils import console, records, storage
from bertgpt.utils.errors import Failed, require

FORMAT = 1
BEGUN, MANIFEST = "bertgpt-corpus.json", "corpus.json"  # Written first and last.
SIDES = ("train", "valid")
SHARD = {"file": str, "documents": int, "tokens": int, "bytes": int, "hash": str}
_SHAPE = {"dtype": str, "hashes": dict.fromkeys(SIDES, str), **{side: [SHARD] for side in SIDES}}
_PRIME, _BASE = 2**127 - 1, 0x9E3779B97F4A7C15F39CC0605CEDC835


def extend_hash(so_far: int, document: np.ndarray) -> int:
    """A polynomial in the documents' hashes, so that a stream's does not depend on where its shards end."""
    return (so_far * _BASE + int.from_bytes(hashlib.sha256(document.data).digest()[:16])) % _PRIME


def split(ids: np.ndarray, end: int) -> list[np.ndarray]:
    """A shard's documents, each with its end token."""
    return np.split(ids, np.flatnonzero(ids[:-1] == end) + 1)


class Stream:
    """Shards as a single run of tokens, in which the end token closes each document."""

    def __init__(self, directory: Path, dtype: str, shards: list[dict[str, Any]], fingerprint: str) -> None:
        self._store, self.fingerprint = storage.key_values(directory), fingerprint
        self._directory, self._dtype, self._files = (directory, np.dtype(dtype), [shard["file"] for shard in shards])
        self._starts = np.cumsum([0] + [shard["tokens"] for shard in shards])
        self.tokens = int(self._starts[-1])
        self.documents = sum(shard["documents"] for shard in shards)
        self.bytes = sum(shard["bytes"] for shard in shards)

    def read(self, starts: Iterable[int], length: int) -> list[np.ndarray]:
        """`length` tokens from each start, or as many as there are. All the reads run at once."""
        pending = [self._request(int(start), min(int(start) + length, self.tokens)) for start in starts]
        return [np.frombuffer(b"".join(map(self._receive, reads)), self._dtype) for reads in pending]

    def _request(self, start: int, end: int) -> list[Any]:
        reads, shard = [], int(self._starts.searchsorted(start, "right")) - 1
        while start < end:
            first, stop = int(self._starts[shard]), min(end, int(self._starts[shard + 1]))
            span = slice((start - first) * self._dtype.itemsize, (stop - first) * self._dtype.itemsize)
            reads.append(self._store.read(self._files[shard], byte_range=span))
            start, shard = stop, shard + 1
        return reads

    def _receive(self, read: Any) -> bytes:
        fault = str(read.exception() or "")
        if fault and "OUT_OF_RANGE" not in fault:
            raise Failed(f"cannot read the corpus in {self._directory}: {' '.join(fault.split())[:160]}")
        advice = "run again to rebuild it, or run its `bertgpt prepare` again"
        require(not fault and read.result().value, f"a shard in {self._directory} is missing or short: {advice}")
        return read.result().value


class Corpus:
    """Opening it reads the manifest and no shard."""

    def __init__(self, directory: Path) -> None:
        remedy = "Its `bertgpt prepare` line rebuilds it"
        self.directory, self.manifest = directory, records.read(directory / MANIFEST, FORMAT, _SHAPE, remedy)
        shards = [shard for side in SIDES for shard in self.manifest[side]]
        sound = all(
            0 < s["documents"] <= s["tokens"] < 2**32 and re.fullmatch(r"[\d-]+\.\w+", s["file"]) for s in shards
        )
        if not sound or self.manifest["dtype"] not in ("<u2", "<u4"):
            raise records.Damaged(f"{directory / MANIFEST} is damaged. {remedy}")

    def stream(self, *sides: str) -> Stream:
        shards = [shard for side in sides for shard in self.manifest[side]]
        fingerprint = storage.fingerprint([self.manifest["hashes"][side] for side in sides if self.manifest[side]])
        return Stream(self.directory, self.manifest["dtype"], shards, fingerprint)

    def tokenizer(self) -> tokenizers.Tokenizer:
        return tokenizers.load(self.directory / "tokenizer")

    def is_whole(self) -> bool:
        sizes = {file.path.name: file.size for file in storage.files(self.directory)}
        width = np.dtype(self.manifest["dtype"]).itemsize
        shards = (sizes.get(s["file"]) == s["tokens"] * width for side in SIDES for s in self.manifest[side])
        return all(shards) and tokenizers.exists(self.directory / "tokenizer")


def join_hashes(shards: Sequence[dict[str, Any]]) -> str:
    total = 0
    for shard in shards:
        total = (total * pow(_BASE, shard["documents"], _PRIME) + int(shard["hash"], 16)) % _PRIME
    return f"{total:032x}"


def documents(directory: Path) -> Iterator[str]:
    """Decoded, to be tokenized in another way."""
    found = Corpus(directory)
    tokenizer, stream, start = found.tokenizer(), found.stream(*SIDES), 0
    if not tokenizer.lossless:
        console.say_once(f"warning: the tokenizer of {directory} is lossy, so this is not all of the original text")
    for size in (shard["tokens"] for side in SIDES for shard in found.manifest[side]):
        (ids,), start = stream.read([start], size), start + size
        for document in split(ids, tokenizer.special.end):
            yield tokenizer.decode(document.tolist())
