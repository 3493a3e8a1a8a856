"""Tokenizes sources into a corpus. Each shard is a function of the text alone, so work is never done twice."""

import collections
import contextlib
import importlib.util
import io
import itertools
import os
import pickle
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bertgpt.data import corpus, passages, readers, tokenizers, verifying
from bertgpt.data.corpus import FORMAT, SIDES
from bertgpt.data.packing import ceil_div
from bertgpt.data.sources import Source, Unit, read_all
from bertgpt.data.tokenizers import Tokenizer
from bertgpt.data.validation_split import HoldOut
from bertgpt.utils import console, records, storage
from bertgpt.utils.errors import UserError, require

PART_BYTES = 2**26  # Small files are grouped into parts of about this size.
SHARD_CHARACTERS = 2**24
TOLERATED_UNKNOWN = 0.01  # A greater share of unknown tokens gets a warning.

_CORES = os.cpu_count() or 1
_BATCH_CHARACTERS = 2**18 * _CORES
_CALLS_IN_FLIGHT = 2
_MEGABYTE = 10**6
_QUIET_MEGABYTES = 10  # Up to this much text gets no progress line.

_COUNTS = ("documents", "tokens", "bytes", "skipped", "unknown")
_RECORD_SHAPE = dict.fromkeys(_COUNTS, int) | {"last": bool, "train?": corpus.SHARD, "valid?": corpus.SHARD}
Record = dict[str, Any]  # What a shard's JSON file holds, in `_RECORD_SHAPE`.


class Part(NamedTuple):
    """Successive files of one source: the work of one machine."""

    number: int
    units: list[Unit]
    hold_out: HoldOut

    @property
    def size(self) -> int:
        return sum(unit.size for unit in self.units)


def key(sources: Sequence[Source], tokenizer: Tokenizer) -> str:
    """A fingerprint of everything that decides a corpus's bytes."""
    source_keys = [source.key for source in sources]
    return storage.fingerprint([source_keys, tokenizer.fingerprint, PART_BYTES, SHARD_CHARACTERS])


def write(
    directory: Path, sources: Sequence[Source], tokenizer: Tokenizer, beam: str | None = None, verify: bool = False
) -> corpus.Corpus:
    """Makes whatever the corpus lacks. Two processes may do so at once, since they write the same bytes.

    `beam` is a command line of Apache Beam's pipeline options. `verify` checks the hash of each shard that is there.
    """
    wanted_key = key(sources, tokenizer)
    stored_key = _stored_key(directory)
    if stored_key != wanted_key:
        _require_nothing_to_lose(directory, stored_key)
    elif storage.exists(directory / corpus.MANIFEST):
        with contextlib.suppress(records.Damaged):  # The manifest is made again from the shards' records.
            finished = corpus.Corpus(directory)
            if finished.is_whole() and not verify:
                return finished

    parts = _split_into_parts(sources)
    pipeline = None if beam is None else _pipeline(beam)
    if stored_key != wanted_key:
        _try_each_local_file(parts)
        if stored_key:
            storage.remove_tree(directory / "tokenizer")
        records.write(directory / corpus.BEGUN, FORMAT, {"key": wanted_key})
    if not tokenizers.exists(directory / "tokenizer"):
        tokenizer.save(directory / "tokenizer")
    if pipeline:
        _run_on_beam(pipeline, directory, parts)
    written = _write_parts(directory, tokenizer, parts, verify)  # After Beam, this only reads each shard's record.
    _write_manifest(directory, tokenizer, written)
    return corpus.Corpus(directory)


def require_own_folder(directory: Path, sources: Sequence[Source], tokenizer: Tokenizer) -> None:
    """Refuses a folder in which `write` could not go on with this corpus."""
    stored_key = _stored_key(directory)
    if stored_key != key(sources, tokenizer):
        _require_nothing_to_lose(directory, stored_key)


def _stored_key(directory: Path) -> str | None:
    """The key of the corpus that was begun in the folder, if one was."""
    if not storage.exists(directory / corpus.BEGUN):
        return None
    return records.read(directory / corpus.BEGUN, FORMAT, {"key": str})["key"]


def _require_nothing_to_lose(directory: Path, stored_key: str | None) -> None:
    """A new corpus may begin in an empty folder, or where another one failed before its first shard."""
    if stored_key is None:
        require(storage.is_vacant(directory), f"{directory} is not empty and holds no corpus: name a new folder")
        return
    visible = {name for name in storage.names(directory) if not name.startswith(".")}
    require(
        visible <= {corpus.BEGUN, "tokenizer"},
        f"{directory} holds a corpus of other text, options or tokenizer: name a new folder, or delete it",
    )


def _split_into_parts(sources: Sequence[Source]) -> list[Part]:
    parts: list[Part] = []
    for source in sources:
        units = []
        size = 0
        for unit in source.units:
            units.append(unit)
            size += unit.size
            if size >= PART_BYTES or unit is source.units[-1]:
                parts.append(Part(len(parts), units, source.hold_out))
                units = []
                size = 0
    return parts


def _try_each_local_file(parts: list[Part]) -> None:
    """Reads each file's first document, so that a binary file is refused now, and not hours from now."""
    for part in parts:
        for unit in part.units:
            if unit.file and not storage.is_remote(unit.file.path):
                next(iter(unit.read()), None)


def _write_parts(directory: Path, tokenizer: Tokenizer, parts: list[Part], verify: bool) -> list[Record]:
    """Writes the parts in turn, showing the progress, and returns the records of all their shards."""
    megabytes = max(1, ceil_div(sum(part.size for part in parts), _MEGABYTE))
    written = []
    earlier_parts_bytes = 0
    with console.progress(0, megabytes, "MB") as show:
        for part in parts:
            text_bytes = 0
            for record in write_part(directory, tokenizer, part, verify):
                written.append(record)
                text_bytes += record["bytes"]
                part_bytes = part.size if record["last"] else min(text_bytes, part.size)
                if megabytes > _QUIET_MEGABYTES:
                    show((earlier_parts_bytes + part_bytes) // _MEGABYTE, "tokenized")
            earlier_parts_bytes += part.size
    return written


def _write_manifest(directory: Path, tokenizer: Tokenizer, written: list[Record]) -> None:
    manifest: Record = {}
    for count in _COUNTS:
        manifest[count] = sum(record[count] for record in written)
    unknown_share = manifest["unknown"] / manifest["tokens"]
    if unknown_share > TOLERATED_UNKNOWN:
        console.warn(f"{unknown_share:.0%} of the tokens are unknown to this tokenizer, and their text is lost")
    manifest["dtype"] = _dtype(tokenizer)
    manifest["hashes"] = {}
    for side in SIDES:
        manifest[side] = [record[side] for record in written if side in record]
        manifest["hashes"][side] = corpus.join_hashes(manifest[side])
    records.write(directory / corpus.MANIFEST, FORMAT, manifest)


def _dtype(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"


def write_part(directory: Path, tokenizer: Tokenizer, part: Part, verify: bool = False) -> Iterator[Record]:
    """Yields the record of each of the part's shards, and tokenizes only the shards that are not there."""
    documents = read_all(part.units)
    to_skip = 0  # The documents in the shards that were there already, which the reader has yet to pass.
    for number in itertools.count():
        name = f"{part.number:05}-{number:05}"
        record = _stored_record(directory, name, tokenizer)
        if record is None or (verify and not _is_unchanged(directory, record, tokenizer)):
            unwritten = itertools.islice(documents, to_skip, None)
            record = _write_shard(directory, name, tokenizer, unwritten, part.hold_out)
            to_skip = 0
        else:
            to_skip += record["documents"] + record["skipped"]
        yield record
        if record["last"]:
            return


def _token_files(record: Record) -> list[dict[str, Any]]:
    """The entries for a shard's files: one for each side that has text."""
    return [record[side] for side in SIDES if side in record]


def _stored_record(directory: Path, name: str, tokenizer: Tokenizer) -> Record | None:
    """A shard's record, or None if it or one of its files is missing, damaged or short."""
    width = np.dtype(_dtype(tokenizer)).itemsize
    try:
        sealed = records.read(directory / f"{name}.json", FORMAT, _RECORD_SHAPE)
        del sealed["format"]
        record = records.unseal(sealed)
        for entry in _token_files(record):
            if storage.describe(directory / entry["file"]).size != entry["tokens"] * width:
                return None
    except (UserError, ValueError, FileNotFoundError):
        return None
    return record


def _is_unchanged(directory: Path, record: Record, tokenizer: Tokenizer) -> bool:
    """Whether the shard's files still have the hashes in its record."""
    for entry in _token_files(record):
        path = directory / entry["file"]
        if not verifying.is_unchanged(path, entry, _dtype(tokenizer), tokenizer.special.end):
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
    directory: Path, name: str, tokenizer: Tokenizer, documents: Iterator[str], hold_out: HoldOut
) -> Record:
    """Tokenizes one shard's worth of the documents, and writes its files and then its record."""

    def tokenize(batch: list[tuple[str, str]]) -> Iterable[tuple[tuple[str, str], np.ndarray]]:
        return zip(batch, encode(tokenizer, [text for _, text in batch]), strict=True)

    record: Record = {"documents": 0, "skipped": 0, "unknown": 0, "last": True}
    files = collections.defaultdict[str, _TokenFile](_TokenFile)
    for tokenized in _map_ahead(tokenize, _batches(documents, hold_out, record)):
        for (side, text), ids in tokenized:
            files[side].add(text, ids)
            record["unknown"] += int(np.count_nonzero(ids == tokenizer.special.unknown))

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


def _batches(documents: Iterator[str], hold_out: HoldOut, record: Record) -> Iterator[list[tuple[str, str]]]:
    """Batches of (side, text), until the shard is full. It counts the documents in `record` as it goes."""
    batch: list[tuple[str, str]] = []
    batch_characters = 0
    shard_characters = 0
    for document in documents:
        if not document or document.isspace():
            record["skipped"] += 1
        else:
            record["documents"] += 1
            batch += hold_out.split(document)
        batch_characters += len(document)
        shard_characters += len(document)
        if shard_characters >= SHARD_CHARACTERS:
            record["last"] = False
            break
        if batch_characters >= _BATCH_CHARACTERS:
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
    dtype = _dtype(tokenizer)
    return [np.concatenate([*ids, end], dtype=dtype, casting="unsafe") for ids in passages.encode(tokenizer, documents)]


def _pipeline(options: str) -> Any:
    require(importlib.util.find_spec("apache_beam"), "--apache-beam needs Apache Beam: pip install 'bertgpt[beam]'")
    import apache_beam

    try:
        return apache_beam.Pipeline(argv=shlex.split(options))
    except (ValueError, SystemExit) as error:
        raise UserError(f"--apache-beam: {readers.one_line(error, 300)}") from None


def _run_on_beam(pipeline: Any, directory: Path, parts: list[Part]) -> None:
    import apache_beam

    pickled_parts = pipeline | apache_beam.Create([pickle.dumps(part) for part in parts]) | apache_beam.Reshuffle()
    _ = pickled_parts | apache_beam.Map(_work_on_beam, str(directory))
    pipeline.run().wait_until_finish()


def _work_on_beam(pickled_part: bytes, folder: str) -> None:
    directory = storage.to_path(folder)
    # A user's error is raised when the caller comes to this part, where Beam would bury it in a traceback.
    with contextlib.suppress(UserError):
        tokenizer = tokenizers.load(directory / "tokenizer")
        list(write_part(directory, tokenizer, pickle.loads(pickled_part)))
