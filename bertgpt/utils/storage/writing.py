"""Writes files and folders atomically, and removes them, on a disk or in a bucket."""

import contextlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bertgpt.utils.errors import UserError, require
from bertgpt.utils.storage import buckets
from bertgpt.utils.storage.buckets import reaching
from bertgpt.utils.storage.paths import NAME_PART, PARTIAL, is_remote, to_path
from bertgpt.utils.storage.reading import copy, names, objects

_DELETE_THREADS = 16


def make_directory(path: Path, hint: str) -> None:
    """Makes a writable folder. If it cannot, the error ends with `hint`."""
    if is_remote(path):  # A bucket has no folders.
        return
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot create {path}: {error.strerror}; {hint}") from None
    require(os.access(path, os.W_OK), f"cannot write to {path}; {hint}")


def write_whole(path: Path, content: bytes) -> None:
    """Writes atomically: whenever the process dies, `path` holds either what it held before or all of `content`."""
    if is_remote(path):  # An object appears only once its upload is complete.
        with reaching(path):
            buckets.client().pipe_file(str(path), content)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(_draft_name(path))
    try:
        draft.write_bytes(content)
        _fsync(draft)
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise OSError(error.errno, error.strerror, str(path)) from None


def vacant(name: str) -> Path:
    """Returns the folder to write a result to, which must be missing or empty."""
    folder = to_path(name)
    if not is_remote(folder):
        folder = folder.resolve()
    with reaching(folder):
        require(not folder.is_file() and not names(folder), f"{name} already exists: name a new folder")
    return folder


@contextlib.contextmanager
def drafting(folder: Path, last: str) -> Iterator[Path]:
    """Yields a local folder to fill, which then becomes `folder`.

    A bucket cannot rename, so there the file named `last` is uploaded last, and marks the folder as whole.
    """
    parent = Path(tempfile.gettempdir()) if is_remote(folder) else folder.parent
    draft = parent / _draft_name(folder)
    make_directory(draft, "choose another --out")
    try:
        yield draft
        written = [path for path in draft.rglob("*") if path.is_file()]
        if is_remote(folder):
            written.sort(key=lambda path: path == draft / last)
            with reaching(folder):
                for path in written:
                    copy(path, folder / str(path.relative_to(draft)))
        else:
            for path in written:
                _fsync(path)
            draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _draft_name(path: Path) -> str:
    return f".{path.name[:NAME_PART]}.{uuid.uuid4().hex[:8]}{PARTIAL}"


def _fsync(path: Path) -> None:
    """Without this, a power cut could leave a file with its new name and none of its content."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


def copy_objects(source: Path, target: Path) -> None:
    """Copies a folder inside the storage service, with no download."""
    for file in objects(source):
        new_path = target / str(file.path.relative_to(source))
        buckets.client().cp_file(str(file.path), str(new_path))


def remove_tree(folder: Path) -> None:
    """Removes a folder and all that it holds, if it exists."""
    with contextlib.suppress(FileNotFoundError):
        if not is_remote(folder):
            shutil.rmtree(folder)
            return
        client = buckets.client()
        with ThreadPoolExecutor(_DELETE_THREADS) as pool:  # One by one, since `rm` would take a name for a pattern.
            list(pool.map(client.rm_file, client.find(str(folder))))
