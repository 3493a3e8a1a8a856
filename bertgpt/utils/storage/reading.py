"""Lists folders and reads files, on a disk or in a bucket."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from bertgpt.utils.errors import require
from bertgpt.utils.storage import buckets
from bertgpt.utils.storage.buckets import reaching
from bertgpt.utils.storage.paths import NAME_PART, PARTIAL, is_remote, to_path

_COPY_BUFFER_BYTES = 2**24


class File(NamedTuple):
    path: Path
    size: int
    stamp: str
    """Changes with the content: a bucket's checksum, or a disk's modification times."""


def exists(path: Path) -> bool:
    with reaching(path):
        return path.exists()


def names(folder: Path) -> list[str]:
    """Returns the sorted names of what is directly in a folder. A missing folder is empty."""
    with reaching(folder), contextlib.suppress(FileNotFoundError):
        if not is_remote(folder):
            return sorted(os.listdir(folder))
        listing = buckets.client().ls(str(folder), detail=False)
        children = {f"gs://{name}".rstrip("/") for name in listing} - {str(folder)}
        return sorted(os.path.basename(child) for child in children)
    return []


def is_vacant(folder: Path) -> bool:
    """Whether a folder is missing, or holds only hidden entries."""
    with reaching(folder):
        require(not folder.is_file(), f"{folder} is a file: name a folder")
        return all(name.startswith(".") or name == "lost+found" for name in names(folder))


def objects(path: Path) -> list[File]:
    """Returns the objects at or under a path in a bucket, from one listing, in the order of a sorted walk."""
    with reaching(path):
        listing = buckets.client().find(str(path), detail=True)
    object_names = [name for name, info in listing.items() if info["type"] == "file" and not name.endswith("/")]
    object_names.sort(key=lambda name: name.split("/"))
    return [_describe_object(to_path(f"gs://{name}"), listing[name]) for name in object_names]


def files(folder: Path) -> list[File]:
    """Returns the files that are directly in a folder."""
    if is_remote(folder):
        return [file for file in objects(folder) if file.path.parent == folder]
    paths = [folder / name for name in names(folder) if not name.endswith(PARTIAL)]
    return [describe(path) for path in paths if path.is_file()]


def describe(path: Path) -> File:
    if is_remote(path):
        return _describe_object(path, buckets.client().info(str(path)))
    stat = path.stat()
    return File(path, stat.st_size, f"{stat.st_mtime_ns} {stat.st_ctime_ns}")


def _describe_object(path: Path, info: dict[str, Any]) -> File:
    stamp = info.get("crc32c") or info["generation"]
    return File(path, int(info["size"]), str(stamp))


def read(path: Path) -> bytes | None:
    """Returns a file's content, or None if there is no such file."""
    with reaching(path), contextlib.suppress(FileNotFoundError):
        if is_remote(path):
            return buckets.client().cat_file(str(path))
        return path.read_bytes()
    return None


def copy(source: Path, target: Path) -> None:
    """Copies a file to or from a bucket, in bounded memory."""
    with source.open("rb") as reader, target.open("wb") as writer:
        shutil.copyfileobj(reader, writer, _COPY_BUFFER_BYTES)


@contextlib.contextmanager
def on_disk(path: Path) -> Iterator[Path]:
    """Yields the file itself or a temporary copy, for a library that opens only local files."""
    if not is_remote(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        local_path = Path(folder, path.name[-NAME_PART:])
        copy(path, local_path)
        yield local_path
