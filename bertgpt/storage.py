"""Paths, whole-file writes and versioned JSON: what every stored format shares."""

import hashlib
import json
import os
import uuid
from pathlib import Path
from typing import Any

from bertgpt.errors import UserError, require

PARTIAL = ".partial"  # Ends the name of a file that is still being written.


def to_path(name: str | os.PathLike[str]) -> Path:
    require("://" not in str(name), f"{name}: only local paths are supported")
    return Path(os.path.abspath(os.path.expanduser(name)))


def default_cache() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return to_path(os.environ.get("BERTGPT_CACHE") or f"{home}/bertgpt")


def make_directory(path: Path, hint: str) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot create {path}: {error.strerror}; {hint}") from None
    require(os.access(path, os.W_OK), f"cannot write to {path}; {hint}")


def write_whole(path: Path, content: bytes) -> None:
    """Whenever the process dies, `path` holds either what it held before or all of `content`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def write_record(path: Path, version: int, record: dict[str, Any]) -> None:
    write_whole(path, json.dumps({"format": version, **record}, indent=2).encode() + b"\n")


def read_record(path: Path, version: int) -> dict[str, Any]:
    """Reads what `write_record` wrote, in format `version` or an older one."""
    try:
        record = json.loads(path.read_bytes())
        found = int(record["format"])
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged, or was not written by bertgpt") from None
    require(found <= version, f"{path} has format {found} and this bertgpt reads up to {version}: upgrade it")
    return record


def fingerprint(content: Any) -> str:
    """A short, stable name for bytes or for anything that JSON can hold."""
    if not isinstance(content, bytes):
        content = json.dumps(content, sort_keys=True).encode()
    return hashlib.sha256(content).hexdigest()[:20]


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
