"""The ways a command can end early, other than by a bug."""

import difflib
from collections.abc import Iterable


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


def nearest(word: str, known: Iterable[str]) -> str:
    """The closest known word, where `a.b.word` counts as very close to `word`."""
    known = list(known)
    same_end = [other for other in known if other.rpartition(".")[2] == word.rpartition(".")[2]]
    return difflib.get_close_matches(word, same_end or known, n=1, cutoff=0)[0]
