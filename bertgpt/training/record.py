"""What a run writes down about itself: `run.json`, a copy of the user's code, and the tokenizer."""

import dataclasses
import importlib.metadata
import platform
from pathlib import Path
from typing import Any, NamedTuple

import bertgpt
from bertgpt import config, tasks
from bertgpt.checkpoints import formats, runs
from bertgpt.data import tokenizers
from bertgpt.devices import hardware
from bertgpt.settings import UNRECORDED_KEYS
from bertgpt.training.job import Job
from bertgpt.training.job.architecture import TUNABLE
from bertgpt.training.step import Trainer
from bertgpt.utils import schema, storage, usercode

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "sentencepiece", "tokenizers")


class Recipe(NamedTuple):
    """The CONFIG on a command line, and its values before any override."""

    name: str
    values: schema.Flat
    file: Path | None  # If it is the user's own.


def recipe(name: str, run: runs.Run | None) -> Recipe:
    """For the CONFIG that a run was started with, the values that it had then: a release may change a recipe."""
    record = run.record() if run and run.exists() else {}
    recorded = record.get("recipe") or {}
    if not run or recorded.get("name") != name:
        return _current_recipe(name)

    file = config.user_file(name) if recorded["own"] else None
    if file and not (file.is_file() and record["code"]["config"] == storage.digest(file)):
        return _current_recipe(name)
    return Recipe(name, config.stored(schema.flatten(recorded["values"]), run.path), file)


def _current_recipe(name: str) -> Recipe:
    file = config.user_file(name)
    return Recipe(name, config.to_flat(config.get_config(name)), file)


def user_files(job: Job, recipe: Recipe | None) -> dict[str, Path]:
    """The user's own Python files, by role."""
    files = {}
    if recipe and recipe.file:
        files["config"] = recipe.file
    if task_file := tasks.file_of(job.config.flat["task.name"]):
        files["task"] = task_file
    return files


def recorded_config(job: Job) -> schema.Flat:
    """The config, with what `init` or a given tokenizer put in place of the keys that they override."""
    defaults = config.to_flat(config.defaults("causal"))
    flat = job.config.flat | {key: defaults[key] for key in UNRECORDED_KEYS} | job.data.overridden_keys()
    if not job.settings.init:
        return flat
    # A resume is compared with its record before its data is read, which `job.model.module` would do.
    arch = formats.shape(job.start.record)[0] if job.start.record else job.model.arch
    for name, value in vars(arch).items():
        if name not in (*TUNABLE, "causal", "mix_layers"):
            flat[f"model.{name}"] = list(value) if isinstance(value, tuple) else value
    return flat


def write(run: runs.Run, job: Job, trainer: Trainer, step: int, recipe: Recipe | None) -> None:
    """Writes `run.json`, `code/` and `tokenizer/`, for a run that is about to go on from `step`."""
    files = user_files(job, recipe)
    code = {path.name: path.read_bytes() for path in files.values()}
    repository = next((path.parent for path in files.values()), Path.cwd())
    commit, code["uncommitted.diff"] = usercode.git_state(repository)

    record = dict(job.start.record) or _new_record(job, trainer)
    conditions = _conditions(job, trainer, files, commit)
    old_conditions = {key: record[key] for key in conditions if key in record}
    if old_conditions and old_conditions != conditions:
        record["earlier"] = [*record["earlier"], {"until_step": step, **old_conditions}]
    if recipe:
        record["recipe"] = {"name": recipe.name, "own": bool(recipe.file), "values": schema.nest(recipe.values)}
    record.pop("config", None)
    run.write_record({"config": schema.nest(recorded_config(job)), **record, **conditions, "steps": job.steps})

    folder = run.path / "code"
    if old_conditions and old_conditions["code"] != conditions["code"]:  # Changed code goes beside the original.
        folder = folder / f"from-step-{step}"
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
        "trained_parameters": trainer.trained,
        "parent": {"path": parent.name, "step": parent.step} if parent else None,
        "precision": trainer.model.compute.dtype,
        "tokenizer": job.data.tokenizer.fingerprint,
        "data": job.data.facts(),
        "order": job.data.order_facts(),
        "flops_per_token": job.model.flops_per_token,
        "earlier": [],
    }


def _conditions(job: Job, trainer: Trainer, files: dict[str, Path], commit: str | None) -> dict[str, Any]:
    """What a resume may change. The record then keeps the old values under `earlier`."""
    digests = {role: storage.digest(path) for role, path in files.items()}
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
