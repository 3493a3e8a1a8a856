"""A run's `metrics.jsonl`, and the two views made from it: TensorBoard's event file and `loss.png`."""

import contextlib
import json
import math
import os
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from bertgpt.utils import console, figures, records, storage
from bertgpt.utils.uploads import Uploader

Line = dict[str, Any]
_LINE_SHAPE = {"step": int, "*": int | float | None}
_REDRAW_SECONDS = 300
_DIVERGED_SHARE = 0.2
_DIVERGED_NATS = 0.5  # A fine-tuning may begin close to zero.


def to_json(value: Any) -> str:
    """Returns strict JSON, in which a number that is not finite becomes null."""
    return json.dumps(_finite_or_none(value))


def _finite_or_none(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite_or_none(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite_or_none(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def read(run: Path) -> list[Line]:
    """Returns the lines that are whole. A kill may have torn the last."""
    content = storage.read(run / "metrics.jsonl") or b""
    lines = []
    for text in content.splitlines():
        with contextlib.suppress(ValueError, RecursionError):
            line = json.loads(text)
            if not records.misfit(line, _LINE_SHAPE):
                lines.append(line)
    return lines


def lost_end(run: Path, steps: int) -> str | None:
    """Returns a warning if a finished run's last line has since been damaged."""
    if any(line["step"] == steps for line in read(run)):
        return None
    return f"{run / 'metrics.jsonl'} has lost its last line: to get it back, delete checkpoints/{steps} and run again"


def gap(run: Path, first_step: int, saved_step: int, every: int) -> str | None:
    """Returns a warning if lines are missing that were written before this checkpoint."""
    path = run / "metrics.jsonl"
    lines = read(run)
    last_logged = max((line["step"] for line in lines if line["step"] <= saved_step), default=first_step)
    last_due = saved_step - saved_step % every
    if last_logged < last_due:
        return (
            f"{path} has lost its lines after step {last_logged:,}, so its curves have a gap up to step {saved_step:,}"
        )
    whole_lines = (storage.read(path) or b"").count(b"\n")  # A kill may tear the last, which is then run again.
    if len(lines) < whole_lines:
        return f"{path} has {whole_lines - len(lines):,} damaged line(s), so its curves have gaps"
    return None


def is_far_worse(first_loss: float | None, last_loss: float | None) -> bool:
    """Whether a run that began and ended at these training losses has diverged."""
    if first_loss is None or last_loss is None:
        return False
    return last_loss > first_loss + _DIVERGED_SHARE * abs(first_loss) + _DIVERGED_NATS


def has_diverged(lines: list[Line]) -> bool:
    """For a finished run. The loop compares with the first step, and for a run of format 1 the first line serves."""
    return bool(lines[-1].get("diverged")) or is_far_worse(lines[0].get("train/loss"), lines[-1].get("train/loss"))


class Writer:
    """Appends to a run's metrics, and keeps both views up to date."""

    def __init__(self, run: Path, start: int) -> None:
        """Drops the steps after `start`, which are about to be run again."""
        self._run_name = run.name
        self._drawn_at = time.monotonic()
        self._closed = False
        self._uploader = Uploader(run)
        self._folder = self._uploader.folder

        self._lines = [line for line in read(run) if line["step"] <= start]
        text = "".join(to_json(line) + "\n" for line in self._lines)
        storage.write_whole(self._folder / "metrics.jsonl", text.encode())

        storage.remove_tree(run / "tensorboard")
        self._events = _EventFile(self._folder / "tensorboard")
        self._events.write(self._lines)

    def write(self, line: Line, last: bool = False) -> None:
        """Adds a line. The `last` also completes the views, so that no kill leaves a finished run without them."""
        self._lines.append(line)
        with (self._folder / "metrics.jsonl").open("a") as file:
            file.write(to_json(line) + "\n")
            file.flush()
            os.fsync(file.fileno())
        self._events.write([line])
        if last:
            self.close()
        elif time.monotonic() - self._drawn_at > _REDRAW_SECONDS:
            self._draw()

    def flush(self) -> None:
        """Uploads what has been written. Call it before a checkpoint, which must never be ahead of the metrics."""
        if not self._closed:
            self._uploader.flush()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._events.close()
            self._draw()
            self._uploader.close()

    def _draw(self) -> None:
        if self._lines:
            plot({self._run_name: self._lines}, self._folder / "loss.png")
        self._drawn_at = time.monotonic()


class Silent:
    """Stands in for a `Writer` on every host but the first."""

    def write(self, line: Line, last: bool = False) -> None: ...

    def flush(self) -> None: ...

    def close(self) -> None: ...


class _EventFile:
    """A new TensorBoard event file, written on the caller's thread.

    tensorboardX's `SummaryWriter` writes on a thread of its own, which dies on a full disk and then blocks its caller.
    """

    def __init__(self, folder: Path) -> None:
        with _without_torch():
            from tensorboardX import RecordWriter
        folder.mkdir()
        self._records = RecordWriter(str(folder / f"events.out.tfevents.{int(time.time())}.bertgpt"))
        self._add_event(file_version="brain.Event:2")

    def write(self, lines: list[Line]) -> None:
        from tensorboardX.summary import scalar

        for line in lines:
            for name, value in line.items():
                if name != "step" and value is not None:
                    self._add_event(step=line["step"], summary=scalar(name, value))
        self._records.flush()

    def close(self) -> None:
        self._records.close()

    def _add_event(self, **fields: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())


@contextlib.contextmanager
def _without_torch() -> Iterator[None]:
    """Makes `import torch` fail, unless it is loaded. tensorboardX would spend seconds on it, for a type annotation."""
    is_hidden = sys.modules.setdefault("torch", None) is None  # type: ignore[arg-type]
    try:
        yield
    finally:
        if is_hidden:
            del sys.modules["torch"]


def plot(runs: Mapping[str, list[Line]], path: Path) -> None:
    """Draws the training and validation loss, in one panel for each run."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.5 * len(runs), 3.6), layout="constrained")
    for number, (name, lines) in enumerate(runs.items(), start=1):
        panel = figure.add_subplot(1, len(runs), number)
        for key, style in (("train/loss", "-"), ("valid/loss", "o-")):
            measured = [line for line in lines if line.get(key) is not None]
            steps = [line["step"] for line in measured]
            losses = [line[key] for line in measured]
            if measured:
                panel.plot(steps, losses, style, label=key, markersize=4)
        panel.set_title(console.visible(name), parse_math=False)
        panel.set(xlabel="step", ylabel="nats per target")
        panel.grid(alpha=0.3)
        panel.legend(frameon=False)
    figures.save(figure, path)
