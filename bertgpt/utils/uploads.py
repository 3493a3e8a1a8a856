"""Keeps a bucket, which cannot append, up to date with files that grow."""

import tempfile
import threading
import time
from pathlib import Path

from bertgpt.utils import console, storage
from bertgpt.utils.errors import Failed, UserError

_UPLOAD_EVERY_SECONDS = 10
_WRITE_GAP_SECONDS = 1  # An object takes one write a second.


class Uploader:
    """Offers a local `folder` to write to in place of `target`.

    On a disk the two are the same. For a bucket the folder is temporary, and a thread uploads its changed files whole.
    """

    def __init__(self, target: Path) -> None:
        self.folder = target
        self._target = target
        self._uploaded: dict[Path, storage.File] = {}
        self._uploaded_at = 0.0
        self._closed = threading.Event()
        self._lock = threading.Lock()
        if storage.is_remote(target):
            self._temporary = tempfile.TemporaryDirectory(prefix="bertgpt-")
            self.folder = Path(self._temporary.name)
            threading.Thread(target=self._upload_until_closed, name="upload", daemon=True).start()

    def flush(self) -> None:
        """Returns once the target has everything written so far."""
        if not storage.is_remote(self._target):
            return
        with self._lock:
            changed = self._changed_files()
            if changed:
                time.sleep(max(0, self._uploaded_at + _WRITE_GAP_SECONDS - time.monotonic()))
            for file in changed:
                remote_path = self._target / str(file.path.relative_to(self.folder))
                storage.write_whole(remote_path, file.path.read_bytes())
                self._uploaded[file.path] = file
                self._uploaded_at = time.monotonic()

    def close(self) -> None:
        self._closed.set()
        self.flush()
        if storage.is_remote(self._target):
            with self._lock:
                self._temporary.cleanup()

    def _changed_files(self) -> list[storage.File]:
        paths = [path for path in self.folder.rglob("*") if path.suffix != storage.PARTIAL and path.is_file()]
        files = [storage.describe(path) for path in paths]
        return [file for file in files if self._uploaded.get(file.path) != file]

    def _upload_until_closed(self) -> None:
        while not self._closed.wait(_UPLOAD_EVERY_SECONDS):
            try:
                self.flush()
            except (UserError, Failed) as error:
                console.warn(f"{error}; trying again")
