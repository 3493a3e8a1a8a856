"""Runs one trial: its pretraining, its downstream steps, and the writing of its result."""

import functools
import time
from typing import Any

from bertgpt.checkpoints import formats, runs
from bertgpt.devices import hosts
from bertgpt.pretrained import Model, load
from bertgpt.study import bootstrap, manifest, steps, suites
from bertgpt.study.suites import SuiteEvaluation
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
    by_example = {}
    for step in arm.then:
        name = steps.name_of(step)
        outcome = steps.run(step, model_name, load_model, trial)
        scores |= {f"{name}/{metric}": value for metric, value in outcome.metrics.items()}
        if arm.model and isinstance(step, SuiteEvaluation) and outcome.scores:
            by_example[name] = outcome.scores
    scores |= suites.averages(arm.then, scores)

    if hosts.is_first():
        if by_example:
            evaluations = [step for step in arm.then if isinstance(step, SuiteEvaluation)]
            bootstrap.write(trial.path, bootstrap.of_tasks(evaluations, by_example))
        tokenizer = formats.find_tokenizer(model_name)
        result = {
            "metrics": manifest.as_stored(scores),
            "edition": trial_run.record().get("edition", editions.FIRST) if arm.recipe else editions.CURRENT,
            "seconds": time.monotonic() - start_time,
            "steps": steps.all_conditions(arm.then, tokenizer),
        }
        if by_example:
            result["model_step"] = load_model().step
        records.write(trial.path / manifest.RESULT, manifest.RESULT_FORMAT, result)
