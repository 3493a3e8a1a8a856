"""An XProf trace of a few steps."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import jax

from bertgpt.training.meter import Meter
from bertgpt.utils import console
from bertgpt.utils.uploads import Uploader

T = TypeVar("T")
SKIPPED = 2  # The first steps compile, and fault memory in.
TRACED = 3


def tracing(steps: Iterator[T], count: int, folder: Path, meter: Meter) -> Iterator[T]:
    """Passes `count` steps on, and traces what is done with a few of them."""
    skipped = max(0, min(SKIPPED, count - TRACED))
    for _ in range(skipped):
        yield next(steps)
    with contextlib.closing(Uploader(folder)) as uploader:
        with meter.paused():
            jax.profiler.start_trace(uploader.folder)
        try:
            for number in range(min(TRACED, count)):
                with jax.profiler.StepTraceAnnotation("train", step_num=number):
                    yield next(steps)
                    meter.settle()
        finally:
            jax.profiler.stop_trace()
    console.say(f"Wrote a trace. To see it: pip install xprof; xprof {folder}")
    yield from steps
