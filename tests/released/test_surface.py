"""surface.txt lists what users' programs may rely on. To add new names to it, run this file."""

import argparse
import importlib
import inspect
from pathlib import Path

import bertgpt
from bertgpt import cli, config, tasks, usercode

LISTED = Path(__file__).with_name("surface.txt")
FROM_FLAX = ("name", "parent", "scope", "replace")


def commands(package=cli, words=()):
    for name in package.COMMANDS:
        module, title = importlib.import_module(f"{package.__name__}.{name}"), " ".join([*words, name])
        yield f"command {title}"
        if hasattr(module, "COMMANDS"):
            yield from commands(module, [name])
            continue
        module.add_arguments(parser := argparse.ArgumentParser(add_help=False))
        for action in parser._actions:
            for flag in action.option_strings or [action.dest.upper()]:
                yield from (f"command {title} {flag} {choice}".strip() for choice in action.choices or [""])


def parameters(name, function):
    yield f"python {name}"
    for place, parameter in enumerate(inspect.signature(function).parameters.values() if callable(function) else ()):
        if parameter.name.startswith("_") or name == "Context":  # A user is given one, and never makes one.
            continue
        where = {parameter.KEYWORD_ONLY: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, place)
        yield f"python {name}({where}: {parameter.name})"


def members(cls, inherited):
    bases = [base for base in cls.__mro__[1:] if inherited and base.__module__.startswith("bertgpt")]
    return {member: value for owner in (*reversed(bases), cls) for member, value in vars(owner).items()}


def python(inherited):
    for name in bertgpt.__all__:
        found = getattr(bertgpt, name)
        yield from parameters(name, None if found is bertgpt.UserError else found)
        for member, value in members(found, inherited).items() if inspect.isclass(found) else ():
            if not member.startswith("_") and member not in (*getattr(found, "__annotations__", ()), *FROM_FLAX):
                yield from parameters(f"{name}.{member}", value)


def surface(inherited=False):
    keys = ((task, key) for task in tasks.BUILT_IN for key in config.to_flat(config.defaults(task)))
    named = ((kind, path.stem) for kind in ("configs", "experiments") for path in usercode.built_in(kind).glob("*.py"))
    return {
        *commands(),
        *python(inherited),
        *(f"key {key} of {task}" if key.startswith("task.") else f"key {key}" for task, key in keys),
        *map(" ".join, named),
    }


def test_nothing_public_is_removed_and_everything_public_is_listed():
    listed, found = set(LISTED.read_text().splitlines()), surface()
    assert not listed - surface(inherited=True), "these were released, and must keep working"
    assert not found - listed, f"run `python {__file__}`"


if __name__ == "__main__":
    LISTED.write_text("".join(f"{line}\n" for line in sorted({*LISTED.read_text().splitlines(), *surface()})))
