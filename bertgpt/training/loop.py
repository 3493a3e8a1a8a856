"""The training loop."""

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from bertgpt import checkpoint, console, hardware, metrics, runs, storage
from bertgpt.config import Resolved, resolve, to_flat
from bertgpt.errors import Diverged, Stopped
from bertgpt.model.stack import Params
from bertgpt.pretrained import Model
from bertgpt.training import batches, record, start
from bertgpt.training.job import Job
from bertgpt.training.meter import Meter, Sums
from bertgpt.training.optimizer import learning_rate
from bertgpt.training.prefetch import prefetch
from bertgpt.training.step import State, Trainer


def train(config: ConfigDict, workdir: str | os.PathLike[str], *, allow_code_change: bool = False) -> Model:
    """Trains in `workdir`, or resumes the run there, and returns the final model.

    Raises `UserError` for bad input. On SIGINT or SIGTERM it saves, and raises `SystemExit` with status 75.
    """
    return run_job(resolve(to_flat(config)), runs.Run(storage.to_path(workdir)), None, allow_code_change)


def run_job(config: Resolved, run: runs.Run, recipe: record.Recipe | None, allow_code_change: bool) -> Model:
    hardware.prepare_process()
    with run.guard(), hardware.mending_compilation_cache():
        job = Job(config, run if run.exists() else None)
        if job.existing:
            record.check_resume(job, record.user_files(job, recipe), allow_code_change)
        trainer = start.make_trainer(job)
        start.describe(job, trainer)
        step, state, progress = start.first_state(job, trainer, run)
        if step < job.steps:
            record.write(run, job, trainer, step, recipe)
            try:
                state = _loop(job, trainer, run, step, state, progress)
            except Diverged as error:
                kept = checkpoint.steps(run.checkpoints)
                saved = f"the last good checkpoint is step {kept[-1]}" if kept else "nothing was saved before it"
                raise Diverged(f"{error}; {saved}. In a new workdir, try a lower optim.lr") from None
    return Model(job.model.arch, state.params, job.tokenizer, job.model.heads, job.framing, step=job.steps)


def _loop(job: Job, trainer: Trainer, run: runs.Run, first: int, state: State, progress: dict[str, Any]) -> State:
    settings, steps, every = job.settings, job.steps, job.settings.checkpoint
    flops = job.flops_per_token * settings.batch_size * settings.seq_len
    meter = Meter(progress, flops, hardware.peak_flops(trainer.mesh, trainer.model.compute.dtype))
    feed = prefetch(map(job.batches.at, range(first, steps)), trainer.mesh)
    with (
        _catching_signals() as signals,
        contextlib.closing(metrics.Writer(run.path, first)) as log,
        contextlib.closing(checkpoint.Saver(run.checkpoints, every, first)) as saver,
        console.progress(first, steps) as show,
    ):
        if not checkpoint.steps(run.checkpoints) and job.parent:  # From here on the run needs no parent.
            saver.save(first, state._asdict(), meter.progress())
        saved_at, compiled, valid = time.monotonic(), None, ""

        for step, rows in enumerate(feed, first + 1):
            lr = float(learning_rate(settings.optim, steps, step - 1))
            arguments = state, rows.batch, np.uint32(settings.seed), np.uint32(step - 1), np.float32(lr)
            if compiled is None:
                compiled = trainer.step.lower(*arguments).compile()
                meter.restart_clock()
            state, result = compiled(*arguments)
            meter.add(step, result, rows.tokens)

            # Metrics come before the checkpoint, so that no kill can lose a line or an evaluation.
            if _due(step, steps, settings.log.every, settings.eval.every):
                line = {"step": step, **meter.line(), "lr": lr}
                if _due(step, steps, settings.eval.every):
                    line |= _validate(job, trainer, state.params)
                    valid = f"  valid {line['valid/loss']:.3f}"
                log.write(line, last=step == steps)
                status = f"loss {line['train/loss']:.3f}  {line['tokens_per_second']:,.0f} tokens/s"
                show(step, status + valid * ("valid/loss" in line or console.is_live()))
                meter.restart_clock()
            stopping, overdue = bool(signals), 0 < every.minutes * 60 < time.monotonic() - saved_at
            if stopping or overdue or _due(step, steps, every.every, every.keep_every):
                saver.save(step, state._asdict(), meter.progress())
                saved_at = time.monotonic()
            if stopping:
                break
    if step < steps:
        console.say(f"Saved step {step:,}. Run the same command to go on.")
        raise Stopped
    return state


def _due(step: int, last: int, *intervals: int) -> bool:
    return step == last or any(interval and step % interval == 0 for interval in intervals)


def _validate(job: Job, trainer: Trainer, params: Params) -> metrics.Line:
    """Sources share `eval.tokens` in proportion to their size, and each target weighs the same."""
    settings, streams = job.settings, job.streams.valid
    share = settings.eval.tokens / sum(stream.tokens for stream in streams.values())
    total, size, line = Sums(), 0.0, {}
    for name, stream in streams.items():
        results, batch_size = [], settings.batch_size // settings.accumulate
        source = batches.validation(stream, job.task, job.layout, share * stream.tokens, batch_size)
        for rows in prefetch(source, trainer.mesh):
            results.append(trainer.evaluate(params, rows.batch))
            size += rows.bytes
        results = jax.device_get(results)
        line[f"valid/loss/{name}"] = Sums().add(results).loss()
        total.add(results)
    if job.task.for_validation().scores_all_text:
        line["valid/bits_per_byte"] = total.losses["tokens"] / math.log(2) / size if size else math.nan
    return {"valid/loss": total.loss(), **line}


@contextlib.contextmanager
def _catching_signals() -> Iterator[list[int]]:
    """SIGINT and SIGTERM go into the list instead of ending the process."""
    caught: list[int] = []
    kinds = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {kind: signal.signal(kind, lambda number, _: caught.append(number)) for kind in kinds}
    try:
        yield caught
    finally:
        for kind, handler in before.items():
            signal.signal(kind, handler)
