"""Turns a SOURCE (a file, folder, glob, TFDS set, prepared corpus or `builtin`) into documents."""

import contextlib
import functools
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from bertgpt.data import builtin, corpus, listing, readers, tfds, validation_split, verifying
from bertgpt.data.tables import texts as table_texts
from bertgpt.settings import Data
from bertgpt.utils import editions, storage
from bertgpt.utils.errors import UserError, require
from bertgpt.utils.storage import File

BUILTIN = "builtin"
_READER_VERSION = 1  # Part of every cache key. Raise it when the same files would give other documents.
_WITH_TABLES = 2  # That of a source with a CSV or TSV file, which the first edition read as plain text.
_SETTLED_SECONDS = 3  # A newer file could change again within one tick of the disk's clock.


class Unit(NamedTuple):
    """A piece of a source that any machine can read by itself. It is usually one file."""

    file: File | None
    read: Callable[[], Iterable[str]]

    @property
    def size(self) -> int:
        return self.file.size if self.file else 0


@dataclass(frozen=True)
class Source:
    """A source's name, with the options for reading it. Nothing is opened until it is needed."""

    name: str
    field: str | None = None  # The one that holds a record's text.
    encoding: str | None = None
    held_out: float = 0.0  # The share that goes to the validation split.
    tfds_dir: str | None = None
    trim: bool = True  # Whether to drop the blank lines around a document of plain text.
    edition: int = editions.CURRENT

    @property
    def _is_tfds(self) -> bool:
        return self.name.startswith(tfds.PREFIX)

    @functools.cached_property
    def prepared(self) -> Path | None:
        """The source's folder, if it is a corpus that `prepare` wrote."""
        if self.name == BUILTIN or self._is_tfds:
            return None
        path = storage.to_path(self.name)
        if storage.exists(path / corpus.MANIFEST) and storage.exists(path / corpus.BEGUN):
            return path
        require(not storage.exists(path / corpus.BEGUN), f"{self.name} is unfinished: run its `bertgpt prepare` again")
        return None

    @functools.cached_property
    def units(self) -> list[Unit]:
        """The source's pieces, in a fixed order."""
        if self.name == BUILTIN:
            return [Unit(None, _builtin)]  # Unread: that takes seconds, and a cached corpus does not need it.
        if self._is_tfds:
            shards = tfds.shards(self.name, self.tfds_dir)
            units = [Unit(shard.file, functools.partial(tfds.documents, shard, self.field)) for shard in shards]
        elif self.prepared:
            verifying.require_whole(corpus.Corpus(self.prepared))
            manifest = storage.describe(self.prepared / corpus.MANIFEST)
            units = [Unit(manifest, functools.partial(corpus.documents, self.prepared))]
        else:
            units = [Unit(file, self._reader(file)) for file in listing.files(self.name)]
        require(any(map(str.strip, read_all(units))), f"{self.name} holds no text")
        return units

    def _reader(self, file: File) -> Callable[[], Iterable[str]]:
        if self._is_table(file):
            return functools.partial(table_texts.documents, file, self.field, self.encoding)
        return functools.partial(readers.documents, file.path, self.field, self.encoding, self.trim)

    def _is_table(self, file: File) -> bool:
        fault = "read a CSV or TSV file as one document, with its header and all its columns"
        return table_texts.is_delimited(file.path.name) and not editions.keeps_fault(self.edition, fault)

    @functools.cached_property
    def key(self) -> str:
        """A cache key, which changes whenever the documents or their validation split might."""
        files = [unit.file for unit in self.units if unit.file]
        content = _content_fingerprint(files) if files else sys.version
        tfds_name = self.name if self._is_tfds else False  # It may choose a slice of the files.
        reader_version = _WITH_TABLES if any(map(self._is_table, files)) else _READER_VERSION
        return storage.fingerprint([reader_version, content, tfds_name, self.field, self.encoding, self.held_out])

    @functools.cached_property
    def hold_out(self) -> validation_split.HoldOut:
        return validation_split.choose(self.documents(), self.held_out)

    def checked(self) -> "Source":
        """The source itself. One that is missing or empty is refused now, before any work."""
        _ = self.units
        return self

    def documents(self) -> Iterator[str]:
        """The documents that are not blank."""
        return filter(str.strip, read_all(self.units))

    def split(self) -> Iterator[tuple[str, str]]:
        """Each document, or each part of a long one, after its side: "train" or "valid"."""
        for document in self.documents():
            yield from self.hold_out.split(document)


def read_all(units: Iterable[Unit]) -> Iterator[str]:
    """The documents of each unit in turn, blank ones included."""
    for unit in units:
        yield from unit.read()


def training_text(sources: Sequence[Source]) -> Iterator[str]:
    """The documents of the sources' training splits."""
    for source in sources:
        yield from _text_of_side(source, "train")


def held_out_text(data: Data, edition: int = editions.CURRENT) -> Iterator[str]:
    """A run's validation documents."""
    if data.valid:
        for name in data.valid:
            yield from Source(name, data.text, data.encoding, 0, data.tfds_dir, trim=False, edition=edition).documents()
    else:
        for name in data.held_out_of or data.train:
            source = Source(name, data.text, data.encoding, data.held_out, data.tfds_dir, edition=edition)
            yield from _text_of_side(source, "valid")


def _text_of_side(source: Source, wanted: str) -> Iterator[str]:
    return (text for side, text in source.split() if side == wanted)


@functools.cache
def _builtin() -> list[str]:
    return list(builtin.documents())


def _content_fingerprint(files: list[File]) -> str:
    """A hash of the files' bytes. A bucket knows their checksums; on a disk they are read once for each change."""
    if storage.is_remote(files[0].path):
        return storage.fingerprint([(file.path.suffix, file.size, file.stamp) for file in files])
    stamps = storage.fingerprint([(str(file.path), file.size, file.stamp) for file in files])
    cached = storage.default_cache() / "sources" / stamps
    remembered = cached.read_bytes() if storage.exists(cached) else b""
    if re.fullmatch(b"[0-9a-f]{%d}" % len(stamps), remembered):
        return remembered.decode()
    with readers.reading(files[0].path.parent):
        now = time.time()
        last_change = max(file.path.stat().st_ctime for file in files)
        fingerprint = storage.fingerprint([(file.path.suffix, storage.digest(file.path)) for file in files])
    if now - last_change > _SETTLED_SECONDS:
        with contextlib.suppress(OSError, UserError):  # With a read-only home, the files are read each time.
            storage.write_whole(cached, fingerprint.encode())
    return fingerprint
