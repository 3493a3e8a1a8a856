"""Whether a config may resume the run that a workdir holds. `first_state.py` then restores its checkpoint."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from bertgpt import config
from bertgpt.checkpoints import runs
from bertgpt.data import stages
from bertgpt.settings import FREE_KEYS
from bertgpt.training.job import Job
from bertgpt.training.record import recorded_config
from bertgpt.training.schedule import learning_rate
from bertgpt.utils import storage, usercode
from bertgpt.utils.errors import UserError, require

# These keys may differ on a resume if their effect does not: the same text, precision and past learning rates.
_COMPARED_BY_EFFECT = {
    "data.train",
    "data.valid",
    "data.held_out_of",
    "data.text",
    "data.encoding",
    "data.tfds_dir",
    "data.label",
    "data.no_label",
    *config.LENGTH_KEYS,
    "precision",
    "dropout_bits",
}


def check_resume(job: Job, files: dict[str, Path], allow_code_change: bool, read: bool = True) -> None:
    """Refuses a job whose results would not be those of the run that it is about to continue.

    `files` are the user's own, by role. `read` is whether to compare the data too.
    """
    if not allow_code_change:
        _check_code(job, files)
    _check_keys(job)
    if read:
        _check_data(job)
    _check_length(job)


def _check_code(job: Job, files: dict[str, Path]) -> None:
    for role, path in files.items():
        recorded = job.start.record["code"].get(role)
        is_free = recorded is None or role.startswith("callback")  # Like the other `log.*` keys, it changes no result.
        require(
            is_free or usercode.has_digest(path, recorded),
            f"{path} has changed since {_run(job).path} began, or a module that it imports has (the copies are in "
            "code/): pass --allow-code-change to resume anyway",
        )


def _check_keys(job: Job) -> None:
    changes = _changes(job)
    if not changes.keys() <= _COMPARED_BY_EFFECT:
        raise _refusal(job, changes)
    precision = job.start.record["precision"]
    if job.settings.precision not in ("auto", precision):
        raise _refusal(job, ["precision"], f"; it was trained in {precision}")
    dropout_bits = runs.dropout_bits(job.start.record)
    if job.settings.dropout_bits not in ("auto", dropout_bits):
        raise _refusal(job, ["dropout_bits"], f"; it was trained with {dropout_bits}")


def _check_data(job: Job) -> None:
    for split, sources in job.data.facts().items():
        now = [source["fingerprint"] for source in sources]
        before = [source["fingerprint"] for source in job.start.record["data"][split]]
        if now != before:
            keys = [key for key in _changes(job) if key.startswith("data.")]
            raise _refusal(job, keys or [f"data.{split}"], "; the text differs")


def _check_length(job: Job) -> None:
    """A run may grow, if no step that it has taken would have had another learning rate, or another stage."""
    old_steps = job.start.record["steps"]
    if job.steps == old_steps:
        return
    keys = [key for key in _changes(job) if key in config.LENGTH_KEYS]
    if job.steps < old_steps:
        raise _refusal(job, keys, "; a run may grow but not shrink")

    optim = job.optim
    last_saved = max(runs.saved_steps(_run(job).checkpoints), default=0)
    taken = np.arange(job.start.first_step, last_saved)
    if not np.array_equal(learning_rate(optim, old_steps, taken), learning_rate(optim, job.steps, taken)):
        why = f"; under optim.schedule={optim.schedule} that changes the rate of steps already taken"
        raise _refusal(job, keys, why)
    if stages.before(job.data.stages_of(old_steps), last_saved) != stages.before(job.stages, last_saved):
        raise _refusal(job, keys, "; that moves a stage which has begun, since its `from` is a share of the run")


def _changes(job: Job) -> dict[str, str]:
    """The keys that differ from the run's, each with a description."""
    new = recorded_config(job)
    old = config.default_values(new) | _run(job).config()
    overridden = job.data.overridden_keys()  # The run has its own tokenizer, whatever these say.
    changes = {}
    for key in new | old:
        before = old.get(key)
        now = new.get(key)
        if config.has_same_value(key, before, now) or key.startswith(FREE_KEYS) or key in overridden:
            continue
        if key in config.PATH_KEYS and _has_moved(before, now):
            continue
        changes[key] = f"{key} (was {before}, now {now})"
    return changes


def _has_moved(old: str | None, new: str | None) -> bool:
    """Whether a path has the same last part as one that no longer exists."""
    if not (old and new and Path(old).name == Path(new).name):
        return False
    without_step = re.sub(r"([@:]\w+)+$", "", old)
    return not storage.exists(storage.to_path(without_step))


def _refusal(job: Job, keys: Iterable[str], why: str = "") -> UserError:
    changes = _changes(job)
    described = ", ".join(changes.get(key, key) for key in keys)
    return UserError(f"{_run(job).path} holds a different run: {described}{why}. Use a new workdir")


def _run(job: Job) -> runs.Run:
    assert job.existing, "only a resume has a run to compare with"
    return job.existing
