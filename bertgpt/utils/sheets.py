"""Writes rows as CSV or TSV for a spreadsheet to open."""

import csv
import io
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

_FORMULA = re.compile(r"\s*[-+=@]|[\t\r]")
_NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?")


def delimited(rows: Sequence[Mapping[str, Any]], delimiter: str = ",") -> bytes:
    """Returns a table with a header, and a column for each key that any row has."""
    columns: dict[str, None] = {}
    for row in rows:
        columns |= dict.fromkeys(row)

    content = io.StringIO()
    writer = csv.writer(content, delimiter=delimiter)
    writer.writerow([_cell(column) for column in columns])
    for row in rows:
        writer.writerow([_cell(row.get(column)) for column in columns])
    return content.getvalue().encode(errors="replace")


def _cell(value: Any) -> Any:
    """A list or a dict becomes JSON. Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and _FORMULA.match(value) and not _NEGATIVE_NUMBER.fullmatch(value):
        return "'" + value
    return value
