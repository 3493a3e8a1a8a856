"""Reads labelled files, whatever their format, into named columns. They are held in memory."""

import dataclasses
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bertgpt.data import hub, readers, tfds
from bertgpt.data.tables import conll, delimited, numbers, structured
from bertgpt.utils import console, editions, storage
from bertgpt.utils.errors import require

DEEPEST = 4  # Levels of nested objects that become columns.
MOST_LINES = 5_000_000
MOST_CELLS = 50_000_000
_MOST_FIELDS = 1000
_MOST_COLUMNS = 100_000
_CELLS_FOR_NOTATION = 20_000  # Those that are looked at to learn how a file writes its numbers.
_REGULAR_ENOUGH = 0.75  # The share of lines of one width that makes a table of a file whose name does not say.
DATA_SET_PREFIXES = (hub.PREFIX, tfds.PREFIX)  # Names that are not paths.
DELIMITED_SUFFIXES = (".csv", ".tsv", ".tab")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_OPENING = re.compile(r'(\[\s*)?\{\s*"[^"]*"\s*:')
_LANGUAGE_SUFFIX = r"\.[a-z]{2}"


@dataclass(frozen=True)
class Table:
    """The cells of one or more labelled files, by column."""

    name: str
    columns: dict[str, list[Any]]
    places: list[str]
    """Where each row is, for messages."""
    named: bool = True
    """False if the columns have only their numbers, from 1."""
    loose: bool = False
    """True for a file of plain lines, which go beside another file's rows."""
    notation: numbers.Notation = numbers.Notation()


@dataclass(frozen=True)
class Reading:
    """The options for reading labelled files."""

    encoding: str | None = None
    tfds_dir: str | None = None
    known: Collection[str] = ()  # Names by which a header is recognised.
    by_word: bool = False  # Whether text files are CoNLL.
    edition: int = editions.CURRENT


def has_columns(name: str) -> bool:
    """Whether the name alone shows that the source is a table."""
    return name.startswith(DATA_SET_PREFIXES) or suffix_of(name) in (*DELIMITED_SUFFIXES, *_JSON_SUFFIXES, ".parquet")


def read(names: Sequence[str], reading: Reading) -> Table:
    """Reads the files as one table. Tables are joined end to end, and files of plain lines become further columns."""
    alone = len(names) == 1
    tables = [_read_one(name, reading, alone) for name in names]
    partner = _partner(names[0], tables[0]) if alone else None
    if partner:
        console.say(f"Reading {partner} beside {names[0]}, line by line.")
        tables.append(_read_one(str(partner), reading, alone=False))
    return _join(tables, reading)


def _join(tables: list[Table], reading: Reading) -> Table:
    stacked = [table for table in tables if not table.loose] or [tables[0]]
    first = stacked[0]
    columns: dict[str, list[Any]] = {name: [] for name in first.columns}
    places: list[str] = []
    for table in stacked:
        require(table.columns.keys() == first.columns.keys(), f"{table.name} has other columns than {first.name}")
        places += table.places
        for name, cells in table.columns.items():
            columns[name] += cells

    for table in tables:
        if table.loose and table is not first:
            counts = f"{table.name} has {len(table.places):,} lines and {first.name} has {len(places):,}"
            require(len(table.places) == len(places), f"{counts}: they must match line by line")
            ((name, cells),) = table.columns.items()
            if name in columns:
                name = str(len(columns) + 1)
            columns[name] = cells
    notations = {table.notation for table in stacked}
    notation = first.notation if len(notations) == 1 else numbers.Notation(has_semicolons=first.notation.has_semicolons)
    notation = notation._replace(edition=reading.edition)
    return Table(", ".join(table.name for table in tables), columns, places, first.named, notation=notation)


def suffix_of(name: str) -> str:
    """The file's suffix in lower case, ignoring that of its compression."""
    uncompressed = re.sub(r"\.(gz|zst)$", "", Path(name).name.lower())
    return Path(uncompressed).suffix


def _partner(name: str, table: Table) -> Path | None:
    """The file that goes with this one: PIQA's labels beside its questions, or the one other language of `train.en`."""
    if name.startswith(DATA_SET_PREFIXES):
        return None
    path = storage.to_path(name)
    labels = path.with_name(f"{path.stem}-labels.lst")
    if storage.exists(labels) and "label" not in table.columns:
        return labels
    if not table.loose or not re.fullmatch(_LANGUAGE_SUFFIX, path.suffix):
        return None
    same_stem = re.compile(re.escape(path.stem) + _LANGUAGE_SUFFIX)
    languages = set(filter(same_stem.fullmatch, storage.names(path.parent)))
    if len(languages) != 2:
        return None
    return path.with_name(min(languages - {path.name}))


def _read_one(name: str, reading: Reading, alone: bool) -> Table:
    """Reads one file or data set. `alone` says that the user named no other."""
    if name.startswith(hub.PREFIX):
        return _from_hub(name, reading)
    if name.startswith(tfds.PREFIX):
        return _from_records(name, _tfds_records(name, reading.tfds_dir))
    path = storage.to_path(name)
    require(storage.exists(path), f"{name}: no such file")
    require(suffix_of(name) not in (".xml", ".xlsx", ".xls", ".ods"), f"{name}: save it as CSV, TSV, JSONL or Parquet")
    with readers.reading(name), readers.open_bytes(path) as stream:
        if readers.is_parquet(path, stream):
            return _from_records(name, structured.parquet_records(stream, name))
        numbered = readers.bounded(readers.lines(stream, name, reading.encoding), name)
        most_lines = MOST_LINES if reading.edition > editions.FIRST else readers.LARGEST
        lines = [line for _, line in itertools.islice(numbered, most_lines + 1)]
    require(
        len(lines) <= most_lines, f"{name} is too large: it is held in memory, so the limit is {MOST_LINES:,} lines"
    )
    while lines and not lines[-1].strip():
        lines.pop()
    require(lines, f"{name} is empty")
    return _from_text(name, lines, reading, alone)


def _from_hub(name: str, reading: Reading) -> Table:
    files = hub.files(name)
    too_large = f"{name} is too large: it is held in memory, so the limit is {readers.LARGEST:,} bytes"
    require(sum(file.size for file in files) <= readers.LARGEST, too_large)
    tables = [_read_one(str(file.download()), reading, alone=True) for file in files]
    shards = [dataclasses.replace(table, loose=False) for table in tables]  # Even plain lines go end to end.
    return dataclasses.replace(_join(shards, reading), name=name)


def _tfds_records(name: str, tfds_dir: str | None) -> structured.Records:
    examples = itertools.chain.from_iterable(map(tfds.examples, tfds.shards(name, tfds_dir)))
    for number, example in enumerate(examples, 1):
        yield f"{name}, record {number}", example


def _from_text(name: str, lines: list[str], reading: Reading, alone: bool) -> Table:
    """Reads the lines as JSON, CoNLL, CSV or TSV, or else as one column."""
    suffix = suffix_of(name)
    is_named_delimited = suffix in DELIMITED_SUFFIXES
    opening = "".join(lines[:20]).lstrip()
    if suffix in _JSON_SUFFIXES or (not is_named_delimited and _JSON_OPENING.match(opening)):
        return _from_records(name, structured.json_records("".join(lines), name))
    if reading.by_word and suffix != ".csv" and not _has_a_sentence_per_line(lines):
        header, sentences = conll.read(lines, name, set(map(delimited.plain_name, reading.known)), reading.edition)
        return _from_cells(name, header, sentences)

    may_be_csv = is_named_delimited or (alone and suffix in ("", ".txt", ".dat"))
    delimiters = delimited.DELIMITERS if may_be_csv else "\t"
    if sum(map(len, lines)) > MOST_CELLS:
        cells = max(sum(line.count(delimiter) for line in lines) for delimiter in delimiters)
        require(cells <= MOST_CELLS, f"{name} is too large: it is held in memory, so the limit is {MOST_CELLS:,} cells")
    split = delimited.split(lines, delimiters)
    require(split.width <= _MOST_COLUMNS, f"{name} has {split.width:,} columns, and the limit is {_MOST_COLUMNS:,}")
    if is_named_delimited or (split.width > 1 and split.share >= _REGULAR_ENOUGH):
        header, rows = delimited.table(split, name, reading.known, reading.edition)
        table = _from_cells(name, header, rows)
        return dataclasses.replace(
            table, notation=numbers.Notation(_decimal_mark(table, split.delimiter), split.delimiter == ";")
        )
    return _from_plain_lines(name, lines)


def _decimal_mark(table: Table, delimiter: str) -> str | None:
    """Only columns of numbers count, since a date such as 1.2 or a list such as 3,4 may stand among texts."""
    rows = max(1, _CELLS_FOR_NOTATION // len(table.columns))
    samples = [[cell for cell in cells[:rows] if cell.strip()] for cells in table.columns.values()]
    numeric = [cells for cells in samples if 2 * sum(map(numbers.is_any_number, cells)) > len(cells)]
    mark = numbers.decimal_mark(itertools.chain.from_iterable(numeric))
    goes_against_delimiter = (delimiter, mark) in ((",", ","), (";", "."))
    return None if goes_against_delimiter else mark


def _has_a_sentence_per_line(lines: list[str]) -> bool:
    """Whether most lines end in a cell of several tags, where CoNLL would have one."""
    last_cells = [line.strip().split("\t")[-1] for line in lines if "\t" in line]
    return 2 * sum(" " in cell for cell in last_cells) > len(lines)


def _from_plain_lines(name: str, lines: list[str]) -> Table:
    suffix = suffix_of(name)
    if "label" in storage.to_path(name).name.lower():
        column = "label"
    elif len(suffix) == len(".en"):  # A language's code.
        column = suffix.removeprefix(".")
    else:
        column = "1"
    cells = [line.rstrip("\n") for line in lines]
    places = [f"{name}, line {number}" for number in range(1, len(lines) + 1)]
    return Table(name, {column: cells}, places, named=False, loose=True)


def _from_cells(name: str, header: list[str] | None, rows: Sequence[tuple[int, list[Any]]]) -> Table:
    """A table from rows of (line number, cells). A column whose title is blank or repeated gets its number added."""
    require(rows, f"{name} has no rows")
    cells_by_row = [cells for _, cells in rows]
    columns: dict[str, list[Any]] = {}
    for number, column in enumerate(zip(*cells_by_row, strict=True), 1):
        title = header[number - 1].strip() if header else ""
        if not title or title in columns:
            title = f"{title} {number}".strip()
        columns[title] = list(column)
    places = [f"{name}, line {line}" for line, _ in rows]
    return Table(name, columns, places, named=header is not None)


def _from_records(name: str, records: structured.Records) -> Table:
    """A table with a column for every field that any record has."""
    places = []
    rows = []
    for where, record in records:
        require(isinstance(record, dict), f"{where}: not a JSON object")
        places.append(where)
        rows.append(dict(_flatten(record)))
    require(rows, f"{name} has no rows")
    fields = dict.fromkeys(itertools.chain.from_iterable(rows))
    require(len(fields) <= _MOST_FIELDS, f"{name} has {len(fields):,} different fields, so it is not a table")
    return Table(name, _by_field(rows, fields), places)


def _by_field(records: list[dict[str, Any]], fields: Collection[str]) -> dict[str, list[Any]]:
    """Each field's value in every record, with None where a record lacks it."""
    return {field: [record.get(field) for record in records] for field in fields}


def _flatten(record: dict[str, Any], prefix: str = "", depth: int = 1) -> Iterator[tuple[str, Any]]:
    """`{"a": {"b": 1}}` gives the column `a.b`. So does a list of objects, with a list in each cell."""
    for key, value in record.items():
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            value = _by_field(value, fields=value[0])
        if isinstance(value, dict) and depth < DEEPEST:
            yield from _flatten(value, f"{prefix}{key}.", depth + 1)
        else:
            yield prefix + key, value
