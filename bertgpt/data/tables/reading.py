"""Reads labelled files, whatever their format, into named columns. They are held in memory."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bertgpt.data import readers, tfds
from bertgpt.data.tables import conll, delimited
from bertgpt.utils import console, storage
from bertgpt.utils.errors import UserError, require

DEEPEST = 4  # Levels of nested objects that become columns.
_SHEETS, _JSON = (".csv", ".tsv", ".tab"), (".json", ".jsonl", ".ndjson")

Records = Iterable[tuple[str, Any]]


@dataclass(frozen=True)
class Table:
    name: str
    columns: dict[str, list[Any]]
    places: list[str]
    """Where each row is, for messages."""
    named: bool = True
    """False if the columns have only their numbers, from 1."""
    loose: bool = False
    """True for a file of plain lines, which go beside another file's rows."""


@dataclass(frozen=True)
class Reading:
    encoding: str | None = None
    tfds_dir: str | None = None
    known: Collection[str] = ()  # Names by which a header is recognised.
    by_word: bool = False  # Whether text files are CoNLL.


def has_columns(name: str) -> bool:
    """By its name alone."""
    return name.startswith(tfds.PREFIX) or _suffix(Path(name)) in (*_SHEETS, *_JSON, ".parquet")


def read(names: Sequence[str], reading: Reading) -> Table:
    """Tables are joined end to end. Files of plain lines become further columns."""
    tables = [_read_one(name, reading, alone=len(names) == 1) for name in names]
    if len(names) == 1 and (partner := _partner(names[0], tables[0])):
        console.say(f"Reading {partner} beside {names[0]}, line by line.")
        tables.append(_read_one(str(partner), reading, alone=False))
    first, *rest = [table for table in tables if not table.loose] or tables[:1]
    for table in rest:
        require(table.columns.keys() == first.columns.keys(), f"{table.name} has other columns than {first.name}")
    columns = {name: [cell for table in (first, *rest) for cell in table.columns[name]] for name in first.columns}
    places = [place for table in (first, *rest) for place in table.places]
    for table in tables:
        if table.loose and table is not first:
            counts = f"{table.name} has {len(table.places):,} lines and {first.name} has {len(places):,}"
            require(len(table.places) == len(places), f"{counts}: they must match line by line")
            ((name, cells),) = table.columns.items()
            columns[str(len(columns) + 1) if name in columns else name] = cells
    return Table(", ".join(table.name for table in tables), columns, places, first.named)


def _suffix(path: Path) -> str:
    return Path(re.sub(r"\.(gz|zst)$", "", path.name.lower())).suffix


def _partner(name: str, table: Table) -> Path | None:
    """PIQA's labels beside its questions, or the one other language of `train.en`."""
    if name.startswith(tfds.PREFIX):
        return None
    path = storage.to_path(name)
    if storage.exists(labels := path.with_name(f"{path.stem}-labels.lst")) and "label" not in table.columns:
        return labels
    if not table.loose or not re.fullmatch(r"\.[a-z]{2}", path.suffix):
        return None
    others = [
        other for other in storage.names(path.parent) if re.fullmatch(re.escape(path.stem) + r"\.[a-z]{2}", other)
    ]
    return path.with_name(min(set(others) - {path.name})) if len(others) == 2 else None


def _read_one(name: str, reading: Reading, alone: bool) -> Table:
    if name.startswith(tfds.PREFIX):
        found = (example for shard in tfds.shards(name, reading.tfds_dir) for example in tfds.examples(shard))
        return _from_records(name, ((f"{name}, record {number}", row) for number, row in enumerate(found, 1)))
    path, suffix = storage.to_path(name), _suffix(Path(name))
    require(storage.exists(path), f"{name}: no such file")
    require(suffix not in (".xml", ".xlsx", ".xls", ".ods"), f"{name}: save it as CSV, TSV, JSONL or Parquet")
    with readers.reading(name), readers.open_bytes(path) as stream:
        if readers.is_parquet(path, stream):
            return _from_records(name, _parquet(stream, name))
        lines = [line for _, line in readers.bounded(readers.lines(stream, name, reading.encoding), name)]
    while lines and not lines[-1].strip():
        lines.pop()
    require(lines, f"{name} is empty")
    opening = "".join(lines[:20]).lstrip()
    if suffix in _JSON or (suffix not in _SHEETS and re.match(r'(\[\s*)?\{\s*"[^"]*"\s*:', opening)):
        return _from_records(name, _json("".join(lines), name))
    by_sentence = 2 * sum(" " in line.strip().rpartition("\t")[2] for line in lines if "\t" in line) > len(lines)
    if reading.by_word and suffix != ".csv" and not by_sentence:
        return _from_cells(name, *conll.read(lines, name, set(map(delimited.plain_name, reading.known))))

    any_delimiter = suffix in _SHEETS or (alone and suffix in ("", ".txt", ".dat"))
    split = delimited.split(lines, delimited.DELIMITERS if any_delimiter else "\t")
    if suffix in _SHEETS or (split.width > 1 and split.share >= 0.75):
        return _from_cells(name, *delimited.table(split, name, reading.known))
    column = "label" if "label" in path.name.lower() else suffix[1:] if len(suffix) == 3 else "1"
    places = [f"{name}, line {number}" for number in range(1, len(lines) + 1)]
    return Table(name, {column: [line.rstrip("\n") for line in lines]}, places, named=False, loose=True)


def _from_cells(name: str, header: list[str] | None, rows: Sequence[tuple[int, list[Any]]]) -> Table:
    require(rows, f"{name} has no rows")
    columns: dict[str, list[Any]] = {}
    for number, cells in enumerate(zip(*(cells for _, cells in rows), strict=True), 1):
        title = header[number - 1].strip() if header else ""
        columns[title if title and title not in columns else f"{title} {number}".strip()] = list(cells)
    return Table(name, columns, [f"{name}, line {line}" for line, _ in rows], named=header is not None)


def _from_records(name: str, records: Records) -> Table:
    places, rows = [], []
    for where, record in records:
        require(isinstance(record, dict), f"{where}: not a JSON object")
        places.append(where)
        rows.append(dict(_flatten(record)))
    require(rows, f"{name} has no rows")
    names = dict.fromkeys(key for row in rows for key in row)
    require(len(names) <= 1000, f"{name} has {len(names):,} different fields, so it is not a table")
    return Table(name, {key: [row.get(key) for row in rows] for key in names}, places)


def _flatten(record: dict[str, Any], prefix: str = "", depth: int = 1) -> Iterator[tuple[str, Any]]:
    """`{"a": {"b": 1}}` gives the column `a.b`. So does a list of objects, with a list in each cell."""
    for key, value in record.items():
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            value = {inner: [item.get(inner) for item in value] for inner in value[0]}
        if isinstance(value, dict) and depth < DEEPEST:
            yield from _flatten(value, f"{prefix}{key}.", depth + 1)
        else:
            yield prefix + key, value


def _json(text: str, name: str) -> Records:
    """One object a line, an array of objects, or SQuAD's layout."""
    decode, line, at = json.JSONDecoder(strict=False).raw_decode, 1, 0
    while start := re.compile(r"\S").search(text, at):
        line += text.count("\n", at, start.start())
        try:
            value, at = decode(text, start.start())
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "too large or too deeply nested")
            whole = "\n" in text[start.start() : getattr(error, "pos", 0)].strip()  # Else the fault is this record's.
            raise UserError(
                f"{name}, line {getattr(error, 'lineno', line) if whole else line}: not JSON ({reason})"
            ) from None
        if isinstance(value, dict) and isinstance(value.get("data"), list) and value.keys() <= {"data", "version"}:
            value = _unnest(value["data"], name)
        if isinstance(value, list):
            yield from ((f"{name}, record {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"{name}, line {line}", value
        line += text.count("\n", start.start(), at)


def _unnest(data: list[Any], name: str) -> list[Any]:
    if not (data and isinstance(data[0], dict) and "paragraphs" in data[0]):
        return data
    try:
        return [
            {"context": paragraph["context"], **asked, **({"answers": []} if asked.get("is_impossible") else {})}
            for article in data
            for paragraph in article["paragraphs"]
            for asked in paragraph["qas"]
        ]
    except (KeyError, TypeError, AttributeError):
        raise UserError(f"{name} is not in SQuAD's layout: data, paragraphs, and in each context and qas") from None


def _parquet(stream: Any, name: str) -> Records:
    """Classes get the names that Hugging Face's `datasets` keeps in the metadata."""
    with readers.parquet(stream, name) as file:
        size = sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups))
        too_large = f"{name} is too large: the limit is {readers.LARGEST:,} bytes"
        require(max(size, 32 * file.metadata.num_rows) <= readers.LARGEST, too_large)
        rows, size, notes = [], 0, (file.schema_arrow.metadata or {}).get(b"huggingface", b"{}")
        for batch in file.iter_batches(64):  # The file's own count has a repeated value only once.
            require((size := size + batch.nbytes) <= readers.LARGEST, too_large)
            rows += batch.to_pylist()
    try:
        features = json.loads(notes)["info"]["features"]
        classes = {
            key: dict(enumerate(names)) for key, f in features.items() if (names := f.get("feature", f).get("names"))
        }
    except (ValueError, KeyError, TypeError, AttributeError):
        classes = {}
    for number, row in enumerate(rows, 1):
        for key in classes.keys() & row.keys():
            row[key] = (
                list(map(classes[key].get, row[key])) if isinstance(row[key], list) else classes[key].get(row[key])
            )
        yield f"{name}, row {number}", row
