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
LEASE_SECONDS = 40.0  # One that stands still for this long is free to take. Its holder renews it five times as often.


def exclusive(folder: Path, busy: str) -> contextlib.AbstractContextManager[None]:
    """`busy` is the message for a second writer."""
    return lease(folder, busy) if storage.is_remote(folder) else lock(folder, busy)


@contextlib.contextmanager
def lock(folder: Path, busy: str) -> Iterator[None]:
    """The kernel drops it when the process ends, however that happens. Folders made for it go if they stay empty."""
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    storage.make_directory(folder, "choose another folder")
    handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            made = []
            raise UserError(busy) from None
        except OSError as error:
            console.warn(f"cannot lock {folder} ({error.strerror}), so a second process would not be refused")
        yield
    finally:
        with contextlib.suppress(OSError):
            for path in made:
                path.rmdir()
        os.close(handle)


def _abandon(folder: Path) -> None:
    """At once, since an orderly end would write to a folder that is now another's."""
    console.error(f"another process has taken over {folder}, so this one ends")
    os._exit(1)


@contextlib.contextmanager
def lease(folder: Path, busy: str, on_loss: Callable[[Path], None] = _abandon) -> Iterator[None]:
    """A small object that its holder keeps rewriting by compare-and-swap. No two clocks are ever compared."""
    store, me, beat, done = storage.key_values(folder), uuid.uuid4().hex, LEASE_SECONDS / 5, threading.Event()

    def read() -> tuple[bytes, bytes]:
        """Its content and generation. The generation comes from its metadata, which emulators serve too."""
        generation = store.read(LEASE, byte_range=slice(0, 0)).result().stamp.generation
        return store.read(LEASE).result().value, generation

    def sign(generation: bytes) -> bool:
        # A write that was retried may have succeeded and yet report a conflict, so a conflict is checked.
        signed = store.write(LEASE, f"{me} {uuid.uuid4().hex}", if_equal=generation).result().generation
        return bool(signed) or read()[0].startswith(me.encode())

    def renew() -> None:
        while not done.wait(beat):
            with contextlib.suppress(ValueError):  # An outage: try again at the next beat.
                holder, generation = read()
                if not (holder.startswith(me.encode()) and sign(generation)):
                    return on_loss(folder)

    with storage.reaching(folder):
        (holder, generation), deadline = read(), time.monotonic() + LEASE_SECONDS
        if first := holder:
            console.say(f"{folder} was in use. Waiting up to {LEASE_SECONDS:.0f} s to see whether it still is.")
        while holder and time.monotonic() < deadline:
            time.sleep(beat / 4)
            holder, generation = read()
            require(holder in (first, b""), busy)
        require(sign(generation), busy)
    renewer = threading.Thread(target=renew, name="lease", daemon=True)
    renewer.start()
    try:
        yield
    finally:
        done.set()
        renewer.join()
        with contextlib.suppress(ValueError):  # Then it runs out by itself.
            holder, generation = read()
            if holder.startswith(me.encode()):
                store.write(LEASE, None, if_equal=generation).result()
