"""SHA-256 hashes of values and of files."""

import hashlib
import json
from pathlib import Path
from typing import Any

from bertgpt.utils.storage.reading import on_disk

_FINGERPRINT_DIGITS = 20


def fingerprint(content: Any) -> str:
    """Returns a short, stable name for bytes or for anything that JSON can hold."""
    if not isinstance(content, bytes):
        content = json.dumps(content, sort_keys=True).encode()
    return hashlib.sha256(content).hexdigest()[:_FINGERPRINT_DIGITS]


def digest(path: Path) -> str:
    """Returns the whole SHA-256 of a file."""
    with on_disk(path) as local_path, local_path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
