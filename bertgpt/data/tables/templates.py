r"""Templates such as `Question: {goal}\nAnswer:`. Only a name in braces is special, so no text can break one."""

import functools
import re
from collections.abc import Sequence

from bertgpt.data.tables.columns import Columns

_FIELD_OR_DOUBLED_BRACE = re.compile(r"\{\{|\}\}|\{(?P<name>[\w .#-]*)\}")
_ANY_TEXT = ("", "text", "source", "input")  # As a template's only field, these stand for any column of text.
_ESCAPES = {r"\n": "\n", r"\t": "\t", r"\\": "\\"}


def unescape(template: str) -> str:
    r"""Reads `\n`, `\t` and `\\`, which a shell passes on as two characters each."""
    return re.sub(r"\\[nt\\]", lambda match: _ESCAPES[match.group()], template)


@functools.lru_cache(16)  # It is asked for each row.
def _field_matches(template: str) -> tuple[re.Match[str], ...]:
    return tuple(match for match in _FIELD_OR_DOUBLED_BRACE.finditer(template) if match["name"] is not None)


def fields(template: str) -> list[str]:
    """The names in braces, each once, in order."""
    return list(dict.fromkeys(match["name"] for match in _field_matches(template)))


def fill(template: str, texts: Sequence[str]) -> str:
    """The template with its fields filled in. `texts` has one text for each of `fields(template)`."""
    values = dict(zip(fields(template), texts, strict=True))

    def replacement(match: re.Match[str]) -> str:
        if match["name"] is None:
            return "{" if match.group() == "{{" else "}"
        return values[match["name"]]

    return _FIELD_OR_DOUBLED_BRACE.sub(replacement, template)


def ending(template: str) -> str:
    """The text that follows the last field."""
    matches = _field_matches(template)
    start = matches[-1].end() if matches else 0
    return fill(template[start:], ())


def columns(template: str, found: Columns) -> list[str] | None:
    """The column for each field. None if there is one field, which stands for whichever column holds the text."""
    names = fields(template)
    asked = found.asked_texts()
    if asked and len(asked) == len(names):
        named = [found.named(name) for name in names]
        if set(named) == set(asked):  # The fields name the same columns, perhaps in another order.
            return list(map(str, named))
        return asked
    if len(names) == 1 and names[0] in _ANY_TEXT and not found.named(names[0]):
        return None
    return [found.exactly(name) for name in names]
