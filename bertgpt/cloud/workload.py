"""What a launch carries: one run, or a sweep. Each refuses what it can before a TPU is paid for."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from bertgpt import config
from bertgpt.checkpoints import runs
from bertgpt.cloud import bundle, plan, preflight
from bertgpt.devices import sharding
from bertgpt.devices.tpus import Tpu
from bertgpt.study import experiment, manifest, steps, sweep, trials
from bertgpt.training import record, resume, setup
from bertgpt.training.job import Job
from bertgpt.utils import console, storage
from bertgpt.utils.errors import require


class Request(NamedTuple):
    name: str
    overrides: dict[str, str]
    workdir: Path
    allow_code_change: bool
    dry_run: bool
    """If so, nothing in the bucket is read."""


class Workload(NamedTuple):
    files: dict[str, bytes]
    jobs: dict[str, Job]
    """Those that must fit the TPU, by name."""
    is_finished: Callable[[], bool]
    """It also refuses a workdir that this cannot go on in."""


def of_run(request: Request) -> Workload:
    run = runs.Run(request.workdir)
    existing = None if request.dry_run or not run.exists() else run
    recipe = record.recipe(request.name, existing)
    job = Job(config.resolve(config.override(recipe.values, request.overrides)), existing)
    preflight.check(job, run.path)

    def is_finished() -> bool:
        run.check_usable()
        if existing:  # Raw text would have to be tokenized here to be compared.
            resume.check_resume(
                job, record.user_files(job, recipe), request.allow_code_change, job.data.is_quick_to_read
            )
        return bool(existing) and job.steps in runs.saved_steps(run.checkpoints)

    files = bundle.collect(request.name, request.overrides, job.config.flat, run.path, request.allow_code_change)
    return Workload(files, {"": job}, is_finished)


def of_sweep(request: Request, seeds: int | None, shard: tuple[int, int]) -> Workload:
    source, root = experiment.find(request.name), request.workdir
    arms = sweep.plan(source, request.overrides, None if request.dry_run else root)
    chosen = trials.trials(arms, seeds or source.experiment.seeds, root, shard)
    own = {trial.arm.name: trial.arm for trial in chosen}.values()
    jobs = {arm.name: Job(config.resolve(arm.flat)) for arm in own if arm.recipe and not arm.trunk}
    for job in jobs.values():
        preflight.check(job, root)
    for arm in own:
        for name in filter(None, [arm.model, *(name for step in arm.then for name in steps.files(step))]):
            require(
                not preflight.is_local(name),
                f"{name} is only on this machine: copy it to the bucket, and name it there",
            )
        for step in (step for step in arm.then if any(name.startswith("tfds:") for name in steps.files(step))):
            advice = (
                "pass --config.data.tfds_dir=gs://..., or name files in the bucket with --then.train and --then.valid"
            )
            require(
                storage.is_remote(steps.tfds_dir(step) or ""),
                f"the hosts cannot reach {steps.files(step)[0]}: {advice}",
            )

    def is_finished() -> bool:
        sweep.check_resume(source, arms, root, request.allow_code_change)
        sweep.check_data([dataclasses.replace(arm, recipe=None) for arm in own])
        return all(manifest.result(trial.path) for trial in chosen)

    flags = [f"--seeds={seeds}"] * bool(seeds) + ["--shard={}/{}".format(*shard)] * (shard[1] > 1)
    files = bundle.collect_sweep(
        request.name, flags, request.overrides, sweep.user_files(source, arms), root, request.allow_code_change
    )
    return Workload(files, jobs, is_finished)


def check(job: Job, tpu: Tpu, dry_run: bool, compile: bool) -> plan.Plan | None:
    """The plan, if there can be one."""
    settings = job.settings
    require(
        settings.data.train, "data.train is not set: name your corpus, as in --config.data.train=gs://bucket/corpus"
    )
    mesh = sharding.mesh_sizes(settings.mesh, tpu.devices, tpu.slices)
    setup.check_batch(settings, mesh["data"] * mesh["fsdp"])
    if not dry_run:
        job.data.check()
    elif settings.init or settings.branch:
        console.say("Not planned: a dry run does not read the model that init or branch names.")
        return None
    else:
        job = Job(config.resolve(job.config.flat | {"tokenizer.path": None})).without_bucket()
    _ = job.model.module  # Making it checks the model against the task.
    setup.check_context(job, mesh)
    return plan.make(job, tpu) if compile else None
