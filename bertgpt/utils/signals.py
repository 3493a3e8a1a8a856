"""Handles SIGINT and SIGTERM for the length of a `with` block."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Sequence


@contextlib.contextmanager
def handled(handler: Callable[[], object], kinds: Sequence[int] = (signal.SIGINT, signal.SIGTERM)) -> Iterator[None]:
    """Calls `handler` on each of these signals. Only the main thread can do so: in another, this does nothing."""
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for kind in kinds:
            previous_handlers[kind] = signal.signal(kind, lambda *_: handler())
    try:
        yield
    finally:
        for kind, previous_handler in previous_handlers.items():
            signal.signal(kind, previous_handler)
