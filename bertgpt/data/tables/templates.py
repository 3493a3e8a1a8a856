"""Templates such as `Question: {goal}\nAnswer:`. Only a name in braces is special, so no text can break one."""

import re
from collections.abc import Sequence

from bertgpt.data.tables.columns import Columns

_FIELD = re.compile(r"\{\{|\}\}|\{([\w .#-]*)\}")
_ANY_TEXT = ("", "text", "source", "input")


def unescape(template: str) -> str:
    """A shell passes `\\n` on as two characters."""
    return re.sub(r"\\([nt\\])", lambda found: {"n": "\n", "t": "\t"}.get(found[1], "\\"), template)


def fields(template: str) -> list[str]:
    return list(dict.fromkeys(found[1] for found in _FIELD.finditer(template) if found[1] is not None))


def fill(template: str, texts: Sequence[str]) -> str:
    """`texts` has one for each of `fields`."""
    values = dict(zip(fields(template), texts, strict=True))
    return _FIELD.sub(lambda found: found[0][0] if found[1] is None else values[found[1]], template)


def ending(template: str) -> str:
    """What follows the last field."""
    last = [found.end() for found in _FIELD.finditer(template) if found[1] is not None][-1:]
    return fill(template[sum(last) :], ())


def columns(template: str, found: Columns) -> list[str] | None:
    """The column for each field. None if it has one field, which stands for whichever column holds the text."""
    names = fields(template)
    if found.wanted.text and len(found.asked_texts()) == len(names):
        named = [found.named(name) for name in names]
        return list(map(str, named)) if set(named) == set(found.asked_texts()) else found.asked_texts()
    if len(names) == 1 and names[0] in _ANY_TEXT and not found.named(names[0]):
        return None
    return list(map(found.exactly, names))
