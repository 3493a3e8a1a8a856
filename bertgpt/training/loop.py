"""The training loop."""

import contextlib
import math
import os
import time
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from bertgpt import checkpoint, console, hardware, hosts, metrics, runs, storage
from bertgpt.config import Resolved, resolve, to_flat
from bertgpt.errors import Diverged, Stopped, require
from bertgpt.model.stack import Params
from bertgpt.pretrained import Model
from bertgpt.training import batches, record, start
from bertgpt.training.job import Job
from bertgpt.training.meter import Meter, Sums
from bertgpt.training.optimizer import learning_rate
from bertgpt.training.prefetch import Feed
from bertgpt.training.step import State, Trainer


def train(config: ConfigDict, workdir: str | os.PathLike[str], *, allow_code_change: bool = False) -> Model:
    """Trains in `workdir`, or resumes the run there, and returns the final model.

    Raises `UserError` for bad input. On SIGINT or SIGTERM it saves, and raises `SystemExit` with status 75.
    """
    return run_job(resolve(to_flat(config)), runs.Run(storage.to_path(workdir)), None, allow_code_change)


def run_job(config: Resolved, run: runs.Run, recipe: record.Recipe | None, allow_code_change: bool) -> Model:
    hardware.prepare_process()
    hosts.join()
    with hosts.failing_together(), hardware.mending_compilation_cache(), contextlib.ExitStack() as guarded:
        with hosts.first_then_others():  # So the tokenizer and the corpus are made once.
            if hosts.is_first():
                guarded.enter_context(run.guard())
            shared = jax.process_count() > 1 or storage.is_remote(run.path)
            job = Job(config, run if run.exists() else None, run.cache if shared else None)
            if job.existing:
                record.check_resume(job, record.user_files(job, recipe), allow_code_change)
            trainer = start.make_trainer(job)
            start.describe(job, trainer)
        step, state, progress = start.first_state(job, trainer, run)
        if step < job.steps:
            hosts.gather()  # All have seen the workdir as it was.
            with hosts.first_then_others():
                if hosts.is_first():
                    record.write(run, job, trainer, step, recipe)
                require(run.exists(), f"the hosts do not share {run.path}: use gs://, or a disk that all of them see")
            try:
                state = _loop(job, trainer, run, step, state, progress)
            except Diverged as error:
                kept = runs.saved_steps(run.checkpoints)
                saved = f"the last good checkpoint is step {kept[-1]}" if kept else "nothing was saved before it"
                raise Diverged(f"{error}; {saved}. In a new workdir, try a lower optim.lr") from None
    return Model(job.model.arch, state.params, job.tokenizer, job.model.heads, job.framing, step=job.steps)


def _loop(job: Job, trainer: Trainer, run: runs.Run, first: int, state: State, progress: dict[str, Any]) -> State:
    settings, steps, every = job.settings, job.steps, job.settings.checkpoint
    flops, feed = job.flops_per_token * settings.batch_size * settings.seq_len, Feed(trainer.mesh, settings.batch_size)
    meter = Meter(progress, flops, hardware.peak_flops(trainer.mesh, trainer.model.compute.dtype), feed)
    with (
        hosts.stop_requests() as must_stop,
        contextlib.closing(metrics.Writer(run.path, first) if hosts.is_first() else metrics.Silent()) as log,
        contextlib.closing(checkpoint.Saver(run.checkpoints, every, first)) as saver,
        console.progress(first, steps) as show,
    ):
        if hosts.announce(bool(not runs.saved_steps(run.checkpoints) and job.parent)):  # Then it needs no parent.
            saver.save(first, state._asdict(), meter.progress())
        saved_at, compiled, valid = time.monotonic(), None, ""

        for step, rows in enumerate(feed(job.batches.at(n, feed.rows) for n in range(first, steps)), first + 1):
            if compiled is None:
                compiled = trainer.compile(rows.batch)
                meter.restart_clock()
            lr = float(learning_rate(settings.optim, steps, step - 1))
            state, result = compiled(state, rows.batch, np.uint32(settings.seed), np.uint32(step - 1), np.float32(lr))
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
            stopping, overdue = must_stop(), 0 < every.minutes * 60 < time.monotonic() - saved_at
            if jax.process_count() > 1:  # Their clocks differ, so they go by the first host's.
                overdue = step % 8 == 0 and hosts.announce(overdue)
            if stopping or overdue or _due(step, steps, every.every, every.keep_every):
                log.flush()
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
    total, size, line, batch_size = Sums(), 0.0, {}, settings.batch_size // settings.accumulate
    feed = Feed(trainer.mesh, batch_size)
    for name, stream in streams.items():
        results = []
        for rows in feed(
            batches.validation(stream, job.task, job.layout, share * stream.tokens, batch_size, feed.rows)
        ):
            results.append(trainer.evaluate(params, rows.batch))
            size += rows.bytes
        results = jax.device_get(results)
        line[f"valid/loss/{name}"] = Sums().add(results).loss()
        total.add(results)
    if job.task.for_validation().scores_all_text:
        size = feed.total(size)
        line["valid/bits_per_byte"] = total.losses["tokens"] / math.log(2) / size if size else math.nan
    return {"valid/loss": total.loss(), **line}
