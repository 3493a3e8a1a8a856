"""Moves values between nested dataclasses and flat `a.b` keys, checking each against its field's type."""

import dataclasses
import decimal
import functools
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


def flatten(nested: Mapping[str, Any], prefix: str = "") -> Flat:
    flat: Flat = {}
    for name, value in nested.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat


def nest(flat: Flat) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        functools.reduce(lambda parent, section: parent.setdefault(section, {}), sections, nested)[name] = value
    return nested


def _fields(kind: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(kind)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


def field_types(kind: Any, prefix: str = "") -> Flat:
    found: Flat = {}
    for name, hint in _fields(kind).items():
        found |= field_types(hint, f"{prefix}{name}.") if dataclasses.is_dataclass(hint) else {prefix + name: hint}
    return found


def build(kind: type[T], flat: Flat, prefix: str = "") -> T:
    """The dataclass with these values. Keys that are missing take its defaults."""
    values: Flat = {}
    for name, hint in _fields(kind).items():
        if dataclasses.is_dataclass(hint):
            values[name] = build(typing.cast(type, hint), flat, f"{prefix}{name}.")
        elif prefix + name in flat:
            values[name] = convert(prefix + name, flat[prefix + name], hint)
    for field in dataclasses.fields(typing.cast(type, kind)):
        if field.name not in values and field.default is field.default_factory:  # It has neither.
            raise UserError(f"{prefix}{field.name} is missing")
    return kind(**values)


def convert(key: str, value: Any, hint: Any) -> Any:
    """`value` as a `hint`. It may be the text of a flag: `2e9` is an integer and `a,b` a list."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        if value is None or (isinstance(value, str) and value.lower() in ("", "none", "null")):
            return None
        return convert(key, value, arguments[0])
    if origin in (tuple, list):
        if isinstance(value, str):
            value = _items(value)
        return tuple(
            convert(key, item, arguments[0]) for item in (value if isinstance(value, list | tuple) else [value])
        )
    if origin is Literal:
        if value not in arguments:
            raise UserError(f"{key} must be one of {', '.join(arguments)}, not {value!r}")
        return value
    if hint not in _SCALARS:
        return value
    read, wanted = _SCALARS[hint]
    try:
        return read(value)
    except (ValueError, TypeError, KeyError, ArithmeticError):
        raise UserError(f"{key} must be {wanted}, not {value!r}") from None


def _items(text: str) -> list[str]:
    """`a,b`, or the `("a", "b")` and `["a", "b"]` that ml_collections users write."""
    if os.path.exists(text):
        return [text]
    if text[:1] + text[-1:] in ("()", "[]"):
        return [item.strip("'\"") for item in _items(text[1:-1])]
    return [item.strip() for item in text.split(",") if item.strip()]


def _number(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real) or not math.isfinite(float(value)):
        raise ValueError
    return float(value)


def _integer(value: Any) -> int:
    if not _number(value).is_integer():
        raise ValueError
    return int(decimal.Decimal(value) if isinstance(value, str) else value)


_SCALARS: dict[type, tuple[Any, str]] = {
    bool: (lambda value: _BOOLEANS[str(value).lower()], "true or false"),
    int: (_integer, "a whole number"),
    float: (_number, "a number"),
    str: (os.fspath, "text"),
}
