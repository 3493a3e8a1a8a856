"""Everything between a config and the first step: the checks, the trainer and the state to start from."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from bertgpt import checkpoint, console, hardware, metrics, runs, sharding
from bertgpt.errors import require
from bertgpt.model import cost
from bertgpt.settings import Settings
from bertgpt.training.job import Job
from bertgpt.training.step import State, Trainer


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
    model = job.model.clone(compute=hardware.choose(settings, job.model, job.target_len, mesh))
    return Trainer(model, job.task, settings.optim, settings.accumulate, mesh)


def describe(job: Job, trainer: Trainer) -> None:
    mesh, compute, steps, batches = trainer.mesh, trainer.model.compute, job.steps - job.first_step, job.batches
    require(steps > 0, f"the run's length, {job.steps} steps, must be past the branch point, {job.first_step}")
    layout = " x ".join(f"{name} {size}" for name, size in mesh.shape.items())
    console.say(
        f"{sum(cost.parameters(job.model).values()):,} parameters on {mesh.size} {mesh.devices.flat[0].device_kind}"
        f" ({layout}); {compute.dtype}, remat {compute.remat}, {compute.kernel} attention."
    )
    for reason in sorted(sharding.place(mesh, job.model.abstract_params())[1]):
        console.warn(f"{reason}, so that dimension is not split")
    if job.text.carried:
        kind, size = job.tokenizer.kind, job.tokenizer.vocab_size
        console.say(f"The tokenizer is the corpus's own ({kind}, {size:,} pieces), not the config's.")
    for name, epochs in batches.epochs_per_step.items():
        tokens = job.streams.train[name].tokens
        console.say(f"{name}: {tokens:,} tokens, {epochs * steps:.3g} epochs in {steps:,} steps.")


def first_state(job: Job, trainer: Trainer, run: runs.Run) -> tuple[int, State, dict[str, Any]]:
    """The step, state and progress to start from: the run's own, a parent's, or new ones."""
    like = trainer.abstract_state._asdict()
    if runs.saved_steps(run.checkpoints):
        step, trees, progress = checkpoint.restore(run.checkpoints, like)
        console.say(f"Resuming from step {step:,}." if step < job.steps else f"Already finished, at step {step:,}.")
        return step, State(**trees), progress
    if metrics.read(run.path):
        console.warn(f"{run.path} has no checkpoint, so it starts again from its first step")
    if job.trunk:
        step, trees, progress = checkpoint.restore(job.trunk.checkpoints, like, job.first_step)
        return step, State(**trees), progress

    state = trainer.new_state(np.uint32(job.settings.seed))
    if job.parent:
        console.say(f"Architecture, parameters and tokenizer come from {job.settings.init}, not from the config.")
        given, _ = job.parent.params(trainer.mesh)
        if new := sorted(state.params.keys() - given.keys()):
            console.say(f"It has no {' or '.join(new)}, so those parameters start at random.")
        state = state._replace(params={name: given.get(name, fresh) for name, fresh in state.params.items()})
    return 0, state, {}
