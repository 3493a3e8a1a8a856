"""The workload of a launch: one run, or a sweep. It is checked as far as it can be before a TPU is paid for."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from bertgpt import config
from bertgpt.checkpoints import runs
from bertgpt.cloud import bundle, plan, preflight
from bertgpt.devices import sharding
from bertgpt.devices.tpus import Tpu
from bertgpt.study import experiment, manifest, sweep, trials
from bertgpt.training import record, resume, setup
from bertgpt.training.job import Job
from bertgpt.utils import console
from bertgpt.utils.errors import require
from bertgpt.utils.usercode import Code


class Request(NamedTuple):
    """What the command line asks to run."""

    name: str
    """The config or the experiment."""
    overrides: dict[str, str]
    workdir: Path
    allow_code_change: bool
    dry_run: bool
    """A dry run reads nothing in the bucket."""
    code: Code = ()


class Workload(NamedTuple):
    files: dict[str, bytes]
    """The files to ship to the hosts."""
    jobs: dict[str, Job]
    """The pretraining jobs that must fit the TPU, by variant. A single run's name is empty."""
    is_finished: Callable[[], bool]
    """It also refuses a workdir that this workload cannot resume."""


def of_run(request: Request) -> Workload:
    run = runs.Run(request.workdir)
    existing = run if not request.dry_run and run.exists() else None
    recipe = record.recipe(request.name, existing, request.code)
    job = Job(config.resolve(config.override(recipe.values, request.overrides)), existing, code=request.code)
    preflight.check_job(job, run.path)

    def is_finished() -> bool:
        run.check_usable()
        if not existing:
            return False
        compare_data = job.data.is_quick_to_read  # Raw text would have to be tokenized here to be compared.
        resume.check_resume(job, record.user_files(job, recipe), request.allow_code_change, compare_data)
        return job.steps in runs.saved_steps(run.checkpoints)

    files = bundle.for_run(
        request.name, request.overrides, job.config.flat, run.path, request.allow_code_change, request.code
    )
    return Workload(files, {"": job}, is_finished)


class Seeds(NamedTuple):
    """The flags that say how many seeds a sweep runs."""

    seeds: int | None
    until: float | None
    max_seeds: int | None


def of_sweep(request: Request, asked: Seeds, shard: trials.Shard) -> Workload:
    source = experiment.find(request.name, request.code)
    root = request.workdir
    arms = sweep.plan(source, request.overrides, None if request.dry_run else root)
    earlier = {} if request.dry_run else manifest.read(root)
    seeds = asked.seeds or source.experiment.seeds
    until = None
    if asked.until:
        until = sweep.plan_looks(source, asked.until, seeds, asked.max_seeds, earlier)
        seeds = until.looks[0]
    shard_trials = sweep.trials_of(arms, earlier, seeds, root, shard)
    shard_arms = {trial.arm.name: trial.arm for trial in shard_trials}.values()
    jobs = {arm.name: arm.job for arm in shard_arms if arm.recipe and not arm.trunk}
    for job in jobs.values():
        preflight.check_job(job, root)
    for arm in shard_arms:
        preflight.check_downstream(arm)

    def is_finished() -> bool:
        sweep.check_resume(source, arms, root, request.allow_code_change)
        # Without a recipe, only the downstream steps' data is checked. `check` does the pretraining's.
        sweep.check_data([dataclasses.replace(arm, recipe=None) for arm in shard_arms])
        if until and (until != manifest.until(earlier) or sweep.seeds_wanted(root)):
            return False
        return all(manifest.read_result(trial.path) for trial in shard_trials)

    flags = bundle.code_flags(request.code)
    for name, value in asked._asdict().items():
        if value:
            flags.append(f"--{name.replace('_', '-')}={value}")
    if shard.total > 1:
        flags.append(f"--shard={shard.number}/{shard.total}")
    user_files = sweep.user_files(source, arms)
    trackers = {name for job in jobs.values() for name in job.settings.log.to}
    files = bundle.for_sweep(
        request.name, flags, request.overrides, user_files, root, request.allow_code_change, trackers
    )
    return Workload(files, jobs, is_finished)


def check(job: Job, tpu: Tpu, dry_run: bool, make_plan: bool) -> plan.Plan | None:
    """Refuses a job whose data, batch or mesh would fail on the TPU. Returns its plan, if it makes one."""
    settings = job.settings
    require(
        settings.data.train, "data.train is not set: name your corpus, as in --config.data.train=gs://bucket/corpus"
    )
    mesh = sharding.mesh_sizes(settings.mesh, tpu.devices, tpu.slices)
    setup.check_batch(settings, sharding.shards(mesh, "batch"))
    if not dry_run:
        job.data.check()
    elif settings.init or settings.branch:
        console.say("Not planned: a dry run does not read the model that init or branch names.")
        return None
    else:
        job = Job(config.resolve(job.config.flat | {"tokenizer.path": None})).without_bucket()
    _ = job.model.module  # Building it checks the model against the task.
    setup.check_context(job, mesh)
    setup.check_layers(job)
    return plan.make(job, tpu) if make_plan else None
