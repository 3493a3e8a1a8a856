"""Finds a spreadsheet's rows of totals. A text may well be "mean" or "Colgate Total", so the figures must add up."""

import contextlib
import math
import re
from collections.abc import Iterator, Sequence

from bertgpt.data.tables import numbers
from bertgpt.utils import console
from bertgpt.utils.errors import UserError

_TOTAL = re.compile(r"(grand |sub-?)?totals?|summe|gesamt\w*|ergebnis|合計|合计|итого", re.IGNORECASE)
_SUM = re.compile(rf"{_TOTAL.pattern}|sums?|count|total \w+|.+ total", re.IGNORECASE)
_MEAN = re.compile(r"average|avg|mean|mittelwert", re.IGNORECASE)
_ROUNDING = 0.02  # A sheet shows its figures rounded. As a share of the figure.

Rows = Sequence[tuple[int, list[str]]]  # Each with its line.


def find(rows: Rows, name: str) -> list[int]:
    """The lines of the rows of totals. A row that is called a total and does not add up is kept, with a warning."""
    titles = {line: _title(cells) for line, cells in rows}
    candidates = {line: title for line, title in titles.items() if _SUM.fullmatch(title) or _MEAN.fullmatch(title)}
    if not candidates:
        return []
    found: set[int] = set()
    for column in range(max(len(cells) for line, cells in rows if line in candidates)):
        with contextlib.suppress(UserError):
            found |= set(_that_add_up(rows, column, candidates, found))
    for line, title in candidates.items():
        if line not in found and _TOTAL.fullmatch(title):
            console.warn(f"{name}, line {line}: {title!r} is kept as an example, since its figures are no totals")
            break
    return sorted(found)


def _title(cells: list[str]) -> str:
    return next(filter(None, map(str.strip, cells)), "").removesuffix(":")


def _that_add_up(rows: Rows, column: int, candidates: dict[int, str], known: set[int]) -> Iterator[int]:
    """The candidates whose figure in this column sums up the rows above: all of them, or those since a subtotal."""
    cells = {line: row[column] for line, row in rows if column < len(row) and row[column].strip()}
    figures = {line: cell for line, cell in cells.items() if numbers.is_any_number(cell)}
    values = dict(zip(figures, numbers.read([("", cell) for cell in figures.values()]), strict=True))
    count = 0
    total = 0.0
    count_at_subtotal = 0
    total_at_subtotal = 0.0
    for line in cells:
        spans = [(count, total), (count - count_at_subtotal, total - total_at_subtotal)]
        is_candidate = line in candidates and line in values
        if line in known or (is_candidate and any(_sums_up(candidates[line], values[line], *span) for span in spans)):
            yield line
            count_at_subtotal = count
            total_at_subtotal = total
        else:
            count += 1
            total += values.get(line, 0)


def _sums_up(title: str, figure: float, count: int, total: float) -> bool:
    if count < 2:
        return False
    if _MEAN.fullmatch(title):
        return math.isclose(figure, total / count, rel_tol=_ROUNDING)
    return figure == count or (figure != 0 and math.isclose(figure, total, rel_tol=_ROUNDING))
