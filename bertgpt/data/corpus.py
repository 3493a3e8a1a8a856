"""The corpus store: a source's tokens in flat, write-once shard files, and a manifest of their sizes."""

import hashlib
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore

from bertgpt import storage
from bertgpt.errors import require
from bertgpt.tokenizers import Tokenizer

FORMAT = 1
MANIFEST = "corpus.json"
SHARD_TOKENS = 2**25
_BATCH_CHARACTERS = 2**22


class Stream:
    """One side of a corpus, as a single run of tokens in which the end token closes each document."""

    def __init__(self, directory: Path, dtype: str, shards: list[dict[str, Any]]) -> None:
        self._store = tensorstore.KvStore.open({"driver": "file", "path": f"{directory}/"}).result()
        self._directory, self._dtype, self._files = (directory, np.dtype(dtype), [shard["file"] for shard in shards])
        self._starts = np.cumsum([0] + [shard["tokens"] for shard in shards])
        self.tokens = int(self._starts[-1])
        self.documents = sum(shard["documents"] for shard in shards)
        self.bytes = sum(shard["bytes"] for shard in shards)
        self.fingerprint = storage.fingerprint([shard["sha256"] for shard in shards])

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
        whole = read.exception() is None and read.result().value
        require(whole, f"a shard of the corpus in {self._directory} is missing or short: run again to rebuild it")
        return read.result().value


def is_whole(directory: Path) -> bool:
    if not (directory / MANIFEST).is_file():
        return False
    manifest = storage.read_record(directory / MANIFEST, FORMAT)
    width = np.dtype(manifest["dtype"]).itemsize
    shards = [(directory / shard["file"], shard["tokens"]) for shard in manifest["train"] + manifest["valid"]]
    return all(path.is_file() and path.stat().st_size == tokens * width for path, tokens in shards)


def open_stream(directory: Path, side: str) -> Stream:
    manifest = storage.read_record(directory / MANIFEST, FORMAT)
    return Stream(directory, manifest["dtype"], manifest[side])


class _ShardWriter:
    def __init__(self, directory: Path, side: str, tokenizer: Tokenizer, dtype: str) -> None:
        self.directory, self.side, self.tokenizer, self.dtype = directory, side, tokenizer, dtype
        self.shards: list[dict[str, Any]] = []
        self.texts: list[str] = []
        self.encoded: list[np.ndarray] = []
        self.characters = self.tokens = self.bytes = 0

    def add(self, document: str) -> None:
        self.texts.append(document)
        self.characters += len(document)
        if self.characters >= _BATCH_CHARACTERS:
            self.encode()

    def encode(self) -> None:
        for text, ids in zip(self.texts, self.tokenizer.encode_all(self.texts), strict=True):
            self.encoded.append(ids.astype(self.dtype))
            self.tokens += len(ids) + 1
            self.bytes += len(text.encode(errors="surrogatepass"))
            if self.tokens >= SHARD_TOKENS:
                self.flush()
        self.texts, self.characters = [], 0

    def flush(self) -> None:
        if not self.encoded:
            return
        end = np.array([self.tokenizer.special.end], self.dtype)
        content = b"".join(itertools.chain.from_iterable((ids.data, end.data) for ids in self.encoded))
        name = f"{self.side}-{len(self.shards):05}.tokens"
        storage.write_whole(self.directory / name, content)
        counts = {"documents": len(self.encoded), "tokens": self.tokens, "bytes": self.bytes}
        self.shards.append({"file": name, **counts, "sha256": hashlib.sha256(content).hexdigest()})
        self.encoded, self.tokens, self.bytes = [], 0, 0


def write(directory: Path, documents: Iterable[tuple[str, str]], tokenizer: Tokenizer) -> None:
    """Stores (side, document) pairs. The manifest comes last, so a corpus that has one is whole.

    The same input gives the same bytes, so two processes may write one corpus at the same time.
    """
    dtype = "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"
    writers = {side: _ShardWriter(directory, side, tokenizer, dtype) for side in ("train", "valid")}
    for side, document in documents:
        writers[side].add(document)
    for writer in writers.values():
        writer.encode()
        writer.flush()
    shards = {side: writer.shards for side, writer in writers.items()}
    storage.write_record(directory / MANIFEST, FORMAT, {"tokenizer": tokenizer.fingerprint, "dtype": dtype, **shards})
