"""The training loop: take a step, log, validate, save."""

import contextlib
import functools
import math
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from bertgpt.checkpoints import checkpoint, formats, runs
from bertgpt.config import Resolved, resolve, to_flat
from bertgpt.devices import hardware, hosts, process
from bertgpt.loaders.prefetch import Prefetcher, default_workers
from bertgpt.loaders.text import LoadedBatch
from bertgpt.model import lora
from bertgpt.pretrained import Model, load
from bertgpt.settings import Checkpointing
from bertgpt.training import first_state, metrics, profile, record, resume, setup
from bertgpt.training.first_state import Position
from bertgpt.training.job import Job
from bertgpt.training.meter import Meter
from bertgpt.training.schedule import learning_rate
from bertgpt.training.step import State, Trainer
from bertgpt.utils import console, storage
from bertgpt.utils.errors import Diverged, Stopped, require, writing
from bertgpt.utils.scores import lower_is_better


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
    with hosts.failing_together(), writing(), process.mending_compilation_cache(), contextlib.ExitStack() as held:
        with hosts.first_then_others():  # So the tokenizer and the corpus are made once.
            if hosts.is_first():
                held.enter_context(run.lock())
            job = _job_in(run, config)
            if job.existing:
                resume.check_resume(job, record.user_files(job, recipe), allow_code_change)
            trainer = setup.make_trainer(job)
            setup.check_schedule(job)
            setup.describe(job, trainer)
            inspect(job)

        position = first_state.find(job, trainer, run)
        state = position.state
        if position.step < job.steps:
            _write_record(run, job, trainer, position.step, recipe)
            with _advice_on_divergence(run):
                state = _loop(job, trainer, run, position)
        if job.settings.eval.best and hosts.announce(runs.best_step(run.checkpoints)) not in (None, job.steps):
            return load(run.path)

    params = lora.merge(trainer.adapter, state.params, state.frozen)
    generation = formats.generation(run.record())
    return Model(job.model.arch, params, job.data.tokenizer, job.model.heads, job.data.template, generation, job.steps)


def _loop(job: Job, trainer: Trainer, run: runs.Run, position: Position) -> State:
    settings = job.settings
    first_step, state, progress = position
    last_step = job.steps
    keeps_best = bool(settings.eval.best)
    prefetcher = Prefetcher(trainer.mesh, settings.batch_size)
    meter = Meter(progress, hardware.peak_flops(trainer.mesh, trainer.model.compute.dtype), prefetcher)
    with (
        hosts.stop_requests() as must_stop,
        contextlib.closing(metrics.Writer(run.path, first_step) if hosts.is_first() else metrics.Silent()) as log,
        contextlib.closing(checkpoint.Saver(run.checkpoints, settings.checkpoint, first_step, keeps_best)) as saver,
        console.progress(first_step, last_step) as show,
    ):
        first_state.save_frozen(run, state)
        if hosts.announce(job.start.parent is not None):  # With a checkpoint of its own, the run needs no parent.
            saver.save(first_step, state.saved, meter.progress())
        best_score = hosts.announce(max(runs.checkpoint_scores(run.checkpoints).values(), default=-math.inf))
        saved_at = time.monotonic()
        compiled = {}  # By the batch's shapes, which vary in fine-tuning.
        last_validation: metrics.Line = {}

        for step, loaded in enumerate(_batches(job, trainer, run, first_step, prefetcher, meter), first_step + 1):
            shapes = tuple(array.shape for array in jax.tree.leaves(loaded.batch))
            if shapes not in compiled:
                with meter.paused():
                    compiled[shapes] = trainer.compile(loaded.batch)
            lr = float(learning_rate(settings.optim, last_step, step - 1))
            train_step = compiled[shapes]
            state, result = train_step(
                state, loaded.batch, np.uint32(settings.seed), np.uint32(step - 1), np.float32(lr)
            )
            meter.add(step, result, loaded.tokens, flops=job.model.flops_per_token * math.prod(shapes[0]))

            # Metrics come before the checkpoint, so that no kill can lose a line or a validation.
            is_best = False
            validates = _is_due(step, last_step, job.eval_every)
            if validates or _is_due(step, last_step, settings.log.every):
                line = {"step": step, **meter.line(), "lr": lr}
                if validates:
                    last_validation = job.data.validate(
                        trainer, lora.merge(trainer.adapter, state.params, state.frozen)
                    )
                    line |= last_validation
                if validates and settings.eval.best:
                    score = hosts.announce(_score(line, settings.eval.best))
                    is_best = score >= best_score
                    best_score = max(score, best_score)
                log.write(line, last=step == last_step)
                show(step, _status(last_validation | line if console.is_live() else line, settings.eval.best))
                meter.restart_clock()

            stopping = must_stop()
            overdue = _is_overdue(settings.checkpoint, step, saved_at)
            if stopping or overdue or is_best or _is_checkpoint_step(settings.checkpoint, step, last_step):
                log.flush()
                progress = meter.progress()
                if is_best:
                    progress[runs.SCORE_KEY] = best_score
                saver.save(step, state.saved, progress)
                saved_at = time.monotonic()
            if stopping:
                break
    if step < last_step:
        console.say(f"Saved step {step:,}. Run the same command to go on.")
        raise Stopped
    return state


def _job_in(run: runs.Run, config: Resolved) -> Job:
    existing = run if run.exists() else None
    # Several hosts need one cache between them, and a run in a bucket outlasts its host.
    shares_cache = jax.process_count() > 1 or storage.is_remote(run.path)
    return Job(config, existing, run.cache if shares_cache else None)


def _write_record(run: runs.Run, job: Job, trainer: Trainer, step: int, recipe: record.Recipe | None) -> None:
    hosts.gather()  # All have seen the workdir as it was.
    with hosts.first_then_others():
        if hosts.is_first():
            record.write(run, job, trainer, step, recipe)
        require(run.exists(), f"the hosts do not share {run.path}: use gs://, or a disk that all of them see")


@contextlib.contextmanager
def _advice_on_divergence(run: runs.Run) -> Iterator[None]:
    try:
        yield
    except Diverged as error:
        kept = runs.saved_steps(run.checkpoints)
        saved = f"the last good checkpoint is step {kept[-1]}" if kept else "nothing was saved before it"
        raise Diverged(f"{error}; {saved}. In a new workdir, try a lower optim.lr") from None


def _batches(
    job: Job, trainer: Trainer, run: runs.Run, first_step: int, prefetcher: Prefetcher, meter: Meter
) -> Iterator[LoadedBatch]:
    steps = range(first_step, job.steps)
    workers = job.settings.data.workers or default_workers(trainer.mesh)
    batches = prefetcher(functools.partial(job.data.loader.at, rows=prefetcher.rows), steps, workers)
    if job.settings.log.profile:
        return profile.tracing(batches, len(steps), run.path / "profile", meter)
    return batches


def _is_due(step: int, last_step: int, every: int) -> bool:
    """An interval of 0 means only the last step."""
    return step == last_step or (every > 0 and step % every == 0)


def _is_checkpoint_step(settings: Checkpointing, step: int, last_step: int) -> bool:
    is_kept = step in settings.keep_steps or _is_due(step, last_step, settings.keep_every)
    return is_kept or _is_due(step, last_step, settings.every)


def _is_overdue(settings: Checkpointing, step: int, saved_at: float) -> bool:
    """Whether `checkpoint.minutes` have passed."""
    overdue = 0 < settings.minutes * 60 < time.monotonic() - saved_at
    if jax.process_count() > 1:  # Their clocks differ, so every few steps they ask process 0.
        return step % 8 == 0 and hosts.announce(overdue)
    return overdue


def _score(line: metrics.Line, metric: str) -> float:
    """Higher is better. A correlation of constant predictions is not a number, and the worst of all."""
    value = line[f"valid/{metric}"]
    if lower_is_better(metric):
        value = -value
    return float(np.nan_to_num(value, nan=-1e300))


def _status(line: metrics.Line, best_metric: str | None) -> str:
    parts = [f"loss {line['train/loss']:.3f}", f"{line['tokens_per_second']:,.0f} tokens/s"]
    if "valid/loss" in line:
        parts.append(f"valid {line['valid/loss']:.3f}")
        if best_metric not in (None, "loss"):
            parts.append(f"{best_metric} {line[f'valid/{best_metric}']:.3f}")
    return "  ".join(parts)
