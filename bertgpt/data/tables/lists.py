"""Reads a list that was saved in one cell of a CSV file, as JSON, pandas, NumPy, `datasets` or R writes it."""

import ast
import json
import re
from typing import Any

_BRACKETED = re.compile(r"\s*(?:\[(.*)\]|\{(.*)\}|(?:c|set)?\((.*)\))\s*", re.DOTALL)
_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d+\.?\d*|True|False""")
_BETWEEN_ITEMS = re.compile(r"[\s,]*")  # NumPy writes no commas.


def inside(text: str) -> str | None:
    """What stands between the brackets, if there are any."""
    bracketed = _BRACKETED.fullmatch(text)
    return "".join(bracketed.groups("")) if bracketed else None


def parse(text: str) -> list[Any] | None:
    """The items, or None unless it is a list of numbers and quoted strings."""
    items = inside(text)
    if items is None or not _BETWEEN_ITEMS.fullmatch(_ITEM.sub("", items)):
        return None
    try:
        return [_value(item) for item in _ITEM.findall(items)]
    except (ValueError, SyntaxError):
        return None


def _value(item: str) -> Any:
    is_json_escape = item.startswith('"') and re.search(r"\\(/|ud[89ab])", item)  # Python reads these in another way.
    return json.loads(item) if is_json_escape else ast.literal_eval(item)
