"""The command line. Each command is a module with a docstring, `add_arguments` and `run`.

Those modules import JAX only inside `run`, so that `--help` answers at once.
"""

import argparse
import contextlib
import importlib
import io
import os
import sys
from collections.abc import Iterator, Sequence
from typing import NoReturn

import bertgpt
from bertgpt.utils import console, signals
from bertgpt.utils.errors import Failed, Stopped, UserError, nearest, require, writing

COMMANDS: tuple[str, ...] = (
    "demo",
    "train",
    "tokenizer",
    "prepare",
    "info",
    "batch",
    "finetune",
    "predict",
    "eval",
    "generate",
    "fill",
    "score",
    "embed",
    "search",
    "export",
    "sweep",
    "report",
    "scaling",
    "check",
    "plan",
    "launch",
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        keys = message.startswith("unrecognized arguments: --") and self.get_default("overrides") is not None
        raise UserError(f"{message} ({'a config key is set as --config.KEY=VALUE; ' * keys}see {self.prog} --help)")


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model may write what the terminal cannot show.
    resumable = argv[:1] in (["train"], ["finetune"], ["sweep"], ["demo"], ["prepare"], ["launch"])
    try:
        with _interruptible(), writing():
            _dispatch(argv)
            sys.stdout.flush()
    except (UserError, Failed) as error:
        console.error(error)
        return 2 if isinstance(error, UserError) else 1
    except Stopped:
        return 75
    except KeyboardInterrupt:
        console.say("Stopped. Run the same command to go on." if resumable else "Stopped.")
        return 75 if resumable else 1
    except BrokenPipeError:  # As under `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return 0


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """SIGINT and SIGTERM end in KeyboardInterrupt, even where a native library's import turns it into another error."""
    caught = []

    def interrupt() -> None:
        caught.append(True)
        raise KeyboardInterrupt

    try:
        with signals.handled(interrupt):
            yield
    except Exception:
        if caught:
            raise KeyboardInterrupt from None
        raise


def _dispatch(argv: list[str]) -> None:
    if not argv or argv[0] in ("-h", "--help", "--version"):
        print(f"bertgpt {bertgpt.__version__}" if argv[:1] == ["--version"] else _overview())
        return
    module, words, choices = "bertgpt.cli", ["bertgpt"], COMMANDS
    while choices:  # A package is a group of commands.
        name, *argv = argv
        known = f"there is no command {' '.join([*words[1:], name])!r}: the nearest is {nearest(name, choices)}"
        require(name in choices, known)
        command = importlib.import_module(module := f"{module}.{name}")
        words, choices = [*words, name], getattr(command, "COMMANDS", ())
        if choices and argv[:1] in ([], ["-h"], ["--help"]):
            print(f"usage: {' '.join(words)} COMMAND [--help]\n\n{command.__doc__}\n{_listing(module, choices)}")
            return
    formatter = argparse.RawDescriptionHelpFormatter
    parser = _Parser(" ".join(words), description=command.__doc__, formatter_class=formatter, allow_abbrev=False)
    command.add_arguments(parser)
    overrides, rest = _split_overrides(argv) if parser.get_default("overrides") is not None else ({}, argv)
    rest = _join_values(rest, "--apache-beam")
    # Python's intermixed parsing loses track of `--`, and plain parsing needs the texts in one stretch.
    args = parser.parse_args(rest) if "--" in rest else parser.parse_intermixed_args(rest)
    args.overrides = overrides
    command.run(args)


def _split_overrides(argv: list[str]) -> tuple[dict[str, str], list[str]]:
    """Takes out each `--config.KEY=VALUE` and `--config.KEY VALUE`; and a sweep's `--then.KEY`, as `then.KEY`."""
    overrides, rest, words = {}, [], iter(argv)
    for word in words:
        if not word.startswith(("--config.", "--then.")):
            rest.append(word)
            continue
        key, equals, value = word.removeprefix("--").removeprefix("config.").partition("=")
        overrides[key] = value if equals else next(words, "--")
        require(equals or not overrides[key].startswith("--"), f"{word} needs a value, as in {word}=VALUE")
    return overrides, rest


def _join_values(argv: list[str], flag: str) -> list[str]:
    """For a flag whose value is itself flags, which argparse would take for ours."""
    words = iter(argv)
    return [f"{flag}={next(words, '')}" if word == flag else word for word in words]


def _listing(package: str, commands: Sequence[str]) -> str:
    summaries = {name: str(importlib.import_module(f"{package}.{name}").__doc__) for name in commands}
    return "commands:" + "".join(f"\n  {name:11}{summary.splitlines()[0]}" for name, summary in summaries.items())


def _overview() -> str:
    return (
        f"usage: bertgpt COMMAND [--help]\n\n{bertgpt.__doc__}\n\n{_listing(__name__, COMMANDS)}\n\nexample:\n"
        "  bertgpt train --config modern_gpt --config.data.train=corpus/ --workdir runs/gpt"
    )
