"""What `train` costs besides its steps: the loop, checkpoints, a second start, and compiling deeper models.

python experiments/benchmarks/overheads.py
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jobs
import numpy as np
import ours
from jax.experimental.compilation_cache import compilation_cache

from bertgpt import config
from bertgpt.checkpoints import checkpoint
from bertgpt.devices import process
from bertgpt.settings import Checkpointing
from bertgpt.training import metrics, setup
from bertgpt.training.job import Job
from bertgpt.utils import console

STEPS, ROUNDS = 20, 7


def tiny(**overrides: object) -> config.Resolved:
    return config.resolve(config.override(config.to_flat(config.get_config("modern_gpt")), overrides))


def loop_and_checkpoints() -> None:
    """On `modern_gpt:tiny`, whose short steps make these shares largest."""
    resolved = tiny(steps=3 * STEPS + 1, **{"eval.tokens": 1})
    job = Job(resolved)
    trainer, batch = setup.make_trainer(job), jax.device_put(job.data.loader.at(0).batch)
    state, step, ratios, bare = trainer.new_state(np.uint32(0)), trainer.compile(batch), [], []
    times, write = [], metrics.Writer.write

    def noting(*arguments: Any, **options: Any) -> None:  # The meter's own clock stops while a line is written.
        times.append(time.perf_counter())
        write(*arguments, **options)

    for _ in range(ROUNDS):
        with mock.patch.object(metrics.Writer, "write", noting):
            ours.train(resolved)
        began = time.perf_counter()
        for _ in range(2 * STEPS):
            state, _ = step(state, batch, np.uint32(0), np.uint32(0), np.float32(1e-3))
        jax.block_until_ready(state)
        bare.append((time.perf_counter() - began) / (2 * STEPS))
        ratios.append((times[-2] - times[-4]) / (2 * STEPS) / bare[-1] - 1)
    print(
        f"| The loop, over the bare step | {statistics.median(ratios):.1%} ({min(ratios):.1%} to {max(ratios):.1%}) |"
    )

    def save(number: int) -> None:
        saver = checkpoint.Saver(Path(folder), Checkpointing(), number)
        saver.save(number + 1, state.saved, {})
        saver.close()  # Waits for what the loop leaves to a thread.

    with tempfile.TemporaryDirectory() as folder:
        seconds = statistics.median(1 / jobs.timed(1, lambda n=n: save(n))() for n in range(ROUNDS))  # type: ignore[misc]
    every = resolved.settings.checkpoint.every
    print(f"| A checkpoint each {every} steps | {seconds / (every * statistics.median(bare)):.1%} ({seconds:.2f} s) |")


def second_start() -> None:
    def once() -> float:
        with tempfile.TemporaryDirectory() as folder:
            flags = "--config=modern_gpt", "--config.log.every=1", f"--workdir={folder}"
            began = time.perf_counter()
            with subprocess.Popen([sys.executable, "-m", "bertgpt", "train", *flags], stderr=subprocess.PIPE) as child:
                assert child.stderr and any(line.startswith(b"step 1/") for line in child.stderr)
                child.kill()
                return time.perf_counter() - began

    _, *seconds = (once() for _ in range(4))
    print(f"| A second start, to the end of step 1 | {statistics.median(seconds):.1f} s |")


def compiling() -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    for layers in (4, 5, 12, 48):
        job = Job(tiny(**{"model.decoder_layers": layers}))
        trainer, batch = setup.make_trainer(job), job.data.loader.at(0).batch
        began = time.perf_counter()
        trainer.compile(batch)
        print(f"| Tracing and compiling {layers} layers | {time.perf_counter() - began:.1f} s |")


if __name__ == "__main__":
    process.prepare()
    console.muted = True
    print(f"| JAX {jax.__version__} | Cost |\n|---|---|")
    loop_and_checkpoints()
    second_start()
    compiling()
