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
_TRANSPORT_ERRORS = (
    "aiohttp",
    "requests.exceptions",
    "google.auth.exceptions.TransportError",
    "gcsfs.retry.ChecksumError",
)
_TENSORSTORE_OUTAGE = re.compile(r"\b(UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED):")  # It raises only ValueError.


def client() -> Any:
    import fsspec

    return fsspec.filesystem("gcs")


def is_outage(error: BaseException | None) -> bool:
    """Whether an error, or its cause, is a network's or a server's fault, and so says nothing about the data."""
    while error:
        if isinstance(error, ConnectionError | TimeoutError) or _is_transport_error(error):
            return True
        status = getattr(error, "code", None)
        if isinstance(status, int) and (status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in _BUSY_STATUSES):
            return True
        if _TENSORSTORE_OUTAGE.search(str(error)):
            return True
        error = error.__cause__
    return False


def _is_transport_error(error: BaseException) -> bool:
    """By name, since these libraries are slow to import. gcsfs raises a 502 as the `ProxyError` of `requests`."""
    name = f"{type(error).__module__}.{type(error).__name__}"
    is_passing_login_error = name.startswith("google.auth") and getattr(error, "retryable", False)
    return name.startswith(_TRANSPORT_ERRORS) or is_passing_login_error


@contextlib.contextmanager
def blaming_outages() -> Iterator[None]:
    """A reader that met an outage may have blamed its file. That would tell a launch not to try again."""
    try:
        yield
    except UserError as error:
        cause = error.__context__
        while isinstance(cause, UserError):
            cause = cause.__context__
        if not is_outage(cause):
            raise
        raise Failed(f"the network or the bucket failed just now: try again ({error})") from None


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
