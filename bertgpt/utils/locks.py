"""Keeps a second writer out of a folder: by the kernel's lock on a disk, and by a lease in a bucket."""

import contextlib
import fcntl
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from bertgpt.utils import console, storage
from bertgpt.utils.errors import UserError, require

LEASE = ".lease"
LEASE_SECONDS = 40.0  # A lease that is not renewed for this long is free to take.
_RENEWALS_PER_LEASE = 5
_POLLS_PER_LEASE = 20


def exclusive(folder: Path, busy: str) -> contextlib.AbstractContextManager[None]:
    """Holds the folder's lock or lease. A second writer is refused with the message `busy`."""
    return lease(folder, busy) if storage.is_remote(folder) else lock(folder, busy)


@contextlib.contextmanager
def lock(folder: Path, busy: str) -> Iterator[None]:
    """Holds a lock that the kernel drops when the process ends, however that happens.

    Folders that were made for the lock are removed if they stay empty.
    """
    new_folders = [path for path in (folder, *folder.parents) if not path.exists()]
    storage.make_directory(folder, "choose another folder")
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            new_folders = []  # The lock's holder is using them.
            raise UserError(busy) from None
        except OSError as error:
            console.warn(f"cannot lock {folder} ({error.strerror}), so a second process would not be refused")
        yield
    finally:
        with contextlib.suppress(OSError):
            for path in new_folders:
                path.rmdir()
        os.close(descriptor)


def _exit_at_once(folder: Path) -> None:
    """An orderly exit would write to a folder that now belongs to another process."""
    console.error(f"another process has taken over {folder}, so this one ends")
    os._exit(1)


@contextlib.contextmanager
def lease(folder: Path, busy: str, on_loss: Callable[[Path], None] = _exit_at_once) -> Iterator[None]:
    """Holds a lease: a small object that its holder keeps rewriting by compare-and-swap.

    Another process takes it over only after watching it stay unchanged, so no two clocks are ever compared.
    """
    lease_file = _LeaseFile(folder)
    done = threading.Event()

    def keep_renewing() -> None:
        while not done.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE):
            with contextlib.suppress(ValueError):  # An outage: try again at the next renewal.
                if not lease_file.renew():
                    on_loss(folder)
                    return

    with storage.reaching(folder):
        require(lease_file.acquire(), busy)
    renewer = threading.Thread(target=keep_renewing, name="lease", daemon=True)
    renewer.start()
    try:
        yield
    finally:
        done.set()
        renewer.join()
        with contextlib.suppress(ValueError):  # An outage: the lease will expire by itself.
            lease_file.release()


class _LeaseFile:
    """The object behind a lease. It holds its holder's id, and a random word that changes with each renewal."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._store = storage.key_values(folder)
        self._holder_id = uuid.uuid4().hex

    def acquire(self) -> bool:
        """Takes the lease if it is free, or once it has expired. Returns False if another process holds it."""
        first_content, generation = self._read()
        deadline = time.monotonic() + LEASE_SECONDS
        if first_content:
            console.say(f"{self._folder} was in use. Waiting up to {LEASE_SECONDS:.0f} s to see whether it still is.")
        content = first_content
        while content and time.monotonic() < deadline:
            time.sleep(LEASE_SECONDS / _POLLS_PER_LEASE)
            content, generation = self._read()
            if content and content != first_content:
                return False
        return self._write_if_unchanged(generation)

    def renew(self) -> bool:
        """Returns False if another process has taken the lease."""
        content, generation = self._read()
        return self._is_ours(content) and self._write_if_unchanged(generation)

    def release(self) -> None:
        content, generation = self._read()
        if self._is_ours(content):
            self._store.write(LEASE, None, if_equal=generation).result()

    def _is_ours(self, content: bytes) -> bool:
        return content.startswith(self._holder_id.encode())

    def _read(self) -> tuple[bytes, bytes]:
        """Returns the content and the generation. An empty range asks for the metadata, which emulators serve too."""
        generation = self._store.read(LEASE, byte_range=slice(0, 0)).result().stamp.generation
        content = self._store.read(LEASE).result().value
        return content, generation

    def _write_if_unchanged(self, generation: bytes) -> bool:
        stamp = self._store.write(LEASE, f"{self._holder_id} {uuid.uuid4().hex}", if_equal=generation).result()
        if stamp.generation:
            return True
        # A write that was retried may have succeeded and yet report a conflict.
        content, _ = self._read()
        return self._is_ours(content)
