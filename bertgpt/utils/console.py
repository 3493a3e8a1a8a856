"""Notices and progress. All of it goes to stderr, so that stdout holds only results."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator

muted = False  # True on every host but the first.


def say(message: str) -> None:
    if not muted:
        print(message, file=sys.stderr, flush=True)


@functools.cache
def say_once(message: str) -> None:
    say(message)


def error(message: object) -> None:
    """Prints one line, even on a muted host."""
    line = f"error: {message}".replace("\n", "\\n")
    print(line, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    say(f"warning: {message}")


def visible(text: str) -> str:
    """Spells out line ends, escapes and other control characters, so that text cannot steer a terminal."""
    return "".join(char if char.isprintable() else repr(char).strip("'") for char in text)


def excerpt(value: object, most: int = 600) -> str:
    """The value as Python would write it, without its middle if it is long."""
    text = repr(value)
    return text if len(text) <= most else f"{text[: most // 2]} ... {text[-most // 2 :]}"


def is_live() -> bool:
    """Whether a progress bar can be drawn."""
    return sys.stderr.isatty() and not muted


@contextlib.contextmanager
def progress(start: int, total: int, unit: str = "step") -> Iterator[Callable[[int, str], None]]:
    """Yields `update(done, status)`, which draws a live bar on a terminal and plain lines elsewhere."""
    if not is_live():
        yield lambda done, status: say(f"{unit} {done}/{total}  {status}")
        return

    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.BarColumn(bar_width=20),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
        bars.TextColumn("{task.description}", markup=False),
    )
    with bars.Progress(*columns, console=Console(stderr=True), refresh_per_second=2) as bar:
        task = bar.add_task("starting", total=total, completed=start)
        yield lambda done, status: bar.update(task, completed=done, description=status)
