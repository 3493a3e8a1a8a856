"""SIGINT and SIGTERM."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Sequence


@contextlib.contextmanager
def handled(handler: Callable[[], object], kinds: Sequence[int] = (signal.SIGINT, signal.SIGTERM)) -> Iterator[None]:
    """Only the main thread can handle signals, so in another this does nothing."""
    kinds = kinds if threading.current_thread() is threading.main_thread() else ()
    before = {kind: signal.signal(kind, lambda *_: handler()) for kind in kinds}
    try:
        yield
    finally:
        for kind, earlier in before.items():
            signal.signal(kind, earlier)
