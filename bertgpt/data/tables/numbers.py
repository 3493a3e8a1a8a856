"""Reads numbers as people write them: with a decimal point or a decimal comma, and perhaps with grouped thousands."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from bertgpt.utils import console, editions
from bertgpt.utils.errors import UserError, require

_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")
_LARGEST_NUMBER = 1e30
# Spaces, and the apostrophes that group thousands in Switzerland.
_IGNORED = re.compile(r"\s|(?<=\d)['\u2019](?=\d{3})")


class Notation(NamedTuple):
    """What the rest of a file shows about its numbers, for a column that does not show it itself."""

    decimal_mark: str | None = None
    has_semicolons: bool = False  # Spreadsheets use them where the comma is the decimal mark.
    edition: int = editions.CURRENT


_UNKNOWN = Notation()


def is_number(value: object) -> bool:
    """Whether it is written as a number, with a decimal point or a decimal comma."""
    return bool(_NUMBER.fullmatch(str(value).strip()))


def is_any_number(value: object) -> bool:
    """Like `is_number`, but the thousands may be grouped."""
    text = _plain(value)
    return is_number(text) or any(_grouped_by(separator).fullmatch(text) for separator in ".,")


def decimal_mark(cells: Iterable[Any]) -> str | None:
    """The decimal mark of these cells, if some can be read in only one way, and those agree."""
    marks = {_sure_decimal_mark(_plain(cell)) for cell in cells} - {None}
    return marks.pop() if len(marks) == 1 else None


def _sure_decimal_mark(text: str) -> str | None:
    for separator, other in (".,", ",."):
        if _grouped_by(separator).fullmatch(text):
            return other if other in text or text.count(separator) > 1 else None
    return next((mark for mark in ".," if mark in text), None) if is_number(text) else None


def read(cells: Sequence[tuple[str, Any]], notation: Notation = _UNKNOWN) -> list[float]:
    """A column's numbers, from its (place, cell) pairs. A comma is a decimal one, unless it may group thousands."""
    texts = [(where, _plain(cell)) for where, cell in cells]
    separator = _thousands_separator(texts, notation)
    grouped = _grouped_by(separator)
    values = []
    for where, text in texts:
        ungrouped = text.replace(separator, "") if grouped.fullmatch(text) else text
        value = float(ungrouped.replace(",", ".")) if is_number(ungrouped) else math.nan
        require(abs(value) < _LARGEST_NUMBER, f"{where}: {text[:40]!r} is not a number")
        values.append(value)
    return values


def _plain(cell: Any) -> str:
    return _IGNORED.sub("", str(cell)).replace("\u2212", "-")


def _grouped_by(separator: str) -> re.Pattern[str]:
    """Matches a number such as 1,200,000 or 1,200.5."""
    decimals = r"(,\d*)?" if separator == "." else r"(\.\d*)?"
    return re.compile(rf"[-+]?[1-9]\d{{0,2}}({re.escape(separator)}\d{{3}})+{decimals}")


def _thousands_separator(texts: Sequence[tuple[str, str]], notation: Notation) -> str:
    """A point if the column has decimal commas, and otherwise a comma."""
    own_marks = {_sure_decimal_mark(text) for _, text in texts}
    if own_marks & {".", ","}:
        return "." if "," in own_marks else ","
    doubtful = [(where, text) for where, text in texts if "," in text or "." in text]
    if not doubtful:
        return ","
    where, text = doubtful[0]
    if "," in text:
        advice = f"the comma in {text} could be a decimal one or group thousands; write it without"
        if not notation.decimal_mark and is_number(text):
            raise UserError(f"{where}: {advice}")
        if notation.decimal_mark == ",":
            return "."
        if notation.decimal_mark:
            _warn_of_thousands(where, text)
        return ","
    if notation.decimal_mark == ",":
        if editions.keeps_fault(notation.edition, "read 125.000 as 125 beside decimal commas"):
            return ","
        _warn_of_thousands(where, text)
        return "."
    if notation.has_semicolons and not notation.decimal_mark and is_number(text):
        console.say_once(
            f"warning: {where}: reading {text} as {float(text):g}. If its point groups thousands, remove it"
        )
    return ","


def _warn_of_thousands(where: str, text: str) -> None:
    console.say_once(f"warning: {where}: reading {text} as thousands, going by the decimal marks of other columns")
