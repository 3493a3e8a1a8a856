"""Turns a SOURCE into documents."""

import contextlib
import fnmatch
import functools
import glob
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from bertgpt.data import builtin, corpus, readers, tfds, validation_split
from bertgpt.settings import Data
from bertgpt.utils import console, storage
from bertgpt.utils.errors import UserError, require
from bertgpt.utils.storage import File

BUILTIN = "builtin"
_READING = 1  # Part of every cache key. Raise it when the same files would give other documents.
_SETTLED_SECONDS = 3  # A newer file could change again within one tick of the disk's clock.
_LITTER = ("__MACOSX", "Thumbs.db", "desktop.ini")
_OURS = {"run.json", corpus.BEGUN, "bertgpt-tokenizer.json"}  # A folder with one of these is a result, not text.


class Unit(NamedTuple):
    """What can be read by itself, on any machine."""

    file: File | None
    read: Callable[[], Iterable[str]]


@dataclass(frozen=True)
class Source:
    name: str
    field: str | None = None
    encoding: str | None = None
    held_out: float = 0.0
    tfds_dir: str | None = None
    trim: bool = True

    @functools.cached_property
    def prepared(self) -> Path | None:
        """Its folder, if it is a corpus that `prepare` wrote."""
        if self.name == BUILTIN or self.name.startswith(tfds.PREFIX):
            return None
        path = storage.to_path(self.name)
        if storage.exists(path / corpus.MANIFEST) and storage.exists(path / corpus.BEGUN):
            return path
        require(not storage.exists(path / corpus.BEGUN), f"{self.name} is unfinished: run its `bertgpt prepare` again")
        return None

    @functools.cached_property
    def units(self) -> list[Unit]:
        """In a fixed order."""
        if self.name == BUILTIN:
            return [Unit(None, _builtin)]  # Unread: that takes seconds, and a cached corpus does not need it.
        if self.name.startswith(tfds.PREFIX):
            shards = tfds.shards(self.name, self.tfds_dir)
            units = [Unit(shard.file, functools.partial(tfds.documents, shard, self.field)) for shard in shards]
        elif self.prepared:
            units = [
                Unit(
                    storage.describe(self.prepared / corpus.MANIFEST),
                    functools.partial(corpus.documents, self.prepared),
                )
            ]
        else:
            read = functools.partial(readers.documents, field=self.field, encoding=self.encoding, trim=self.trim)
            units = [Unit(file, functools.partial(read, file.path)) for file in _files(self.name)]
        require(any(text.strip() for unit in units for text in unit.read()), f"{self.name} holds no text")
        return units

    @functools.cached_property
    def key(self) -> str:
        """Changes whenever the documents or their split might."""
        files = [unit.file for unit in self.units if unit.file]
        split = self.name.startswith(tfds.PREFIX) and self.name
        content = _content(files) if files else sys.version
        return storage.fingerprint([_READING, content, split, self.field, self.encoding, self.held_out])

    @functools.cached_property
    def hold_out(self) -> validation_split.HoldOut:
        return validation_split.choose(self.documents(), self.held_out)

    def checked(self) -> "Source":
        """Refuses one that is missing or empty now, before any work."""
        _ = self.units
        return self

    def documents(self) -> Iterator[str]:
        """Without the blank ones."""
        return (text for unit in self.units for text in unit.read() if text.strip())

    def split(self) -> Iterator[tuple[str, str]]:
        """Each document, with "train" or "valid"."""
        return (part for document in self.documents() for part in self.hold_out.split(document))


def training_text(sources: Sequence[Source]) -> Iterator[str]:
    return (text for source in sources for side, text in source.split() if side == "train")


def held_out_text(data: Data) -> Iterator[str]:
    """A run's validation documents."""
    sources = [
        Source(name, data.text, data.encoding, 0 if data.valid else data.held_out, data.tfds_dir, not data.valid)
        for name in data.valid or data.train
    ]
    return (text for source in sources for side, text in source.split() if data.valid or side == "valid")


@functools.cache
def _builtin() -> list[str]:
    return list(builtin.documents())


def _files(name: str) -> list[File]:
    path = storage.to_path(name)
    if storage.is_remote(path):
        with storage.reaching(path):
            files = _objects(path)
        require(files, f"{name}: no such file or folder, and no file matches it")
        return files
    fixed = _fixed_part(path)
    pattern = Path(glob.escape(str(fixed)), path.relative_to(fixed))
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(pattern), recursive=True)))
    require(matches, f"{name}: no such file or folder, and no file matches it")

    def is_in_result(match: Path) -> bool:
        folders = (folder for folder in match.parents if fixed in folder.parents)
        return any((folder / marker).exists() for folder in folders for marker in _OURS)

    matches = [match for match in matches if not is_in_result(match)]
    with readers.reading(name):
        return [storage.describe(file) for file in dict.fromkeys(file for match in matches for file in _walk(match))]


def _fixed_part(path: Path) -> Path:
    """The start of a path that is no pattern. What exists under its literal name is never one."""
    return next(part for part in (path, *path.parents) if not re.search(r"[*?[]", str(part)) or part.exists())


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _LITTER


def _walk(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        require(path.is_file(), f"{path} is not a regular file")  # A pipe could not be read twice.
        yield path
        return
    with readers.reading(path):
        names = sorted(os.listdir(path))
    if marker := min(_OURS.intersection(names), default=None):
        console.say_once(f"Not reading {path} as text: it has a {marker}.")
    else:
        yield from (file for name in names if not _is_hidden(name) for file in _walk(path / name))


def _objects(pattern: Path) -> list[File]:
    """The same choice as on a disk, from one listing of all below the pattern's fixed part."""
    fixed = str(_fixed_part(pattern))
    wanted, found = str(pattern).removeprefix(fixed).split("/")[1:], storage.objects(storage.to_path(fixed))
    results = tuple(f"{file.path.parent}/" for file in found if file.path.name in _OURS)

    def matches(parts: list[str], wanted: list[str]) -> bool:
        if not (wanted and parts):
            return not wanted
        if wanted[0] == "**":
            return matches(parts, wanted[1:]) or matches(parts[1:], wanted)
        return fnmatch.fnmatchcase(parts[0], wanted[0]) and matches(parts[1:], wanted[1:])

    below = ((file, str(file.path).removeprefix(fixed).split("/")[1:]) for file in found)
    shown = ((file, parts) for file, parts in below if not any(map(_is_hidden, parts)))
    return [file for file, parts in shown if matches(parts, wanted) and not str(file.path).startswith(results)]


def _content(files: list[File]) -> str:
    """A name for the files' bytes. A bucket knows their checksums; on a disk they are read once for each change."""
    if storage.is_remote(files[0].path):
        return storage.fingerprint([(file.path.suffix, file.size, file.stamp) for file in files])
    seen = storage.default_cache() / "sources" / storage.fingerprint([(str(f.path), f.size, f.stamp) for f in files])
    if storage.exists(seen):
        return seen.read_text()
    with readers.reading(files[0].path.parent):
        settled = time.time() - max(file.path.stat().st_ctime for file in files) > _SETTLED_SECONDS
        content = storage.fingerprint([(file.path.suffix, storage.digest(file.path)) for file in files])
    if settled:
        with contextlib.suppress(OSError, UserError):  # With a read-only home, read them each time.
            storage.write_whole(seen, content.encode())
    return content
