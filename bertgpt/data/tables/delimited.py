"""Splits CSV and TSV text into cells, and finds its header."""

import collections
import csv
import itertools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from bertgpt.data import readers
from bertgpt.utils import console
from bertgpt.utils.errors import UserError, require

DELIMITERS = "\t;,"  # The first wins a tie: decimal commas make a semicolon's file look regular under both.
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_HEADER_WITHIN = 12  # Rows.


class Record(NamedTuple):
    line: int
    cells: list[str]


class Split(NamedTuple):
    records: list[Record]
    delimiter: str
    width: int
    """The commonest number of cells."""
    share: float
    """Of the records that have that many."""
    fault: str = ""


def plain_name(name: str) -> str:
    """Without letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.lower())


def is_number(value: object) -> bool:
    return bool(_NUMBER.fullmatch(str(value).strip()))


def split(lines: Sequence[str], delimiters: str) -> Split:
    """By the delimiter that makes the most regular table. With none that does, each record is one cell."""
    if lines and (declared := re.fullmatch(r'"?sep=(.)"?\s*', lines[0])):  # Excel's hint.
        lines, delimiters = ["", *lines[1:]], declared[1]
    splits = [_split_at(lines, delimiter) for delimiter in delimiters]
    return max(splits, key=lambda found: (found.width > 1, found.share))


def _split_at(lines: Sequence[str], delimiter: str) -> Split:
    bare = _measure([Record(n, line.rstrip("\n").split(delimiter)) for n, line in enumerate(lines, 1)], delimiter)
    marked = [cell for record in bare.records for cell in record.cells if '"' in cell]
    if not marked:
        return bare
    # A writer that quotes would have quoted every cell with a quote in it. GLUE's files have them as plain characters.
    body = list(itertools.dropwhile(lambda record: len(record.cells) < bare.width, bare.records))
    regular = bare.width > 1 and all(len(record.cells) == bare.width for record in body)
    if regular and delimiter == "\t" and not all(map(_QUOTED.fullmatch, marked)):
        return bare

    csv.field_size_limit(readers.LONGEST_RECORD)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t", strict=True)
    records, spans, start = [], [], 1
    try:
        for cells in reader:
            records.append(Record(start, cells))
            spans += [range(start, reader.line_num + 1)] * (reader.line_num > start)
            start = reader.line_num + 1
    except csv.Error:
        fault = f"line {start}: a quote is not closed where its cell ends; inside quotes, write a quote twice"
        return bare if regular or (delimiter == "\t" and bare.share > 0.9) else bare._replace(fault=fault)
    whole = _like_rows(bare) if spans else set()
    return bare if any(len(whole.intersection(span)) > 1 for span in spans) else _measure(records, delimiter)


def _like_rows(bare: Split) -> set[int]:
    """The lines that have a label where others have one. Quotes around two such lines are stray ones."""
    full = [record for record in bare.records if len(record.cells) == bare.width > 1]
    seen = collections.Counter(place for record in full for place in enumerate(record.cells))

    def is_label(column: int, cell: str) -> bool:
        return cell.isalnum() and (is_number(cell) or seen[column, cell] > 1)

    columns = [n for n in range(bare.width) if 2 * sum(is_label(n, r.cells[n]) for r in full) > len(bare.records)]
    return {record.line for record in full if columns and all(is_label(n, record.cells[n]) for n in columns)}


def _measure(records: list[Record], delimiter: str) -> Split:
    records = [record for record in records if any(map(str.strip, record.cells))]
    widths = collections.Counter(len(record.cells) for record in records)
    width = max(widths, key=lambda width: (widths[width], width), default=0)
    return Split(records, delimiter, width, widths[width] / max(1, len(records)))


def table(found: Split, name: str, known: Collection[str]) -> tuple[list[str] | None, list[Record]]:
    """The header, if there is one, and the records below it, all of one width. `known` are likely column names."""
    require(not found.fault, f"{name}, {found.fault}")
    records, wanted = found.records, set(map(plain_name, known))
    start = next((n for n in range(min(_HEADER_WITHIN, len(records))) if _names_a_column(records, n, wanted)), None)
    header = None
    if start is None and records and len(records[0].cells) == 1 and plain_name(records[0].cells[0]) in wanted:
        return records[0].cells, [Record(line, [found.delimiter.join(cells)]) for line, cells in records[1:]]
    if start is None:
        filled = (n for n, record in enumerate(records) if sum(map(bool, record.cells)) >= min(2, found.width))
        start = next(filled, 0)
        header = records[start].cells if found.width > 1 and _stands_out(records[start:]) else None
        if header:
            console.say(f"{name}: taking line {records[start].line} for the header.")
    else:
        header = records[start].cells
    if start:
        console.say(f"{name}: skipped {start} title row(s) above line {records[start].line}.")
    width, body = len(header or ()) or found.width, [record for record in records[start:] if record.cells != header]
    if spanning := [line for line, cells in body if any("\n" in cell for cell in cells)]:
        console.say(f"{name}: {len(spanning):,} row(s) go on over several lines, in quotes (from line {spanning[0]}).")
    for line, cells in body:
        if any(map(str.strip, cells[width:])):
            raise UserError(
                f"{name}, line {line}: {len(cells)} cells, where the table has {width} columns; "
                "put quotes around a text that holds the delimiter"
            )
    return header, [Record(line, (cells + [""] * width)[:width]) for line, cells in body]


def _elsewhere(records: list[Record], row: int, column: int) -> list[str]:
    """A column's cells in the other records."""
    cells = (record.cells for record in records[:2000] if record.cells != records[row].cells)
    return [others[column].strip() for others in cells if column < len(others) and others[column].strip()]


def _names_a_column(records: list[Record], row: int, wanted: set[str]) -> bool:
    """A class may be called "question" or "review" too, but then the word comes again, or stands beside a text."""
    cells = records[row].cells
    following = max((len(record.cells) for record in records[row + 1 : row + 3]), default=0)
    if sum(map(bool, cells)) < min(2, following) or any(len(cell.split()) > 6 for cell in cells):
        return False
    named = [
        n for n, cell in enumerate(cells) if plain_name(cell) in wanted and cell not in _elsewhere(records, row, n)
    ]
    return len(named) > 1 or (bool(named) and not any(is_number(cell) or len(cell.split()) > 2 for cell in cells))


def _stands_out(records: list[Record]) -> bool:
    """Whether the first record is unlike the rest, as a header of unusual names is."""
    if len(records) < 3 or any(is_number(cell) or len(cell.split()) > 4 for cell in records[0].cells):
        return False
    for column, cell in enumerate(records[0].cells):
        below = _elsewhere(records, 0, column)
        if cell.strip() in below:
            return False
    columns = [below for column in range(len(records[0].cells)) if (below := _elsewhere(records, 0, column))]
    one_word_each = all(len(cell.split()) <= 1 for cell in records[0].cells)
    return any(
        all(map(is_number, below))
        or 4 * len(set(below)) <= len(below)
        or (one_word_each and all(" " in cell for cell in below[:20]))
        for below in columns
    )
