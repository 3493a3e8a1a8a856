"""Turns a user's bytes into lines of text, in bounded memory. Every reader of text comes through `lines`.

`io.TextIOWrapper` decodes, and charset-normalizer reads the byte-order mark. No library streams the remaining rule,
that UTF-8 stays UTF-8 under a named code page. `charset_normalizer.from_bytes` needs all of a file in memory, does not
say where a bad byte is, and for one stray byte garbles the whole of a UTF-8 file without an error.
"""

import codecs
import functools
import io
import re
from collections.abc import Iterator
from typing import Any

from charset_normalizer.utils import identify_sig_or_bom

from bertgpt.utils.errors import UserError

LONGEST_LINE = 2**26  # Characters. A longer line comes in several parts, all with its number.

# Undecodable bytes become a character that no decoder produces, so that the fault is found with its line.
_UNDECODABLE = "\udcff"
_MARK_ERRORS = "bertgpt.mark"
codecs.register_error(_MARK_ERRORS, lambda error: (_UNDECODABLE, error.end))  # type: ignore
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


class Undecodable(ValueError):
    """A line is not text in the file's encoding."""

    def __init__(self, name: str, number: int, encoding: str, line: str = "") -> None:
        super().__init__(f"{name}, line {number}: this is not {encoding} text")
        self.number = number
        self.encoding = encoding
        self.line = line


def lines(stream: Any, name: str, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """The numbered lines of a buffered binary stream, with `\\n` for any line end.

    The encoding is the byte-order mark's, or else `encoding`, or else UTF-8.
    """
    marked, _ = identify_sig_or_bom(stream.peek(4))
    encoding = codecs.lookup(marked).name if marked else encoding or "utf-8"
    try:
        decode = _utf8_or_code_page if _is_code_page(encoding) else _decode
    except LookupError:
        raise UserError(f"{name}: there is no text encoding called {encoding!r}") from None
    number = 1
    try:
        for line in decode(stream, encoding):
            if _UNDECODABLE in line:
                raise Undecodable(name, number, encoding, line)
            yield number, line
            if line.endswith("\n"):
                number += 1
    except UnicodeError:
        raise Undecodable(name, number, encoding) from None


def _decode(stream: Any, encoding: str, errors: str = _MARK_ERRORS) -> Iterator[str]:
    text = io.TextIOWrapper(stream, encoding, errors)
    return iter(lambda: text.readline(LONGEST_LINE), "")


def _utf8_or_code_page(stream: Any, code_page: str) -> Iterator[str]:
    """A folder may mix UTF-8 files with a code page's, and UTF-8 read as a code page is garbled without an error."""
    file_is_utf8 = None
    for line in _decode(stream, "utf-8", "surrogateescape"):
        if not line.isascii():
            line_is_utf8 = not _ESCAPED_BYTE.search(line)
            if file_is_utf8 is None:  # The first line that is not ASCII decides.
                file_is_utf8 = line_is_utf8
            if not (file_is_utf8 and line_is_utf8):
                line = line.encode(errors="surrogateescape").decode(code_page, _MARK_ERRORS)
        yield line


@functools.cache
def _is_code_page(encoding: str) -> bool:
    """Whether the encoding is ASCII, plus one character for most other bytes."""
    try:
        table = bytes(range(256)).decode(encoding, "replace")
    except UnicodeError:
        return False
    extends_ascii = table[:128] == bytes(range(128)).decode("ascii")
    return len(table) == 256 and extends_ascii and table.count("\ufffd") < 64
