"""Writes rows for a spreadsheet to open."""

import csv
import io
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

_FORMULA = re.compile(r"\s*[-+=@]|[\t\r]")


def delimited(rows: Sequence[Mapping[str, Any]], delimiter: str = ",") -> bytes:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it. A list or an object becomes JSON."""

    def cell(value: Any) -> Any:
        if isinstance(value, list | tuple | dict):
            return json.dumps(value, ensure_ascii=False)
        is_formula = isinstance(value, str) and _FORMULA.match(value) and not re.fullmatch(r"-\d+(\.\d+)?", value)
        return "'" + value if is_formula else value

    names = list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.writer(content := io.StringIO(), delimiter=delimiter)
    writer.writerow(map(cell, names))
    writer.writerows([cell(row.get(name)) for name in names] for row in rows)
    return content.getvalue().encode(errors="replace")
