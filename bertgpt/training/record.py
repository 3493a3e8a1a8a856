"""What a run writes down about itself, and whether a config continues the run that a workdir holds."""

import dataclasses
import importlib.metadata
import platform
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import bertgpt
from bertgpt import config, formats, runs, schema, storage, tasks, tokenizers, usercode
from bertgpt.errors import UserError, require
from bertgpt.settings import FREE_KEYS
from bertgpt.training.job import Job
from bertgpt.training.optimizer import learning_rate
from bertgpt.training.step import Trainer

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "sentencepiece", "tokenizers")
_JUDGED_BY_EFFECT = (
    "data.train",
    "data.valid",
    "data.text",
    "data.encoding",
    "data.tfds_dir",
    "data.label",
    *config.LENGTH_KEYS,
    "precision",
)


class Recipe(NamedTuple):
    """The CONFIG on a command line, and its values before any override."""

    name: str
    values: schema.Flat
    file: Path | None  # If it is the user's own.


def recipe(name: str, run: runs.Run | None) -> Recipe:
    """For the CONFIG that a run was started with, the values that it had then: a release may change a recipe."""
    record = run.record() if run and run.exists() else {}
    recorded = record["recipe"] if (record.get("recipe") or {}).get("name") == name else None
    file = None if recorded and not recorded["own"] else config.user_file(name)
    unchanged = not file or (recorded and file.is_file() and record["code"]["config"] == storage.digest(file))
    if run and recorded and unchanged:
        return Recipe(name, config.stored(schema.flatten(recorded["values"]), run.path), file)
    return Recipe(name, config.to_flat(config.get_config(name)), file)


def user_files(job: Job, recipe: Recipe | None) -> dict[str, Path]:
    files = {"config": recipe and recipe.file, "task": tasks.file_of(job.config.flat["task.name"])}
    return {role: path for role, path in files.items() if path}


def check_code(job: Job, files: dict[str, Path], allow_code_change: bool) -> None:
    assert job.existing
    for role, path in files.items():
        now = storage.digest(path)
        require(
            allow_code_change or job.record["code"].get(role, now) == now,
            f"{path} has changed since {job.existing.path} began (its copy is in code/): "
            "pass --allow-code-change to go on",
        )


def _changes(job: Job) -> dict[str, str]:
    """The keys that differ from the run's, each with a description."""
    assert job.existing
    new = job.flat
    old = config.to_flat(config.defaults(new["task.name"])) | job.existing.config()
    changed = [key for key in new if old[key] != new[key] and not key.startswith(FREE_KEYS)]
    changed = [key for key in changed if not (key in config.PATH_KEYS and _has_moved(key, old[key], new[key]))]
    return {key: f"{key} (was {old[key]}, now {new[key]})" for key in changed}


def _refusal(job: Job, keys: Iterable[str], why: str = "") -> UserError:
    assert job.existing
    changes = _changes(job)
    values = ", ".join(changes.get(key, key) for key in keys)
    return UserError(f"{job.existing.path} holds a different run: {values}{why}. Use a new workdir")


def check_keys(job: Job) -> None:
    if not _changes(job).keys() <= set(_JUDGED_BY_EFFECT):
        raise _refusal(job, _changes(job))
    if job.settings.precision not in ("auto", job.record["precision"]):
        raise _refusal(job, ["precision"], f"; it was trained in {job.record['precision']}")


def check_resume(job: Job, files: dict[str, Path], allow_code_change: bool, read: bool = True) -> None:
    """Refuses a job whose results would not be those of the run that it is about to continue.

    `read` is whether to compare the data too.
    """
    check_code(job, files, allow_code_change)
    check_keys(job)
    if read:
        check_text(job)
    check_length(job)


def check_text(job: Job) -> None:
    for side, streams in job.data_facts().items():
        if [s["fingerprint"] for s in streams] != [s["fingerprint"] for s in job.record["data"][side]]:
            keys = [key for key in _changes(job) if key.startswith("data.")] or [f"data.{side}"]
            raise _refusal(job, keys, "; the text differs")


def check_length(job: Job) -> None:
    assert job.existing
    record, changed = job.record, _changes(job)
    if job.steps != record["steps"]:
        keys, optim = [key for key in changed if key in config.LENGTH_KEYS], job.settings.optim
        if job.steps < record["steps"]:
            raise _refusal(job, keys, "; a run may grow but not shrink")
        past = np.arange(job.first_step, max([0, *runs.saved_steps(job.existing.checkpoints)]))
        if not np.array_equal(learning_rate(optim, record["steps"], past), learning_rate(optim, job.steps, past)):
            why = f"; under optim.schedule={optim.schedule} that changes the rate of steps already taken"
            raise _refusal(job, keys, why)


def _has_moved(key: str, old: str | None, new: str | None) -> bool:
    """Whether a path has the same last part as one that no longer exists. A task's file is judged by its content."""
    if not (old and new and Path(old).name == Path(new).name):
        return False
    return key == "task.name" or not storage.exists(storage.to_path(re.sub(r"[@:]\w+$", "", old)))


def write(run: runs.Run, job: Job, trainer: Trainer, start: int, recipe: Recipe | None) -> None:
    """Writes `run.json`, `code/` and `tokenizer/`. A resume under new conditions moves the old ones to `earlier`."""
    files = user_files(job, recipe)
    contents = {role: path.read_bytes() for role, path in files.items()}
    commit, diff = usercode.git_state(next((path.parent for path in files.values()), Path.cwd()))
    conditions = {
        "git_commit": commit,
        "versions": {
            "bertgpt": bertgpt.__version__,
            "python": platform.python_version(),
            **{name: importlib.metadata.version(name) for name in _LIBRARIES},
        },
        "devices": {"kind": trainer.mesh.devices.flat[0].device_kind, "count": trainer.mesh.size},
        "mesh": dict(trainer.mesh.shape),
        "compute": dataclasses.asdict(trainer.model.compute),
        "code": job.record.get("code", {}) | {role: storage.digest(path) for role, path in files.items()},
    }
    record = job.record or {
        **formats.describe(job.model.arch, job.model.heads, job.framing),
        "generation": vars(job.generation),
        "validation_task": repr(job.task.for_validation()),
        "trained_parameters": trainer.trained,
        "parent": job.parent and {"path": job.parent.name, "step": job.parent.step},
        "precision": trainer.model.compute.dtype,
        "tokenizer": job.tokenizer.fingerprint,
        "data": job.data_facts(),
        "order": job.order(),
        "flops_per_token": job.flops_per_token,
        "earlier": [],
    }
    before = {key: record[key] for key in conditions if key in record}
    if before and before != conditions:
        record = record | {"earlier": [*record["earlier"], {"until_step": start, **before}]}
    if recipe:
        record = record | {
            "recipe": {"name": recipe.name, "own": bool(recipe.file), "values": schema.nest(recipe.values)}
        }
    run.write_record({"config": {}, **record, **conditions} | {"config": schema.nest(job.flat), "steps": job.steps})

    # Code that changed on a resume goes beside the original.
    folder = run.path / "code" / (f"from-step-{start}" if before and before["code"] != conditions["code"] else "")
    storage.make_directory(folder, "choose another workdir")
    saved = {files[role].name: text for role, text in contents.items()} | {"uncommitted.diff": diff}
    for name, content in saved.items():
        if content and not (folder / name).exists():
            storage.write_whole(folder / name, content)
    if not tokenizers.exists(run.tokenizer):
        job.tokenizer.save(run.tokenizer)
