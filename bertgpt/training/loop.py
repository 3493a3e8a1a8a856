"""The training loop: take a step, log, validate, save."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from bertgpt.batch import Batch
from bertgpt.checkpoints import runs
from bertgpt.config import Resolved, override, resolve, to_flat
from bertgpt.data import stages
from bertgpt.data.stages import Stage
from bertgpt.devices import hardware, hosts, process
from bertgpt.loaders.prefetch import Prefetcher, default_workers
from bertgpt.loaders.text import LoadedBatch
from bertgpt.model import lora
from bertgpt.pretrained import Model, load
from bertgpt.training import first_state, metrics, profile, record, resume, setup
from bertgpt.training.callbacks import Callbacks, Progress
from bertgpt.training.first_state import Position
from bertgpt.training.job import Job
from bertgpt.training.meter import Meter
from bertgpt.training.saving import Checkpoints
from bertgpt.training.schedule import is_due, learning_rate
from bertgpt.training.state import State
from bertgpt.training.step import Result, Trainer
from bertgpt.utils import console, storage, usercode
from bertgpt.utils.errors import Diverged, Stopped, require, writing
from bertgpt.utils.usercode import Code, CodeArgument


def train(
    config: ConfigDict | str,
    workdir: str | os.PathLike[str],
    *,
    allow_code_change: bool = False,
    code: CodeArgument = (),
    overrides: Mapping[str, Any] | None = None,
) -> Model:
    """Trains in `workdir`, or resumes the run there, and returns the final model, or with `eval.best` the best.

    `config` may be a CONFIG's name, and `overrides` sets dotted keys in it. `code` is as `--code`.
    Raises `UserError` for bad input. On SIGINT or SIGTERM it saves, and raises `SystemExit` with status 75.
    """
    run = runs.Run(storage.to_path(workdir))
    files = usercode.as_code(code)
    recipe = None if isinstance(config, ConfigDict) else record.recipe(os.fspath(config), run, files)
    values = recipe.values if recipe else to_flat(config)  # type: ignore[arg-type]
    resolved = resolve(override(values, overrides or {}))
    return run_job(resolved, run, recipe, allow_code_change, code=files)


def run_job(
    config: Resolved,
    run: runs.Run,
    recipe: record.Recipe | None,
    allow_code_change: bool,
    inspect: Callable[[Job], Any] = lambda job: None,
    code: Code = (),
) -> Model:
    """`inspect` sees the job before anything is compiled or written, and may refuse it."""
    process.prepare()
    process.release_old_programs()
    hosts.join()
    with hosts.failing_together(), writing(), process.mending_compilation_cache(), contextlib.ExitStack() as held:
        with hosts.first_then_others():  # So the tokenizer and the corpus are made once.
            if hosts.is_first():
                held.enter_context(run.lock())
            job = _job_in(run, config, code)
            if job.existing:
                resume.check_resume(job, record.user_files(job, recipe), allow_code_change)
            trainer = setup.make_trainer(job)
            setup.check_schedule(job)
            setup.check_own_code(job, trainer)
            callbacks = Callbacks(job)
            setup.describe(job, trainer)
            inspect(job)

        position = first_state.find(job, trainer, run)
        state = position.state

        def model() -> Model:
            return job.to_model(lora.merge(trainer.adapter, state.params, state.frozen), job.steps)

        if position.step < job.steps:
            callbacks.try_evaluations(model)
            setup.compile_largest_stage(job, trainer, position.step)
            _write_record(run, job, trainer, position.step, recipe)
            with _advice_on_divergence(run):
                state = _loop(job, trainer, run, position, callbacks)
        if job.settings.eval.best and hosts.broadcast(runs.best_step(run.checkpoints)) not in (None, job.steps):
            return load(run.path, code=job.code_files)
    return model()


def _loop(job: Job, trainer: Trainer, run: runs.Run, position: Position, callbacks: Callbacks) -> State:
    settings = job.settings
    first_step, state, totals = position
    last_step = job.steps
    peak_flops = hardware.peak_flops(trainer.mesh, trainer.model.compute.dtype)
    meter = Meter(totals, peak_flops, Prefetcher(trainer.mesh, settings.batch_rows))
    train_step = _compiled_step(job, trainer, meter)
    flops_per_token = {stage: job.flops_per_token(stage) for stage in job.stages}
    step = first_step

    def progress(line: metrics.Line, validates: bool = False) -> Progress:
        return Progress(step, line, validates, run, job, trainer, state)

    with (
        contextlib.ExitStack() as at_end,  # First, so that no callback's `close` delays the last checkpoint.
        hosts.stop_requests() as must_stop,
        contextlib.closing(_open_log(run, first_step)) as log,
        contextlib.closing(Checkpoints(job, run, first_step)) as checkpoints,
        console.progress(first_step, last_step) as show,
    ):
        first_state.save_frozen(run, state)
        if hosts.broadcast(job.start.parent is not None):  # Save at once, so that a resume does not need the parent.
            checkpoints.save(first_step, state, meter.progress())
        at_end.callback(lambda: callbacks.call("close", progress({})))
        callbacks.call("start", progress({}))
        meter.restart_clock()
        batches = _batches(job, trainer, run, first_step, meter)
        last_validation: metrics.Line = {}

        for step, (stage, loaded) in enumerate(batches, first_step + 1):
            validates = is_due(step, last_step, job.eval_every)
            logs = validates or is_due(step, last_step, settings.log.every)
            lr = float(learning_rate(trainer.optim, last_step, step - 1))
            state, result = train_step(state, loaded.batch, step - 1, lr, stage, logs and settings.log.layers)
            hardware.wait_if_simulated(trainer.mesh, result)
            flops = flops_per_token[stage] * loaded.batch.first.ids.size
            meter.add(step, result, loaded.tokens, flops)

            # Metrics come before the checkpoint, so that no kill can lose a line or a validation.
            if logs:
                line = {"step": step, **meter.line(), "lr": lr}
                if step == last_step:
                    line |= _divergence(meter.first_loss, line["train/loss"])
                measured = callbacks.measure(progress(line, validates))
                if validates:
                    last_validation = measured
                    checkpoints.note_validation(step, line)
                log.write(line, last=step == last_step)
                callbacks.call("write", progress(line, validates))
                shown = last_validation | line if console.is_live() else line
                show(step, _status(shown, settings.eval.best))
                meter.restart_clock()

            stopping = must_stop()
            if checkpoints.is_due(step) or stopping:
                log.flush()
                checkpoints.save(step, state, meter.progress())
            if stopping:
                break
    if step < last_step:
        console.say(f"Saved step {step:,}. Run the same command again to resume.")
        raise Stopped
    return state


def _compiled_step(job: Job, trainer: Trainer, meter: Meter) -> Callable[..., tuple[State, Result]]:
    """The train step. Each new shape of batch, from a stage or in fine-tuning, is compiled off the meter's clock."""
    seed = np.uint32(job.settings.seed)
    compiled = {}

    def train_step(
        state: State, batch: Batch, step: int, lr: float, stage: Stage, measures_layers: bool
    ) -> tuple[State, Result]:
        key = (measures_layers, *(array.shape for array in jax.tree.leaves(batch)))
        if key not in compiled:
            with meter.paused():
                stage_trainer = setup.trainer_on(job, trainer.mesh, stage)
                if measures_layers:
                    stage_trainer = setup.measuring_layers(stage_trainer)
                compiled[key] = stage_trainer.compile(batch)
        return compiled[key](state, batch, seed, np.uint32(step), np.float32(lr))

    return train_step


def _divergence(first_loss: float | None, last_loss: float) -> metrics.Line:
    """What the last line of metrics gains if the run has ended far worse than it began."""
    if not metrics.is_far_worse(first_loss, last_loss):
        return {}
    console.warn(f"the run diverged: its loss went from {first_loss:.3g} to {last_loss:.3g}. Try a lower optim.lr")
    return {"diverged": 1}


def _open_log(run: runs.Run, first_step: int) -> metrics.Writer | metrics.Silent:
    if hosts.is_first():
        return metrics.Writer(run.path, first_step)
    return metrics.Silent()


def _job_in(run: runs.Run, config: Resolved, code: Code) -> Job:
    existing = run if run.exists() else None
    # Several hosts need one cache between them, and a run in a bucket outlasts its host.
    shares_cache = jax.process_count() > 1 or storage.is_remote(run.path)
    return Job(config, existing, run.cache if shares_cache else None, code)


def _write_record(run: runs.Run, job: Job, trainer: Trainer, step: int, recipe: record.Recipe | None) -> None:
    hosts.gather()  # A barrier: every host has read the workdir before process 0 writes to it.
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
    job: Job, trainer: Trainer, run: runs.Run, first_step: int, meter: Meter
) -> Iterator[tuple[Stage, LoadedBatch]]:
    workers = job.settings.data.workers or default_workers(trainer.mesh)

    def through_stages() -> Iterator[tuple[Stage, LoadedBatch]]:
        for stage, steps in stages.spans(job.stages, first_step, job.steps):
            prefetcher = Prefetcher(trainer.mesh, stage.batch_size)
            for loaded in prefetcher(functools.partial(job.loader.at, rows=prefetcher.rows), steps, workers):
                yield stage, loaded

    if job.settings.log.profile:
        return profile.tracing(through_stages(), job.steps - first_step, run.path / "profile", meter)
    return through_stages()


def _status(line: metrics.Line, best_metric: str | None) -> str:
    parts = [f"loss {line['train/loss']:.3f}", f"{line['tokens_per_second']:,.0f} tokens/s"]
    if "valid/loss" in line:
        parts.append(f"valid {line['valid/loss']:.3f}")
        if best_metric not in (None, "loss"):
            parts.append(f"{best_metric} {line[f'valid/{best_metric}']:.3f}")
    return "  ".join(parts)
