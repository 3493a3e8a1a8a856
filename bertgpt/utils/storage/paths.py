"""Turns a name into a path on a disk or in a bucket."""

import os
import re
from pathlib import Path
from typing import cast

from bertgpt.utils.errors import require

PARTIAL = ".partial"  # Ends the name of a file that is still being written.
NAME_PART = 50  # Characters of a name that a temporary one repeats. The whole may leave no room within 255 bytes.


def is_remote(name: str | os.PathLike[str]) -> bool:
    return str(name).startswith("gs://")


def to_path(name: str | os.PathLike[str]) -> Path:
    """Returns an absolute path, and contacts nothing.

    For `gs://` it is an `epath.Path`, which can be read like a `Path`. Write to it only through this package.
    """
    name = os.fspath(name)
    if is_remote(name):
        return _bucket_path(name)
    require("://" not in name, f"{name}: a path must be local or start with gs://")
    return Path(os.path.abspath(os.path.expanduser(name)))


def _bucket_path(name: str) -> Path:
    require(re.match(r"gs://[\w.-]+(/|$)", name), f"{name} names no bucket: write gs://BUCKET/FOLDER")
    forbidden_character = re.search(r"[\r\n\ud800-\udfff]", name)
    require(not forbidden_character, f"{name!r}: a name in a bucket must be UTF-8, with no line break")
    import fsspec.config
    from etils import epath

    os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")  # Plain requests serve any ordinary bucket.
    # Other hosts and TensorStore write to the same folders, so a cached listing would be stale.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("cache_timeout", 0)
    return cast(Path, epath.Path(name))


def default_cache() -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return to_path(os.environ.get("BERTGPT_CACHE") or f"{user_cache}/bertgpt")
