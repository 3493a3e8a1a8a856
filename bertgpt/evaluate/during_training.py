"""The entries of `eval.tasks`, as the options of `eval`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from bertgpt.evaluate.options import TASKS, Options
from bertgpt.utils import schema
from bertgpt.utils.errors import naming, nearest, require

_EXAMPLES_TRIED = 4
_TOKENS_TRIED = 256


def parse(entries: Sequence[Mapping[str, Any]]) -> dict[str, Options]:
    """Each evaluation by its name, which is its task unless it has one of its own."""
    known = ["name", *schema.field_types(Options)]
    evaluations = {}
    for entry in entries:
        with naming("eval.tasks"):
            for key in entry:
                require(key in known, f"there is no option {key}: the nearest is {nearest(key, known)}")
            options = schema.build(Options, dict(entry))
            name = str(entry.get("name") or options.task)
            require(name not in evaluations, f"two are called {name}: give one a name")
            evaluations[name] = options
    return evaluations


def files(entries: Sequence[Mapping[str, Any]]) -> list[str]:
    """Every file and data set that the evaluations read."""
    return [name for options in parse(entries).values() for name in options.files]


def check_files(evaluations: Mapping[str, Options]) -> None:
    for options in evaluations.values():
        with naming("eval.tasks"):
            options.check_files()


def shortened(options: Options) -> Options:
    if "max_tokens" in TASKS[options.task]:
        return dataclasses.replace(options, max_tokens=_TOKENS_TRIED)
    return dataclasses.replace(options, limit=min(options.limit or _EXAMPLES_TRIED, _EXAMPLES_TRIED))
