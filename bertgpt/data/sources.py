"""Turns a SOURCE (a file, folder, glob, hub or TFDS data set, prepared corpus or `builtin`) into documents."""

import contextlib
import dataclasses
import functools
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from bertgpt.data import builtin, corpus, hub, listing, readers, tfds, token_files, validation_split, verifying
from bertgpt.data.tables import texts as table_texts
from bertgpt.data.tokenizers import Tokenizer
from bertgpt.settings import Data
from bertgpt.utils import editions, storage
from bertgpt.utils.errors import UserError, require
from bertgpt.utils.storage import File

BUILTIN = "builtin"
_READER_VERSION = 1  # Part of every cache key. Raise it when the same files would give other documents.
_WITH_TABLES = 2  # That of a source with a CSV or TSV file, which the first edition read as plain text.
_SETTLED_SECONDS = 3  # A newer file could change again within one tick of the disk's clock.
_CHARACTERS_PER_TOKEN = 4  # For `max_tokens`, where text is read and not tokenized.

Content = readers.Content | token_files.Binary


class Unit(NamedTuple):
    """A piece of a source that any machine can read by itself. It is usually one file."""

    file: File | None
    read: Callable[[], Iterable[Content]]
    is_local: bool = False
    megatron_index: File | None = None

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
    max_tokens: int | None = None
    tokenizer: Tokenizer | None = dataclasses.field(default=None, compare=False)  # The one that made any token files.

    @property
    def is_on_hub(self) -> bool:
        return self.name.startswith(hub.PREFIX)

    @property
    def _is_tfds(self) -> bool:
        return self.name.startswith(tfds.PREFIX)

    @functools.cached_property
    def prepared(self) -> Path | None:
        """The source's folder, if it is a corpus that `prepare` wrote."""
        if self.name == BUILTIN or self._is_tfds or self.is_on_hub:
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
        if self.is_on_hub:
            return list(map(self._hub_unit, hub.files(self.name)))  # Unread too, since it may be a large download.
        if self._is_tfds:
            units = list(map(self._tfds_unit, tfds.shards(self.name, self.tfds_dir)))
        elif self.prepared:
            verifying.require_whole(corpus.Corpus(self.prepared))
            manifest = storage.describe(self.prepared / corpus.MANIFEST)
            units = [Unit(manifest, functools.partial(corpus.documents, self.prepared))]
        else:
            units = self._file_units(listing.files(self.name))
        contents = (content for unit in units for content in unit.read())
        require(
            any(not isinstance(content, str) or content.strip() for content in contents), f"{self.name} holds no text"
        )
        return units

    def _hub_unit(self, remote: hub.HubFile) -> Unit:
        file = File(Path(remote.path), remote.size, remote.blob)
        return Unit(file, functools.partial(_read_from_hub, remote, self._reader(file)))

    def _tfds_unit(self, shard: tfds.Shard) -> Unit:
        read = functools.partial(tfds.documents, shard, self.field)
        return Unit(shard.file, read, is_local=not storage.is_remote(shard.file.path))

    def _file_units(self, files: list[File]) -> list[Unit]:
        with readers.reading(self.name):
            indices = {file: token_files.index_of(file.path) for file in files if token_files.is_binary(file)}
        index_paths = {index.path for index in indices.values() if index}
        units = []
        for file in files:
            is_local = not storage.is_remote(file.path)
            if file in indices:
                binary = token_files.Binary(file, indices[file])
                units.append(Unit(file, functools.partial(iter, [binary]), is_local, binary.index_file))
            elif file.path not in index_paths:
                units.append(Unit(file, functools.partial(self._reader(file), file), is_local))
        token_files.warn_of_mixture(self.name, indices, other_files=len(units) - len(indices))
        return units

    def _reader(self, file: File) -> Callable[[File], Iterable[Content]]:
        if self._is_table(file):
            return functools.partial(table_texts.documents, column=self.field, encoding=self.encoding)
        return functools.partial(_read_file, field=self.field, encoding=self.encoding, trim=self.trim)

    def _is_table(self, file: File) -> bool:
        fault = "read a CSV or TSV file as one document, with its header and all its columns"
        return table_texts.is_delimited(file.path.name) and not editions.keeps_fault(self.edition, fault)

    @functools.cached_property
    def key(self) -> str:
        """A cache key, which changes whenever the documents or their validation split might."""
        files = [file for unit in self.units for file in (unit.file, unit.megatron_index) if file]
        if self.is_on_hub:
            content = _listed_fingerprint(files)
        else:
            content = _content_fingerprint(files) if files else sys.version
        tfds_name = self.name if self._is_tfds else False  # It may choose a slice of the files.
        reader_version = _WITH_TABLES if any(map(self._is_table, files)) else _READER_VERSION
        key = [reader_version, content, tfds_name, self.field, self.encoding, self.held_out]
        if self.max_tokens:
            key.append(self.max_tokens)
        return storage.fingerprint(key)

    @functools.cached_property
    def hold_out(self) -> validation_split.HoldOut:
        return validation_split.choose(self.documents(), self.held_out)

    def checked(self) -> "Source":
        """The source itself. One that is missing or empty is refused now, before any work."""
        _ = self.units
        return self

    def documents(self) -> Iterator[str]:
        """The documents that are not blank. With `max_tokens`, they end after about that much text."""
        characters = 0
        for document in filter(str.strip, read_all(self.units, self.tokenizer)):
            yield document
            characters += len(document)
            if self.max_tokens and characters >= _CHARACTERS_PER_TOKEN * self.max_tokens:
                return

    def split(self) -> Iterator[tuple[str, str]]:
        """Each document, or each part of a long one, after its side: "train" or "valid"."""
        for document in self.documents():
            yield from self.hold_out.split(document)


def identity(name: str) -> Any:
    """What tells two versions of a source or a labelled file apart, wherever it is kept. A missing one is refused.

    On a disk or in a bucket it is each file's hash, or for more than `readers.LARGEST` bytes, its base name and size.
    """
    if name == BUILTIN or name.startswith(tfds.PREFIX):
        return name
    if name.startswith(hub.PREFIX):
        return [file.blob for file in hub.files(name)]
    if prepared := Source(name).prepared:
        return corpus.Corpus(prepared).manifest["hashes"]
    files = listing.files(name)
    if sum(file.size for file in files) > readers.LARGEST:
        return [[file.path.name, file.size] for file in files]
    with readers.reading(name):
        return [storage.digest(file.path) for file in files]


def _read_file(file: File, field: str | None, encoding: str | None, trim: bool) -> Iterator[Content]:
    return readers.documents(file.path, field, encoding, trim)


def _read_from_hub(remote: hub.HubFile, read: Callable[[File], Iterable[Content]]) -> Iterator[Content]:
    with remote.on_disk() as path:
        yield from read(storage.describe(path))


def read_all(units: Iterable[Unit], tokenizer: Tokenizer | None) -> Iterator[str]:
    """The documents of each unit in turn, blank ones included. Those of a token file are `Tokenized`."""
    for unit in units:
        for content in unit.read():
            if isinstance(content, str):
                yield content
            elif tokenizer:
                with readers.reading(content.where):
                    yield from content.documents(tokenizer)
            else:
                advice = "to train on it, set tokenizer.path to the tokenizer that made them"
                raise UserError(f"{content.where} holds token ids, and not text: {advice}")


def training_text(sources: Sequence[Source]) -> Iterator[str]:
    """The documents of the sources' training splits."""
    for source in sources:
        yield from _text_of_side(source, "train")


def held_out_text(data: Data, edition: int = editions.CURRENT, tokenizer: Tokenizer | None = None) -> Iterator[str]:
    """A run's validation documents."""
    source = functools.partial(
        Source, field=data.text, encoding=data.encoding, tfds_dir=data.tfds_dir, edition=edition, tokenizer=tokenizer
    )
    if data.valid:
        for name in data.valid:
            yield from source(name, trim=False).documents()
    else:
        for name in data.held_out_of or data.train:
            yield from _text_of_side(source(name, held_out=data.held_out, max_tokens=data.max_tokens), "valid")


def _text_of_side(source: Source, wanted: str) -> Iterator[str]:
    return (text for side, text in source.split() if side == wanted)


@functools.cache
def _builtin() -> list[str]:
    return list(builtin.documents())


def _listed_fingerprint(files: list[File]) -> str:
    """For files whose listing gives their checksums."""
    return storage.fingerprint([(file.path.suffix, file.size, file.stamp) for file in files])


def _content_fingerprint(files: list[File]) -> str:
    """A hash of the files' bytes. A bucket knows their checksums; on a disk they are read once for each change."""
    if storage.is_remote(files[0].path):
        return _listed_fingerprint(files)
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
