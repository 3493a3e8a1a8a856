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
# Overriding a key unsets these others, which would otherwise win over it or conflict with it.
_UNSET_BY = {
    "steps": ("tokens", "epochs"),
    "epochs": ("tokens",),
    "branch": ("init",),
    "init": ("branch",),
}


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
        run, _ = runs.find(name)
        flat = stored(run.config(), path)
    else:
        flat = _run_config_file(path, size)
    return _to_config(_with_defaults(flat))


def _run_config_file(path: Path, size: str) -> Flat:
    """The values that the file's `get_config` returns."""
    make_config = usercode.with_size(path, "get_config", size)
    try:
        config = make_config()
    except (AttributeError, KeyError) as error:
        unknown = re.search(r'Key "(?P<key>\w+)" does not exist.*config is locked', str(error))
        if not unknown:
            raise
        closest = nearest(unknown["key"], _defaults("masked"))
        raise UserError(f"{path}: unknown config key {unknown['key']}: the nearest is {closest}") from None
    require(isinstance(config, ConfigDict), f"{path}: get_config must return a ConfigDict")

    # A task's file is looked for beside the config file first.
    flat = to_flat(config)
    task_name = str(flat.get("task.name"))
    task_file, _, _ = task_name.rpartition(":")
    if tasks.file_of(task_name) and (path.parent / task_file).is_file():
        flat["task.name"] = str(path.parent / task_name)
    return flat


def stored(flat: Flat, folder: Path) -> Flat:
    """Checks values that a run or a sweep recorded in `folder`, and returns them.

    They may name a task's file, but not one that came with the record: opening a run must not execute its code.
    """
    task_file = tasks.file_of(str(flat.get("task.name")))
    if task_file:
        root = _enclosing_sweep(folder) or folder
        came_with_record = Path(os.path.realpath(task_file)).is_relative_to(os.path.realpath(root))
        advice = "which are never run: read it, copy it elsewhere, and put that path in the record's task.name"
        require(not came_with_record, f"{root} names a task in its own files ({task_file}), {advice}")
    return flat


def _enclosing_sweep(folder: Path) -> Path | None:
    """The sweep that a run belongs to, which is at most two folders up."""
    for parent in list(folder.parents)[:2]:
        if storage.exists(parent / "sweep.json"):
            return parent
    return None


def locate(name: str) -> tuple[Path, str]:
    """The Python file or run directory that a CONFIG names, and the size after its colon, or ""."""
    stem = name
    size = ""
    with_size = re.fullmatch(r"(.*):([^/:]*)", name)
    if with_size and not os.path.exists(name):
        stem, size = with_size.groups()

    recipes = {path.stem: path for path in sorted(usercode.built_in("configs").glob("[a-z]*.py"))}
    if stem in recipes:
        return recipes[stem], size
    path = storage.to_path(stem)
    require(
        path.suffix == ".py" or (storage.exists(path) and path.is_dir()),
        f"{name} is not a config: name one of {', '.join(recipes)}, a .py file or a run directory",
    )
    return path, size


def user_file(name: str) -> Path | None:
    """The user's own Python file that a CONFIG names, if it names one."""
    path, _ = locate(name)
    if path.is_dir() or path.parent == usercode.built_in("configs"):
        return None
    return path


def to_flat(config: ConfigDict) -> Flat:
    """The config as one dict with dotted keys, such as `optim.lr`."""
    return schema.flatten(config.to_dict())


def override(flat: Flat, overrides: Mapping[str, Any]) -> Flat:
    """A copy of `flat` with these keys set. A new `task.name` drops the keys that the new task does not have."""
    lengths = [key for key in LENGTH_KEYS if key in overrides]
    require(len(lengths) < 2, f"{' and '.join(lengths)} are both given: give one")

    result = dict(flat)
    task_name = overrides.get("task.name", flat["task.name"])
    if task_name != flat["task.name"]:
        known_keys = _defaults(task_name)
        result = {key: value for key, value in flat.items() if key in known_keys}
    for key in overrides:
        for unset_key in _UNSET_BY.get(key, ()):
            result[unset_key] = None
    result.update(overrides)
    return result


def resolve(flat: Flat) -> Resolved:
    """Fills in the defaults, checks every value, and builds the settings and the task."""
    flat = _with_absolute_paths(_with_defaults(flat))
    settings = schema.build(Settings, flat)
    task_name = flat["task.name"]
    task = schema.build(tasks.find(task_name), flat, "task.")
    return Resolved(settings, task, _flatten(settings, task, task_name))


def _with_absolute_paths(flat: Flat) -> Flat:
    """With absolute paths, the stored config works from any folder."""
    flat = dict(flat)
    for key in ("data.train", "data.valid"):
        sources = schema.convert(key, flat[key], tuple[str, ...])
        flat[key] = [absolute(source, "builtin") for source in sources]
    for key in (*PATH_KEYS, "data.tfds_dir"):
        name = schema.convert(key, flat[key], str | None)
        built_in_names = tasks.BUILT_IN if key == "task.name" else ()
        flat[key] = absolute(name, *built_in_names) if name else name
    return flat


def absolute(name: str, *built_in_names: str) -> str:
    """`name` as an absolute path, unless it is built in or starts with `hf:` or `tfds:`."""
    if name in built_in_names or name.startswith(("hf:", "tfds:")):
        return name
    return str(storage.to_path(name))


def _flatten(settings: Settings, task: tasks.Task, task_name: str) -> Flat:
    """Every key and its value, with lists in place of tuples, as JSON has them."""
    nested = dataclasses.asdict(settings)
    nested["task"] = {"name": task_name, **dataclasses.asdict(task)}
    flat = schema.flatten(nested)
    return {key: list(value) if isinstance(value, tuple) else value for key, value in flat.items()}


def _defaults(task_name: str) -> Flat:
    task_class = tasks.find(task_name)
    return _flatten(Settings(), task_class(), task_name)


def _with_defaults(flat: Flat) -> Flat:
    """Adds the keys that are missing, and refuses unknown ones."""
    task_name = flat.get("task.name", "causal")
    default_values = _defaults(task_name)
    for key, value in flat.items():
        if key not in default_values and not _is_left_over(key, value):
            for_task = f" for task {task_name}" if key.startswith("task.") else ""
            raise UserError(f"unknown config key {key}{for_task}: the nearest is {nearest(key, default_values)}")
    return {key: flat.get(key, default) for key, default in default_values.items()}


def _is_left_over(key: str, value: Any) -> bool:
    """Setting `config.task.name` in Python leaves the old task's keys behind. At their defaults, they do no harm."""
    return any((key, value) in _defaults(task_name).items() for task_name in tasks.BUILT_IN)


def _to_config(flat: Flat) -> ConfigDict:
    """A locked ConfigDict, so that a misspelt key is an error."""

    def to_section(values: dict[str, Any]) -> ConfigDict:
        children = {key: to_section(value) if isinstance(value, dict) else value for key, value in values.items()}
        # Types are checked by `resolve`, which also takes 2e9 for an integer and one path for a list.
        return ConfigDict(children, type_safe=False)

    config = to_section(schema.nest(flat)).lock()
    config.task.unlock()  # Its keys depend on `task.name`.
    return config
