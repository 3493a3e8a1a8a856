"""Configs: loading a recipe, overriding its keys, and checking the result."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ml_collections import ConfigDict

from bertgpt import parts, tasks
from bertgpt.checkpoints import runs
from bertgpt.data import stages
from bertgpt.settings import OPTIMIZERS, Settings, at_least
from bertgpt.utils import console, schema, storage, usercode
from bertgpt.utils.errors import UserError, naming, nearest, require
from bertgpt.utils.schema import Flat
from bertgpt.utils.usercode import Code, CodeArgument

T = TypeVar("T")
LENGTH_KEYS = ("steps", "tokens", "epochs", "tokens_per_parameter")
PATH_KEYS = ("init", "branch", "tokenizer.path")
# Overriding a key unsets these others, which would otherwise win over it or conflict with it.
_UNSET_BY = {
    "steps": ("tokens", "epochs"),
    "epochs": ("tokens",),
    "tokens_per_parameter": ("steps", "tokens", "epochs"),
    "branch": ("init",),
    "init": ("branch",),
}
_HEAD_KEYS = ("model.heads", "model.head_size")
_NEED_BASE_WIDTH = ("model.base_depth", "optim.base_batch", "optim.base_tokens")
_BUILT_IN_OPTIMIZER_KEYS = [f"optim.{name}" for name in ("beta1", "beta2", "eps", "momentum", "muon_rms", "relative")]


class Resolved(NamedTuple):
    """A config that has been checked."""

    settings: Settings
    task: tasks.Task
    flat: Flat
    """Every key, with its value."""


def with_task(config: ConfigDict, task: str) -> ConfigDict:
    """The config with another task, at that task's defaults, for a recipe that builds on another."""
    others = {key: value for key, value in to_flat(config).items() if not key.startswith("task.")}
    return _to_config(_defaults(task) | others)


def defaults(task: str) -> ConfigDict:
    """Every key at its default, for a recipe to start from."""
    return _to_config(_defaults(task))


def pick(sizes: Mapping[str, T], size: str, others: str = "") -> T:
    """For recipes: the entry for `size`, or a message that lists the sizes, and names any `others`."""
    choices = ", ".join(filter(None, [*sizes, others]))
    require(size in sizes, f"this recipe has no size {size!r}: choose from {choices}")
    return sizes[size]


def get_config(name: str | os.PathLike[str], *, code: CodeArgument = ()) -> ConfigDict:
    """The config for a built-in name (`bert`, `gpt:small`), a Python file (`my.py:large`) or a run directory.

    For a run, `code` names the files of its own layers, optimizer, schedule and callbacks.
    """
    name = os.fspath(name)
    path, size = locate(name)
    if path.is_dir():
        run, _ = runs.find(name)
        flat = stored(run.config(), path, usercode.as_code(code), run.record()["code"])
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
    return beside(to_flat(config), path)


def beside(flat: Flat, file: Path) -> Flat:
    """For keys that were set in a user's `file`: each `FILE.py:Object` is looked for in its folder first."""

    def look_beside(role: str, name: str) -> str:
        named_file, _, _ = name.rpartition(":")
        return str(file.parent / name) if (file.parent / named_file).is_file() else name

    return parts.rename(flat, look_beside)


def stored(flat: Flat, folder: Path, code: Code = (), digests: Mapping[str, str] | None = None) -> Flat:
    """Checks values that a run or a sweep recorded in `folder`, and returns them. Opening it must not run its code.

    So each file that they name is replaced by one among `code`. Only a task's is run without that, and then not if it
    came with the record.
    """

    def permitted(role: str, name: str) -> str:
        path = usercode.file_of(name)
        assert path
        if role != "task" or path.name in [file.name for file in code]:
            with naming(str(folder)):
                return parts.stand_in(name, code, (digests or {}).get(role), may_differ=True)
        root = _enclosing_sweep(folder) or folder
        came_with_record = Path(os.path.realpath(path)).is_relative_to(os.path.realpath(root))
        advice = "which are never run: read it, and name it with --code"
        require(not came_with_record, f"{root} names a task in its own files ({path}), {advice}")
        return name

    return parts.rename(flat, permitted)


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
    """A copy of `flat` with these keys set. A new task, layer or optimizer drops the keys of the old one."""
    lengths = [key for key in LENGTH_KEYS if _is_set(overrides, key)]
    require(len(lengths) < 2, f"{' and '.join(lengths)} are both given: give one")

    result = dict(flat)
    task_name = overrides.get("task.name", flat["task.name"])
    if task_name != flat["task.name"]:  # Those that the new task has too are kept.
        known_keys = _defaults(task_name)
        result = {key: value for key, value in flat.items() if key in known_keys or not key.startswith("task.")}
    for name_key, prefix in parts.SECTIONS.items():
        if name_key in overrides and not usercode.is_same_object(str(overrides[name_key]), str(flat.get(name_key))):
            fixed_keys = _defaults("causal")
            result = {key: value for key, value in result.items() if key in fixed_keys or not key.startswith(prefix)}
    for key in overrides:
        for unset_key in _UNSET_BY.get(key, ()):
            result[unset_key] = None
    if "model.base_width" in overrides and not _is_set(overrides, "model.base_width"):
        result |= dict.fromkeys(_NEED_BASE_WIDTH)
    if flat.get("model.base_width") and "model.width" in overrides and not overrides.keys() & _HEAD_KEYS:
        result["model.heads"] = _heads_at(flat, schema.convert("model.width", overrides["model.width"], int))
    result.update(overrides)

    if result.get("optim.name", "adamw") not in OPTIMIZERS:
        for key in overrides.keys() & _BUILT_IN_OPTIMIZER_KEYS:
            console.say_once(f"warning: {key} does not reach {result['optim.name']}, whose keys are optim.args.*")
    return result


def _is_set(overrides: Mapping[str, Any], key: str) -> bool:
    """For a numeric key. A flag's value is still text here, and may be `none`."""
    return schema.convert(key, overrides.get(key), float | None) is not None


def _heads_at(flat: Flat, width: int) -> int:
    """The transfer rules need the head size to stay, so with them a new width changes the number of heads."""
    heads, remainder = divmod(flat["model.heads"] * width, flat["model.width"])
    if remainder or heads < 1:
        console.say_once(f"warning: model.width={width} changes the head size, so the tuned rates may not transfer")
        return flat["model.heads"]
    return heads


def resolve(flat: Flat) -> Resolved:
    """Fills in the defaults, checks every value, and builds the settings and the task."""
    flat = _with_absolute_paths(_with_defaults(flat))
    flat["data.stages"] = stages.parse(flat["data.stages"])
    settings = schema.build(Settings, flat)
    stages.declared(settings)  # It checks each one's values.
    model = parts.with_layers(settings.model, flat)
    settings = dataclasses.replace(settings, model=model, optim=parts.with_optimizer(settings.optim, flat))
    task_name = flat["task.name"]
    task = schema.build(tasks.find(task_name), flat, "task.")
    at_least(0, task, "task.", "z_loss")

    own_values = {}
    for key, argument in parts.own_keys(flat).items():
        own_values[key] = schema.as_json(schema.convert(key, flat.get(key, argument.default), argument.hint))
    return Resolved(settings, task, _flatten(settings, task, task_name) | own_values)


def default_values(flat: Flat) -> Flat:
    """The default of every key that a config with `flat`'s task and parts has."""
    own_defaults = {key: schema.as_json(argument.default) for key, argument in parts.own_keys(flat).items()}
    return _defaults(flat.get("task.name", "causal")) | own_defaults


def has_same_value(key: str, old: Any, new: Any) -> bool:
    """A user's file may have moved, since it is compared by its content."""
    if key in parts.ROLES and isinstance(old, str) and isinstance(new, str):
        return usercode.is_same_object(old, new)
    return old == new


def _with_absolute_paths(flat: Flat) -> Flat:
    """With absolute paths, the stored config works from any folder."""
    flat = parts.rename(flat, lambda role, name: absolute(name))
    for key in ("data.train", "data.valid", "data.held_out_of"):
        flat[key] = _absolute_sources(key, flat[key])
    for key in (*PATH_KEYS, "data.tfds_dir"):
        name = schema.convert(key, flat[key], str | None)
        flat[key] = absolute(name) if name else name
    flat["eval.tasks"] = _evaluations(flat["eval.tasks"])
    return flat


def _absolute_sources(key: str, sources: Any) -> list[str]:
    return [absolute(source, "builtin") for source in schema.convert(key, sources, tuple[str, ...])]


def _evaluations(given: Any) -> list[dict[str, Any]]:
    """The value of `eval.tasks` as a list of dicts, with absolute paths."""
    if isinstance(given, str) and "{" in given:
        try:
            given = json.loads(given)
        except ValueError as error:
            raise UserError(f"eval.tasks is not valid JSON: {error}") from None
    evaluations = []
    for entry in schema.convert("eval.tasks", given, tuple[Any, ...]):
        if isinstance(entry, str):
            task, _, data = entry.partition(":")
            entry = {"task": task, "data": data}
        is_whole = isinstance(entry, Mapping) and entry.get("task") and entry.get("data")
        require(is_whole, f"eval.tasks lists TASK:FILE, or dicts with a task and data, and not {entry!r}")
        paths = {key: _absolute_sources("eval.tasks", entry[key]) for key in ("data", "shots_from") if key in entry}
        evaluations.append({**entry, **paths})
    return evaluations


def absolute(name: str, *built_in_names: str) -> str:
    """`name` as an absolute path, unless it is built in or starts with `hf:` or `tfds:`."""
    if name in built_in_names or name.startswith(("hf:", "tfds:")):
        return name
    return str(storage.to_path(name))


def _flatten(settings: Settings, task: tasks.Task, task_name: str) -> Flat:
    """Every key and its value, with lists in place of tuples, as JSON has them."""
    return schema.values(settings) | {"task.name": task_name} | schema.values(task, "task.")


def _defaults(task_name: str) -> Flat:
    task_class = tasks.find(task_name)
    return _flatten(Settings(), task_class(), task_name)


def _with_defaults(flat: Flat) -> Flat:
    """Adds the keys that are missing, and refuses unknown ones. A part's own keys are left for `resolve` to add."""
    task_name = flat.get("task.name", "causal")
    known = default_values(flat)
    for key, value in flat.items():
        if key not in known and not _is_left_over(key, value):
            raise UserError(f"unknown config key {key}{_owner(key, flat)}: the nearest is {nearest(key, known)}")
    return _defaults(task_name) | {key: value for key, value in flat.items() if key in known}


def _owner(key: str, flat: Flat) -> str:
    """For a message: the name that decides whether the key exists."""
    if key.startswith("task."):
        return f" for task {flat.get('task.name', 'causal')}"
    for name_key, prefix in parts.SECTIONS.items():
        if key.startswith(prefix) and name_key in flat:
            return f" for {name_key}={flat[name_key]}"
    return ""


def _is_left_over(key: str, value: Any) -> bool:
    """Setting `config.task.name` in Python leaves the old task's keys behind. At their defaults, they do no harm."""
    return any((key, value) in _defaults(task_name).items() for task_name in tasks.BUILT_IN)


def _to_config(flat: Flat) -> ConfigDict:
    """A locked ConfigDict, so that a misspelt key is an error."""

    def to_section(values: dict[str, Any]) -> ConfigDict:
        children = {key: to_section(value) if isinstance(value, dict) else value for key, value in values.items()}
        # Types are checked by `resolve`, which also takes 2e9 for an integer and one path for a list.
        return ConfigDict(children, type_safe=False)

    nested = schema.nest(flat)
    nested["optim"].setdefault("args", {})
    config = to_section(nested).lock()
    for prefix in ("task.", "optim.groups.", *parts.SECTIONS.values()):  # Their keys depend on a name.
        config[prefix.removesuffix(".")].unlock()
    return config
