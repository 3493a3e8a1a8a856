"""The corpus store: tokens in flat, write-once shard files, and a manifest of their sizes."""

import hashlib
import math
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bertgpt.data import tokenizers
from bertgpt.utils import console, records, storage
from bertgpt.utils.errors import Failed, one_line, require

FORMAT = 1
BEGUN = "bertgpt-corpus.json"  # Written first.
MANIFEST = "corpus.json"  # Written last.
SIDES = ("train", "valid")
SHARD = {"file": str, "documents": int, "tokens": int, "bytes": int, "hash": str, "crc32c?": str}
_MANIFEST_SHAPE = {"dtype": str, "hashes": {"train": str, "valid": str}, "train": [SHARD], "valid": [SHARD]}
SMALL_BYTES = 2**27  # A stream in a bucket that is no larger is kept in memory, since each read is a billed request.
_HASH_PRIME = 2**127 - 1
_HASH_BASE = 0x9E3779B97F4A7C15F39CC0605CEDC835


def extend_hash(so_far: int, document: np.ndarray) -> int:
    """The hash of a run of documents, with one more.

    It is a polynomial in the documents' own hashes, so that a stream's hash does not depend on where its shards end.
    """
    document_hash = int.from_bytes(hashlib.sha256(document.data).digest()[:16])
    return (so_far * _HASH_BASE + document_hash) % _HASH_PRIME


def join_hashes(shards: Sequence[dict[str, Any]]) -> str:
    """The hash of all the shards' documents, as `extend_hash` would give it, from the shards' own hashes."""
    total = 0
    for shard in shards:
        shifted = total * pow(_HASH_BASE, shard["documents"], _HASH_PRIME)
        total = (shifted + int(shard["hash"], 16)) % _HASH_PRIME
    return f"{total:032x}"


def split(ids: np.ndarray, end: int) -> list[np.ndarray]:
    """A shard's documents, each with its end token."""
    return np.split(ids, np.flatnonzero(ids[:-1] == end) + 1)


class Stream:
    """Shards as a single run of tokens, in which the end token (EOS) closes each document."""

    def __init__(self, directory: Path, dtype: str, shards: list[dict[str, Any]], fingerprint: str) -> None:
        self._directory = directory
        self._store = storage.key_values(directory)
        self._dtype = np.dtype(dtype)
        self._files = [shard["file"] for shard in shards]
        self._shard_starts = np.cumsum([0] + [shard["tokens"] for shard in shards])
        self.fingerprint = fingerprint
        self.tokens = int(self._shard_starts[-1])
        self.documents = sum(shard["documents"] for shard in shards)
        self.bytes = sum(shard["bytes"] for shard in shards)
        self._is_kept = storage.is_remote(directory) and self.tokens * self._dtype.itemsize <= SMALL_BYTES
        self._kept: np.ndarray | None = None
        self._keeping = threading.Lock()

    def read(self, starts: Iterable[int], length: int) -> list[np.ndarray]:
        """`length` tokens from each start, or as many as there are."""
        if not self._is_kept:
            return self._fetch(starts, length)
        with self._keeping:
            if self._kept is None:
                (self._kept,) = self._fetch([0], self.tokens)
        return [self._kept[start : start + length] for start in map(int, starts)]

    def _fetch(self, starts: Iterable[int], length: int) -> list[np.ndarray]:
        """All the reads run at once."""
        pending = [self._request(start, min(start + length, self.tokens)) for start in map(int, starts)]
        return [np.frombuffer(b"".join(map(self._receive, futures)), self._dtype) for futures in pending]

    def decoded(self, tokenizer: tokenizers.Tokenizer) -> list[str]:
        """Its documents as text. It reads the whole stream at once."""
        (ids,) = self.read([0], self.tokens)
        return [tokenizer.decode(document.tolist()) for document in split(ids, tokenizer.special.end)]

    def _request(self, start: int, end: int) -> list[Any]:
        """Starts one range read for each shard that holds some of these tokens."""
        futures = []
        width = self._dtype.itemsize
        shard = int(self._shard_starts.searchsorted(start, "right")) - 1
        while start < end:
            shard_start = int(self._shard_starts[shard])
            stop = min(end, int(self._shard_starts[shard + 1]))
            byte_range = slice((start - shard_start) * width, (stop - shard_start) * width)
            futures.append(self._store.read(self._files[shard], byte_range=byte_range))
            start = stop
            shard += 1
        return futures

    def _receive(self, future: Any) -> bytes:
        fault = str(future.exception() or "")
        if fault and "OUT_OF_RANGE" not in fault:
            raise Failed(f"cannot read the corpus in {self._directory}: {one_line(fault, limit=160)}")
        advice = "run again to rebuild it, or run its `bertgpt prepare` again"
        require(not fault and future.result().value, f"a shard in {self._directory} is missing or short: {advice}")
        return future.result().value


class Excerpt(Stream):
    """The tokens of another stream from `start` up to `stop`. Its documents and bytes are estimates."""

    def __init__(self, whole: Stream, start: int, stop: int) -> None:
        self._whole = whole
        self._start = start
        self.fingerprint = storage.fingerprint([whole.fingerprint, start, stop])
        self.tokens = stop - start
        share = self.tokens / whole.tokens
        self.documents = math.ceil(share * whole.documents)
        self.bytes = math.ceil(share * whole.bytes)

    def read(self, starts: Iterable[int], length: int) -> list[np.ndarray]:
        starts = [int(start) for start in starts]
        windows = self._whole.read([self._start + start for start in starts], length)
        return [window[: max(0, self.tokens - start)] for start, window in zip(starts, windows, strict=True)]


class Corpus:
    """A finished corpus. Opening it reads the manifest and no shard."""

    def __init__(self, directory: Path) -> None:
        remedy = "Its `bertgpt prepare` line rebuilds it"
        self.directory = directory
        self.manifest = records.read(directory / MANIFEST, FORMAT, _MANIFEST_SHAPE, remedy)
        if not all(map(_is_plausible, self.shards(*SIDES))) or self.manifest["dtype"] not in ("<u2", "<u4"):
            raise records.Damaged(f"{directory / MANIFEST} is damaged. {remedy}")

    def shards(self, *sides: str) -> list[dict[str, Any]]:
        """The manifest's entries for the shards of these sides, in order."""
        shards = []
        for side in sides:
            shards += self.manifest[side]
        return shards

    def stream(self, *sides: str) -> Stream:
        fingerprint = storage.fingerprint([self.manifest["hashes"][side] for side in sides if self.manifest[side]])
        return Stream(self.directory, self.manifest["dtype"], self.shards(*sides), fingerprint)

    def tokenizer(self) -> tokenizers.Tokenizer:
        return tokenizers.load(self.directory / "tokenizer")

    def is_whole(self) -> bool:
        """Whether the tokenizer is there, and every shard at its full size."""
        sizes = {file.path.name: file.size for file in storage.files(self.directory)}
        width = np.dtype(self.manifest["dtype"]).itemsize
        has_all_shards = all(sizes.get(shard["file"]) == shard["tokens"] * width for shard in self.shards(*SIDES))
        return has_all_shards and tokenizers.exists(self.directory / "tokenizer")


def _is_plausible(shard: dict[str, Any]) -> bool:
    has_our_name = re.fullmatch(r"[\d-]+\.\w+", shard["file"]) is not None
    return has_our_name and 0 < shard["documents"] <= shard["tokens"] < 2**32


def documents(directory: Path) -> Iterator[str]:
    """A corpus's documents, decoded, so that another tokenizer can read them."""
    corpus = Corpus(directory)
    tokenizer = corpus.tokenizer()
    stream = corpus.stream(*SIDES)
    if not tokenizer.lossless:
        console.say_once(f"warning: the tokenizer of {directory} is lossy, so this is not all of the original text")
    start = 0
    for shard in corpus.shards(*SIDES):
        (ids,) = stream.read([start], shard["tokens"])
        start += shard["tokens"]
        for document in split(ids, tokenizer.special.end):
            yield tokenizer.decode(document.tolist())
