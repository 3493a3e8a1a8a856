"""Runs one trial: its pretraining, its downstream steps, and the writing of its result."""

import functools
import time
from typing import Any

from bertgpt.checkpoints import formats, runs
from bertgpt.devices import hosts
from bertgpt.pretrained import Model, load
from bertgpt.study import manifest, steps, suites
from bertgpt.study.trials import Trial
from bertgpt.training import loop, metrics
from bertgpt.utils import editions, records, storage
from bertgpt.utils.errors import Diverged, UserError


def is_finished(trial: Trial) -> bool:
    return hosts.broadcast(storage.exists(trial.path / manifest.RESULT))


def has_diverged(trial: Trial) -> bool:
    """Whether it was tried, and its loss stopped being finite."""
    return hosts.broadcast(storage.exists(trial.path / manifest.DIVERGED))


def run(trial: Trial, allow_code_change: bool) -> None:
    try:
        _run(trial, allow_code_change)
    except Diverged:
        if hosts.is_first():
            storage.write_whole(trial.path / manifest.DIVERGED, b"")
        raise


def _run(trial: Trial, allow_code_change: bool) -> None:
    """Pretrains if the arm has a recipe, runs the downstream steps, and writes `result.json`."""
    arm = trial.arm
    start_time = time.monotonic()
    scores: dict[str, Any] = {}
    if arm.recipe:
        trial_run = runs.Run(trial.run_path)
        pretrained = loop.run_job(trial.config, trial_run, arm.recipe, allow_code_change, code=arm.code)
        hosts.gather()
        if problem := metrics.lost_end(trial.run_path, trial_run.record()["steps"]):
            raise UserError(problem)
        scores = metrics.read(trial.run_path)[-1]

    @functools.cache
    def load_model() -> Model:
        return load(arm.model, code=arm.code) if arm.model else pretrained

    model_name = arm.model or str(trial.run_path)
    for step in arm.then:
        for metric, value in steps.run(step, model_name, load_model, trial).items():
            scores[f"{steps.name_of(step)}/{metric}"] = value
    scores |= suites.averages(arm.then, scores)

    if hosts.is_first():
        tokenizer = formats.find_tokenizer(model_name).fingerprint
        result = {
            "metrics": manifest.as_stored(scores),
            "edition": trial_run.record().get("edition", editions.FIRST) if arm.recipe else editions.CURRENT,
            "seconds": time.monotonic() - start_time,
            "steps": steps.all_conditions(arm.then, tokenizer),
        }
        records.write(trial.path / manifest.RESULT, manifest.RESULT_FORMAT, result)
