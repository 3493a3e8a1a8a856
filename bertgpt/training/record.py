"""What a run writes down about itself."""

import dataclasses
import importlib.metadata
import platform
from pathlib import Path
from typing import NamedTuple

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
    recorded = record["recipe"] if (record.get("recipe") or {}).get("name") == name else None
    file = None if recorded and not recorded["own"] else config.user_file(name)
    unchanged = not file or (recorded and file.is_file() and record["code"]["config"] == storage.digest(file))
    if run and recorded and unchanged:
        return Recipe(name, config.stored(schema.flatten(recorded["values"]), run.path), file)
    return Recipe(name, config.to_flat(config.get_config(name)), file)


def user_files(job: Job, recipe: Recipe | None) -> dict[str, Path]:
    files = {"config": recipe and recipe.file, "task": tasks.file_of(job.config.flat["task.name"])}
    return {role: path for role, path in files.items() if path}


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
        "code": job.start.record.get("code", {}) | {role: storage.digest(path) for role, path in files.items()},
    }
    record = job.start.record or {
        **formats.describe(job.model.arch, job.model.heads, job.data.template),
        "generation": vars(job.data.generation),
        "validation_task": repr(job.task.for_validation()),
        "trained_parameters": trainer.trained,
        "parent": job.start.parent and {"path": job.start.parent.name, "step": job.start.parent.step},
        "precision": trainer.model.compute.dtype,
        "tokenizer": job.data.tokenizer.fingerprint,
        "data": job.data.facts(),
        "order": job.data.order_facts(),
        "flops_per_token": job.model.flops_per_token,
        "earlier": [],
    }
    before = {key: record[key] for key in conditions if key in record}
    if before and before != conditions:
        record = record | {"earlier": [*record["earlier"], {"until_step": start, **before}]}
    if recipe:
        record = record | {
            "recipe": {"name": recipe.name, "own": bool(recipe.file), "values": schema.nest(recipe.values)}
        }
    run.write_record(
        {"config": {}, **record, **conditions} | {"config": schema.nest(recorded_config(job)), "steps": job.steps}
    )

    # Code that changed on a resume goes beside the original.
    folder = run.path / "code" / (f"from-step-{start}" if before and before["code"] != conditions["code"] else "")
    storage.make_directory(folder, "choose another workdir")
    saved = {files[role].name: text for role, text in contents.items()} | {"uncommitted.diff": diff}
    for name, content in saved.items():
        if content and not (folder / name).exists():
            storage.write_whole(folder / name, content)
    if not tokenizers.exists(run.tokenizer):
        job.data.tokenizer.save(run.tokenizer)
