"""Reads a table for its texts alone, as a source of documents or as a command's input."""

import functools

from bertgpt.data.tables import columns, reading
from bertgpt.data.tables.columns import Wanted
from bertgpt.utils import storage


def is_delimited(name: str) -> bool:
    return reading.suffix_of(name) in reading.DELIMITED_SUFFIXES


def read(name: str, column: str | None, encoding: str | None) -> list[str]:
    """The text of every row, blank ones included."""
    table = Wanted([name], column, encoding=encoding).open()
    chosen = table.texts(but=(), counts=(1,))
    return [columns.as_text(cell, where) for where, (cell,) in table.rows({"text": chosen}, may_be_blank=chosen)]


@functools.lru_cache(1)
def documents(file: storage.File, column: str | None, encoding: str | None) -> list[str]:
    """A source's first documents are looked at several times, and each would parse the whole table again."""
    return read(str(file.path), column, encoding)
