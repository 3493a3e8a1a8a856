"""The gcsfs client, and what the errors of any bucket client mean for the user."""

import contextlib
import re
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Any

from bertgpt.utils.errors import Failed, UserError, one_line
from bertgpt.utils.storage.paths import is_remote

_BUSY_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
_TENSORSTORE_OUTAGE = re.compile(r"\b(UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED):")  # It raises only ValueError.


def client() -> Any:
    import fsspec

    return fsspec.filesystem("gcs")


def is_outage(error: BaseException | None) -> bool:
    """Whether an error, or its cause, is a network's or a server's fault, and so says nothing about the data."""
    while error:
        if isinstance(error, ConnectionError | TimeoutError) or type(error).__module__.startswith("aiohttp"):
            return True
        status = getattr(error, "code", None)
        if isinstance(status, int) and (status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in _BUSY_STATUSES):
            return True
        if _TENSORSTORE_OUTAGE.search(str(error)):
            return True
        error = error.__cause__
    return False


@contextlib.contextmanager
def reaching(path: Path) -> Iterator[None]:
    """Gives a bucket's errors one line: `Failed` for an outage, and `UserError` for a wrong name or credentials."""
    try:
        yield
    except (UserError, Failed):
        raise
    except Exception as error:  # Each client has error classes of its own.
        if not is_remote(path):
            raise
        reason = one_line(error, limit=160) or type(error).__name__
        if is_outage(error):
            raise Failed(f"cannot reach {path} just now: try again ({reason})") from None
        raise UserError(
            f"cannot reach {path}: check that the bucket exists and that you may use it, and run "
            f"`gcloud auth application-default login` ({reason})"
        ) from None
