"""A run's `metrics.jsonl`, and the two views made from it: TensorBoard's and `loss.png`."""

import contextlib
import json
import math
import os
import struct
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from bertgpt.utils import console, figures, records, storage
from bertgpt.utils.uploads import Uploader

Line = dict[str, Any]
_REDRAW_SECONDS = 300


def to_json(value: Any) -> str:
    """Strict JSON: a number that is not finite becomes null."""

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: clean(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [clean(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(clean(value))


def read(run: Path) -> list[Line]:
    """The whole lines. A kill may have torn the last."""
    lines = []
    for text in (storage.read(run / "metrics.jsonl") or b"").splitlines():
        with contextlib.suppress(ValueError, RecursionError):
            if not records.misfit(line := json.loads(text), {"step": int, "*": int | float | None}):
                lines.append(line)
    return lines


def lost_end(run: Path, steps: int) -> str | None:
    """For a finished run: what to say if its last line has been damaged since."""
    if any(line["step"] == steps for line in read(run)):
        return None
    return f"{run / 'metrics.jsonl'} has lost its last line: to get it back, delete checkpoints/{steps} and run again"


@contextlib.contextmanager
def _without_torch() -> Iterator[None]:
    """Where torch is installed, tensorboardX would spend seconds loading it, for a type annotation."""
    hidden = sys.modules.setdefault("torch", None) is None  # type: ignore[arg-type]
    try:
        yield
    finally:
        if hidden:
            del sys.modules["torch"]


class Writer:
    def __init__(self, run: Path, start: int) -> None:
        """Forgets the steps after `start`, which are about to be run again."""
        self._name, self._drawn, self._closed, self._uploader = run.name, time.monotonic(), False, Uploader(run)
        self._run = self._uploader.folder
        self._lines = [line for line in read(run) if line["step"] <= start]
        storage.write_whole(self._run / "metrics.jsonl", "".join(to_json(line) + "\n" for line in self._lines).encode())
        storage.remove_tree(run / "tensorboard")
        self._events = self._run / "tensorboard" / f"events.out.tfevents.{int(time.time())}.bertgpt"
        self._events.parent.mkdir()
        self._show(self._lines)

    def write(self, line: Line, last: bool = False) -> None:
        """After the `last` line the views are complete, so that no kill leaves a finished run without them."""
        self._lines.append(line)
        with (self._run / "metrics.jsonl").open("a") as file:
            file.write(to_json(line) + "\n")
            file.flush()
            os.fsync(file.fileno())
        self._show([line])
        if last:
            self.close()
        elif time.monotonic() - self._drawn > _REDRAW_SECONDS:
            self._draw()

    def flush(self) -> None:
        """Before a checkpoint, which must never be ahead of the metrics."""
        if not self._closed:
            self._uploader.flush()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._draw()
            self._uploader.close()

    def _show(self, lines: list[Line]) -> None:
        """Without the library's `SummaryWriter`, whose thread dies on a full disk and then blocks its caller."""
        with _without_torch():
            from tensorboardX import record_writer, summary
            from tensorboardX.proto.event_pb2 import Event

        events = [] if self._events.exists() else [Event(file_version="brain.Event:2")]
        for line in lines:
            values = [(name, value) for name, value in line.items() if name != "step" and value is not None]
            events += [Event(step=line["step"], summary=summary.scalar(*pair)) for pair in values]
        with self._events.open("ab") as file:
            for event in events:
                event.wall_time = time.time()
                content = event.SerializeToString()
                for part in (struct.pack("<Q", len(content)), content):
                    file.write(part + struct.pack("<I", record_writer.masked_crc32c(part)))

    def _draw(self) -> None:
        if self._lines:
            plot({self._name: self._lines}, self._run / "loss.png")
        self._drawn = time.monotonic()


class Silent:
    """In place of a `Writer`, on every host but the first."""

    def write(self, line: Line, last: bool = False) -> None: ...

    def flush(self) -> None: ...

    def close(self) -> None: ...


def plot(runs: Mapping[str, list[Line]], path: Path) -> None:
    """Training and validation loss, in one panel for each run."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.5 * len(runs), 3.6), layout="constrained")
    for panel, (name, lines) in zip(figure.subplots(1, len(runs), squeeze=False)[0], runs.items(), strict=True):
        for key, style in (("train/loss", "-"), ("valid/loss", "o-")):
            if points := [(line["step"], line[key]) for line in lines if line.get(key) is not None]:
                panel.plot(*zip(*points, strict=True), style, label=key, markersize=4)
        panel.set_title(console.visible(name), parse_math=False)
        panel.set(xlabel="step", ylabel="nats per target")
        panel.grid(alpha=0.3)
        panel.legend(frameon=False)
    figures.save(figure, path)
