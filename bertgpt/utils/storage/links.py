"""Symbolic links that stand in for local paths which a library would misread."""

import atexit
import contextlib
import functools
import re
import shutil
import tempfile
from pathlib import Path

from bertgpt.utils.storage.hashes import fingerprint
from bertgpt.utils.storage.paths import is_remote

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


def plain(path: Path) -> Path:
    """Returns the path to give to a library: `path`, or if that could be misread, a link that lasts until exit."""
    if is_remote(path) or not _MISREAD.search(str(path)):
        return path
    link = _links_folder() / fingerprint(bytes(path))
    link.parent.mkdir(mode=0o700, exist_ok=True)  # Temporary files may be cleared away during a long run.
    with contextlib.suppress(FileExistsError):
        link.symlink_to(path.absolute())
    return link


def scratch() -> tempfile.TemporaryDirectory[str]:
    """Returns a temporary folder whose path no library misreads."""
    return tempfile.TemporaryDirectory(dir=_links_folder())


@functools.cache
def _links_folder() -> Path:
    parent = tempfile.gettempdir()
    if _MISREAD.search(parent):
        parent = "/tmp"
    folder = tempfile.mkdtemp(prefix="bertgpt-", dir=parent)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
