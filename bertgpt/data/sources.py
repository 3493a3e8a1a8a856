"""Turns a SOURCE into documents, and holds some out for validation."""

import functools
import glob
import hashlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from bertgpt import storage
from bertgpt.data import builtin, readers
from bertgpt.errors import require

BUILTIN = "builtin"
LONG = 2**16  # A document of this many characters gives a passage to validation, and is never held out whole.
_READING = 1  # Part of every cache key. Raise it when the same files would give other documents.


@dataclass(frozen=True)
class Source:
    name: str
    field: str | None = None
    encoding: str | None = None
    held_out: float = 0.0

    @functools.cached_property
    def files(self) -> list[Path]:
        """In a fixed order, without hidden files."""
        if self.name == BUILTIN:
            return []
        path = storage.to_path(self.name)
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))
        require(matches, f"{self.name}: no such file or folder, and no file matches it")
        files = dict.fromkeys(file for match in matches for file in _walk(match))
        require(
            any(any(readers.documents(file, self.field, self.encoding)) for file in files), f"{self.name} holds no text"
        )
        return list(files)

    @functools.cached_property
    def key(self) -> str:
        """Changes whenever the documents or their split might."""
        content = [sys.version] if self.name == BUILTIN else [(path.suffix, _digest(path)) for path in self.files]
        return storage.fingerprint([_READING, content, self.field, self.encoding, self.held_out])

    def documents(self) -> Iterator[str]:
        if self.name == BUILTIN:
            yield from _builtin()
        for path in self.files:
            yield from readers.documents(path, self.field, self.encoding)

    def split(self) -> Iterator[tuple[str, str]]:
        """Each document, with "train" or "valid". A document's own text decides, so copies land together."""
        threshold = self._threshold()
        for document in self.documents():
            if not self.held_out:
                yield "train", document
            elif len(document) >= LONG or threshold is None:
                yield from _hold_out_passage(document, self.held_out)
            else:
                yield "valid" if _rank(document) <= threshold else "train", document

    def _threshold(self) -> float | None:
        """`held_out`, moved just enough to leave a document on each side. None if there is only one."""
        ranks: set[float] = set()
        for document in self.documents():
            ranks.add(_rank(document))
            if not self.held_out or len(document) >= LONG or min(ranks) <= self.held_out < max(ranks):
                return self.held_out
        return min(ranks) if len(ranks) > 1 else None


@functools.cache
def _builtin() -> list[str]:
    return list(builtin.documents())


def _walk(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        require(path.is_file(), f"{path} is not a regular file")  # A pipe could not be read twice.
        yield path
        return
    with readers.reading(path):
        names = sorted(os.listdir(path))
    if "run.json" in names:  # A workdir inside the corpus folder is not text.
        return
    for name in names:
        if not name.startswith(".") and name not in ("__MACOSX", "Thumbs.db", "desktop.ini"):
            yield from _walk(path / name)


def _digest(path: Path) -> str:
    with readers.reading(path):
        return storage.digest(path)


def _rank(document: str) -> float:
    """Uniform in [0, 1)."""
    return int.from_bytes(hashlib.sha256(document.encode(errors="surrogatepass")).digest()[:6]) / 2**48


def _hold_out_passage(document: str, share: float) -> Iterator[tuple[str, str]]:
    """From a random place, since the ends of books and dumps are seldom typical."""
    size = max(1, int(share * len(document)))

    def cut(near: int) -> int:
        found = (document.find(space, near, near + size // 2) for space in "\n ")
        return next((place + 1 for place in found if place >= 0), near)

    start = cut(int(_rank(document) * (len(document) - size)))
    end = cut(start + size)
    parts = ("train", document[:start]), ("valid", document[start:end]), ("train", document[end:])
    return ((side, text) for side, text in parts if text)
