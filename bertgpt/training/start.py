"""Everything between a config and the first step: the checks, the trainer and the state to start from."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bertgpt import checkpoint, console, hardware, hosts, metrics, runs, sharding
from bertgpt.config import Resolved
from bertgpt.errors import require
from bertgpt.model import cost
from bertgpt.settings import Checkpointing, Settings
from bertgpt.tasks import Labelled
from bertgpt.training.job import Job
from bertgpt.training.step import State, Trainer
from bertgpt.training.tuning import Tuning


def make_job(config: Resolved, existing: runs.Run | None = None, shared_cache: Path | None = None) -> Job:
    return (Tuning if isinstance(config.task, Labelled) else Job)(config, existing, shared_cache)


def check_batch(settings: Settings, row_shards: int) -> None:
    require(
        settings.batch_size % (settings.accumulate * row_shards) == 0,
        f"batch_size={settings.batch_size} must be a multiple of accumulate ({settings.accumulate}) x "
        f"the devices that share the rows ({row_shards}: mesh.data x mesh.fsdp)",
    )


def make_trainer(job: Job, devices: Sequence[Any] | None = None) -> Trainer:
    settings = job.settings
    mesh = sharding.make_mesh(settings.mesh, devices)
    check_batch(settings, sharding.row_shards(mesh))
    if job.record:  # `auto` may mean something else on this machine.
        settings = dataclasses.replace(settings, precision=job.record["precision"])
    target_len = job.target_len
    if isinstance(job, Tuning):  # Its rows are seldom as long as `seq_len`, and most are too short for a fused kernel.
        target_len = max(leaf.shape[1] for leaf in jax.tree.leaves(job.specimen().batch))
        kernel = "xla" if settings.attention_kernel == "auto" else settings.attention_kernel
        settings = dataclasses.replace(settings, seq_len=target_len, attention_kernel=kernel)  # type: ignore[arg-type]
    model = job.model.clone(compute=hardware.choose(settings, job.model, target_len, mesh))
    return _shared(Trainer(model, job.task, settings.optim, settings.accumulate, mesh, settings.adapter))


@functools.lru_cache(16)
def _shared(trainer: Trainer) -> Trainer:
    """An equal one from earlier in this process, as for a sweep's next seed, has already traced its step."""
    return trainer


def describe(job: Job, trainer: Trainer) -> None:
    mesh, compute, best = trainer.mesh, trainer.model.compute, job.settings.eval.best
    require(
        job.steps > job.first_step,
        f"the run's length, {job.steps} steps, must be past the branch point, {job.first_step}",
    )
    require(best in (None, *job.metrics), f"eval.best must be one of {', '.join(job.metrics)}, not {best!r}")
    data = job.describe_data()  # First, since it may refuse the data.
    layout, total = (
        " x ".join(f"{name} {size}" for name, size in mesh.shape.items()),
        sum(cost.parameters(job.model).values()),
    )
    console.say(
        f"{total:,} parameters on {mesh.size} {mesh.devices.flat[0].device_kind}"
        f" ({layout}); {compute.dtype}, remat {compute.remat}, {compute.kernel} attention."
    )
    if trainer.adapter.freezes:
        console.say(
            f"The body is frozen: training {trainer.trained:,} parameters, {trainer.trained / total:.2%} as many."
        )
    for reason in sorted(sharding.place(mesh, job.model.abstract_params())[1]):
        console.warn(f"{reason}, so that dimension is not split")
    for line in data:
        console.say(line)


def first_state(job: Job, trainer: Trainer, run: runs.Run) -> tuple[int, State, dict[str, Any]]:
    """The step, state and progress to start from: the run's own, a parent's, or new ones."""
    like, frozen = trainer.abstract_state.saved, trainer.abstract_state.frozen
    if runs.saved_steps(run.checkpoints):
        step, trees, progress = checkpoint.restore(run.checkpoints, like)
        console.say(f"Resuming from step {step:,}." if step < job.steps else f"Already finished, at step {step:,}.")
        if step == job.steps and (lost := metrics.lost_end(run.path, step)):
            console.warn(lost)
        frozen = frozen and checkpoint.restore(run.base, {"params": frozen}).trees["params"]
        return step, State(**trees, frozen=frozen), progress
    if metrics.read(run.path):
        console.warn(f"{run.path} has no checkpoint, so it starts again from its first step")
    if job.trunk:
        step, trees, progress = checkpoint.restore(job.trunk.checkpoints, like, job.first_step)
        return step, State(**trees, frozen={}), progress

    given = {}
    if job.parent:
        console.say(f"Architecture, parameters and tokenizer come from {job.settings.init}, not from the config.")
        others = [f"head_{head.name}" for head in job.parent.heads if head not in job.model.heads]
        given = {name: part for name, part in job.parent.params(trainer.mesh)[0].items() if name not in others}
        if new := sorted({*like["params"], *frozen} - {*given, "lora"}):
            parts = (re.sub(r"head_(.*)", r"head for \1", name) for name in new)
            console.say(f"It has no {' or '.join(parts)}, so those parameters start at random.")
    state = trainer.new_state(np.uint32(job.settings.seed), tuple(sorted(given)))
    found = given | state.params | state.frozen
    params, frozen = ({name: found[name] for name in names} for names in (like["params"], frozen))
    state = jax.device_put(State(params, state.optimizer, frozen), sharding.of(trainer.abstract_state))
    return 0, state, {}


def keep_base(run: runs.Run, state: State) -> None:
    """Once, so that the run needs no parent and its checkpoints hold only the adapter."""
    if state.frozen and hosts.announce(not runs.saved_steps(run.base)):
        with contextlib.closing(checkpoint.Saver(run.base, Checkpointing(), 0)) as saver:
            saver.save(0, {"params": state.frozen}, {})
