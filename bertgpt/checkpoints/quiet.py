"""Hides Orbax's own reports while it saves or restores, so that a failure ends in one line of error.

Orbax warns about its internals. When a save or a restore fails it raises an error, and also reports each array's
unfinished work through `logging` and `sys.unraisablehook`. Both belong to the whole process, so only those reports are
dropped, and only for that time.
"""

import contextlib
import logging
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

# Orbax raises at the first array that fails. The others fail later, on threads that it offers no way to wait for.
_SECONDS_AFTER_FAILURE = 60


@contextlib.contextmanager
def quiet_orbax() -> Iterator[None]:
    """Drops Orbax's reports until the block ends, or until a little later if it ends in an error."""
    remove_filters = _add_filters()
    try:
        yield
    except BaseException:
        timer = threading.Timer(_SECONDS_AFTER_FAILURE, remove_filters)
        timer.daemon = True
        timer.start()
        raise
    remove_filters()


def _add_filters() -> Callable[[], None]:
    """Starts to drop Orbax's reports, and returns the function that stops it."""
    loggers = [logging.getLogger("absl"), logging.getLogger("asyncio")]
    previous_hook = sys.unraisablehook
    removed = threading.Event()

    def is_not_from_orbax(record: logging.LogRecord) -> bool:
        _, _, trace = record.exc_info or (None, None, None)
        files = [record.pathname, *(frame.f_code.co_filename for frame, _ in traceback.walk_tb(trace))]
        is_in_orbax = any("/orbax/" in file for file in files)
        return not is_in_orbax and ".orbax-checkpoint-tmp" not in record.getMessage()

    def hook(report: Any) -> None:
        if removed.is_set() or str(report.exc_value) != "Event loop is closed":
            previous_hook(report)

    def remove_filters() -> None:
        for logger in loggers:
            logger.removeFilter(is_not_from_orbax)
        removed.set()
        if sys.unraisablehook is hook:  # A newer hook stays, and may still call this one.
            sys.unraisablehook = previous_hook

    for logger in loggers:
        logger.addFilter(is_not_from_orbax)
    sys.unraisablehook = hook
    return remove_filters
