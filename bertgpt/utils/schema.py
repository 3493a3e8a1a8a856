"""Moves values between nested dataclasses and flat `a.b` keys, converting each to its field's type.

This is for settings, which may be the text of a flag. `records.misfit` checks stored JSON, and converts nothing.
"""

import contextlib
import dataclasses
import decimal
import inspect
import json
import math
import numbers
import os
import re
import types
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

from bertgpt.utils.errors import UserError, require

Flat = dict[str, Any]
T = TypeVar("T")

NOT_A_KEY = {"is_key": False}
"""The metadata of a dataclass's field that is filled in from other keys."""

_UNIONS = (types.UnionType, typing.Union)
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


def key_fields(kind: Any) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(kind) if field.metadata.get("is_key", True)]


def _field_hints(kind: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(kind)
    return {field.name: hints[field.name] for field in key_fields(kind)}


def values(instance: Any, prefix: str = "") -> Flat:
    """The inverse of `build`: each flat key of a dataclass, with its value as JSON would have it."""
    flat: Flat = {}
    for field in key_fields(instance):
        value = getattr(instance, field.name)
        if dataclasses.is_dataclass(value):
            flat |= values(value, f"{prefix}{field.name}.")
        else:
            flat |= flatten({field.name: as_json(value)}, prefix)
    return flat


def as_json(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def as_flag_value(value: Any) -> str:
    """A value as it is written after `--config.KEY=`."""
    if value is None or isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, list | tuple):
        return str(value)
    if any(isinstance(entry, Mapping) for entry in value):
        return json.dumps(value, default=str)
    return ",".join(map(as_flag_value, value)) or "[]"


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
    fields: Flat = {}
    for name, hint in _field_hints(kind).items():
        key = prefix + name
        if dataclasses.is_dataclass(hint):
            fields[name] = build(typing.cast(type, hint), flat, f"{key}.")
        elif key in flat:
            fields[name] = convert(key, flat[key], hint)
    for field in dataclasses.fields(typing.cast(type, kind)):
        is_required = field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
        if is_required and field.name not in fields:
            raise UserError(f"{prefix}{field.name} is missing")
    return kind(**fields)


def build_stored(kind: type[T], flat: Flat, prefix: str = "") -> T:
    """`build` for what a file holds, which must have no field that would be dropped."""
    refuse_unknown([key for key in flat if key.startswith(prefix)], field_types(kind, prefix))
    return build(kind, flat, prefix)


def refuse_unknown(stored: Collection[str], known: Collection[str]) -> None:
    unknown = ", ".join(key for key in stored if key not in known)
    require(not unknown, f"it stores {unknown}, which this bertgpt does not know: open it with the code that wrote it")


class Argument(NamedTuple):
    """An argument of a user's class or function, which becomes a config key."""

    hint: Any
    default: Any
    is_required: bool = False


def arguments(function: Callable[..., Any], but: Collection[str] = ()) -> dict[str, Argument]:
    """A function's arguments, or a class's fields. One whose default is no plain value, such as a dtype, has None."""
    found = {}
    for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
        if name in but or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        default = parameter.default if _is_plain(parameter.default) else None
        hint = parameter.annotation if _can_convert(parameter.annotation) else _hint_like(default)
        if default is None:
            hint |= None
        found[name] = Argument(hint, default, is_required=parameter.default is parameter.empty)
    return found


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(isinstance(item, tuple(_SCALARS)) for item in value)
    return isinstance(value, tuple(_SCALARS)) and value not in (math.inf, -math.inf)


def _can_convert(hint: Any) -> bool:
    origin = typing.get_origin(hint)
    if origin in (*_UNIONS, tuple, list):
        return all(_can_convert(member) for member in typing.get_args(hint) if member is not Ellipsis)
    return origin is Literal or hint in (*_SCALARS, types.NoneType)


def _hint_like(default: Any) -> Any:
    """The type of an argument that has no usable annotation."""
    if isinstance(default, bool | str):
        return type(default)
    if isinstance(default, int | float):
        return int | float
    if isinstance(default, tuple | list):
        return tuple[int | float | bool | str, ...]
    return int | float | bool | str


def convert(key: str, value: Any, hint: Any) -> Any:
    """Returns `value` as the type `hint`. It may be the text of a flag: `2e9` is an integer and `a,b` a list."""
    origin = typing.get_origin(hint)
    members = typing.get_args(hint)
    if origin in _UNIONS:
        return _convert_union(key, value, members)
    if origin in (tuple, list):
        items = _items(value)
        if origin is list or members[-1] is Ellipsis:
            members = members[:1] * len(items)
        require(len(items) == len(members), f"{key} must list {len(members)} values, not {value!r}")
        return tuple(convert(key, item, member) for item, member in zip(items, members, strict=True))
    if origin is Literal:
        for choice in members:
            if value in (choice, str(choice)):
                return choice
        raise UserError(f"{key} must be one of {', '.join(map(str, members))}, not {value!r}")
    if hint not in _SCALARS:
        return value
    parse, description = _SCALARS[hint]
    try:
        return parse(value)
    except (ValueError, TypeError, KeyError, ArithmeticError):
        raise UserError(f"{key} must be {description}, not {value!r}") from None


def _convert_union(key: str, value: Any, members: tuple[Any, ...]) -> Any:
    """A value keeps its type if the union has it. A flag's text is a number if it can be, and stays text last."""
    is_none = value is None or (isinstance(value, str) and value.lower() in _WORDS_FOR_NONE)
    if is_none and types.NoneType in members:
        return None
    written_type = _written_type(value)

    def preference(member: Any) -> tuple[bool, bool]:
        is_list = typing.get_origin(member) in (tuple, list)
        is_as_written = member is written_type or (is_list and written_type in (tuple, list))
        return not is_as_written, member is str

    *first_choices, last_choice = sorted((member for member in members if member is not types.NoneType), key=preference)
    for member in first_choices:
        with contextlib.suppress(UserError):
            return convert(key, value, member)
    return convert(key, value, last_choice)


def _written_type(value: Any) -> type:
    if not isinstance(value, str):
        return type(value)
    return int if re.fullmatch(r"[+-]?\d+", value) else float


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
