"""The command line. Each command is a module with a docstring, `add_arguments` and `run`.

Those modules import JAX only inside `run`, so that `--help` answers at once.
"""

import argparse
import contextlib
import importlib
import io
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from typing import NoReturn

import bertgpt
from bertgpt import console
from bertgpt.errors import Diverged, Stopped, UserError, nearest, require

COMMANDS = ("demo", "train", "info", "batch", "generate", "fill", "score", "embed", "search", "export")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see {self.prog} --help)")


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model may write what the terminal cannot show.
    resumable = argv[:1] in (["train"], ["demo"])
    try:
        with _interruptible():
            _dispatch(argv)
        sys.stdout.flush()
    except (UserError, Diverged) as error:
        console.say(f"error: {error}".replace("\n", "\\n"))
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

    def interrupt(number: int, _: object) -> None:
        caught.append(number)
        raise KeyboardInterrupt

    before = {kind: signal.signal(kind, interrupt) for kind in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    except Exception:
        if caught:
            raise KeyboardInterrupt from None
        raise
    finally:
        for kind, handler in before.items():
            signal.signal(kind, handler)


def _dispatch(argv: list[str]) -> None:
    if not argv or argv[0] in ("-h", "--help", "--version"):
        print(f"bertgpt {bertgpt.__version__}" if argv[:1] == ["--version"] else _overview())
        return
    name = argv[0]
    require(name in COMMANDS, f"there is no command {name!r}: the nearest is {nearest(name, COMMANDS)}")
    command = importlib.import_module(f"bertgpt.cli.{name}")
    formatter = argparse.RawDescriptionHelpFormatter
    parser = _Parser(f"bertgpt {name}", description=command.__doc__, formatter_class=formatter, allow_abbrev=False)
    command.add_arguments(parser)
    overrides, rest = _split_overrides(argv[1:]) if parser.get_default("overrides") is not None else ({}, argv[1:])
    # Python's intermixed parsing loses track of `--`, and plain parsing needs the texts in one stretch.
    args = parser.parse_args(rest) if "--" in rest else parser.parse_intermixed_args(rest)
    args.overrides = overrides
    command.run(args)


def _split_overrides(argv: list[str]) -> tuple[dict[str, str], list[str]]:
    """Takes out each `--config.KEY=VALUE` and `--config.KEY VALUE`."""
    overrides, rest, words = {}, [], iter(argv)
    for word in words:
        if not word.startswith("--config."):
            rest.append(word)
            continue
        key, equals, value = word.removeprefix("--config.").partition("=")
        overrides[key] = value if equals else next(words, "--")
        require(equals or not overrides[key].startswith("--"), f"{word} needs a value, as in {word}=VALUE")
    return overrides, rest


def _overview() -> str:
    summaries = {name: str(importlib.import_module(f"bertgpt.cli.{name}").__doc__) for name in COMMANDS}
    listing = "\n".join(f"  {name:10}{summary.splitlines()[0]}" for name, summary in summaries.items())
    return (
        f"usage: bertgpt COMMAND [--help]\n\n{bertgpt.__doc__}\n\ncommands:\n{listing}\n\nexample:\n"
        "  bertgpt train --config modern_gpt --config.data.train=corpus/ --workdir runs/gpt"
    )
