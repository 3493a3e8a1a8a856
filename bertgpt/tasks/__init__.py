"""Objectives, one to a file."""

import dataclasses
from pathlib import Path

from bertgpt import storage, usercode
from bertgpt.errors import require
from bertgpt.tasks.causal import Causal
from bertgpt.tasks.denoise import Denoise
from bertgpt.tasks.masked import Masked
from bertgpt.tasks.span import Span
from bertgpt.tasks.task import Layout, Task

__all__ = ["Layout", "Task", "file_of", "find"]

BUILT_IN: dict[str, type[Task]] = {"causal": Causal, "masked": Masked, "span": Span, "denoise": Denoise}


def file_of(name: str) -> Path | None:
    """The file in `path.py:Object`."""
    path = name.rpartition(":")[0]
    return storage.to_path(path) if path.endswith(".py") else None


def find(name: str) -> type[Task]:
    if (path := file_of(name)) is None:
        require(name in BUILT_IN, f"task.name={name} is unknown: use {', '.join(BUILT_IN)} or FILE.py:Class")
        return BUILT_IN[name]
    found = usercode.load_object(path, name.rpartition(":")[2])
    require(isinstance(found, type) and issubclass(found, Task), f"{name} is not a subclass of bertgpt.Task")
    for field in dataclasses.fields(found):
        require(field.default is not dataclasses.MISSING, f"{name}: the field {field.name} needs a default")
    return found
