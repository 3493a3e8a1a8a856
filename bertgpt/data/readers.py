"""Reads the documents in one text, JSONL or Parquet file."""

import codecs
import contextlib
import functools
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import zstandard

from bertgpt.utils import console
from bertgpt.utils.errors import UserError, require

TEXT_FIELDS = ("text", "content", "body", "document", "article", "sentence")
SEPARATOR = "<|endoftext|>"
LONGEST_RECORD = 2**26  # Characters in one JSONL line. A longer one is refused.
LONGEST_DOCUMENT = 2**22  # Characters of plain text. A longer document is cut at the next line end.
LARGEST = 2**29  # Characters in a file that is held in memory, once it is unpacked; bytes, for Parquet.

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_ESCAPED = re.compile("[\udc80-\udcff]")
_parse = json.JSONDecoder(strict=False).decode
_WIKI_TAG = re.compile(r"<doc id=.*>\s*$|</doc>\s*$")

# Undecodable bytes become a character that no decoder produces, so that the fault is found with its line.
_UNDECODABLE = "\udcff"
codecs.register_error("bertgpt.mark", lambda error: (_UNDECODABLE, error.end))  # type: ignore

Lines = Iterable[tuple[int, str]]


def documents(path: Path, field: str | None = None, encoding: str | None = None, trim: bool = True) -> Iterator[str]:
    """Each record's text, even if blank; or each stretch of plain text between separators that is not.

    `trim` drops the blank lines around such a stretch.
    """
    with reading(path), open_bytes(path) as stream:
        if is_parquet(path, stream):
            yield from _parquet(stream, str(path), field)
            return
        is_json, numbered = sniff(lines(stream, str(path), encoding), path.name)
        if field and not is_json:
            console.say_once(
                f"Files that are not JSONL or Parquet have no field {field!r}, and are read as plain text."
            )
        yield from records(numbered, str(path), field) if is_json else filter(str.strip, _plain(numbered, trim))


def text_field(names: Collection[str], field: str | None, where: str) -> str:
    """`field`, or else the first of the usual names that is there."""
    field = field or next((name for usual in TEXT_FIELDS for name in names if name.lower() == usual), None)
    if field is None or field not in names:
        raise UserError(
            f"{where}: no field {field or 'text'!r} among {', '.join(map(repr, list(names)[:20]))}; "
            "name the text's field with --text (in a config, data.text)"
        )
    return field


def as_text(value: Any, field: str, where: str) -> str:
    if isinstance(value, bytes):
        try:
            value = value.decode()
        except UnicodeDecodeError:
            raise UserError(f"{where}: field {field!r} is not UTF-8 text") from None
    if not isinstance(value, str | None):
        raise UserError(f"{where}: field {field!r} holds {type(value).__name__}, not text")
    return _within_limit(value or "", where)


def _within_limit(record: str, where: str) -> str:
    if len(record) >= LONGEST_RECORD:
        raise UserError(f"{where}: a record must be under {LONGEST_RECORD:,} characters")
    return record


def is_parquet(path: Path, stream: Any) -> bool:
    return path.suffix.lower() == ".parquet" or stream.peek(5)[:5] == b"PAR1\x15"


@contextlib.contextmanager
def parquet(stream: Any, name: str) -> Iterator[Any]:
    import pyarrow.parquet

    try:
        yield pyarrow.parquet.ParquetFile(stream, buffer_size=2**22, pre_buffer=False)
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise UserError(f"cannot read {name} as Parquet: {' '.join(str(error).split())[:160]}") from None


def _parquet(stream: Any, name: str, field: str | None) -> Iterator[str]:
    with parquet(stream, name) as table:
        field = text_field(table.schema_arrow.names, field, name)
        values = (value for batch in table.iter_batches(256, columns=[field]) for value in batch[0].to_pylist())
        yield from (as_text(value, field, f"{name}, row {number}") for number, value in enumerate(values, 1))


@contextlib.contextmanager
def reading(name: str | Path) -> Iterator[None]:
    """Reports a file that cannot be opened or unpacked as the user's error."""
    try:
        yield
    except (OSError, EOFError, zlib.error, zstandard.ZstdError) as error:
        raise UserError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None
    except MemoryError:
        raise UserError(f"cannot read {name}: it unpacks to more than this machine's memory") from None


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """A buffered stream, unpacked if the file begins as gzip or Zstandard do."""
    with path.open("rb") as file:
        stream: Any = file if hasattr(file, "peek") else io.BufferedReader(file, 2**22)
        if stream.peek(2).startswith(b"\x1f\x8b"):
            stream = gzip.GzipFile(fileobj=stream)
        elif stream.peek(4).startswith(b"\x28\xb5\x2f\xfd") or path.suffix == ".zst":
            stream = io.BufferedReader(_Zstd(stream))
        yield stream


class _Zstd(io.RawIOBase):
    """`zstandard.open` takes a truncated file for a short one. This raises."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._ready = file, memoryview(b"")
        self._frame = self._new_frame()

    def _new_frame(self) -> Any:
        return zstandard.ZstdDecompressor(max_window_size=2**31).decompressobj()  # Large dumps use `zstd --long=31`.

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            packed = self._frame.unused_data or self._file.read(4096)
            if not packed:
                if not self._frame.eof:
                    raise EOFError("the compressed data ends early")
                return 0
            if self._frame.eof:
                self._frame = self._new_frame()
            self._ready = memoryview(self._frame.decompress(packed))
        size = min(len(buffer), len(self._ready))
        buffer[:size], self._ready = self._ready[:size], self._ready[size:]
        return size


def lines(stream: Any, name: str, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Numbered lines of a buffered binary stream, with `\\n` for any line end and no byte-order mark."""
    head = stream.peek(4)
    marked = "utf-8" if head.startswith(codecs.BOM_UTF8) else None
    encoding = next((kind for mark, kind in _MARKS.items() if head.startswith(mark)), marked or encoding or "utf-8")
    try:
        # A folder may mix UTF-8 files with a code page's, and UTF-8 read as a code page is garbled without an error.
        page = encoding if _is_code_page(encoding) else None
        text = io.TextIOWrapper(stream, "utf-8" if page else encoding, "surrogateescape" if page else "bertgpt.mark")
    except LookupError:
        raise UserError(f"{name}: there is no text encoding called {encoding!r}") from None
    hint = "give its encoding, as in --encoding={} (in a config, data.encoding)"
    number, paged = 1, None
    try:
        while line := text.readline(LONGEST_RECORD):
            if "\0" in line:
                raise UserError(
                    f"{name}, line {number}: this is a binary file, not text. Of compressed files, only gzip and "
                    f"Zstandard are read; if it is UTF-16, {hint.format('utf-16-le')}"
                )
            if page and not line.isascii():  # The first such line says whether the file is UTF-8.
                invalid = bool(_ESCAPED.search(line))
                paged = invalid if paged is None else paged
                line = line.encode(errors="surrogateescape").decode(page) if paged or invalid else line
            if _UNDECODABLE in line:
                raise UnicodeError
            yield number, line.removeprefix("\ufeff")  # On any line, since people concatenate files.
            number += line.endswith("\n")
    except UnicodeError:
        example = "utf-16-le" if "16" in encoding else "cp1252"
        raise UserError(f"{name}, line {number}: this is not {encoding} text; {hint.format(example)}") from None


def bounded(numbered: Lines, name: str) -> Iterator[tuple[int, str]]:
    """For lines that are all kept."""
    size = 0
    for number, line in numbered:
        size += len(line) + 32  # An empty line takes memory too.
        if size > LARGEST:
            raise UserError(f"{name} is too large: it is held in memory, so it must be under {LARGEST:,} characters")
        yield number, line


@functools.cache
def _is_code_page(encoding: str) -> bool:
    """ASCII, and one more character for each other byte."""
    with contextlib.suppress(UnicodeError):
        table = bytes(range(256)).decode(encoding, "replace")
        return len(table) == 256 and table[:128] == "".join(map(chr, range(128))) and table.count("\ufffd") < 64
    return False


def sniff(numbered: Lines, name: str) -> tuple[bool, Lines]:
    """Whether the lines are JSONL, by the file's name or else its first line that is not blank; and the lines again."""
    numbered, blank, first = iter(numbered), list[tuple[int, str]](), []
    for line in numbered:
        if line[1].strip():
            first = [line]
            break
        blank += [line] * (len(blank) < 1000)
    is_json = bool(re.search(r"\.(jsonl?|ndjson)(\.gz|\.zst)?$", name.lower()))
    if first and not is_json and first[0][1].lstrip().startswith("{"):
        try:
            is_json = isinstance(json.loads(first[0][1]), dict)
        except (ValueError, RecursionError):
            is_json = bool(re.match(r'\s*\{\s*"[^"]*"\s*:', first[0][1]))  # A broken record, to be refused.
    return is_json, itertools.chain(blank, first, numbered)


def records(numbered: Lines, name: str, field: str | None = None) -> Iterator[str]:
    """The text of each JSONL record. The first record settles which field that is."""
    for number, line in numbered:
        if line.isspace() or not line:
            continue
        where = f"{name}, line {number}"
        try:
            record = _parse(_within_limit(line, where))
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "too large or too deeply nested")
            raise UserError(f"{where}: not JSON ({reason}); JSONL has one whole object on each line") from None
        require(isinstance(record, dict), f"{where}: not a JSON object; JSONL has one object on each line")
        if not record:
            yield ""
            continue
        field = text_field(record, field, where)
        yield as_text(record[field], field, where)


def _plain(numbered: Lines, trim: bool) -> Iterator[str]:
    pending: list[str] = []
    size, is_wiki = 0, None
    for _, line in itertools.chain(numbered, [(0, SEPARATOR)]):
        if is_wiki is None and line.strip():
            is_wiki = bool(_WIKI_TAG.match(line))
        if is_wiki and _WIKI_TAG.match(line):
            line = SEPARATOR
        size += len(line)
        *ended, rest = (line + SEPARATOR if size > LONGEST_DOCUMENT else line).split(SEPARATOR)
        for part in ended:
            text = "".join([*pending, part])
            yield re.sub(r"\A\s*\n", "", text).rstrip() if trim else text
            pending, size = [], 0
        pending.append(rest)
