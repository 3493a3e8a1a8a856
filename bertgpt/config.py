"""Configs: loading a recipe, overriding its keys, and checking the result."""

import dataclasses
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ml_collections import ConfigDict

from bertgpt import tasks
from bertgpt.checkpoints import runs
from bertgpt.settings import Settings
from bertgpt.utils import schema, storage, usercode
from bertgpt.utils.errors import UserError, nearest, require
from bertgpt.utils.schema import Flat

T = TypeVar("T")
LENGTH_KEYS = ("steps", "tokens", "epochs")
PATH_KEYS = ("init", "branch", "tokenizer.path", "task.name")


class Resolved(NamedTuple):
    """A config that has been checked."""

    settings: Settings
    task: tasks.Task
    flat: Flat
    """Every key, with its value."""


def defaults(task: str) -> ConfigDict:
    """Every key at its default, for a recipe to start from."""
    return _to_config(_defaults(task))


def pick(sizes: Mapping[str, T], size: str) -> T:
    """For recipes: the entry for `size`, or a message that lists the sizes."""
    require(size in sizes, f"this recipe has no size {size!r}: choose from {', '.join(sizes)}")
    return sizes[size]


def get_config(name: str | os.PathLike[str]) -> ConfigDict:
    """The config for a built-in name (`bert`, `gpt:small`), a Python file (`my.py:large`) or a run directory."""
    name = os.fspath(name)
    path, size = locate(name)
    if path.is_dir():
        return _to_config(_with_defaults(stored(runs.find(name)[0].config(), path)))
    make = usercode.with_size(path, "get_config", size)
    try:
        config = make()
    except (AttributeError, KeyError) as error:
        if not (unknown := re.search(r'Key "(\w+)" does not exist.*config is locked', str(error))):
            raise
        closest = nearest(unknown[1], _defaults("masked"))
        raise UserError(f"{path}: unknown config key {unknown[1]}: the nearest is {closest}") from None
    require(isinstance(config, ConfigDict), f"{path}: get_config must return a ConfigDict")
    flat = to_flat(config)
    task = str(flat.get("task.name"))
    if tasks.file_of(task) and (path.parent / task.rpartition(":")[0]).is_file():  # Beside the config file.
        flat["task.name"] = str(path.parent / task)
    return _to_config(_with_defaults(flat))


def stored(flat: Flat, folder: Path) -> Flat:
    """Values that a run or a sweep recorded. They may name a task's file, but not one that came in the same folder."""
    if file := tasks.file_of(str(flat.get("task.name"))):
        folder = next((root for root in list(folder.parents)[:2] if storage.exists(root / "sweep.json")), folder)
        advice = "which are never run: read it, copy it elsewhere, and put that path in the record's task.name"
        inside = Path(os.path.realpath(file)).is_relative_to(os.path.realpath(folder))
        require(not inside, f"{folder} names a task in its own files ({file}), {advice}")
    return flat


def locate(name: str) -> tuple[Path, str]:
    """The Python file or run directory that a CONFIG names, and its size or ""."""
    sized = re.fullmatch(r"(.*):([^/:]*)", name)
    stem, size = sized.groups() if sized and not os.path.exists(name) else (name, "")
    recipes = {path.stem: path for path in sorted(usercode.built_in("configs").glob("[a-z]*.py"))}
    if stem in recipes:
        return recipes[stem], size
    path = storage.to_path(stem)
    known = f"{name} is not a config: name one of {', '.join(recipes)}, a .py file or a run directory"
    require(path.suffix == ".py" or (storage.exists(path) and path.is_dir()), known)
    return path, size


def user_file(name: str) -> Path | None:
    """The user's own Python file that a CONFIG names, if it names one."""
    path, _ = locate(name)
    return None if path.is_dir() or path.parent == usercode.built_in("configs") else path


def to_flat(config: ConfigDict) -> Flat:
    return schema.flatten(config.to_dict())


def override(flat: Flat, overrides: Mapping[str, Any]) -> Flat:
    """Sets keys. Another `task.name` brings its own. A length unsets the others, as `init` and `branch` do."""
    lengths = [key for key in LENGTH_KEYS if key in overrides]
    require(len(lengths) < 2, f"{' and '.join(lengths)} are both given: give one")
    if (name := overrides.get("task.name", flat["task.name"])) != flat["task.name"]:
        known = _defaults(name)
        flat = {key: value for key, value in flat.items() if key in known}
    replaces = {"steps": ("tokens", "epochs"), "epochs": ("tokens",), "branch": ("init",), "init": ("branch",)}
    return {**flat, **{other: None for key in overrides for other in replaces.get(key, ())}, **overrides}


def resolve(flat: Flat) -> Resolved:
    flat = _with_defaults(flat)
    # Paths become absolute, so that the stored config works from any folder.
    for key in ("data.train", "data.valid"):
        flat[key] = [absolute(name, "builtin") for name in schema.convert(key, flat[key], tuple[str, ...])]
    for key in (*PATH_KEYS, "data.tfds_dir"):
        name = schema.convert(key, flat[key], str | None)
        flat[key] = name and absolute(name, *tasks.BUILT_IN if key == "task.name" else ())
    settings, task = schema.build(Settings, flat), schema.build(tasks.find(flat["task.name"]), flat, "task.")
    return Resolved(settings, task, _values(settings, task, flat["task.name"]))


def absolute(name: str, *words: str) -> str:
    return name if name in words or name.startswith(("hf:", "tfds:")) else str(storage.to_path(name))


def _values(settings: Settings, task: tasks.Task, task_name: str) -> Flat:
    flat = schema.flatten({**dataclasses.asdict(settings), "task": {"name": task_name, **dataclasses.asdict(task)}})
    return {key: list(value) if isinstance(value, tuple) else value for key, value in flat.items()}


def _defaults(task_name: str) -> Flat:
    return _values(Settings(), tasks.find(task_name)(), task_name)


def _with_defaults(flat: Flat) -> Flat:
    """Adds the keys that are missing, and refuses unknown ones."""
    name = flat.get("task.name", "causal")
    known = _defaults(name)
    # Setting `config.task.name` in Python leaves the old task's keys behind. Untouched, they do no harm.
    leftovers = [item for other in tasks.BUILT_IN for item in _defaults(other).items()]
    for key, value in flat.items():
        if key not in known and (key, value) not in leftovers:
            whose = f" for task {name}" if key.startswith("task.") else ""
            raise UserError(f"unknown config key {key}{whose}: the nearest is {nearest(key, known)}")
    return {key: flat.get(key, default) for key, default in known.items()}


def _to_config(flat: Flat) -> ConfigDict:
    # Types are checked by `resolve`, which also takes 2e9 for an integer and one path for a list.
    def section(values: dict[str, Any]) -> ConfigDict:
        children = {key: section(value) if isinstance(value, dict) else value for key, value in values.items()}
        return ConfigDict(children, type_safe=False)

    config = section(schema.nest(flat)).lock()
    config.task.unlock()  # Its keys depend on `task.name`.
    return config
