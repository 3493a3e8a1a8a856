"""Whether a config continues the run that a workdir holds."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from bertgpt import config
from bertgpt.checkpoints import runs
from bertgpt.settings import FREE_KEYS
from bertgpt.training.job import Job
from bertgpt.training.record import recorded_config
from bertgpt.training.schedule import learning_rate
from bertgpt.utils import storage
from bertgpt.utils.errors import UserError, require

_JUDGED_BY_EFFECT = (
    "data.train",
    "data.valid",
    "data.text",
    "data.encoding",
    "data.tfds_dir",
    "data.label",
    *config.LENGTH_KEYS,
    "precision",
    "dropout_bits",
)


def check_code(job: Job, files: dict[str, Path], allow_code_change: bool) -> None:
    assert job.existing
    for role, path in files.items():
        now = storage.digest(path)
        require(
            allow_code_change or job.start.record["code"].get(role, now) == now,
            f"{path} has changed since {job.existing.path} began (its copy is in code/): "
            "pass --allow-code-change to go on",
        )


def _changes(job: Job) -> dict[str, str]:
    """The keys that differ from the run's, each with a description."""
    assert job.existing
    new = recorded_config(job)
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
    if job.settings.precision not in ("auto", job.start.record["precision"]):
        raise _refusal(job, ["precision"], f"; it was trained in {job.start.record['precision']}")
    if job.settings.dropout_bits not in ("auto", bits := runs.dropout_bits(job.start.record)):
        raise _refusal(job, ["dropout_bits"], f"; it was trained with {bits}")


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
    for side, streams in job.data.facts().items():
        if [s["fingerprint"] for s in streams] != [s["fingerprint"] for s in job.start.record["data"][side]]:
            keys = [key for key in _changes(job) if key.startswith("data.")] or [f"data.{side}"]
            raise _refusal(job, keys, "; the text differs")


def check_length(job: Job) -> None:
    assert job.existing
    record, changed = job.start.record, _changes(job)
    if job.steps != record["steps"]:
        keys, optim = [key for key in changed if key in config.LENGTH_KEYS], job.settings.optim
        if job.steps < record["steps"]:
            raise _refusal(job, keys, "; a run may grow but not shrink")
        past = np.arange(job.start.first_step, max([0, *runs.saved_steps(job.existing.checkpoints)]))
        if not np.array_equal(learning_rate(optim, record["steps"], past), learning_rate(optim, job.steps, past)):
            why = f"; under optim.schedule={optim.schedule} that changes the rate of steps already taken"
            raise _refusal(job, keys, why)


def _has_moved(key: str, old: str | None, new: str | None) -> bool:
    """Whether a path has the same last part as one that no longer exists. A task's file is judged by its content."""
    if not (old and new and Path(old).name == Path(new).name):
        return False
    return key == "task.name" or not storage.exists(storage.to_path(re.sub(r"[@:]\w+$", "", old)))
