"""The command line. Each command is a module with a docstring, `add_arguments` and `run`.

A group of commands, such as `tokenizer`, is a package with its own `COMMANDS`.
The modules import JAX only inside `run`, so that `--help` answers at once.
"""

import argparse
import contextlib
import importlib
import io
import os
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import NoReturn

import bertgpt
from bertgpt.utils import console, signals, storage
from bertgpt.utils.errors import Failed, Stopped, UserError, failure_status, nearest, require, writing

COMMANDS: tuple[str, ...] = (
    "demo",
    "train",
    "tokenizer",
    "prepare",
    "config",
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
    "benchmark",
    "report",
    "scaling",
    "check",
    "plan",
    "launch",
)
_RESUMABLE = ("train", "finetune", "sweep", "benchmark", "demo", "prepare", "launch")
_HELP_FLAGS = ("-h", "--help")

_EXIT_DONE = 0
_EXIT_FAILED = 1
_EXIT_BAD_INPUT = 2
_EXIT_RESUMABLE = 75  # EX_TEMPFAIL in sysexits.h.


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status."""
    argv = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model may write what the terminal cannot show.
    try:
        with _interruptible(), writing(), storage.blaming_outages():
            _dispatch(argv)
            sys.stdout.flush()
    except UserError as error:
        console.error(error)
        return _EXIT_BAD_INPUT
    except Failed as error:
        console.error(error)
        return failure_status(error)
    except Stopped:
        return _EXIT_RESUMABLE
    except KeyboardInterrupt:
        if argv and argv[0] in _RESUMABLE:
            console.say("Stopped. Run the same command again to resume.")
            return _EXIT_RESUMABLE
        console.say("Stopped.")
        return _EXIT_FAILED
    except BrokenPipeError:  # The reader has gone, as under `| head`. Python's last flush must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _EXIT_FAILED
    return _EXIT_DONE


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """SIGINT and SIGTERM end in KeyboardInterrupt, even where a native library's import turns it into another error."""
    interrupted = False

    def interrupt() -> None:
        nonlocal interrupted
        interrupted = True
        raise KeyboardInterrupt

    try:
        with signals.handled(interrupt):
            yield
    except Exception:
        if interrupted:
            raise KeyboardInterrupt from None
        raise


def _dispatch(argv: list[str]) -> None:
    if argv[:1] == ["--version"]:
        print(f"bertgpt {bertgpt.__version__}")
        return
    if _asks_for_help(argv):
        print(_overview())
        return
    command = sys.modules[__name__]
    while _is_group(command):
        name, *argv = argv
        command = _find_command(command, name)
        if _is_group(command) and _asks_for_help(argv):
            print(f"usage: bertgpt {_name_of(command)} COMMAND [--help]\n\n{command.__doc__}\n{_listing(command)}")
            return
    command.run(parse(command, argv))


def _asks_for_help(argv: list[str]) -> bool:
    return not argv or argv[0] in _HELP_FLAGS


def _is_group(command: ModuleType) -> bool:
    return hasattr(command, "COMMANDS")


def _name_of(command: ModuleType) -> str:
    """The words that follow `bertgpt`, such as `tokenizer train`."""
    return command.__name__.removeprefix(__name__).replace(".", " ").strip()


def _find_command(group: ModuleType, name: str) -> ModuleType:
    typed = " ".join([*_name_of(group).split(), name])
    require(name in group.COMMANDS, f"there is no command {typed!r}: the nearest is {nearest(name, group.COMMANDS)}")
    return importlib.import_module(f"{group.__name__}.{name}")


class _Parser(argparse.ArgumentParser):
    @property
    def takes_overrides(self) -> bool:
        """Whether the command accepts `--config.KEY=VALUE`."""
        return self.get_default("overrides") is not None

    def error(self, message: str) -> NoReturn:
        advice = f"see {self.prog} --help"
        if self.takes_overrides and message.startswith("unrecognized arguments: --"):
            advice = f"a config key is set as --config.KEY=VALUE; {advice}"
        raise UserError(f"{message} ({advice})")


def parse(command: ModuleType, argv: list[str]) -> argparse.Namespace:
    parser = _Parser(
        f"bertgpt {_name_of(command)}",
        description=command.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    command.add_arguments(parser)
    overrides: dict[str, str] = {}
    if parser.takes_overrides:
        overrides, argv = _split_overrides(argv)
    argv = _attach_value(argv, "--apache-beam")
    # Python's intermixed parsing loses track of `--`, and plain parsing needs the positional arguments together.
    args = parser.parse_args(argv) if "--" in argv else parser.parse_intermixed_args(argv)
    args.overrides = overrides
    args.takes_overrides = parser.takes_overrides
    args.from_python = False
    return args


def _split_overrides(argv: list[str]) -> tuple[dict[str, str], list[str]]:
    """Separates each `--config.KEY=VALUE` or `--config.KEY VALUE` from the other arguments.

    A sweep's `--then.KEY` is an override too, under the key `then.KEY`.
    """
    overrides = {}
    others = []
    words = iter(argv)
    for word in words:
        if not word.startswith(("--config.", "--then.")):
            others.append(word)
            continue
        key, equals, value = word.removeprefix("--").removeprefix("config.").partition("=")
        if not equals:
            value = next(words, "--")
            require(not value.startswith("--"), f"{word} needs a value, as in {word}=VALUE")
        overrides[key] = value
    return overrides, others


def _attach_value(argv: list[str], flag: str) -> list[str]:
    """Turns `FLAG VALUE` into `FLAG=VALUE`, so that argparse accepts a value that itself starts with dashes."""
    attached = []
    words = iter(argv)
    for word in words:
        if word == flag:
            word = f"{flag}={next(words, '')}"
        attached.append(word)
    return attached


def _listing(group: ModuleType) -> str:
    """A group's commands, each with the first line of its docstring."""
    lines = ["commands:"]
    for name in group.COMMANDS:
        docstring = str(_find_command(group, name).__doc__)
        lines.append(f"  {name:11}{docstring.splitlines()[0]}")
    return "\n".join(lines)


def _overview() -> str:
    paragraphs = [
        "usage: bertgpt COMMAND [--help]",
        str(bertgpt.__doc__),
        _listing(sys.modules[__name__]),
        "example:\n  bertgpt train --config speedrun:d2 --config.data.train=corpus/ --workdir runs/gpt",
    ]
    return "\n\n".join(paragraphs)
