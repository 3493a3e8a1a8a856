"""Tokenizes sources into a corpus. Each shard is a function of the text alone, so work is never done twice."""

import collections
import contextlib
import functools
import importlib.util
import itertools
import os
import pickle
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bertgpt.data import corpus, tokenizers
from bertgpt.data.corpus import FORMAT, SIDES
from bertgpt.data.sources import Source, Unit
from bertgpt.data.tokenizers import Tokenizer
from bertgpt.data.validation_split import HoldOut
from bertgpt.utils import console, records, storage
from bertgpt.utils.errors import UserError, require

PART_BYTES = 2**26  # Small files are grouped into parts of about this size.
SHARD_CHARACTERS = 2**24
_PASSAGE = 2**14  # Characters. A longer document is tokenized in passages, to share it among cores in little memory.
_CORES = os.cpu_count() or 1
_WORD_END = re.compile(r"(?<=[^\s]) (?=[^\s])")
_COUNTS = ("documents", "tokens", "bytes", "skipped", "unknown")
_SHAPE = dict.fromkeys(_COUNTS, int) | {"last": bool, "train?": corpus.SHARD, "valid?": corpus.SHARD}
Record = dict[str, Any]


class Part(NamedTuple):
    """Successive files of one source: the work of one machine."""

    number: int
    units: list[Unit]
    hold_out: HoldOut

    @property
    def size(self) -> int:
        return sum(unit.file.size for unit in self.units if unit.file)


def key(sources: Sequence[Source], tokenizer: Tokenizer) -> str:
    return storage.fingerprint(
        [[source.key for source in sources], tokenizer.fingerprint, PART_BYTES, SHARD_CHARACTERS]
    )


def write(
    directory: Path, sources: Sequence[Source], tokenizer: Tokenizer, beam: str | None = None, verify: bool = False
) -> corpus.Corpus:
    """Makes whatever the corpus lacks. Two processes may do so at once, since they write the same bytes.

    `beam` is a command line of Apache Beam's pipeline options. `verify` reads the shards that are there.
    """
    wanted, begun = key(sources, tokenizer), directory / corpus.BEGUN
    earlier = records.read(begun, FORMAT, {"key": str})["key"] if storage.exists(begun) else None
    if earlier is None:
        require(storage.is_vacant(directory), f"{directory} is not empty and holds no corpus: name a new folder")
    elif earlier != wanted:  # A start that failed before its first shard has left nothing to lose.
        left = {name for name in storage.names(directory) if not name.startswith(".")} - {corpus.BEGUN, "tokenizer"}
        require(
            not left, f"{directory} holds a corpus of other text, options or tokenizer: name a new folder, or delete it"
        )
    elif storage.exists(directory / corpus.MANIFEST):
        with contextlib.suppress(records.Damaged):  # It is made again from the shards' records.
            if (found := corpus.Corpus(directory)).is_whole() and not verify:
                return found
    parts = [Part(number, *part) for number, part in enumerate(_group(sources))]
    pipeline = None if beam is None else _pipeline(beam)
    if earlier != wanted:
        for unit in (
            unit for part in parts for unit in part.units if unit.file and not storage.is_remote(unit.file.path)
        ):
            next(iter(unit.read()), None)  # So that a binary file is refused now, and not hours from now.
        if earlier:
            storage.remove_tree(directory / "tokenizer")
        records.write(begun, FORMAT, {"key": wanted})
    if not tokenizers.exists(directory / "tokenizer"):
        tokenizer.save(directory / "tokenizer")
    if pipeline:
        _run_on_beam(pipeline, directory, parts)

    written, done, megabytes = list[Record](), 0, -(-sum(part.size for part in parts) // 10**6) or 1
    with console.progress(0, megabytes, "MB") as show:
        for part in parts:  # After Beam, this only reads each shard's record.
            size = 0
            for record in write_part(directory, tokenizer, part, verify):
                written.append(record)
                size += record["bytes"]
                if megabytes > 10:
                    show((done + (part.size if record["last"] else min(size, part.size))) // 10**6, "tokenized")
            done += part.size
    shards = {side: [record[side] for record in written if side in record] for side in SIDES}
    manifest = {name: sum(record[name] for record in written) for name in _COUNTS}
    if (lost := manifest["unknown"] / manifest["tokens"]) > 0.01:
        console.warn(f"{lost:.0%} of the tokens are unknown to this tokenizer, and their text is lost")
    manifest |= {"dtype": _dtype(tokenizer), "hashes": {side: corpus.join_hashes(shards[side]) for side in SIDES}}
    records.write(directory / corpus.MANIFEST, FORMAT, manifest | shards)
    return corpus.Corpus(directory)


def _group(sources: Sequence[Source]) -> Iterator[tuple[list[Unit], HoldOut]]:
    for source in sources:
        units, size = [], 0
        for unit in source.units:
            units.append(unit)
            size += unit.file.size if unit.file else 0
            if size >= PART_BYTES or unit is source.units[-1]:
                yield units, source.hold_out
                units, size = [], 0


def _dtype(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"


def write_part(directory: Path, tokenizer: Tokenizer, part: Part, verify: bool = False) -> Iterator[Record]:
    """The shard function. It yields each shard's record, and tokenizes only the shards that are not there."""
    documents, read, position = (text for unit in part.units for text in unit.read()), 0, 0
    for number in itertools.count():
        name = f"{part.number:05}-{number:05}"
        record = _written(directory, name, tokenizer)
        if record is None or (verify and not _is_unchanged(directory, record, tokenizer)):
            record = _write_shard(directory, name, tokenizer, itertools.islice(documents, position - read, None), part)
            read = position + record["documents"] + record["skipped"]
        position += record["documents"] + record["skipped"]
        yield record
        if record["last"]:
            return


def _written(directory: Path, name: str, tokenizer: Tokenizer) -> Record | None:
    try:
        record, width = records.read(directory / f"{name}.json", FORMAT, _SHAPE), np.dtype(_dtype(tokenizer)).itemsize
        del record["format"]
        record = records.unseal(record)
        shards = (record[side] for side in SIDES if side in record)
        return (
            record if all(storage.describe(directory / s["file"]).size == s["tokens"] * width for s in shards) else None
        )
    except (UserError, ValueError, FileNotFoundError):
        return None


def _is_unchanged(directory: Path, record: Record, tokenizer: Tokenizer) -> bool:
    for shard in (record[side] for side in SIDES if side in record):
        ids = np.frombuffer(storage.read(directory / shard["file"]) or b"", _dtype(tokenizer))
        if functools.reduce(corpus.extend_hash, corpus.split(ids, tokenizer.special.end), 0) != int(shard["hash"], 16):
            console.warn(f"{directory / shard['file']} has changed since it was written, so it is made again")
            return False
    return True


@dataclass
class _Side:
    content: bytearray = field(default_factory=bytearray)
    documents: int = 0
    bytes: int = 0
    hash: int = 0


def _write_shard(directory: Path, name: str, tokenizer: Tokenizer, documents: Iterator[str], part: Part) -> Record:
    record: Record = {"documents": 0, "skipped": 0, "unknown": 0, "last": True}

    def batches() -> Iterator[list[tuple[str, str]]]:
        batch, size, total = list[tuple[str, str]](), 0, 0
        for document in documents:
            blank = not document or document.isspace()
            record["skipped" if blank else "documents"] += 1
            batch += [] if blank else part.hold_out.split(document)
            size, total = size + len(document), total + len(document)
            if total >= SHARD_CHARACTERS:
                record["last"] = False
                break
            if size >= 2**18 * _CORES:
                yield batch
                batch, size = [], 0
        yield batch

    sides, dtype = collections.defaultdict[str, _Side](_Side), _dtype(tokenizer)
    done = _ahead(lambda batch: zip(batch, encode(tokenizer, [text for _, text in batch]), strict=True), batches())
    for (side, text), ids in itertools.chain.from_iterable(done):
        own, size = sides[side], len(text if text.isascii() else text.encode(errors="surrogatepass"))
        own.content += ids.data
        own.documents, own.bytes, own.hash = own.documents + 1, own.bytes + size, corpus.extend_hash(own.hash, ids)
    for side in sorted(sides):
        own, file = sides[side], f"{name}.{side}"
        record["unknown"] += int(np.count_nonzero(np.frombuffer(own.content, dtype) == tokenizer.special.unknown))
        storage.write_whole(directory / file, bytes(own.content))
        counts = {
            "documents": own.documents,
            "tokens": len(own.content) // np.dtype(dtype).itemsize,
            "bytes": own.bytes,
        }
        record[side] = {"file": file, **counts, "hash": f"{own.hash:032x}"}
    record |= {count: sum(record[side][count] for side in sides) for count in ("tokens", "bytes")}
    records.write(directory / f"{name}.json", FORMAT, records.seal(record))
    return record


def _ahead(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """`map`, two calls at a time: the tokenizer's own threads stay busy while Python reads and stores."""
    with ThreadPoolExecutor(2, "tokenize") as pool:
        running = collections.deque[Any]()
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > 2:
                yield running.popleft().result()
        yield from (future.result() for future in running)


def encode(tokenizer: Tokenizer, documents: Sequence[str]) -> list[np.ndarray]:
    """As a corpus holds them: each with the end token."""
    cut = [_passages(text) if len(text) > _PASSAGE and tokenizer.splits_at_spaces else [text] for text in documents]
    passages = (passage for passages in cut for passage in passages)
    groups = iter(lambda: list(itertools.islice(passages, 256 * _CORES)), [])
    encoded = itertools.chain.from_iterable(map(tokenizer.encode_all, groups))
    end, dtype = np.array([tokenizer.special.end], np.int32), _dtype(tokenizer)
    return [np.concatenate([*itertools.islice(encoded, len(own)), end], dtype=dtype, casting="unsafe") for own in cut]


def _passages(text: str) -> list[str]:
    starts = [0]
    while found := _WORD_END.search(text, starts[-1] + _PASSAGE):
        starts.append(found.start())
    return [text[start:end] for start, end in itertools.pairwise([*starts, len(text)])]


def _pipeline(options: str) -> Any:
    require(importlib.util.find_spec("apache_beam"), "--apache-beam needs Apache Beam: pip install 'bertgpt[beam]'")
    import apache_beam

    try:
        return apache_beam.Pipeline(argv=shlex.split(options))
    except (ValueError, SystemExit) as error:
        raise UserError(f"--apache-beam: {' '.join(str(error).split())[:300]}") from None


def _run_on_beam(pipeline: Any, directory: Path, parts: list[Part]) -> None:
    import apache_beam

    work = pipeline | apache_beam.Create([pickle.dumps(part) for part in parts]) | apache_beam.Reshuffle()
    _ = work | apache_beam.Map(_work_on_beam, str(directory))
    pipeline.run().wait_until_finish()


def _work_on_beam(part: bytes, name: str) -> None:
    directory = storage.to_path(name)
    # A user's error is raised when the caller comes to this part, where Beam would bury it in a traceback.
    with contextlib.suppress(UserError):
        list(write_part(directory, tokenizers.load(directory / "tokenizer"), pickle.loads(part)))
