"""Reads the documents in one text, JSONL or Parquet file."""

import contextlib
import gzip
import io
import itertools
import json
import re
import sys
import zlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bertgpt.data import decoding, token_files
from bertgpt.utils import console
from bertgpt.utils.errors import UserError, one_line, require

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

TEXT_FIELDS = ("text", "content", "body", "document", "article", "sentence")
IDS_FIELD = "input_ids"
SEPARATOR = "<|endoftext|>"
LONGEST_RECORD = decoding.LONGEST_LINE  # Characters in one JSONL line. A longer one is refused.
LONGEST_DOCUMENT = 2**22  # Characters of plain text. A longer document is cut at the next line end.
LARGEST = 2**29  # Characters in a file that is held in memory, once it is unpacked; bytes, for Parquet.
ROW_OVERHEAD = 32  # What a line or row counts towards `LARGEST` beside its text, since an empty one takes memory too.

_MASK_FIELD = "attention_mask"
_BUFFER_BYTES = 2**22
_PARQUET_BATCH_ROWS = 256
_LEADING_BLANK_LINES = 1000  # The most that are kept, so that a file of nothing else takes no memory.
_GZIP_MAGIC = b"\x1f\x8b"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_PARQUET_MAGIC = b"PAR1\x15"
_ZSTD_WINDOW_BITS = 31  # Large dumps use `zstd --long=31`.
_JSONL_NAME = re.compile(r"\.(jsonl?|ndjson)(\.gz|\.zst)?$")
_WIKI_TAG = re.compile(r"<doc id=.*>\s*$|</doc>\s*$")
_ENCODING_ADVICE = "give its encoding, as in --encoding={} (in a config, data.encoding)"
_parse_json = json.JSONDecoder(strict=False).decode

Lines = Iterable[tuple[int, str]]
Content = str | token_files.Row


def documents(
    path: Path, field: str | None = None, encoding: str | None = None, trim: bool = True
) -> Iterator[Content]:
    """Every record's text or ids, blank ones included; or every stretch of text between separators that has any.

    `trim` drops the blank lines around such a stretch.
    """
    name = str(path)
    with reading(path), open_bytes(path) as stream:
        if is_parquet(path, stream):
            yield from _parquet_documents(stream, name, field)
            return
        is_json, numbered = sniff(lines(stream, name, encoding), path.name)
        if is_json:
            yield from _json_documents(numbered, name, field)
            return
        if field:
            console.say_once(
                f"Files that are not JSONL, Parquet, CSV or TSV have no field {field!r}, and are read as plain text."
            )
        yield from filter(str.strip, _plain_documents(numbered, trim))


@contextlib.contextmanager
def reading(name: str | Path) -> Iterator[None]:
    """Reports a file that cannot be opened or unpacked as the user's error."""
    try:
        yield
    except (OSError, EOFError, zlib.error, zstd.ZstdError) as error:
        raise UserError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None
    except MemoryError:
        raise UserError(f"cannot read {name}: it unpacks to more than this machine's memory") from None


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """A buffered binary stream, decompressed if the file begins as gzip or Zstandard do. A truncated file raises."""
    # One opener for both formats would refuse good files: xopen and fsspec go by the name, although a browser leaves
    # `.gz` on a file that it has unpacked, and PyArrow cannot read Zstandard's long windows.
    with path.open("rb") as file:
        stream: Any = file if hasattr(file, "peek") else io.BufferedReader(file, _BUFFER_BYTES)
        head = stream.peek(len(_ZSTD_MAGIC))
        if head.startswith(_GZIP_MAGIC):
            stream = gzip.GzipFile(fileobj=stream)
        elif head.startswith(_ZSTD_MAGIC) or path.suffix == ".zst":
            stream = zstd.ZstdFile(stream, options={zstd.DecompressionParameter.window_log_max: _ZSTD_WINDOW_BITS})
        yield stream


def lines(stream: Any, name: str, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """The numbered lines of a buffered binary stream, without byte-order marks. A binary file is refused."""
    try:
        for number, line in decoding.lines(stream, name, encoding):
            if "\0" in line:
                raise _binary_file_error(name, number)
            yield number, line.removeprefix("\ufeff")  # On any line, since people concatenate files.
    except decoding.Undecodable as error:
        if "\0" in error.line:
            raise _binary_file_error(name, error.number) from None
        example = "utf-16-le" if "16" in error.encoding else "cp1252"
        raise UserError(f"{error}; {_ENCODING_ADVICE.format(example)}") from None


def _binary_file_error(name: str, number: int) -> UserError:
    return UserError(
        f"{name}, line {number}: this is a binary file, not text. Of compressed files, only gzip and Zstandard are "
        f"read; if it is UTF-16, {_ENCODING_ADVICE.format('utf-16-le')}"
    )


def bounded(numbered: Lines, name: str) -> Iterator[tuple[int, str]]:
    """The same lines, for a caller that keeps them all. It refuses a file that is too large for that."""
    size = 0
    for number, line in numbered:
        size += len(line) + ROW_OVERHEAD
        if size > LARGEST:
            raise UserError(f"{name} is too large: it is held in memory, so it must be under {LARGEST:,} characters")
        yield number, line


def sniff(numbered: Lines, name: str) -> tuple[bool, Lines]:
    """Whether the lines are JSONL, by the file's name or else its first line that is not blank; and the lines again."""
    is_json = bool(_JSONL_NAME.search(name.lower()))
    remaining = iter(numbered)
    consumed: list[tuple[int, str]] = []
    for number, line in remaining:
        if line.strip():
            consumed.append((number, line))
            is_json = is_json or _looks_like_record(line)
            break
        if len(consumed) < _LEADING_BLANK_LINES:
            consumed.append((number, line))
    return is_json, itertools.chain(consumed, remaining)


def _looks_like_record(line: str) -> bool:
    if not line.lstrip().startswith("{"):
        return False
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return bool(re.match(r'\s*\{\s*"[^"]*"\s*:', line))  # A broken record, to be refused.


def records(numbered: Lines, name: str, field: str | None = None) -> Iterator[str]:
    """The text of each JSONL record. The first record settles which field that is."""
    for where, record in _json_objects(numbered, name):
        if not record:
            yield ""
            continue
        field = text_field(record, field, where)
        yield as_text(record[field], field, where)


def _json_documents(numbered: Lines, name: str, field: str | None) -> Iterator[Content]:
    for where, record in _json_objects(numbered, name):
        if not record:
            yield ""
            continue
        field = _content_field(record, field, where)
        yield _content(record, field, where)


def _json_objects(numbered: Lines, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each record, after its place in the file."""
    for number, line in numbered:
        if line.isspace() or not line:
            continue
        where = f"{name}, line {number}"
        _require_within_limit(line, where)
        try:
            record = _parse_json(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "too large or too deeply nested")
            raise UserError(f"{where}: not JSON ({reason}); JSONL has one whole object on each line") from None
        require(isinstance(record, dict), f"{where}: not a JSON object; JSONL has one object on each line")
        yield where, record


def _content_field(names: Collection[str], field: str | None, where: str) -> str:
    """`text_field`, or `input_ids` in a record that has no text."""
    if not (field or _usual_field(names)) and IDS_FIELD in names:
        field = IDS_FIELD
    if field == IDS_FIELD and "labels" in names:
        console.say_once("warning: pretraining learns from all of `input_ids`, so the field `labels` is not used")
    return text_field(names, field, where)


def _content(record: dict[str, Any], field: str, where: str) -> Content:
    """A list is the ids of a document, without those that its `attention_mask` hides."""
    value = record[field]
    if value is None or not (isinstance(value, list) or field == IDS_FIELD):
        return as_text(value, field, where)
    are_ids = isinstance(value, list) and set(map(type, value)) <= {int}
    require(are_ids, f"{where}: field {field!r} holds {type(value).__name__}, not text, nor token ids")
    ids = np.array(value, dtype=None if value else int)
    require(ids.dtype == int, f"{where}: field {field!r} has a number that is too large for a token's id")
    if (mask := record.get(_MASK_FIELD)) is not None:
        fits = isinstance(mask, list) and len(mask) == len(ids) and all(bit in (0, 1) for bit in mask)
        require(fits, f"{where}: {_MASK_FIELD} must have a 0 or a 1 for each of the {len(ids):,} ids")
        ids = ids[np.array(mask, bool)]
    return token_files.Row(ids, where)


def text_field(names: Collection[str], field: str | None, where: str) -> str:
    """The field that holds the text: `field`, or else the first of `TEXT_FIELDS` among `names`, in any letter case."""
    field = field or _usual_field(names)
    if field is None or field not in names:
        listed = ", ".join(map(repr, list(names)[:20]))
        raise UserError(
            f"{where}: no field {field or 'text'!r} among {listed}; "
            "name the text's field with --text (in a config, data.text)"
        )
    return field


def _usual_field(names: Collection[str]) -> str | None:
    for usual in TEXT_FIELDS:
        for name in names:
            if name.lower() == usual:
                return name
    return None


def as_text(value: Any, field: str, where: str) -> str:
    """A field's value as a string. Null is the empty string, and bytes are UTF-8, as Parquet and TFDS store text."""
    if isinstance(value, bytes):
        try:
            value = value.decode()
        except UnicodeDecodeError:
            raise UserError(f"{where}: field {field!r} is not UTF-8 text") from None
    if value is None:
        return ""
    if not isinstance(value, str):
        raise UserError(f"{where}: field {field!r} holds {type(value).__name__}, not text")
    _require_within_limit(value, where)
    return value


def _require_within_limit(record: str, where: str) -> None:
    if len(record) >= LONGEST_RECORD:
        raise UserError(f"{where}: a record must be under {LONGEST_RECORD:,} characters")


def is_parquet(path: Path, stream: Any) -> bool:
    return path.suffix.lower() == ".parquet" or stream.peek(len(_PARQUET_MAGIC)).startswith(_PARQUET_MAGIC)


@contextlib.contextmanager
def parquet(stream: Any, name: str) -> Iterator[Any]:
    """A `ParquetFile`. Damage found while it is read is reported as the user's error."""
    import pyarrow.parquet

    try:
        yield pyarrow.parquet.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise UserError(f"cannot read {name} as Parquet: {one_line(error, limit=160)}") from None


def _parquet_documents(stream: Any, name: str, field: str | None) -> Iterator[Content]:
    with parquet(stream, name) as file:
        names = file.schema_arrow.names
        field = _content_field(names, field, name)
        batches = file.iter_batches(_PARQUET_BATCH_ROWS, columns=[one for one in names if one in (field, _MASK_FIELD)])
        rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
        for number, row in enumerate(rows, 1):
            yield _content(row, field, f"{name}, row {number}")


def _plain_documents(numbered: Lines, trim: bool) -> Iterator[str]:
    """The stretches between separators. WikiExtractor's tags are separators too, in a file that opens with one."""
    pending: list[str] = []
    size = 0
    is_wiki = None
    for _, line in itertools.chain(numbered, [(0, SEPARATOR)]):
        if is_wiki is None and line.strip():
            is_wiki = bool(_WIKI_TAG.match(line))
        if is_wiki and _WIKI_TAG.match(line):
            line = SEPARATOR
        size += len(line)
        if size > LONGEST_DOCUMENT:
            line += SEPARATOR
        *endings, rest = line.split(SEPARATOR)
        for ending in endings:
            text = "".join([*pending, ending])
            yield re.sub(r"\A\s*\n", "", text).rstrip() if trim else text
            pending = []
            size = 0
        pending.append(rest)
