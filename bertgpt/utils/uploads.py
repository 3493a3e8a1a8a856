"""Files that grow, for a bucket, which cannot append."""

import tempfile
import threading
import time
from pathlib import Path

from bertgpt.utils import console, storage
from bertgpt.utils.errors import Failed, UserError

_SECONDS = 10  # Between uploads.


class Uploader:
    """Write to `folder`. For a bucket that is a temporary one, whose changed files a thread uploads whole."""

    def __init__(self, target: Path) -> None:
        self.folder = self._target = target
        self._sent: dict[Path, storage.File] = {}
        self._closed, self._lock, self._last = threading.Event(), threading.Lock(), 0.0
        if storage.is_remote(target):
            self._temporary = tempfile.TemporaryDirectory(prefix="bertgpt-")
            self.folder = Path(self._temporary.name)
            threading.Thread(target=self._keep_up, name="mirror", daemon=True).start()

    def flush(self) -> None:
        """Returns once the target has everything written so far."""
        if self.folder == self._target:
            return
        with self._lock:
            found = [path for path in self.folder.rglob("*") if path.suffix != storage.PARTIAL and path.is_file()]
            changed = [file for file in map(storage.describe, found) if self._sent.get(file.path) != file]
            if changed:
                time.sleep(max(0, self._last + 1 - time.monotonic()))  # An object takes one write a second.
            for file in changed:
                storage.write_whole(self._target / str(file.path.relative_to(self.folder)), file.path.read_bytes())
                self._sent[file.path], self._last = file, time.monotonic()

    def close(self) -> None:
        self._closed.set()
        self.flush()
        if self.folder != self._target:
            with self._lock:
                self._temporary.cleanup()

    def _keep_up(self) -> None:
        while not self._closed.wait(_SECONDS):
            try:
                self.flush()
            except (UserError, Failed) as error:
                console.warn(f"{error}; trying again")
