"""The training loop."""

import contextlib
import functools
import math
import os
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from bertgpt import checkpoint, console, formats, hardware, hosts, metrics, process, runs, storage
from bertgpt.config import Resolved, resolve, to_flat
from bertgpt.errors import Diverged, Stopped, require, writing
from bertgpt.model import adapting
from bertgpt.pretrained import Model, load
from bertgpt.scores import lower_is_better
from bertgpt.training import profile, record, resume, start, validation
from bertgpt.training.job import Job
from bertgpt.training.meter import Meter
from bertgpt.training.optimizer import learning_rate
from bertgpt.training.prefetch import Feed, default_workers
from bertgpt.training.step import State, Trainer


def train(config: ConfigDict, workdir: str | os.PathLike[str], *, allow_code_change: bool = False) -> Model:
    """Trains in `workdir`, or resumes the run there, and returns the final model, or with `eval.best` the best.

    Raises `UserError` for bad input. On SIGINT or SIGTERM it saves, and raises `SystemExit` with status 75.
    """
    return run_job(resolve(to_flat(config)), runs.Run(storage.to_path(workdir)), None, allow_code_change)


def run_job(
    config: Resolved,
    run: runs.Run,
    recipe: record.Recipe | None,
    allow_code_change: bool,
    inspect: Callable[[Job], Any] = lambda job: None,
) -> Model:
    """`inspect` sees the job before anything is compiled or written, and may refuse it."""
    process.prepare()
    hosts.join()
    with hosts.failing_together(), writing(), process.mending_compilation_cache(), contextlib.ExitStack() as guarded:
        with hosts.first_then_others():  # So the tokenizer and the corpus are made once.
            if hosts.is_first():
                guarded.enter_context(run.guard())
            shared = jax.process_count() > 1 or storage.is_remote(run.path)
            job = start.make_job(config, run if run.exists() else None, run.cache if shared else None)
            if job.existing:
                resume.check_resume(job, record.user_files(job, recipe), allow_code_change)
            trainer = start.make_trainer(job)
            start.describe(job, trainer)
            inspect(job)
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
        if job.settings.eval.best and hosts.announce(runs.best_step(run.checkpoints)) not in (None, job.steps):
            return load(run.path)
    params, generation = adapting.merge(trainer.adapter, state.params, state.frozen), formats.generation(run.record())
    return Model(job.model.arch, params, job.tokenizer, job.model.heads, job.framing, generation, job.steps)


def _loop(job: Job, trainer: Trainer, run: runs.Run, first: int, state: State, progress: dict[str, Any]) -> State:
    settings, steps, every = job.settings, job.steps, job.settings.checkpoint
    feed = Feed(trainer.mesh, settings.batch_size)
    meter = Meter(progress, hardware.peak_flops(trainer.mesh, trainer.model.compute.dtype), feed)
    with (
        hosts.stop_requests() as must_stop,
        contextlib.closing(metrics.Writer(run.path, first) if hosts.is_first() else metrics.Silent()) as log,
        contextlib.closing(checkpoint.Saver(run.checkpoints, every, first, bool(settings.eval.best))) as saver,
        console.progress(first, steps) as show,
    ):
        start.keep_base(run, state)
        if hosts.announce(bool(not runs.saved_steps(run.checkpoints) and job.parent)):  # Then it needs no parent.
            saver.save(first, state.saved, meter.progress())
        best = hosts.announce(max(runs.merits(run.checkpoints).values(), default=-math.inf))
        saved_at, compiled, valid = time.monotonic(), {}, ""

        workers = settings.data.workers or default_workers(trainer.mesh)
        batches = feed(functools.partial(job.batches.at, rows=feed.rows), range(first, steps), workers)
        if settings.log.profile:
            batches = profile.tracing(batches, steps - first, run.path / "profile", meter)
        for step, rows in enumerate(batches, first + 1):
            if (shapes := tuple(leaf.shape for leaf in jax.tree.leaves(rows.batch))) not in compiled:
                with meter.paused():
                    compiled[shapes] = trainer.compile(rows.batch)
            lr = float(learning_rate(settings.optim, steps, step - 1))
            scalars = np.uint32(settings.seed), np.uint32(step - 1), np.float32(lr)
            state, result = compiled[shapes](state, rows.batch, *scalars)
            meter.add(step, result, rows.tokens, job.flops_per_token * math.prod(shapes[0]))

            # Metrics come before the checkpoint, so that no kill can lose a line or an evaluation.
            judged = {}
            if _due(step, steps, settings.log.every, job.eval_every):
                line = {"step": step, **meter.line(), "lr": lr}
                if _due(step, steps, job.eval_every):
                    line |= validation.validate(job, trainer, state)
                    valid = f"  valid {line['valid/loss']:.3f}"
                    if name := settings.eval.best:
                        valid += f"  {name} {line[f'valid/{name}']:.3f}" * (name != "loss")
                        if (merit := hosts.announce(_merit(name, line[f"valid/{name}"]))) >= best:
                            best, judged = merit, {"merit": merit}
                log.write(line, last=step == steps)
                status = f"loss {line['train/loss']:.3f}  {line['tokens_per_second']:,.0f} tokens/s"
                show(step, status + valid * ("valid/loss" in line or console.is_live()))
                meter.restart_clock()
            stopping, overdue = must_stop(), 0 < every.minutes * 60 < time.monotonic() - saved_at
            if jax.process_count() > 1:  # Their clocks differ, so they go by the first host's.
                overdue = step % 8 == 0 and hosts.announce(overdue)
            if (
                stopping
                or overdue
                or judged
                or step in every.keep_steps
                or _due(step, steps, every.every, every.keep_every)
            ):
                log.flush()
                saver.save(step, state.saved, meter.progress() | judged)
                saved_at = time.monotonic()
            if stopping:
                break
    if step < steps:
        console.say(f"Saved step {step:,}. Run the same command to go on.")
        raise Stopped
    return state


def _due(step: int, last: int, *intervals: int) -> bool:
    return step == last or any(interval and step % interval == 0 for interval in intervals)


def _merit(metric: str, value: float) -> float:
    """Higher is better. A correlation of constant predictions is not a number, and the worst of all."""
    return float(np.nan_to_num(-value if lower_is_better(metric) else value, nan=-1e300))
