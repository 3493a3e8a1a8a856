"""Reads a table for its texts alone, as a source of documents or as a command's input."""

import functools
import itertools
import re

from bertgpt.data import readers
from bertgpt.data.tables import columns, reading
from bertgpt.data.tables.columns import Wanted
from bertgpt.data.tables.delimited import plain_name
from bertgpt.utils import console, storage
from bertgpt.utils.errors import UserError

_DIVIDES_CELLS = re.compile(r'''[,;]\S|\t|^"''')  # In a sentence, a space follows a comma.


def is_delimited(name: str) -> bool:
    return reading.suffix_of(name) in reading.DELIMITED_SUFFIXES


def read(name: str, column: str | None, encoding: str | None) -> list[str]:
    """The text of every row, blank ones included."""
    if not column and is_delimited(name) and (sentences := _bare_sentences(name, encoding)):
        console.say(f"{name}: {len(sentences):,} lines, no header. If the first is one, name it with --text.")
        return sentences
    table = Wanted([name], column, encoding=encoding).open()
    chosen = table.texts(but=(), counts=(1,))
    if not (column or table.table.named):  # The longest column may as well be a URL.
        table.one(list(dict.fromkeys([*chosen, *table.varied_texts()])), "text")
    return [columns.as_text(cell, where) for where, (cell,) in table.rows({"text": chosen}, may_be_blank=chosen)]


def _bare_sentences(name: str, encoding: str | None) -> list[str]:
    """The lines of a file that has no header and no cells, whatever its name. Otherwise none."""
    path = storage.to_path(name)
    if not storage.exists(path):
        return []
    lines = []
    with readers.reading(name), readers.open_bytes(path) as stream:
        numbered = readers.bounded(readers.lines(stream, name, encoding), name)
        for _, line in itertools.islice(numbered, reading.MOST_LINES + 1):
            if _DIVIDES_CELLS.search(line):
                return []
            lines.append(line.rstrip("\n"))
    sentences = list(filter(str.strip, lines))
    has_header = any(plain_name(cell) in columns.TEXTS for line in sentences[:1] for cell in re.split("[,;]", line))
    return [] if has_header or len(lines) > reading.MOST_LINES else sentences


@functools.lru_cache(1)
def documents(file: storage.File, column: str | None, encoding: str | None) -> list[str]:
    """A source's first documents are looked at several times, and each would parse the whole table again."""
    try:
        return read(str(file.path), column, encoding)
    except UserError as error:
        raise UserError(f"{error}. To leave this table out, name the other files, as in 'FOLDER/*.txt'") from None
