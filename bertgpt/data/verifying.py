"""Checks that a corpus's shards are as they were written, without reading any of them twice."""

import base64
import contextlib
import functools
import time
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np

from bertgpt.data import corpus
from bertgpt.data.tokenizers import Tokenizer
from bertgpt.utils import console, storage
from bertgpt.utils.errors import UserError, is_launched

_MOST_BYTES_TO_DOWNLOAD = 20 * 10**9
_QUIET_BYTES = 10**9
_SETTLED_SECONDS = 3  # A newer file could change again within one tick of the disk's clock.
_CRC32C_LENGTH = 8  # In base64. An object without a checksum has its generation for a stamp.


def checksum(content: bytes) -> str:
    """CRC32C, as a bucket's listing gives it."""
    return base64.b64encode(google_crc32c.Checksum(content).digest()).decode()


def is_unchanged(path: Path, shard: dict[str, Any], dtype: str, end: int) -> bool:
    """Reads the shard. One from the first release has only the hash of its documents."""
    content = storage.read(path) or b""
    if shard.get("crc32c"):
        return checksum(content) == shard["crc32c"]
    documents = corpus.split(np.frombuffer(content, dtype), end)
    return functools.reduce(corpus.extend_hash, documents, 0) == int(shard["hash"], 16)


def damaged_shards(prepared: corpus.Corpus, tokenizer: Tokenizer | None = None) -> list[str]:
    """The names of those that are missing or have changed.

    A bucket's listing settles that for free. Other shards are read once, and again only if their files change.
    """
    directory = prepared.directory
    dtype = prepared.manifest["dtype"]
    files = {file.path.name: file for file in storage.files(directory)}
    damaged = []
    to_read = []
    for shard in prepared.shards(*corpus.SIDES):
        file = files.get(shard["file"])
        if not file or file.size != shard["tokens"] * np.dtype(dtype).itemsize:
            damaged.append(shard["file"])
        elif not (storage.is_remote(directory) and shard.get("crc32c") and len(file.stamp) == _CRC32C_LENGTH):
            to_read.append((file, shard))
        elif file.stamp != shard["crc32c"]:
            damaged.append(shard["file"])
    if damaged or not to_read:
        return damaged

    stamps = [(str(file.path), file.stamp, shard["hash"], shard.get("crc32c")) for file, shard in to_read]
    marker = storage.default_cache() / "verified" / storage.fingerprint(stamps)
    if storage.exists(marker) or not _is_worth_reading(directory, sum(file.size for file, _ in to_read)):
        return []
    began = time.time()
    end = (tokenizer or prepared.tokenizer()).special.end
    damaged = [shard["file"] for file, shard in to_read if not is_unchanged(file.path, shard, dtype, end)]
    changed_at = 0 if storage.is_remote(directory) else max(file.path.stat().st_ctime for file, _ in to_read)
    if not damaged and began - changed_at > _SETTLED_SECONDS:
        with contextlib.suppress(OSError, UserError):  # With a read-only home, the shards are read each time.
            storage.write_whole(marker, b"")
    return damaged


def _is_worth_reading(directory: Path, size: int) -> bool:
    if storage.is_remote(directory) and is_launched():  # `launch` has done it, where no TPU was billed.
        return False
    if storage.is_remote(directory) and size > _MOST_BYTES_TO_DOWNLOAD:
        advice = "`bertgpt prepare --verify` reads them all"
        console.say_once(f"warning: {directory} records no checksums, so only its shards' sizes are checked: {advice}")
        return False
    if size > _QUIET_BYTES:
        console.say(f"Checking the {size / 1e9:,.0f} GB of {directory}, once.")
    return True


def require_whole(prepared: corpus.Corpus) -> None:
    if damaged := damaged_shards(prepared):
        others = f", as are {len(damaged) - 1:,} more shards" if len(damaged) > 1 else ""
        advice = "run its `bertgpt prepare` again with --verify, or copy the corpus again"
        raise UserError(f"{prepared.directory / damaged[0]} is missing, short or damaged{others}: {advice}")
