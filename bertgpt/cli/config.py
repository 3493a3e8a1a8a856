"""List the config keys, with the type, default and meaning of each.

A recipe overrides many of the defaults. With --config, its values are shown too, with the keys of its own task.

examples:
  bertgpt config optim.
  bertgpt config task. --config bert
  bertgpt config model. --config modern_gpt:small --config.model.kv_heads=4
"""

import dataclasses
import re
import textwrap
import types
import typing
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any, Literal

from bertgpt.cli import common
from bertgpt.utils import console, field_docs, schema
from bertgpt.utils.errors import nearest, require
from bertgpt.utils.schema import as_flag_value

_LINE_WIDTH = 100
_EXPERTS = {"model.mlp.name": "experts"}  # With no config, the keys of this built-in part are listed too.
_DEFAULTS_NOTE = "A recipe overrides many of these defaults. Add --config CONFIG to see its values."
_PAGE_OPENING = """\
# Config keys

Set any key with `--config.KEY=VALUE`. `bertgpt config` lists the keys that start with a prefix:

```sh
bertgpt config optim.                       # Types, defaults and meanings, as on this page.
bertgpt config optim. --config modern_gpt   # The same, with that recipe's values.
```

**The defaults below apply only where the [recipe](recipes.md) sets nothing, and every recipe overrides many of them.**
In a flag, a list is comma-separated, `2e9` is an integer, and `none` unsets a key.

This page is generated from the fields of the config's dataclasses by `bertgpt config --markdown > docs/config.md`.
"""


@dataclasses.dataclass(frozen=True)
class Key:
    key: str
    type: str
    default: Any
    description: str
    """Empty if the field has none."""
    task: str | None = None
    """The task that has this key. None if every config has it."""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("prefix", metavar="PREFIX", nargs="?", default="", help="only the keys that start with this")
    common.add_config(parser, required=False)
    parser.add_argument("--markdown", action="store_true", help="print the whole reference, which is docs/config.md")


def run(args: Namespace) -> None:
    require(args.config or not args.overrides, "--config.KEY=VALUE needs --config")
    if args.markdown:
        require(not (args.prefix or args.config or args.json), "--markdown takes no PREFIX, --config or --json")
        print(markdown_page(), end="")
        return
    from bertgpt import tasks

    values = None
    task_names = list(tasks.BUILT_IN)
    if args.config:
        values = common.job(args).config.flat
        task_names = [values["task.name"]]

    keys = _matching(all_keys(task_names) + _own_keys(values or _EXPERTS), args.prefix)
    results = [dataclasses.asdict(key) for key in keys]
    if values is not None:
        for result in results:
            result["value"] = values[result["key"]]
    common.emit(args, {"results": results}, _text_lines(keys, values))


def all_keys(task_names: list[str]) -> list[Key]:
    """The keys of every config, then those of each of these tasks."""
    from bertgpt import tasks
    from bertgpt.settings import Settings

    task_description = (
        f"The training objective: {', '.join(f'`{name}`' for name in tasks.BUILT_IN)}, or `FILE.py:Class` for your "
        "own subclass of `bertgpt.Task`. The other `task.*` keys are the fields of its class."
    )
    keys = [*_keys_of(Settings()), Key("task.name", "str", "causal", task_description)]
    for name in task_names:
        task_class = tasks.find(name)
        keys += _keys_of(task_class(), "task.", task=name)
    return keys


def _own_keys(flat: dict[str, Any]) -> list[Key]:
    """The keys that exist because of the layers, the optimizer and the groups that a config names."""
    from bertgpt import parts
    from bertgpt.settings import OwnGroup

    keys = []
    for key, argument in parts.own_keys(flat).items():
        section, _, name = key.rpartition(".")
        description = ""
        if section.startswith("model."):
            layer_name = flat[f"{section}.name"]
            layer = parts.find_layer(section.removeprefix("model."), layer_name)
            description = f"For `{layer_name}`. {field_docs.descriptions(layer).get(name, '')}".strip()
        elif section.startswith("optim.groups."):
            description = field_docs.descriptions(OwnGroup)[name]
        keys.append(Key(key, _type_name(argument.hint), argument.default, description))
    return keys


def _keys_of(defaults: Any, prefix: str = "", task: str | None = None) -> Iterator[Key]:
    """A key for each field of a dataclass instance, and of the dataclasses inside it."""
    hints = typing.get_type_hints(type(defaults))
    descriptions = field_docs.descriptions(type(defaults))
    for field in schema.key_fields(defaults):
        key = prefix + field.name
        default = getattr(defaults, field.name)
        if dataclasses.is_dataclass(default):
            yield from _keys_of(default, f"{key}.", task)
        else:
            yield Key(key, _type_name(hints[field.name]), default, descriptions.get(field.name, ""), task)


def _type_name(hint: Any) -> str:
    """A type as a flag's user sees it, such as `list of float` or `layer | rms`."""
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return " | ".join(map(_type_name, arguments))
    if origin is Literal:
        return " | ".join(map(str, arguments))
    if origin in (tuple, list) and arguments:
        return f"list of {_type_name(arguments[0])}"
    if hint is Any:
        return "text or dict"
    if hint is types.NoneType:
        return "none"
    return getattr(hint, "__name__", str(hint))


def _matching(keys: list[Key], prefix: str) -> list[Key]:
    matches = [key for key in keys if key.key.startswith(prefix)]
    closest = nearest(prefix, (key.key for key in keys))
    require(matches, f"no config key starts with {prefix!r}: the nearest is {closest}")
    return matches


def _text_lines(keys: list[Key], values: dict[str, Any] | None) -> Iterator[str]:
    for key in keys:
        details = f"{key.type}; default {as_flag_value(key.default)}"
        if values is not None:
            heading = f"{key.key} = {as_flag_value(values[key.key])}  ({details})"
        elif key.task:
            heading = f"{key.key}  (task {key.task}; {details})"
        else:
            heading = f"{key.key}  ({details})"
        yield console.visible(heading)
        for line in textwrap.wrap(console.visible(key.description), _LINE_WIDTH, break_on_hyphens=False):
            yield f"    {line}"
    if values is None:
        yield f"\n{_DEFAULTS_NOTE}"


def markdown_page() -> str:
    """The text of docs/config.md: a table for each section of the config, and one for each built-in task."""
    from bertgpt import tasks
    from bertgpt.settings import Settings

    keys = all_keys(list(tasks.BUILT_IN)) + _own_keys(_EXPERTS)
    sections: dict[str, list[Key]] = {}
    for key in keys:
        if key.task is None:
            section, _, _ = key.key.partition(".")
            sections.setdefault(section if "." in key.key else "", []).append(key)

    summaries = field_docs.descriptions(Settings)
    parts = [_PAGE_OPENING, "## Top-level keys\n", _markdown_table(sections[""])]
    for section in sorted(sections.keys() - {"", "task"}):
        parts += [f"## {section}\n", f"{_escape(summaries[section])}\n", _markdown_table(sections[section])]
    shared_keys = list(_keys_of(tasks.Task(), "task."))
    parts += ["## task\n", _markdown_table(sections["task"] + shared_keys)]
    for name in tasks.BUILT_IN:
        task_keys = [key for key in keys if key.task == name and key.key not in [shared.key for shared in shared_keys]]
        if task_keys:
            parts += [f"### Keys of `{name}`\n", _markdown_table(task_keys)]
    return "\n".join(parts)


def _markdown_table(keys: list[Key]) -> str:
    lines = ["| Key | Type | Default | Meaning |", "|---|---|---|---|"]
    for key in keys:
        cells = [f"`{key.key}`", key.type, f"`{as_flag_value(key.default)}`", key.description]
        lines.append(f"| {' | '.join(map(_escape, cells))} |")
    return "\n".join(lines) + "\n"


def _escape(text: str) -> str:
    """Keeps `code spans`, and escapes whatever else Markdown would take for markup or for the end of a cell."""
    parts = []
    for index, part in enumerate(re.split(r"(`[^`]+`)", text)):
        is_code = index % 2 == 1
        special = r"\|" if is_code else r"[\\`*_\[\]<>|&~$]"
        parts.append(re.sub(special, r"\\\g<0>", part))
    return "".join(parts)
