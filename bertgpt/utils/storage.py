"""Paths on a disk or in a bucket, and writes that leave a result whole or absent."""

import atexit
import contextlib
import functools
import hashlib
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, cast

from bertgpt.utils.errors import Failed, UserError, require

PARTIAL = ".partial"  # Ends the name of a file that is still being written.
_NAME_PART = 50  # Characters of a name that a temporary one repeats. The whole may leave no room within 255 bytes.
_MISREAD = re.compile(
    r"""
      [*?[]           # Orbax and TFDS list a folder with a glob that includes the folder's own path.
    | [{}]            # TFDS formats it as a template.
    | \\              # TensorStore takes a backslash for a separator,
    | \.__lock(/|$)   # and keeps this ending for its locks.
    | gs:(/|$)        # Orbax takes this for a bucket, anywhere in a path,
    | ^/(gs|s3|az|hf)(/|$)  # and `epath` does so with these top folders.
    | [\ud800-\udfff] # Bytes that are not UTF-8 cannot be passed to native libraries.
    """,
    re.VERBOSE,
)


class File(NamedTuple):
    path: Path
    size: int
    stamp: str
    """Changes with the content: a bucket's checksum, or a disk's times."""


def is_remote(name: str | os.PathLike[str]) -> bool:
    return str(name).startswith("gs://")


def to_path(name: str | os.PathLike[str]) -> Path:
    """It contacts nothing. For `gs://` it is an `epath.Path`, which reads like a `Path`; write with this module."""
    name = os.fspath(name)
    if not is_remote(name):
        require("://" not in name, f"{name}: a path must be local or start with gs://")
        return Path(os.path.abspath(os.path.expanduser(name)))
    require(re.match(r"gs://[\w.-]+(/|$)", name), f"{name} names no bucket: write gs://BUCKET/FOLDER")
    unfit = re.search(r"[\r\n\ud800-\udfff]", name)
    require(not unfit, f"{name!r}: a name in a bucket must be UTF-8, with no line break")
    import fsspec.config
    from etils import epath

    os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")  # Plain requests serve any ordinary bucket.
    # Other hosts and TensorStore write to the same folders, so a remembered listing would be stale.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("cache_timeout", 0)
    return cast(Path, epath.Path(name))


def plain(path: Path) -> Path:
    """The path to give to a library: itself, or if that could be misread, a link that lasts as long as the process."""
    if is_remote(path) or not _MISREAD.search(str(path)):
        return path
    link = _links() / fingerprint(bytes(path))
    link.parent.mkdir(mode=0o700, exist_ok=True)  # Temporary files may be cleared away during a long run.
    with contextlib.suppress(FileExistsError):
        link.symlink_to(path.absolute())
    return link


@functools.cache
def _links() -> Path:
    parent = tempfile.gettempdir()
    folder = tempfile.mkdtemp(prefix="bertgpt-", dir="/tmp" if _MISREAD.search(parent) else parent)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def scratch() -> tempfile.TemporaryDirectory[str]:
    """A temporary folder whose path no library misreads."""
    return tempfile.TemporaryDirectory(dir=_links())


def _bucket() -> Any:
    import fsspec

    return fsspec.filesystem("gcs")


def key_values(folder: Path) -> Any:
    """The folder as a TensorStore `KvStore`, for concurrent range reads and for compare-and-swap."""
    import tensorstore

    return tensorstore.KvStore.open(key_value_spec(folder)).result()


def key_value_spec(folder: Path) -> dict[str, Any]:
    if not is_remote(folder):
        return {"driver": "file", "path": f"{plain(folder)}/"}
    bucket, _, path = f"{folder}/".removeprefix("gs://").partition("/")
    retries = {"max_retries": 8, "initial_delay": "1s", "max_delay": "16s"}  # By default an outage is a long hang.
    return {"driver": "gcs", "bucket": bucket, "path": path, "gcs_request_retries": retries}


def names(folder: Path) -> list[str]:
    """What is directly in a folder, sorted. A missing folder is empty."""
    with reaching(folder), contextlib.suppress(FileNotFoundError):
        if not is_remote(folder):
            return sorted(os.listdir(folder))
        found = {f"gs://{name}".rstrip("/") for name in _bucket().ls(str(folder), detail=False)}
        return sorted(name.rpartition("/")[2] for name in found - {str(folder)})
    return []


def is_vacant(folder: Path) -> bool:
    """Whether it is missing, or holds only hidden entries."""
    with reaching(folder):
        require(not folder.is_file(), f"{folder} is a file: name a folder")
        return all(name.startswith(".") or name == "lost+found" for name in names(folder))


def objects(path: Path) -> list[File]:
    """The objects at or under a path in a bucket, from one listing, in the order of a sorted walk."""
    with reaching(path):
        found = _bucket().find(str(path), detail=True)
    return [
        File(to_path(f"gs://{name}"), int(info["size"]), f"{info.get('crc32c') or info['generation']}")
        for name, info in sorted(found.items(), key=lambda item: item[0].split("/"))
        if info["type"] == "file" and not name.endswith("/")
    ]


def files(folder: Path) -> list[File]:
    """Those directly in a folder."""
    if is_remote(folder):
        return [file for file in objects(folder) if file.path.parent == folder]
    return [
        describe(path) for name in names(folder) if not name.endswith(PARTIAL) and (path := folder / name).is_file()
    ]


def describe(path: Path) -> File:
    if is_remote(path):
        info = _bucket().info(str(path))
        return File(path, int(info["size"]), f"{info.get('crc32c') or info['generation']}")
    stat = path.stat()
    return File(path, stat.st_size, f"{stat.st_mtime_ns} {stat.st_ctime_ns}")


def remove_tree(folder: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        if not is_remote(folder):
            shutil.rmtree(folder)
        else:
            with ThreadPoolExecutor(16) as pool:  # By name, since `rm` would take a name for a pattern.
                list(pool.map(_bucket().rm_file, _bucket().find(str(folder))))


def copy_objects(source: Path, target: Path) -> None:
    """A folder, inside the storage service."""
    for file in objects(source):
        _bucket().cp_file(str(file.path), str(target / str(file.path.relative_to(source))))


def read(path: Path) -> bytes | None:
    """None if there is no such file."""
    with reaching(path), contextlib.suppress(FileNotFoundError):
        return _bucket().cat_file(str(path)) if is_remote(path) else path.read_bytes()
    return None


def copy(source: Path, target: Path) -> None:
    """To or from a bucket, in bounded memory."""
    with source.open("rb") as reader, target.open("wb") as writer:
        shutil.copyfileobj(reader, writer, 2**24)


@contextlib.contextmanager
def on_disk(path: Path) -> Iterator[Path]:
    """The file itself or a temporary copy, for a library that opens only local files."""
    if not is_remote(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        local = Path(folder, path.name[-_NAME_PART:])
        copy(path, local)
        yield local


def is_outage(error: BaseException | None) -> bool:
    """Whether it, or what caused it, is a network's or a server's fault, and so says nothing about the data."""
    while error:
        network = isinstance(error, ConnectionError | TimeoutError) or type(error).__module__.startswith("aiohttp")
        status = getattr(error, "code", None)
        busy = isinstance(status, int) and (status >= 500 or status in (408, 429))
        if network or busy or re.search(r"\b(UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED):", str(error)):  # TensorStore's.
            return True
        error = error.__cause__
    return False


@contextlib.contextmanager
def reaching(path: Path) -> Iterator[None]:
    """Gives a bucket's faults one line: `Failed` for an outage, and `UserError` for a wrong name or credentials."""
    try:
        yield
    except (UserError, Failed):
        raise
    except Exception as error:  # Each of Google's clients has errors of its own.
        if not is_remote(path):
            raise
        reason = " ".join(str(error).split())[:160] or type(error).__name__
        if is_outage(error):
            raise Failed(f"cannot reach {path} just now: try again ({reason})") from None
        raise UserError(
            f"cannot reach {path}: check that the bucket exists and that you may use it, and run "
            f"`gcloud auth application-default login` ({reason})"
        ) from None


def exists(path: Path) -> bool:
    with reaching(path):
        return path.exists()


def default_cache() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return to_path(os.environ.get("BERTGPT_CACHE") or f"{home}/bertgpt")


def make_directory(path: Path, hint: str) -> None:
    if is_remote(path):  # A bucket has no folders.
        return
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot create {path}: {error.strerror}; {hint}") from None
    require(os.access(path, os.W_OK), f"cannot write to {path}; {hint}")


def write_whole(path: Path, content: bytes) -> None:
    """Whenever the process dies, `path` holds either what it held before or all of `content`."""
    if is_remote(path):  # An object appears only once its upload is complete.
        with reaching(path):
            _bucket().pipe_file(str(path), content)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(_draft_name(path))
    try:
        draft.write_bytes(content)
        _sync(draft)
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise OSError(error.errno, error.strerror, str(path)) from None


def _draft_name(path: Path) -> str:
    return f".{path.name[:_NAME_PART]}.{uuid.uuid4().hex[:8]}{PARTIAL}"


def _sync(path: Path) -> None:
    """Or after a power cut a file could have its new name and none of its content."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


def vacant(name: str) -> Path:
    """A folder to write a result to. It must be missing or empty."""
    folder = to_path(name).resolve() if not is_remote(name) else to_path(name)
    with reaching(folder):
        require(not folder.is_file() and not names(folder), f"{name} already exists: name a new folder")
    return folder


@contextlib.contextmanager
def drafting(folder: Path, last: str) -> Iterator[Path]:
    """Yields a local folder to fill, which then becomes `folder`. In a bucket, the file `last` marks it as whole."""
    beside = Path(tempfile.gettempdir()) if is_remote(folder) else folder.parent
    draft = beside / _draft_name(folder)
    make_directory(draft, "choose another --out")
    try:
        yield draft
        if not is_remote(folder):
            for file in filter(Path.is_file, draft.rglob("*")):
                _sync(file)
            draft.rename(folder)
            return
        for file in sorted(filter(Path.is_file, draft.rglob("*")), key=lambda file: file == draft / last):
            with reaching(folder):
                copy(file, folder / str(file.relative_to(draft)))
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def fingerprint(content: Any) -> str:
    """A short, stable name for bytes or for anything that JSON can hold."""
    if not isinstance(content, bytes):
        content = json.dumps(content, sort_keys=True).encode()
    return hashlib.sha256(content).hexdigest()[:20]


def digest(path: Path) -> str:
    with on_disk(path) as local, local.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
