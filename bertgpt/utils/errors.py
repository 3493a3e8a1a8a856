"""The ways a command can end early, other than by a bug."""

import contextlib
import difflib
import errno
import os
import re
from collections.abc import Iterable, Iterator

_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO)


class UserError(Exception):
    """The user's input is wrong. The message is one line: what, where, and what to do."""


class Failed(Exception):
    """The work failed for a known reason, which the message gives in one line."""


class Diverged(Failed):
    """Training produced a number that is not finite."""


class Stopped(SystemExit):
    """A signal ended the work after it was saved. Uncaught, it exits with status 75 (EX_TEMPFAIL)."""

    def __init__(self) -> None:
        super().__init__(75)


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


@contextlib.contextmanager
def naming(what: str) -> Iterator[None]:
    """Says what the errors inside are about."""
    try:
        yield
    except (UserError, Failed) as error:
        raise type(error)(f"{what}: {error}") from None


@contextlib.contextmanager
def writing() -> Iterator[None]:
    """Gives a disk that is full or refuses one line. Native libraries give the system's code only in their text."""
    try:
        yield
    except (UserError, Failed):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno == errno.ENAMETOOLONG:  # As when a text is given for a path.
            raise UserError(f"{str(error.filename)[:80]!r}... is too long to be the name of a file") from None
        said = " ".join(f"{error} {error.__cause__ or ''}".split())
        codes = [int(code) for code in re.findall(r"(?:\[Errno |\(os error |os_error_code=')(\d+)", said)]
        if not (reason := next((os.strerror(code) for code in codes if code in _DISK), None)):
            raise
        path = re.search(r"""(?<=["'])/[^"']+""", said)
        where = f" ({path[0]})" if path else ""
        raise Failed(f"{reason}{where}. What was saved before is whole: mend that, and run the same command") from None


def as_text(error: BaseException) -> str:
    """Ours speak for themselves. Others need their type."""
    return str(error) if isinstance(error, UserError | Failed) else repr(error)


def nearest(word: str, known: Iterable[str]) -> str:
    """The closest known word, where `a.b.word` counts as very close to `word`."""
    known = list(known)
    same_end = [other for other in known if other.rpartition(".")[2] == word.rpartition(".")[2]]
    return difflib.get_close_matches(word, same_end or known, n=1, cutoff=0)[0]
