"""Everything between a config and the first step: the checks, the trainer and the state to start from."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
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


def check_context(job: Job, sizes: Mapping[str, int]) -> None:
    context = sizes["context"]
    if context == 1:
        return
    for key, length in {"seq_len": job.settings.seq_len, "target_len": job.target_len}.items():
        require(length % context == 0, f"mesh.context={context} must divide {key}={length}")
    heads = job.model.arch.heads
    require(
        heads % (sizes["tensor"] * context) == 0,
        f"mesh.context={context} x mesh.tensor={sizes['tensor']} must divide model.heads={heads}, "
        "since inside attention each device takes whole heads",
    )


def with_longest_rows(job: Job) -> tuple[Settings, int]:
    """The settings and the `target_len` to size the step by.

    Labelled examples are seldom as long as `seq_len`, and most are too short for a fused kernel.
    """
    settings = job.settings
    if not isinstance(job, Tuning):
        return settings, job.target_len
    longest = max(leaf.shape[1] for leaf in jax.tree.leaves(job.specimen().batch))
    kernel: Any = "xla" if settings.attention_kernel == "auto" else settings.attention_kernel
    return dataclasses.replace(settings, seq_len=longest, attention_kernel=kernel), longest


def make_trainer(job: Job, devices: Sequence[Any] | None = None) -> Trainer:
    return trainer_on(job, sharding.make_mesh(job.settings.mesh, devices))


def trainer_on(job: Job, mesh: sharding.AnyMesh) -> Trainer:
    settings, target_len = with_longest_rows(job)
    check_batch(settings, sharding.row_shards(mesh))
    check_context(job, mesh.shape)
    # `auto` may mean something else on this machine than it did for the run that goes on here.
    if job.record:
        settings = dataclasses.replace(settings, precision=job.record["precision"])
    if settings.dropout_bits == "auto" and (earlier := job.record or (job.trunk and job.trunk.record())):
        settings = dataclasses.replace(settings, dropout_bits=runs.dropout_bits(earlier))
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
    total = sum(cost.parameters(job.model).values())
    console.say(
        f"{total:,} parameters on {mesh.size} {sharding.device(mesh).device_kind}"
        f" ({sharding.describe(mesh.shape)}); {compute.dtype}, remat {compute.remat}, {compute.kernel} attention."
    )
    if trainer.adapter.freezes:
        console.say(
            f"The body is frozen: training {trainer.trained:,} parameters, {trainer.trained / total:.2%} as many."
        )
    for reason in sorted(sharding.place(mesh, job.model.abstract_params())[1]):
        console.warn(f"{reason}, so that dimension is not split")
    for line in data:
        console.say(line)


def _warn_of_other_cores(job: Job, trainer: Trainer) -> None:
    before = job.record.get("devices", {}).get("cores")
    now = hardware.describe(trainer.mesh).get("cores")
    if before and now and before != now:
        console.warn(
            f"this run was on {before} CPU core(s) and is now on {now}, so sums will round differently: "
            "it will not match an unbroken run bit for bit"
        )


def first_state(job: Job, trainer: Trainer, run: runs.Run) -> tuple[int, State, dict[str, Any]]:
    """The step, state and progress to start from: the run's own, a parent's, or new ones."""
    like, frozen = trainer.abstract_state.saved, trainer.abstract_state.frozen
    if runs.saved_steps(run.checkpoints):
        step, trees, progress = checkpoint.restore(run.checkpoints, like)
        console.say(f"Resuming from step {step:,}." if step < job.steps else f"Already finished, at step {step:,}.")
        if step == job.steps and (lost := metrics.lost_end(run.path, step)):
            console.warn(lost)
        if step < job.steps:
            _warn_of_other_cores(job, trainer)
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
