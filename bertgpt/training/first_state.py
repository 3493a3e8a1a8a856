"""The parameters and optimizer state that training begins with: the run's own, a trunk's, a parent's, or new ones."""

import contextlib
from typing import Any, NamedTuple

import jax
import numpy as np

from bertgpt.checkpoints import checkpoint, runs
from bertgpt.checkpoints.stored import Stored
from bertgpt.devices import hardware, hosts, sharding
from bertgpt.model.stack import Params
from bertgpt.settings import Checkpointing
from bertgpt.training import metrics
from bertgpt.training.job import Job
from bertgpt.training.step import State, Trainer
from bertgpt.utils import console


class Position(NamedTuple):
    """How far a run has come."""

    step: int
    state: State
    progress: dict[str, Any]
    """The meter's totals."""


def find(job: Job, trainer: Trainer, run: runs.Run) -> Position:
    if runs.saved_steps(run.checkpoints):
        return _resumed(job, trainer, run)
    if metrics.read(run.path):
        console.warn(f"{run.path} has no checkpoint, so it starts again from its first step")
    if trunk := job.start.trunk:
        restored = checkpoint.restore(trunk.checkpoints, trainer.abstract_state.saved, job.start.first_step)
        return Position(restored.step, State(**restored.trees, frozen={}), restored.progress)
    return Position(0, _new_state(job, trainer), {})


def _resumed(job: Job, trainer: Trainer, run: runs.Run) -> Position:
    like = trainer.abstract_state
    step, trees, progress = checkpoint.restore(run.checkpoints, like.saved)
    if step < job.steps:
        console.say(f"Resuming from step {step:,}.")
        _warn_of_other_cores(job, trainer)
    else:
        console.say(f"Already finished, at step {step:,}.")
        if step == job.steps and (lost := metrics.lost_end(run.path, step)):
            console.warn(lost)
    frozen = {}
    if like.frozen:
        frozen = checkpoint.restore(run.base, {"params": like.frozen}).trees["params"]
    return Position(step, State(**trees, frozen=frozen), progress)


def _warn_of_other_cores(job: Job, trainer: Trainer) -> None:
    before = job.start.record.get("devices", {}).get("cores")
    now = hardware.describe(trainer.mesh).get("cores")
    if before and now and before != now:
        console.warn(
            f"this run was on {before} CPU core(s) and is now on {now}, so sums will round differently: "
            "it will not match an unbroken run bit for bit"
        )


def _new_state(job: Job, trainer: Trainer) -> State:
    """A new optimizer state, with `init`'s parameters where it has them and random ones elsewhere."""
    like = trainer.abstract_state
    inherited = _inherited(job, trainer, job.start.parent) if job.start.parent else {}
    fresh = trainer.new_state(np.uint32(job.settings.seed), without=tuple(sorted(inherited)))
    parts = inherited | fresh.params | fresh.frozen
    params = {name: parts[name] for name in like.params}
    frozen = {name: parts[name] for name in like.frozen}
    return jax.device_put(State(params, fresh.optimizer, frozen), sharding.of(like))


def _inherited(job: Job, trainer: Trainer, parent: Stored) -> Params:
    """The parent's parameters, without the heads that this run does not keep."""
    console.say(f"Architecture, parameters and tokenizer come from {job.settings.init}, not from the config.")
    dropped = [f"head_{head.name}" for head in parent.heads if head not in job.model.heads]
    params, _ = parent.params(trainer.mesh)
    inherited = {name: part for name, part in params.items() if name not in dropped}

    like = trainer.abstract_state
    if missing := sorted({*like.params, *like.frozen} - {*inherited, "lora"}):
        parts = [name.replace("head_", "head for ", 1) for name in missing]
        console.say(f"It has no {' or '.join(parts)}, so those parameters start at random.")
    return inherited


def save_frozen(run: runs.Run, state: State) -> None:
    """Once, so that the run needs no parent and its checkpoints hold only the adapter."""
    if state.frozen and hosts.broadcast(not runs.saved_steps(run.base)):
        with contextlib.closing(checkpoint.Saver(run.base, Checkpointing(), 0)) as saver:
            saver.save(0, {"params": state.frozen}, {})
