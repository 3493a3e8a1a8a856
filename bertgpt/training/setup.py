"""From a job to a trainer on a mesh, with the checks that must pass before anything is compiled."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bertgpt import tasks
from bertgpt.checkpoints import runs
from bertgpt.data import stages
from bertgpt.data.stages import Stage
from bertgpt.devices import hardware, memory, sharding
from bertgpt.evaluate import during_training
from bertgpt.model import cost
from bertgpt.settings import Settings
from bertgpt.tasks import Labelled
from bertgpt.training import groups, layer_checks, own_optimizer
from bertgpt.training.job import Job
from bertgpt.training.job.architecture import unused_model_keys
from bertgpt.training.job.data import Data
from bertgpt.training.job.start import Start
from bertgpt.training.schedule import learning_rate
from bertgpt.training.step import Trainer
from bertgpt.utils import console
from bertgpt.utils.errors import UserError, naming, require

_RATES_TRIED = 20
_SURELY_TOO_LARGE = 2  # Times the memory.


def make_trainer(job: Job, devices: Sequence[Any] | None = None) -> Trainer:
    """For the config's own batch size and row length. Every stage is checked."""
    return trainer_on(job, largest_trainer(job, devices).mesh)


def largest_trainer(job: Job, devices: Sequence[Any] | None = None) -> Trainer:
    """For the largest stage, which is refused if it cannot fit."""
    trainer = trainer_on(job, sharding.make_mesh(job.settings.mesh, devices), job.largest_stage)
    check_memory(job, trainer)
    return trainer


def footprint(job: Job, trainer: Trainer) -> memory.Footprint:
    """The memory of the run's largest step, which `trainer` is for."""
    settings, target_len = job.data.largest.step_shapes(job.largest_stage.apply(job.settings))
    return memory.Footprint(settings, trainer.model, target_len, trainer.mesh)


def check_memory(job: Job, trainer: Trainer) -> None:
    """Refuses a step that cannot fit. The estimate is rough, so one that is only somewhat too large is tried."""
    step = footprint(job, trainer)
    available = hardware.capacity_bytes(trainer.mesh)
    if step.peak <= _SURELY_TOO_LARGE * available:
        return
    state = step.parameters + step.optimizer
    if state > available:
        what = f"the parameters and the optimizer's state need {state / 1e9:,.0f} GB"
        advice = "make the model smaller, or use more devices"
    else:
        batch = f"{step.settings.batch_rows:,} rows of {step.settings.seq_len:,} tokens"
        what = f"a step on {batch} needs about {step.peak / 1e9:,.0f} GB"
        advice = "lower batch_size or seq_len, or raise accumulate"
    raise UserError(f"{what} on each device, which has {available / 1e9:,.0f} GB: {advice}")


def trainer_on(job: Job, mesh: sharding.AnyMesh, stage: Stage | None = None) -> Trainer:
    check_shapes(job, mesh.shape)
    stage = stage or Stage.of(job.settings)
    accumulate = _accumulation(job, stage, sharding.row_shards(mesh))
    settings = dataclasses.replace(stage.apply(job.settings), accumulate=accumulate)
    settings, target_len = job.data.in_stage(stage).step_shapes(settings)
    settings = _keep_earlier_choices(settings, job.start)
    module = job.model.module
    module = module.clone(compute=hardware.choose(settings, module, target_len, mesh))
    return _shared(Trainer(module, job.task, job.optim, settings.accumulate, mesh, settings.adapter))


def _accumulation(job: Job, stage: Stage, row_shards: int) -> int:
    """`accumulate` is for the largest stage. Another takes the fewest micro-batches that are no larger than its."""
    most_positions = job.largest_stage.positions / job.settings.accumulate
    rows_per_shard = stage.batch_size // row_shards
    counts = (count for count in range(1, rows_per_shard + 1) if rows_per_shard % count == 0)
    return next((count for count in counts if stage.positions / count <= most_positions), rows_per_shard)


def compile_largest_stage(job: Job, trainer: Trainer, step: int) -> None:
    """If that is still to come. A step that does not fit then fails now, and not hours from now."""
    _, *later = (stage for stage, _ in stages.spans(job.stages, step, job.steps))
    largest = job.largest_stage
    if any(stage._replace(first_step=0) == largest for stage in later):
        trainer_on(job, trainer.mesh, largest).compile(job.data.largest.abstract_batch())


def measuring_layers(trainer: Trainer) -> Trainer:
    return _shared(dataclasses.replace(trainer, measures_layers=True))


def _keep_earlier_choices(settings: Settings, start: Start) -> Settings:
    """`auto` may mean something else on this machine than it did for the run that goes on here."""
    if start.record:
        settings = dataclasses.replace(settings, precision=start.record["precision"])
    earlier = start.earlier_record
    if earlier and settings.dropout_bits == "auto":
        settings = dataclasses.replace(settings, dropout_bits=runs.dropout_bits(earlier))
    return settings


@functools.lru_cache(16)
def _shared(trainer: Trainer) -> Trainer:
    """An equal one from earlier in this process, as for a sweep's next seed, has already traced its step."""
    return trainer


def check_shapes(job: Job, sizes: Mapping[str, int]) -> None:
    """That the mesh can split every stage's batches."""
    row_shards = sharding.shards(sizes, "batch")
    for data, entry in zip(job.data.each_shape, (None, *job.settings.data.stages), strict=True):
        accumulate = job.settings.accumulate if Stage.of(data.settings) == job.largest_stage else 1
        with naming(f"data.stages, from {entry['from']}") if entry else contextlib.nullcontext():
            check_batch(dataclasses.replace(data.settings, accumulate=accumulate), row_shards)
            _check_context(job, data, sizes)


def check_batch(settings: Settings, row_shards: int) -> None:
    require(
        settings.batch_rows % (settings.accumulate * row_shards) == 0,
        f"batch_size={settings.batch_rows} must be a multiple of accumulate ({settings.accumulate}) x "
        f"the devices that share the rows ({row_shards}: mesh.data x mesh.fsdp x mesh.expert)",
    )


def _check_context(job: Job, data: Data, sizes: Mapping[str, int]) -> None:
    context = sizes["context"]
    if context == 1:
        return
    for key, length in {"seq_len": data.settings.seq_len, "target_len": data.target_len}.items():
        require(length % context == 0, f"mesh.context={context} must divide {key}={length}")
    heads = job.model.arch.heads
    require(
        heads % (sizes["tensor"] * context) == 0,
        f"mesh.context={context} x mesh.tensor={sizes['tensor']} must divide model.heads={heads}, "
        "since inside attention each device takes whole heads",
    )


def check_schedule(job: Job) -> None:
    """That there are steps to take and rates for them, and that `eval.best` and `eval.tasks` can be followed."""
    first_step = job.start.first_step
    require(job.steps > first_step, f"the run's length, {job.steps} steps, must be past the branch point, {first_step}")
    stages.check_order(job.settings, job.steps)
    if job.start.trunk and not job.start.record:
        stages.check_branch(job.settings, job.steps, job.start.trunk.config(), first_step)
    best = job.settings.eval.best
    names = job.data.valid_metrics
    require(best is None or best in names, f"eval.best must be one of {', '.join(names)}, not {best!r}")
    learning_rate(job.optim, job.steps, np.linspace(0, job.steps - 1, _RATES_TRIED, dtype=int))
    during_training.check_files(job.data.evaluations)


def check_layers(job: Job) -> None:
    packs = job.settings.data.isolate and not isinstance(job.task, Labelled)
    layer_checks.check(job.model.arch, job.settings.seq_len, packs)


def check_own_code(job: Job, trainer: Trainer) -> None:
    """Tries the user's layers, optimizer and groups."""
    settings = job.settings
    check_layers(job)
    groups.check(settings.optim, trainer.roles)
    if settings.optim.function:
        own_optimizer.check(settings.optim, trainer.abstract_state.params, trainer.roles)
    if job.model.arch.own_parts or job.task.z_loss or tasks.file_of(job.config.flat["task.name"]):
        trainer.trace(job.data.abstract_batch())  # The step refuses a loss of the wrong shape or name.


def describe(job: Job, trainer: Trainer) -> None:
    """Tells the user what is about to be trained."""
    data_lines = job.data.describe(job.steps)  # First, since it may refuse the data.
    mesh = trainer.mesh
    compute = trainer.model.compute
    total = cost.total_parameters(job.model.module)
    console.say(
        f"{total:,} parameters on {mesh.size} {sharding.device(mesh).device_kind}"
        f" ({sharding.describe(mesh.shape)}); {compute.dtype}, remat {compute.remat}, {compute.kernel} attention."
    )
    if trainer.adapter.freezes:
        share = trainer.trained / total
        console.say(f"The body is frozen: training {trainer.trained:,} parameters, {share:.2%} as many.")
    _, uneven_splits = sharding.place(mesh, job.model.module.abstract_params())
    for reason in sorted(uneven_splits):
        console.warn(f"{reason}, so that dimension is not split")
    optim = job.settings.optim
    if optim.function:
        arguments = ", ".join(f"{name}={value}" for name, value in optim.args)
        console.say(f"The optimizer is {Path(optim.name).name}({arguments}), from optim.args.*.")
    if optim.base_batch or optim.base_tokens:
        console.say(
            f"For batches of {job.settings.batch_rows:,} rows and this length, the transfer rules make the peak rate "
            f"{job.optim.lr:.3g} and the weight decay {job.optim.weight_decay:.3g}."
        )
    if unused := unused_model_keys(job.settings, job.start, job.model.arch):
        console.warn(f"the architecture comes from {job.settings.init}, so these are not used: {', '.join(unused)}")
    for line in data_lines:
        console.say(line)
