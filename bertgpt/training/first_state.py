"""The parameters and optimizer state that training begins with: the run's own, a trunk's, a parent's, or new ones."""

import contextlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bertgpt.checkpoints import checkpoint, runs
from bertgpt.checkpoints.stored import Stored
from bertgpt.devices import hardware, hosts, sharding
from bertgpt.model import positions
from bertgpt.model.stacking import Params
from bertgpt.settings import Checkpointing
from bertgpt.training import metrics, spikes
from bertgpt.training.job import Job
from bertgpt.training.state import State
from bertgpt.training.step import Trainer
from bertgpt.utils import console, storage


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
        return _branched(job, trainer, trunk)
    return Position(0, _new_state(job, trainer), {})


def _branched(job: Job, trainer: Trainer, trunk: runs.Run) -> Position:
    """A branch may turn on `optim.ema` or `optim.skip_spikes`, for which its trunk then has no state."""
    like = trainer.abstract_state
    in_trunk = storage.names(trunk.checkpoints / str(job.start.first_step))
    wanted = {name: tree for name, tree in like.saved.items() if name in in_trunk or name not in ("ema", "spikes")}
    step, trees, progress = checkpoint.restore(trunk.checkpoints, wanted, job.start.first_step)
    if like.ema and "ema" not in trees:
        trees["ema"] = jax.tree.map(jnp.copy, trees["params"])
    if like.spikes and "spikes" not in trees:
        trees["spikes"] = jax.jit(spikes.new_history, out_shardings=sharding.of(like.spikes))()
    return Position(step, like._replace(**trees), progress)


def _resumed(job: Job, trainer: Trainer, run: runs.Run) -> Position:
    like = trainer.abstract_state
    step, trees, progress = checkpoint.restore(run.checkpoints, like.saved)
    if step < job.steps:
        console.say(f"Resuming from step {step:,}.")
        _warn_of_other_cores(job, trainer)
        if gap := metrics.gap(run.path, job.start.first_step, step, run.config()["log.every"]):
            console.warn(gap)
    else:
        console.say(f"Already finished, at step {step:,}.")
        if step == job.steps and (lost := metrics.lost_end(run.path, step)):
            console.warn(lost)
    frozen = {}
    if like.frozen:
        frozen = checkpoint.restore(run.base, {"params": like.frozen}).trees["params"]
    return Position(step, like._replace(**trees, frozen=frozen), progress)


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
    kept = {name: part for name, part in inherited.items() if name in like.params or name in like.frozen}
    return jax.device_put(trainer.new_state(np.uint32(job.settings.seed), kept), sharding.of(like))


def _inherited(job: Job, trainer: Trainer, parent: Stored) -> Params:
    """The parent's parameters, without the heads that this run does not keep."""
    console.say(f"Architecture, parameters and tokenizer come from {job.settings.init}, not from the config.")
    dropped = [f"head_{head.name}" for head in parent.heads if head not in job.model.heads]
    params, _ = parent.params(trainer.mesh)
    inherited = {name: part for name, part in params.items() if name not in dropped}

    arch = job.model.arch
    if arch.positions == "learned" and arch.context > parent.arch.context:
        for stack in arch.stacks:
            table = positions.extend_table(inherited[stack]["positions"], arch, job.settings.extend_positions)
            inherited[stack] = inherited[stack] | {"positions": table}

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
