"""The ways a command can end early, other than by a bug."""

import contextlib
import difflib
import errno
import os
import re
from collections.abc import Iterable, Iterator

FATAL_STATUS = 78
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO)
# Native libraries give the system's error number only in their text. These are Python's, Rust's and TensorStore's.
_ERROR_NUMBER = re.compile(r"(?:\[Errno |\(os error |os_error_code=')(\d+)")
_QUOTED_PATH = re.compile(r"""(?<=["'])/[^"']+""")


class UserError(Exception):
    """The user's input is wrong. The message is one line: what, where, and what to do."""


class Failed(Exception):
    """The work failed for a known reason, which the message gives in one line."""


class Fatal(Failed):
    """The work would fail in the same way if it were tried again."""


class Diverged(Fatal):
    """Training produced a number that is not finite."""


class Stopped(SystemExit):
    """A signal ended the work after it was saved. Uncaught, it exits with status 75 (EX_TEMPFAIL)."""

    def __init__(self) -> None:
        super().__init__(75)


def is_launched() -> bool:
    """Whether this process runs on a host of `bertgpt launch`."""
    return "BERTGPT_LAUNCHED_FROM" in os.environ


def failure_status(error: BaseException) -> int:
    """The exit status of a failure. A launch's host learns from it not to restart the job."""
    return FATAL_STATUS if isinstance(error, Fatal) and is_launched() else 1


def require(condition: object, message: str) -> None:
    """Raises `UserError` unless the condition holds."""
    if not condition:
        raise UserError(message)


@contextlib.contextmanager
def naming(what: str) -> Iterator[None]:
    """Puts `what` before the message of any `UserError` or `Failed` from the block."""
    try:
        yield
    except (UserError, Failed) as error:
        raise type(error)(f"{what}: {error}") from None


@contextlib.contextmanager
def writing() -> Iterator[None]:
    """Turns the error of a disk that is full, read-only or failing, or of memory that has run out, into one line."""
    try:
        yield
    except (UserError, Failed):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno == errno.ENAMETOOLONG:  # As when a text is given for a path.
            raise UserError(f"{str(error.filename)[:80]!r}... is too long to be the name of a file") from None
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED: Out of memory" in str(error):
            advice = "lower batch_size or seq_len, raise accumulate, or see `bertgpt plan --fit`"
            raise Failed(f"out of memory ({one_line(error, limit=200)}): {advice}") from None
        text = one_line(f"{error} {error.__cause__ or ''}")
        numbers = [int(number) for number in _ERROR_NUMBER.findall(text)]
        disk_errors = [number for number in numbers if number in _DISK_ERRORS]
        if not disk_errors:
            raise
        reason = os.strerror(disk_errors[0])
        if path := _QUOTED_PATH.search(text):
            reason += f" ({path.group()})"
        raise Failed(f"{reason}. What was saved before is whole: mend that, and run the same command") from None


def one_line(message: object, limit: int | None = None) -> str:
    """Returns a library's message on one line, cut to `limit` characters."""
    return " ".join(str(message).split())[:limit]


def as_text(error: BaseException) -> str:
    """Returns the message of a `UserError` or `Failed`, and both the type and the message of any other error."""
    return str(error) if isinstance(error, UserError | Failed) else repr(error)


def nearest(word: str, known: Iterable[str]) -> str:
    """Returns the closest known word, where `a.b.word` counts as very close to `word`."""
    known = list(known)
    last_part = word.split(".")[-1]
    same_last_part = [other for other in known if other.split(".")[-1] == last_part]
    matches = difflib.get_close_matches(word, same_last_part or known, n=1, cutoff=0)
    return matches[0]
