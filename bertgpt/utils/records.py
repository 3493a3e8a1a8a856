"""The JSON file, with a format version, that describes each stored thing."""

import json
from pathlib import Path
from typing import Any

from bertgpt.utils import storage
from bertgpt.utils.errors import UserError, require


class Damaged(UserError):
    """A record that makes no sense, as opposed to one that cannot be opened or is of a newer format."""


def write(path: Path, version: int, record: dict[str, Any]) -> None:
    storage.write_whole(path, json.dumps({"format": version, **record}, indent=2).encode() + b"\n")


def read(path: Path, version: int, shape: dict[str, Any], remedy: str = "") -> dict[str, Any]:
    """Reads what `write` wrote, in format `version` or an older one. It must have the `shape`: see `misfit`."""
    damaged = f"{path} is damaged, or was not written by bertgpt"
    remedy = remedy and f". {remedy}"
    try:
        content = storage.read(path)
        require(content is not None, f"cannot read {path}: no such file")
        record = json.loads(content or b"")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError):
        raise Damaged(damaged + remedy) from None
    if misfit(record, {"format": int}):
        raise Damaged(damaged + remedy)
    found = record["format"]
    require(found <= version, f"{path} has format {found} and this bertgpt reads up to {version}: upgrade it")
    if where := misfit(record, shape):
        raise Damaged(f"{damaged}: see its {where}{remedy}")
    return record


def seal(record: dict[str, Any]) -> dict[str, Any]:
    """Adds a fingerprint, for a record in which a changed digit would pass unseen."""
    return record | {"fingerprint": storage.fingerprint(record)}


def unseal(sealed: dict[str, Any]) -> dict[str, Any]:
    """What `seal` was given. It raises ValueError if that has changed."""
    record = {key: value for key, value in sealed.items() if key != "fingerprint"}
    if sealed.get("fingerprint") != storage.fingerprint(record):
        raise ValueError("the record does not match its fingerprint")
    return record


def misfit(value: Any, shape: Any, name: str = "content") -> str | None:
    """The name of the first part of `value` that does not have its shape.

    A shape is a type; a list of the shape of every item; or a dict of shapes, in which the key `*` stands for all keys
    and one that ends in `?` may be missing or null.
    """
    if not isinstance(value, type(shape) if isinstance(shape, list | dict) else shape):
        return name
    parts = [(item, shape[0], name) for item in value] if isinstance(shape, list) else []
    if isinstance(shape, dict) and isinstance(value, dict):
        for key, inner in shape.items():
            names = value if key == "*" else [key.removesuffix("?")]
            needed = (own for own in names if value.get(own) is not None or not key.endswith("?"))
            parts += [(value.get(own, ...), inner, own) for own in needed]
    return next(filter(None, (misfit(*part) for part in parts)), None)
