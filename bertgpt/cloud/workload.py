"""The workload of a launch: one run, or a sweep. It is checked as far as it can be before a TPU is paid for."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from bertgpt import config
from bertgpt.checkpoints import runs
from bertgpt.cloud import bundle, plan, preflight
from bertgpt.cloud.bundle import Order
from bertgpt.data import stages
from bertgpt.devices import sharding
from bertgpt.devices.tpus import Tpu
from bertgpt.study import experiment, manifest, steps, sweep, trials
from bertgpt.study.arm import Arm
from bertgpt.training import record, resume, setup
from bertgpt.training.job import Job
from bertgpt.utils import console
from bertgpt.utils.errors import require


class Workload(NamedTuple):
    files: dict[str, bytes]
    """The files to ship to the hosts."""
    jobs: dict[str, Job]
    """The pretraining jobs that must fit the TPU, by variant. A single run's name is empty."""
    hub_models: set[str]
    hub_data_sets: set[str]
    is_finished: Callable[[], bool]
    """It also refuses a workdir that this workload cannot resume."""


def of_run(order: Order) -> Workload:
    run = runs.Run(order.workdir)
    existing = run if not order.dry_run and run.exists() else None
    recipe = record.recipe(order.name, existing, order.code)
    job = Job(config.resolve(config.override(recipe.values, order.overrides)), existing, code=order.code)
    preflight.check_job(job, run.path)

    def is_finished() -> bool:
        run.check_usable()
        if not existing:
            return False
        compare_data = job.data.is_quick_to_read  # Raw text would have to be tokenized here to be compared.
        resume.check_resume(job, record.user_files(job, recipe), order.allow_code_change, compare_data)
        return job.steps in runs.saved_steps(run.checkpoints)

    files = bundle.for_run(order, job.config.flat, _extras([job], []))
    return Workload(files, {"": job}, _hub_models([job], []), _hub_data_sets([job], []), is_finished)


def of_sweep(order: Order, asked: sweep.Seeds, shards: Sequence[trials.Shard]) -> list[Workload]:
    """The workload of each shard."""
    source = experiment.find(order.name, order.code)
    arms = sweep.plan(source, order.overrides, None if order.dry_run else order.workdir)
    return [_of_shard(order, source, arms, asked, shard) for shard in shards]


def _of_shard(
    order: Order, source: experiment.Source, arms: list[Arm], asked: sweep.Seeds, shard: trials.Shard
) -> Workload:
    root = order.workdir
    earlier = {} if order.dry_run else manifest.read(root)
    seeds, until = sweep.plan_seeds(source, asked, earlier)
    shard_trials = sweep.trials_of(arms, earlier, seeds, root, shard)
    shard_arms = list({trial.arm.name: trial.arm for trial in shard_trials}.values())
    jobs = {arm.name: arm.job for arm in shard_arms if arm.recipe and not arm.trunk}
    for job in jobs.values():
        preflight.check_job(job, root)
    for arm in shard_arms:
        preflight.check_downstream(arm)

    def is_finished() -> bool:
        sweep.check_resume(source, arms, root, order.allow_code_change)
        # Without a recipe, only the downstream steps' data is checked. `check` does the pretraining's.
        sweep.check_data([dataclasses.replace(arm, recipe=None) for arm in shard_arms])
        if until and (until != manifest.until(earlier) or sweep.seeds_wanted(root)):
            return False
        return all(manifest.read_result(trial.path) for trial in shard_trials)

    flags = bundle.code_flags(order.code)
    for name, value in asked._asdict().items():
        if value:
            flags.append(f"--{name.replace('_', '-')}={value}")
    folders = []
    if shard.total > 1:
        flags.append(f"--shard={shard.number}/{shard.total}")
        tunings = [trials.tuning_path(root, arm.name) for arm in shard_arms if arm.tune]
        folders = [str(path.relative_to(root)) for path in (*tunings, *(trial.path for trial in shard_trials))]
    extras = _extras(jobs.values(), shard_arms)
    files = bundle.for_sweep(order, flags, sweep.user_files(source, arms), extras, folders)
    hub_models = _hub_models(jobs.values(), shard_arms)
    return Workload(files, jobs, hub_models, _hub_data_sets(jobs.values(), shard_arms), is_finished)


def _extras(jobs: Collection[Job], arms: list[Arm]) -> set[str]:
    """The extras of bertgpt that the hosts need."""
    extras: set[str] = {tracker for job in jobs for tracker in job.config.settings.log.to}
    if any(source.startswith("tfds:") for source in _sources(jobs, arms)):
        extras.add("tfds")
    return extras


def _sources(jobs: Collection[Job], arms: list[Arm]) -> list[str]:
    """All the data that the hosts read."""
    sources = [name for arm in arms for step in arm.then for name in steps.files(step)]
    for job in jobs:
        sources += job.data_names
    return sources


def _hub_data_sets(jobs: Collection[Job], arms: list[Arm]) -> set[str]:
    return {name for name in _sources(jobs, arms) if name.startswith("hf:")}


def _hub_models(jobs: Collection[Job], arms: list[Arm]) -> set[str]:
    names = [name for job in jobs for name in job.model_names]
    names += [arm.model for arm in arms if arm.model]
    return {name for name in names if name.startswith("hf:")}


def check(job: Job, tpu: Tpu, dry_run: bool, make_plan: bool) -> plan.Plan | None:
    """Refuses a job whose data, batch or mesh would fail on the TPU. Returns its plan, if it makes one."""
    settings = job.config.settings
    require(
        settings.data.train, "data.train is not set: name your corpus, as in --config.data.train=gs://bucket/corpus"
    )
    mesh = sharding.mesh_sizes(settings.mesh, tpu.devices, tpu.slices)
    if dry_run and (settings.init or settings.branch):
        if settings.batch_size:
            setup.check_batch(settings, sharding.shards(mesh, "batch"))
        console.say("Not planned: a dry run does not read the model that init or branch names.")
        return None
    if dry_run:
        job = Job(config.resolve(job.config.flat | {"tokenizer.path": None})).without_bucket()
    setup.check_batch(job.settings, sharding.shards(mesh, "batch"))
    if not dry_run:
        job.data.check()
    _ = job.model.module  # Building it checks the model against the task.
    setup.check_shapes(job, mesh)
    if job.settings.data.stages:
        stages.check_order(job.settings, job.estimated_steps)
    setup.check_layers(job)
    return plan.make(job, tpu) if make_plan else None
