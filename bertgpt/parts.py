"""The parts that a config chooses by name: layers, the optimizer, the schedule and callbacks.

A name is a built-in one or `FILE.py:Object`. The object's fields, or its arguments, become config keys.
"""

import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import flax.linen as nn
import optax

from bertgpt.model.arch import PARTS, Arch, Part
from bertgpt.model.experts import Experts
from bertgpt.settings import OPTIMIZERS, SCHEDULES, Optim, OwnGroup
from bertgpt.utils import schema, usercode
from bertgpt.utils.errors import UserError, nearest, require
from bertgpt.utils.schema import Argument, Flat

A = TypeVar("A", bound=Arch)

# The keys that may name a user's file, with the role under which a run records that file's hash.
ROLES = {
    "task.name": "task",
    **{f"model.{part}.name": f"model.{part}" for part in PARTS},
    "optim.name": "optim",
    "optim.schedule": "schedule",
    "log.callbacks": "callback",
}
# For each name that has keys of its own, their prefix.
SECTIONS = {**{f"model.{part}.name": f"model.{part}." for part in PARTS}, "optim.name": "optim.args."}
RATE_ARGUMENTS = ("learning_rate", "lr", "max_learning_rate")

_BUILT_IN_LAYERS: dict[str, dict[str, Any]] = {"mlp": {"experts": Experts}}
_OPTAX = "optax:"
_GROUP_KEY = re.compile(r"optim\.groups\.(?P<group>\w+)\.\w+")


def rename(flat: Flat, change: Callable[[str, str], str]) -> Flat:
    """A copy of `flat` with `change(role, name)` in place of each `FILE.py:Object`."""

    def renamed(role: str, name: Any) -> Any:
        return change(role, name) if isinstance(name, str) and usercode.file_of(name) else name

    flat = dict(flat)
    for key in [key for key in ROLES if key in flat]:
        if key == "log.callbacks":
            names = schema.convert(key, flat[key], tuple[str, ...])
            flat[key] = [renamed(f"{ROLES[key]}-{number}", name) for number, name in enumerate(names)]
        else:
            flat[key] = renamed(ROLES[key], flat[key])
    return flat


def files(flat: Flat) -> dict[str, Path]:
    """The user's files that these keys name, by role."""
    found = {}

    def note(role: str, name: str) -> str:
        found[role] = usercode.file_of(name)
        return name

    rename(flat, note)
    return {role: path for role, path in found.items() if path}


def stand_in(name: str, code: usercode.Code, digest: str | None, may_differ: bool) -> str:
    """A stored `FILE.py:Object`, with the file among `code` that has its hash. A stored name itself is never run.

    With `may_differ`, a file of the same name will do.
    """
    stored_file = usercode.file_of(name)
    assert stored_file
    for path in code:
        if usercode.has_digest(path, digest):
            return usercode.in_file(name, path)
    for path in code:
        if path.name == stored_file.name:
            advice = "give --code the copy in code/, or in the code/from-step-N/ that led to this checkpoint"
            require(may_differ, f"{path}, or a module that it imports, has changed: {advice}")
            return usercode.in_file(name, path)
    raise UserError(
        f"it needs {Path(name).name}, and stored code is never run: read {stored_file.name} (a copy is in code/), "
        f"and pass --code {stored_file.name}, or in Python, code="
    )


def own_keys(flat: Flat) -> dict[str, Argument]:
    """The keys that exist because of the names in `flat`: layers' fields, an optimizer's arguments, and groups."""
    keys: dict[str, Argument] = {}
    for part in PARTS:
        fields = _layer_fields(part, flat.get(f"model.{part}.name", "standard"))
        keys |= {f"model.{part}.{name}": field for name, field in fields.items()}
    arguments = _optimizer_arguments(flat.get("optim.name", "adamw"))
    keys |= {f"optim.args.{name}": argument for name, argument in arguments.items()}
    for group in _own_groups(flat):
        fields = schema.arguments(OwnGroup)
        keys |= {f"optim.groups.{group}.{name}": field for name, field in fields.items()}
    return keys


def _given(flat: Flat, prefix: str, arguments: Mapping[str, Argument]) -> tuple[tuple[str, Any], ...]:
    """The values to call an object with. An unset argument is left out, so that it takes its own default."""
    values = []
    for name, argument in arguments.items():
        value = schema.convert(prefix + name, flat.get(prefix + name, argument.default), argument.hint)
        require(value is not None or not argument.is_required, f"{prefix}{name} has no default: set it")
        if value is not None or argument.default is not None:
            values.append((name, value))
    return tuple(values)


# Layers.


def find_layer(part: str, name: str) -> Any:
    """The class that `model.PART.name` names. None is the standard one."""
    built_in = {"standard": None, **_BUILT_IN_LAYERS.get(part, {})}
    if name in built_in:
        return built_in[name]
    key = f"model.{part}.name"
    name = schema.convert(key, name, str)
    require(usercode.file_of(name), f"{key}={name} is unknown: use {', '.join(built_in)} or FILE.py:Class")
    module = usercode.find(name)
    require(
        isinstance(module, type) and issubclass(module, nn.Module), f"{name} is not a subclass of flax.linen.Module"
    )
    try:
        inspect.signature(module.__call__).bind("self", "x", "context")
    except TypeError:
        raise UserError(f"{name} must have the method __call__(self, x, context)") from None
    return module


def _layer_fields(part: str, name: str) -> dict[str, Argument]:
    module = find_layer(part, name)
    if module is None:
        return {}
    fields = schema.arguments(module, but=("arch", "name", "parent"))
    require("layers" not in fields, f"{name}: rename the field `layers`, since model.{part}.layers is the pattern")
    return fields


def with_layers(arch: A, flat: Flat) -> A:
    """Gives each of the architecture's parts its class, and the values in `flat` for that class's fields."""
    changes = {}
    for name in PARTS:
        part = getattr(arch, name)
        fields = _given(flat, f"model.{name}.", _layer_fields(name, part.name))
        changes[name] = dataclasses.replace(part, module=find_layer(name, part.name), fields=fields)
    return dataclasses.replace(arch, **changes)


def is_same_layer(one: Part, other: Part) -> bool:
    """Whether both name one class. A user's file may be in two places."""
    files = usercode.file_of(one.name), usercode.file_of(other.name)
    if not all(files):
        return one.name == other.name
    digests = {usercode.digest(file) for file in files if file}
    return len(digests) == 1 and one.module.__name__ == other.module.__name__


def arch_keys(arch: Arch) -> Flat:
    """The architecture as `model.*` keys."""
    flat = schema.values(arch, "model.")
    for name, part in arch.own_parts.items():
        flat |= {f"model.{name}.{field}": schema.as_json(value) for field, value in part.fields}
    return flat


# The optimizer and the schedule.


def find_optimizer(name: str) -> Any:
    """The function that `optim.name` names. None is a built-in optimizer."""
    if name in OPTIMIZERS:
        return None
    name = schema.convert("optim.name", name, str)
    if name.startswith(_OPTAX):
        return _find_in_optax(name.removeprefix(_OPTAX).removeprefix("contrib."))
    choices = f"{', '.join(OPTIMIZERS)}, optax:NAME or FILE.py:Object"
    require(usercode.file_of(name), f"optim.name must be one of {choices}, not {name!r}")
    return _find_function(name)


def _find_in_optax(name: str) -> Any:
    members = vars(optax.contrib) | vars(optax)
    functions = {key: value for key, value in members.items() if inspect.isfunction(value)}
    require(name in functions, f"optim.name: Optax has no {name}, and the nearest is {nearest(name, functions)}")
    return functions[name]


def _find_function(name: str) -> Any:
    function = usercode.find(name)
    require(callable(function), f"{name} must be a function, and is a {type(function).__name__}")
    return function


def _optimizer_arguments(name: str) -> dict[str, Argument]:
    function = find_optimizer(name)
    if function is None:
        return {}
    arguments = schema.arguments(function, but=(*RATE_ARGUMENTS, "roles"))
    if "weight_decay" in arguments:  # The step applies `optim.weight_decay`, so the optimizer's own starts off.
        arguments["weight_decay"] = Argument(float, 0.0)
    return arguments


def _own_groups(flat: Flat) -> list[str]:
    matches = [_GROUP_KEY.fullmatch(key) for key in flat]
    names = {match["group"] for match in matches if match}
    return sorted(names - set(vars(Optim().groups)))


def with_optimizer(optim: Optim, flat: Flat) -> Optim:
    """Gives the settings the functions that they name, with the arguments and the groups in `flat`."""
    schedule_function = None
    if optim.schedule not in SCHEDULES:
        choices = f"{', '.join(SCHEDULES)} or FILE.py:function"
        require(usercode.file_of(optim.schedule), f"optim.schedule must be one of {choices}, not {optim.schedule!r}")
        schedule_function = _find_function(optim.schedule)

    own_groups = []
    for name in _own_groups(flat):
        prefix = f"optim.groups.{name}."
        require(flat.get(f"{prefix}match"), f"{prefix}match is not set: a group of your own needs a pattern of paths")
        own_groups.append((name, schema.build(OwnGroup, flat, prefix)))
    return dataclasses.replace(
        optim,
        function=find_optimizer(optim.name),
        args=_given(flat, "optim.args.", _optimizer_arguments(optim.name)),
        schedule_function=schedule_function,
        own_groups=tuple(own_groups),
    )
