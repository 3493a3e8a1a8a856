"""Notices and progress. All of it goes to stderr, so that stdout holds only results."""

import contextlib
import sys
from collections.abc import Callable, Iterator


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    say(f"warning: {message}")


def is_live() -> bool:
    return sys.stderr.isatty()


@contextlib.contextmanager
def progress(start: int, total: int) -> Iterator[Callable[[int, str], None]]:
    """Yields `update(done, status)`, which draws a live bar on a terminal and plain lines elsewhere."""
    if not is_live():
        yield lambda done, status: say(f"step {done}/{total}  {status}")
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
        line = bar.add_task("compiling", total=total, completed=start)
        yield lambda done, status: bar.update(line, completed=done, description=status)
