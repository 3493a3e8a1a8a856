"""Reads the documents in one text or JSONL file."""

import codecs
import contextlib
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import zstandard

from bertgpt.errors import UserError, require

TEXT_FIELDS = ("text", "content", "body", "document", "article", "sentence")
SEPARATOR = "<|endoftext|>"
LONGEST_RECORD = 2**26  # Characters in one JSONL line. A longer one is refused.
LONGEST_DOCUMENT = 2**22  # Characters of plain text. A longer document is cut at the next line end.

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_WIKI_TAG = re.compile(r"<doc id=.*>\s*$|</doc>\s*$")

# Undecodable bytes become a character that no decoder produces, so that the fault is found with its line.
_UNDECODABLE = "\udcff"
codecs.register_error("bertgpt.mark", lambda error: (_UNDECODABLE, error.end))  # type: ignore

Lines = Iterable[tuple[int, str]]


def documents(path: Path, field: str | None = None, encoding: str | None = None) -> Iterator[str]:
    """Each JSONL record, or each stretch of plain text between separators. Blank ones are skipped."""
    with reading(path), open_bytes(path) as stream:
        is_json, numbered = sniff(lines(stream, str(path), encoding), path.name)
        yield from filter(str.strip, records(numbered, str(path), field) if is_json else _plain(numbered))


@contextlib.contextmanager
def reading(name: str | Path) -> Iterator[None]:
    """Reports a file that cannot be opened or unpacked as the user's error."""
    try:
        yield
    except (OSError, EOFError, zlib.error, zstandard.ZstdError) as error:
        raise UserError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None


def open_bytes(path: Path) -> IO[bytes]:
    if path.suffix == ".gz":
        return gzip.open(path)  # type: ignore[return-value]
    return io.BufferedReader(_Zstd(path)) if path.suffix == ".zst" else path.open("rb")


class _Zstd(io.RawIOBase):
    """`zstandard.open` takes a truncated file for a short one. This raises."""

    def __init__(self, path: Path) -> None:
        self._file, self._ready = path.open("rb"), memoryview(b"")
        self._frame = zstandard.ZstdDecompressor().decompressobj()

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
                self._frame = zstandard.ZstdDecompressor().decompressobj()
            self._ready = memoryview(self._frame.decompress(packed))
        size = min(len(buffer), len(self._ready))
        buffer[:size], self._ready = self._ready[:size], self._ready[size:]
        return size

    def close(self) -> None:
        self._file.close()
        super().close()


def lines(stream: Any, name: str, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Numbered lines of a buffered binary stream, with `\\n` for any line end and no byte-order mark."""
    head = stream.peek(4)
    marked = "utf-8" if head.startswith(codecs.BOM_UTF8) else None
    encoding = next((kind for mark, kind in _MARKS.items() if head.startswith(mark)), marked or encoding or "utf-8")
    try:
        text = io.TextIOWrapper(stream, encoding, errors="bertgpt.mark")
    except LookupError:
        raise UserError(f"{name}: there is no text encoding called {encoding!r}") from None
    hint = "give its encoding, as in --config.data.encoding=cp1252 (--encoding=cp1252 with --input)"
    number = 1
    try:
        while line := text.readline(LONGEST_RECORD):
            if "\0" in line:
                raise UserError(f"{name}, line {number}: this is a binary file, not text (if it is UTF-16, {hint})")
            if _UNDECODABLE in line:
                raise UnicodeError
            yield number, line.removeprefix("\ufeff")  # On any line, since people concatenate files.
            number += line.endswith("\n")
    except UnicodeError:
        raise UserError(f"{name}, line {number}: this is not {encoding} text; {hint}") from None


def sniff(numbered: Lines, name: str) -> tuple[bool, Lines]:
    """Whether the lines are JSONL, by the file's name or else its first line; and the lines from that one on."""
    numbered = itertools.dropwhile(lambda line: not line[1].strip(), numbered)
    first = list(itertools.islice(numbered, 1))
    is_json = bool(re.search(r"\.(jsonl?|ndjson)(\.gz|\.zst)?$", name.lower()))
    if first and not is_json and first[0][1].lstrip().startswith("{"):
        try:
            is_json = isinstance(json.loads(first[0][1]), dict)
        except (ValueError, RecursionError):
            is_json = False
    return is_json, itertools.chain(first, numbered)


def records(numbered: Lines, name: str, field: str | None = None) -> Iterator[str]:
    """The text of each JSONL record. The first record settles which field that is."""
    for number, line in numbered:
        if not line.strip():
            continue
        where = f"{name}, line {number}"
        require(len(line) < LONGEST_RECORD, f"{where}: a record must be under {LONGEST_RECORD:,} characters")
        try:
            record = json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "too large or too deeply nested")
            raise UserError(f"{where}: not JSON ({reason}); JSONL has one whole object on each line") from None
        require(isinstance(record, dict), f"{where}: not a JSON object; JSONL has one object on each line")
        if not record:
            continue
        field = field or next((key for usual in TEXT_FIELDS for key in record if key.lower() == usual), None)
        if field not in record:
            raise UserError(
                f"{where}: no field {field or 'text'!r} among {', '.join(map(repr, list(record)[:20]))}; "
                "name the text's field with --config.data.text (--text with --input)"
            )
        text = record[field]
        require(isinstance(text, str | None), f"{where}: field {field!r} holds {type(text).__name__}, not text")
        yield text or ""


def _plain(numbered: Lines) -> Iterator[str]:
    pending: list[str] = []
    size, is_wiki = 0, None
    for _, line in itertools.chain(numbered, [(0, SEPARATOR)]):
        if is_wiki is None:
            is_wiki = bool(_WIKI_TAG.match(line))
        if is_wiki and _WIKI_TAG.match(line):
            line = SEPARATOR
        size += len(line)
        *ended, rest = (line + SEPARATOR if size > LONGEST_DOCUMENT else line).split(SEPARATOR)
        for part in ended:
            yield re.sub(r"\A\s*\n", "", "".join([*pending, part])).rstrip()
            pending, size = [], 0
        pending.append(rest)
