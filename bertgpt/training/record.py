"""What a run writes down about itself."""

import dataclasses
import importlib.metadata
import platform
from pathlib import Path
from typing import NamedTuple

import bertgpt
from bertgpt import config, formats, hardware, runs, schema, storage, tasks, tokenizers, usercode
from bertgpt.training.job import Job
from bertgpt.training.step import Trainer

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "sentencepiece", "tokenizers")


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
        "devices": hardware.describe(trainer.mesh),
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
