"""What a run writes down about itself: `run.json`, a copy of the user's code, and the tokenizer."""

import dataclasses
import importlib.metadata
import platform
from pathlib import Path
from typing import Any, NamedTuple

import bertgpt
from bertgpt import config, parts
from bertgpt.checkpoints import formats, runs
from bertgpt.data import tokenizers
from bertgpt.devices import hardware
from bertgpt.model import cost
from bertgpt.settings import UNRECORDED_KEYS
from bertgpt.training.job import Job
from bertgpt.training.job.architecture import NOT_INHERITED, with_tunable_fields
from bertgpt.training.step import Trainer
from bertgpt.utils import schema, storage, usercode

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "sentencepiece", "tokenizers")


class Recipe(NamedTuple):
    """The CONFIG on a command line, and its values before any override."""

    name: str
    values: schema.Flat
    file: Path | None  # If it is the user's own.


def recipe(name: str, run: runs.Run | None, code: usercode.Code = ()) -> Recipe:
    """For the CONFIG that a run was started with, the values that it had then: a release may change a recipe."""
    record = run.record() if run and run.exists() else {}
    recorded = record.get("recipe") or {}
    if not run or recorded.get("name") != name:
        return _current_recipe(name, code)

    file = config.user_file(name) if recorded["own"] else None
    if file and not (file.is_file() and usercode.has_digest(file, record["code"]["config"])):
        return _current_recipe(name, code)
    values = schema.flatten(recorded["values"])
    if file and parts.files(values):  # The user's config file vouches for the files that it names.
        code = (*code, *parts.files(_current_recipe(name, code).values).values())
    return Recipe(name, config.stored(values, run.path, code, record["code"]), file)


def _current_recipe(name: str, code: usercode.Code) -> Recipe:
    file = config.user_file(name)
    return Recipe(name, config.to_flat(config.get_config(name, code=code)), file)


def user_files(job: Job, recipe: Recipe | None) -> dict[str, Path]:
    """The user's own Python files, by role."""
    files = {"config": recipe.file} if recipe and recipe.file else {}
    return files | parts.files(recorded_config(job))


def recorded_config(job: Job) -> schema.Flat:
    """The config, with what `init` or a given tokenizer put in place of the keys that they override."""
    defaults = config.to_flat(config.defaults("causal"))
    flat = job.settled.flat | {key: defaults[key] for key in UNRECORDED_KEYS} | job.data.overridden_keys()
    if not job.settings.init:
        return flat
    # A resume is compared with its record before its data is read, which `job.model.module` would do.
    arch = job.start.shape.arch if job.start.shape else job.model.arch
    inherited = parts.arch_keys(with_tunable_fields(arch, job.settings.model))
    inherited |= {f"model.{name}": flat[f"model.{name}"] for name in NOT_INHERITED}
    return {key: value for key, value in flat.items() if not key.startswith("model.")} | inherited


def write(run: runs.Run, job: Job, trainer: Trainer, step: int, recipe: Recipe | None) -> None:
    """Writes `run.json`, `code/` and `tokenizer/`, for a run that is about to go on from `step`."""
    files = user_files(job, recipe)
    code = usercode.copies(files)
    repository = next((path.parent for path in files.values()), Path.cwd())
    commit, code["uncommitted.diff"] = usercode.git_state(repository)

    record = dict(job.start.record) or _new_record(job, trainer)
    conditions = _conditions(job, trainer, files, commit)
    old_conditions = {key: record[key] for key in conditions if key in record}
    if old_conditions and old_conditions != conditions:
        record["earlier"] = [*record["earlier"], {"until_step": step, **old_conditions}]
    if recipe:
        record["recipe"] = {"name": recipe.name, "own": bool(recipe.file), "values": schema.nest(recipe.values)}
    if job.data.is_staged:  # They move if the run grows.
        record["order"] = record["order"] | {"stages": [stage._asdict() for stage in job.stages]}
    if evaluations := job.data.evaluations:  # A resume may change them.
        record["hub_commits"] = (record.get("hub_commits") or {}) | job.data.hub_commits()
        record["evaluated"] = {name: options.files_fingerprint() for name, options in evaluations.items()}
    record.pop("config", None)
    run.write_record({"config": schema.nest(recorded_config(job)), **record, **conditions, "steps": job.steps})

    folder = run.path / "code"
    if old_conditions and old_conditions["code"] != conditions["code"]:  # Changed code goes beside the original.
        folder = folder / f"from-step-{step}"
        storage.remove_tree(folder)  # An earlier change at this same step made no checkpoint.
    _save_code(folder, code)
    if not tokenizers.exists(run.tokenizer):
        job.data.tokenizer.save(run.tokenizer)


def _new_record(job: Job, trainer: Trainer) -> dict[str, Any]:
    """What stays the same for the whole run."""
    parent = job.start.parent
    return {
        **formats.describe(job.model.arch, job.model.heads, job.data.template),
        "generation": vars(job.data.generation),
        "validation_task": repr(job.task.for_validation()),
        "parameters": cost.parameters(job.model.module),
        "trained_parameters": trainer.trained,
        "parent": {"path": parent.name, "step": parent.step} if parent else None,
        "precision": trainer.model.compute.dtype,
        "tokenizer": job.data.tokenizer.fingerprint,
        "data": job.data.facts(),
        "hub_commits": job.data.hub_commits(),
        "order": job.data.order_facts(),
        "flops_per_token": job.model.flops_per_token,
        "horizon": job.horizon,
        "edition": job.start.edition,
        "earlier": [],
    }


def _conditions(job: Job, trainer: Trainer, files: dict[str, Path], commit: str | None) -> dict[str, Any]:
    """What a resume may change. The record then keeps the old values under `earlier`."""
    digests = {role: usercode.digest(path) for role, path in files.items()}
    return {
        "git_commit": commit,
        "versions": {
            "bertgpt": bertgpt.__version__,
            "python": platform.python_version(),
            **{name: importlib.metadata.version(name) for name in _LIBRARIES},
        },
        "devices": hardware.describe(trainer.mesh),
        "mesh": dict(trainer.mesh.shape),
        "compute": dataclasses.asdict(trainer.model.compute),
        "code": job.start.record.get("code", {}) | digests,
    }


def _save_code(folder: Path, contents: dict[str, bytes]) -> None:
    storage.make_directory(folder, "choose another workdir")
    for name, content in contents.items():
        if content and not (folder / name).exists():
            storage.write_whole(folder / name, content)
