"""Splits CSV and TSV text into cells, and finds its header."""

import collections
import csv
import itertools
import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from bertgpt.data import readers
from bertgpt.data.tables import totals
from bertgpt.data.tables.numbers import is_number
from bertgpt.utils import console, editions
from bertgpt.utils.errors import UserError, require

DELIMITERS = "\t;,"  # The first wins a tie: decimal commas make a semicolon's file look regular under both.
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*')
_LINES_TO_CHOOSE_BY = 50_000
_HEADER_WITHIN = 12  # Rows.
_SAMPLE_ROWS = 2000  # That a possible header is compared with.
_NEARLY_REGULAR = 0.9  # The share of rows of one width at which a TSV file's unclosed quote is a plain character.


class Record(NamedTuple):
    """One row, and the number of the line on which it starts."""

    line: int
    cells: list[str]


class Split(NamedTuple):
    """A file's rows under one delimiter, without the blank ones."""

    records: list[Record]
    delimiter: str
    width: int
    """The commonest number of cells."""
    share: float
    """The share of the records that have that many."""
    fault: str = ""
    """What to report if this split is chosen."""


def plain_name(name: str) -> str:
    """A column's name without letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.lower())


def split(lines: Sequence[str], delimiters: str) -> Split:
    """Splits by the delimiter that makes the most regular table. With none that does, each record is one cell."""
    hint = _EXCEL_HINT.fullmatch(lines[0]) if lines else None
    if hint:
        delimiters = hint[1]
        lines = ["", *lines[1:]]  # A blank line in its place keeps the line numbers.
    if len(lines) > _LINES_TO_CHOOSE_BY and len(delimiters) > 1:
        delimiters = split(lines[:_LINES_TO_CHOOSE_BY], delimiters).delimiter
    candidates = [_split_at(lines, delimiter) for delimiter in delimiters]
    return max(candidates, key=lambda candidate: (candidate.width > 1, candidate.share))


def _split_at(lines: Sequence[str], delimiter: str) -> Split:
    """Splits by one delimiter. Quotes are read as CSV's, unless the file shows that they are plain characters."""
    records = [Record(number, line.rstrip("\n").split(delimiter)) for number, line in enumerate(lines, 1)]
    literal = _measure(records, delimiter)
    if not any('"' in line for line in lines):
        return literal
    cells = itertools.chain.from_iterable(record.cells for record in literal.records)
    cells_with_quotes = [cell for cell in cells if '"' in cell]
    is_tsv = delimiter == "\t"
    is_regular = _is_regular(literal)
    # A writer that quotes would have quoted every cell with a quote in it. GLUE's files have them as plain characters.
    if is_regular and is_tsv and not all(map(_QUOTED.fullmatch, cells_with_quotes)):
        return literal

    csv.field_size_limit(readers.LONGEST_RECORD)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=not is_tsv, strict=True)
    records = []
    multiline_spans = []
    start = 1
    try:
        for row in reader:
            records.append(Record(start, row))
            if reader.line_num > start:
                multiline_spans.append(range(start, reader.line_num + 1))
            start = reader.line_num + 1
    except csv.Error:
        if is_regular or (is_tsv and literal.share > _NEARLY_REGULAR):
            return literal
        fault = f"line {start}: a quote is not closed where its cell ends; inside quotes, write a quote twice"
        return literal._replace(fault=fault)
    if multiline_spans:
        whole_rows = _lines_with_labels(literal)
        has_stray_quotes = any(len(whole_rows.intersection(span)) > 1 for span in multiline_spans)
        if has_stray_quotes:
            return literal
    return _measure(records, delimiter)


def _is_regular(candidate: Split) -> bool:
    """Whether all the records below any title rows have the same number of cells, and more than one."""
    body = itertools.dropwhile(lambda record: len(record.cells) < candidate.width, candidate.records)
    return candidate.width > 1 and all(len(record.cells) == candidate.width for record in body)


def _lines_with_labels(literal: Split) -> set[int]:
    """The lines that have a label where most lines have one. Quotes around two such lines are stray ones."""
    if literal.width < 2:
        return set()
    full_rows = [record for record in literal.records if len(record.cells) == literal.width]
    labelled_lines_by_column = []
    for column in range(literal.width):
        counts = collections.Counter(record.cells[column] for record in full_rows)
        labels = {cell for cell, count in counts.items() if cell.isalnum() and (is_number(cell) or count > 1)}
        labelled_lines = {record.line for record in full_rows if record.cells[column] in labels}
        if 2 * len(labelled_lines) > len(literal.records):
            labelled_lines_by_column.append(labelled_lines)
    return set.intersection(*labelled_lines_by_column) if labelled_lines_by_column else set()


def _measure(records: list[Record], delimiter: str) -> Split:
    records = [record for record in records if any(map(str.strip, record.cells))]
    counts = collections.Counter(len(record.cells) for record in records)
    commonest = max(counts, key=lambda width: (counts[width], width), default=0)
    return Split(records, delimiter, width=commonest, share=counts[commonest] / max(1, len(records)))


def table(chosen: Split, name: str, known: Collection[str], edition: int) -> tuple[list[str] | None, list[Record]]:
    """The header, if there is one, and the records below it, all of one width. `known` are likely column names."""
    require(not chosen.fault, f"{name}, {chosen.fault}")
    records = chosen.records
    known_names = set(map(plain_name, known))
    start = _find_known_header(records, known_names)
    header = None
    if start is not None:
        header = records[start].cells
    elif records and len(records[0].cells) == 1 and plain_name(records[0].cells[0]) in known_names:
        # The table has one column, so a delimiter is part of its text.
        return records[0].cells, [Record(line, [chosen.delimiter.join(cells)]) for line, cells in records[1:]]
    else:
        start = _first_row_below_titles(chosen)
        if chosen.width > 1 and _stands_out(records[start:]):
            header = records[start].cells
            console.say(f"{name}: taking line {records[start].line} for the header.")
    if start:
        console.say(f"{name}: skipped {start} title row(s) above line {records[start].line}.")

    body = [record for record in records[start:] if record.cells != header]
    if header:
        body = _without_headers_and_totals(body, header, name, edition)
    multiline = [record.line for record in body if "\n" in "".join(record.cells)]
    if multiline:
        console.say(
            f"{name}: {len(multiline):,} row(s) go on over several lines, in quotes (from line {multiline[0]})."
        )
    width = len(header) if header else chosen.width
    return header, [_to_width(record, width, name) for record in body]


def _without_headers_and_totals(body: list[Record], header: list[str], name: str, edition: int) -> list[Record]:
    """Drops the rows that are no data: the header again, in any letter case, and a spreadsheet's totals."""
    plain_header = _filled(map(plain_name, header))
    first_title = header[0].strip().lower()
    kinds = {}
    for line, cells in body:
        if cells[0].strip().lower() == first_title and _filled(map(plain_name, cells)) == plain_header:
            kinds[line] = "the header again"
    kinds |= dict.fromkeys(
        totals.find([record for record in body if record.line not in kinds], name), "a row of totals"
    )
    if not kinds or editions.keeps_fault(edition, "took a repeated header or a row of totals for an example"):
        return body
    line, kind = next(iter(kinds.items()))
    console.warn(f"{name}: skipped {len(kinds):,} row(s) that are no data: line {line} is {kind}")
    return [record for record in body if record.line not in kinds]


def _filled(cells: Iterable[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]


def _to_width(record: Record, width: int, name: str) -> Record:
    """Pads a short record with blank cells, and drops a long one's extra cells, which must be blank."""
    line, cells = record
    if len(cells) == width:
        return record
    if any(map(str.strip, cells[width:])):
        raise UserError(
            f"{name}, line {line}: {len(cells)} cells, where the table has {width} columns; "
            "put quotes around a text that holds the delimiter"
        )
    padded = cells + [""] * width
    return Record(line, padded[:width])


def _find_known_header(records: list[Record], known_names: set[str]) -> int | None:
    for row in range(min(_HEADER_WITHIN, len(records))):
        if _is_known_header(records, row, known_names):
            return row
    return None


def _first_row_below_titles(chosen: Split) -> int:
    """A title row fills only one cell of a wider table."""
    for row, record in enumerate(chosen.records):
        if _filled_cells(record) >= min(2, chosen.width):
            return row
    return 0


def _filled_cells(record: Record) -> int:
    return sum(map(bool, record.cells))


def _most_words(cells: list[str]) -> int:
    return max((len(cell.split()) for cell in cells), default=0)


def _rest_of_column(records: list[Record], row: int, column: int) -> list[str]:
    """A column's filled cells, outside the given row and its repeats."""
    rest = []
    for _, cells in records[:_SAMPLE_ROWS]:
        if cells != records[row].cells and column < len(cells) and cells[column].strip():
            rest.append(cells[column].strip())
    return rest


def _is_known_header(records: list[Record], row: int, known_names: set[str]) -> bool:
    """Whether the row is a header with a usual name in it.

    A class may be called "question" or "review" too, but then the word comes again, or stands beside a text.
    """
    cells = records[row].cells
    width_below = max((len(record.cells) for record in records[row + 1 : row + 3]), default=0)
    is_title = _filled_cells(records[row]) < min(2, width_below)
    if is_title or _most_words(cells) > 6:
        return False
    names = 0
    for column, cell in enumerate(cells):
        if plain_name(cell) in known_names and cell not in _rest_of_column(records, row, column):
            names += 1
    looks_like_data = any(map(is_number, cells)) or _most_words(cells) > 2
    return names > 1 or (names == 1 and not looks_like_data)


def _stands_out(records: list[Record]) -> bool:
    """Whether the first record is unlike the rest, as a header of unusual names is."""
    if len(records) < 3:
        return False
    first = records[0].cells
    if any(map(is_number, first)) or _most_words(first) > 4:
        return False
    columns = [_rest_of_column(records, 0, column) for column in range(len(first))]
    if any(cell.strip() in below for cell, below in zip(first, columns, strict=True)):
        return False
    is_single_words = _most_words(first) <= 1
    for below in filter(None, columns):
        holds_numbers = all(map(is_number, below))
        holds_classes = 4 * len(set(below)) <= len(below)
        holds_phrases = all(" " in cell for cell in below[:20])
        if holds_numbers or holds_classes or (is_single_words and holds_phrases):
            return True
    return False
