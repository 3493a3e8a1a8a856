"""Records: the JSON files, each with a format version, that describe runs, corpora, tokenizers and exports."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bertgpt.utils import storage
from bertgpt.utils.errors import UserError, require

_MISSING = object()


class Damaged(UserError):
    """A record that makes no sense, as opposed to one that cannot be opened or is of a newer format."""


def write(path: Path, version: int, record: dict[str, Any]) -> None:
    text = json.dumps({"format": version, **record}, indent=2) + "\n"
    storage.write_whole(path, text.encode())


def read(path: Path, version: int, shape: dict[str, Any], remedy: str = "") -> dict[str, Any]:
    """Reads what `write` wrote, in format `version` or an older one.

    The record must have the `shape` (see `misfit`). If it is damaged, the error ends with `remedy`.
    """
    damaged = f"{path} is damaged, or was not written by bertgpt"
    advice = f". {remedy}" if remedy else ""
    try:
        content = storage.read(path)
        if content is None:
            raise UserError(f"cannot read {path}: no such file")
        record = json.loads(content)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError):
        raise Damaged(damaged + advice) from None

    if misfit(record, {"format": int}):
        raise Damaged(damaged + advice)
    require(
        record["format"] <= version,
        f"{path} has format {record['format']} and this bertgpt reads up to {version}: upgrade it",
    )
    if wrong_key := misfit(record, shape):
        raise Damaged(f"{damaged}: see its {wrong_key}{advice}")
    return record


def seal(record: dict[str, Any]) -> dict[str, Any]:
    """Adds a fingerprint, for a record in which a changed digit would pass unseen."""
    return record | {"fingerprint": storage.fingerprint(record)}


def unseal(sealed: dict[str, Any]) -> dict[str, Any]:
    """Returns what `seal` was given, or raises ValueError if that has changed."""
    record = {key: value for key, value in sealed.items() if key != "fingerprint"}
    if sealed.get("fingerprint") != storage.fingerprint(record):
        raise ValueError("the record does not match its fingerprint")
    return record


# `schema` also checks types, but for what a user types: it converts "12" to 12, fills in defaults, and returns a
# dataclass with fixed fields. A record is written by a program, so there "12" or a missing key is damage. It also has
# maps with arbitrary keys, and must come back unchanged, since it is fingerprinted and written again.
def misfit(value: Any, shape: Any, name: str = "content") -> str | None:
    """Returns the name of the first part of `value` that does not have its shape, or None if all of it does.

    A shape is a type; a list that holds the shape of every item; or a dict of shapes, in which the key `*` stands for
    all keys, and a key that ends in `?` may be missing or null.
    """
    expected_type = type(shape) if isinstance(shape, list | dict) else shape
    if not isinstance(value, expected_type):
        return name
    for part, part_shape, part_name in _parts(value, shape, name):
        if wrong_name := misfit(part, part_shape, part_name):
            return wrong_name
    return None


def _parts(value: Any, shape: Any, name: str) -> Iterator[tuple[Any, Any, str]]:
    """Yields each item of a list or dict that must be checked, with its shape and its name."""
    if isinstance(shape, list):
        for item in value:
            yield item, shape[0], name
    elif isinstance(shape, dict):
        for pattern, item_shape in shape.items():
            is_optional = pattern.endswith("?")
            keys = list(value) if pattern == "*" else [pattern.removesuffix("?")]
            for key in keys:
                if not is_optional or value.get(key) is not None:
                    yield value.get(key, _MISSING), item_shape, key
