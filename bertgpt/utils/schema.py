"""Moves values between nested dataclasses and flat `a.b` keys, converting each to its field's type.

This is for settings, which may be the text of a flag. `records.misfit` checks stored JSON, and converts nothing.
"""

import dataclasses
import decimal
import math
import numbers
import os
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from bertgpt.utils.errors import UserError

Flat = dict[str, Any]
T = TypeVar("T")

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_WORDS_FOR_NONE = ("", "none", "null")


def flatten(nested: Mapping[str, Any], prefix: str = "") -> Flat:
    flat: Flat = {}
    for name, value in nested.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat


def nest(flat: Flat) -> dict[str, Any]:
    """The inverse of `flatten`."""
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        parent = nested
        for section in sections:
            parent = parent.setdefault(section, {})
        parent[name] = value
    return nested


def _field_hints(kind: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(kind)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


def field_types(kind: Any, prefix: str = "") -> Flat:
    """Returns the type of each flat key of a dataclass."""
    hints: Flat = {}
    for name, hint in _field_hints(kind).items():
        if dataclasses.is_dataclass(hint):
            hints |= field_types(hint, f"{prefix}{name}.")
        else:
            hints[prefix + name] = hint
    return hints


def build(kind: type[T], flat: Flat, prefix: str = "") -> T:
    """Returns the dataclass `kind` with these values. Keys that are missing take its defaults."""
    values: Flat = {}
    for name, hint in _field_hints(kind).items():
        key = prefix + name
        if dataclasses.is_dataclass(hint):
            values[name] = build(typing.cast(type, hint), flat, f"{key}.")
        elif key in flat:
            values[name] = convert(key, flat[key], hint)
    for field in dataclasses.fields(typing.cast(type, kind)):
        is_required = field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
        if is_required and field.name not in values:
            raise UserError(f"{prefix}{field.name} is missing")
    return kind(**values)


def convert(key: str, value: Any, hint: Any) -> Any:
    """Returns `value` as the type `hint`. It may be the text of a flag: `2e9` is an integer and `a,b` a list."""
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        if value is None or (isinstance(value, str) and value.lower() in _WORDS_FOR_NONE):
            return None
        return convert(key, value, arguments[0])
    if origin in (tuple, list):
        return tuple(convert(key, item, arguments[0]) for item in _items(value))
    if origin is Literal:
        if value not in arguments:
            raise UserError(f"{key} must be one of {', '.join(arguments)}, not {value!r}")
        return value
    if hint not in _SCALARS:
        return value
    parse, description = _SCALARS[hint]
    try:
        return parse(value)
    except (ValueError, TypeError, KeyError, ArithmeticError):
        raise UserError(f"{key} must be {description}, not {value!r}") from None


def _items(value: Any) -> list[Any]:
    """Returns the items of a list, of a lone value, of `a,b`, or of ml_collections' `("a", "b")` and `["a", "b"]`."""
    if isinstance(value, list | tuple):
        return list(value)
    if not isinstance(value, str) or os.path.exists(value):  # A file's name may have a comma in it.
        return [value]
    if value[:1] + value[-1:] in ("()", "[]"):
        return [item.strip("'\"") for item in _items(value[1:-1])]
    return [item.strip() for item in value.split(",") if item.strip()]


def _boolean(value: Any) -> bool:
    return _BOOLEANS[str(value).lower()]


def _number(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real) or not math.isfinite(float(value)):
        raise ValueError
    return float(value)


def _integer(value: Any) -> int:
    if not _number(value).is_integer():
        raise ValueError
    if isinstance(value, str):
        return int(decimal.Decimal(value))  # A float would round a long integer.
    return int(value)


# For each type: its parser, and what an error calls it.
_SCALARS: dict[type, tuple[Any, str]] = {
    bool: (_boolean, "true or false"),
    int: (_integer, "a whole number"),
    float: (_number, "a number"),
    str: (os.fspath, "text"),
}
