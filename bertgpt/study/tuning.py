"""Gives each variant its own best values for the keys in `Experiment.tune`, one key after another.

The runs of a search have a seed that no reported run has, and are scored on a part of the training data.
"""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bertgpt.devices import hosts
from bertgpt.study import manifest, results, running, search, steps, trials
from bertgpt.study.arm import Arm
from bertgpt.study.entries import Entry, is_named
from bertgpt.study.experiment import Finetune, Keys
from bertgpt.study.suites import SuiteTask
from bertgpt.study.trials import Trial
from bertgpt.utils import console, records
from bertgpt.utils import metric as declarations
from bertgpt.utils.errors import Diverged, UserError, require
from bertgpt.utils.metric import Metric

_ON_TUNING_DATA = {"data.tuning": True}


def least_pretraining_runs(arm: Arm) -> int:
    """How many runs the arm's tuning pretrains if no search widens. Each search shares one with the one before."""
    if not arm.recipe or not arm.tune or arm.pretrained_by or arm.tuned_by:
        return 0
    starts = [] if arm.trunk else [start for key, start in arm.tune.items() if key in arm.flat]
    if not starts and all(key in arm.flat for key in arm.tune):
        return 0
    return 1 + sum(len(start) - 1 if isinstance(start, list | tuple) else 2 for start in starts)


def least_finetunings(arm: Arm) -> int:
    """The same for its fine-tuning runs."""
    if arm.tuned_by:
        return 0
    starts = [start for key, start in arm.tune.items() if key.startswith("then.")]
    return sum(len(start) if isinstance(start, list | tuple) else 3 for start in starts)


class Tuner:
    """Tunes an arm when it is first asked for. Every host makes the same calls, and gets the same answers."""

    def __init__(self, arms: Sequence[Arm], root: Path, allow_code_change: bool) -> None:
        self._arms = {arm.name: arm for arm in arms}
        self._root = root
        self._allow_code_change = allow_code_change
        self._tuned: dict[str, Arm] = {}

    def tuned(self, arm: Arm) -> Arm:
        if arm.tune and arm.name not in self._tuned:
            self._tuned[arm.name] = trials.with_keys(arm, self._chosen(arm))
        return self._tuned.get(arm.name, arm)

    def _chosen(self, arm: Arm) -> dict[str, Any]:
        folder = trials.tuning_path(self._root, arm.name)
        if earlier := hosts.broadcast(manifest.read_tuning(folder)):
            return earlier["chosen"]

        searches = _Searches(arm, self._root, self._allow_code_change)
        needed = arm.needs
        if arm.tuned_by:
            searches.chosen |= self._chosen(self._arms[arm.tuned_by])
        elif needed and arm.tune.keys() & arm.flat.keys():  # It takes the other arm's values for pretraining.
            searches.chosen |= {
                key: value for key, value in self._chosen(self._arms[needed]).items() if key in arm.flat
            }
        for key in arm.tune:
            if key not in searches.chosen:
                searches.run(key)
        if hosts.is_first():
            records.write(folder / manifest.TUNING, manifest.RESULT_FORMAT, searches.record())
        return searches.chosen


class _Searches:
    """One arm's searches, with what they have chosen so far."""

    def __init__(self, arm: Arm, root: Path, allow_code_change: bool) -> None:
        self._arm = arm
        self._root = root
        self._allow_code_change = allow_code_change
        self._sweep_record = manifest.read(root)
        self._searches: list[dict[str, Any]] = []
        self._scores: dict[Path, dict[str, Any]] = {}  # Of the trials that it has run, or found finished.
        self.chosen: dict[str, Any] = {}

    def run(self, key: str) -> None:
        metric = self._metric(key)

        def score_of(value: Any) -> float | None:
            return self._score(self._trial(key, value)).get(metric.name)

        def cost_of(value: Any) -> search.Cost | None:
            score = score_of(value)
            if score is None:
                return None
            # Near chance, several rates have the same accuracy. The loss then tells them apart.
            prefix, _, _quantity = metric.name.rpartition("/")
            loss = self._score(self._trial(key, value)).get(f"{prefix}/loss")
            return score if metric.lower_is_better else -score, math.inf if loss is None else loss

        start = self._start(key)
        if isinstance(start, list | tuple):
            found = search.among(start, cost_of)
        else:
            found = search.widening(start, cost_of, lambda value: self._is_allowed(key, value))
        scores = [score_of(value) for value in found.tried]
        if score_of(found.best) is None:
            raise Diverged(f"no run has a finite {metric.name}, with {key} from {found.tried[0]} to {found.tried[-1]}")
        console.say(f"\n{self._arm.name}: the best {key} is {found.best}.")
        self.chosen[key] = found.best
        self._searches.append(
            {"key": key, "metric": metric.name, "values": found.tried, "scores": scores, "at_edge": found.at_edge}
        )

    def record(self) -> dict[str, Any]:
        """The content of `tuning.json`."""
        return {"searches": self._searches, "chosen": self.chosen}

    def _step(self, key: str) -> tuple[Finetune, str]:
        """The fine-tuning that `then.NAME.KEY` is a key of, with the values chosen so far, and KEY."""
        then_keys = {key.removeprefix("then."): value for key, value in self.chosen.items() if key.startswith("then.")}
        for step in steps.resolve(self._arm.then, then_keys, {}):
            prefix = f"then.{steps.name_of(step)}."
            if isinstance(step, Finetune) and key.startswith(prefix):
                return step, key.removeprefix(prefix)
        raise AssertionError(f"{key} belongs to no step")

    def _metric(self, key: str) -> Metric:
        """The validation loss for pretraining. For a fine-tuning, the sweep's metric if it has it, or else its own."""
        if key in self._arm.flat:
            return declarations.of("valid/loss")
        step, _ = self._step(key)
        name = steps.name_of(step)
        own = {f"{name}/{metric.name}": metric for metric in steps.metrics_of(step)}
        asked = [full for wanted in self._sweep_record["metrics"] for full in own if is_named(full, wanted)]
        full_name, *_ = asked or own
        declared = results.declared_metric(self._sweep_record, full_name)
        return declared or dataclasses.replace(own[full_name], name=full_name)

    def _start(self, key: str) -> Any:
        start = self._arm.tune[key]
        if start is None:
            step, own_key = self._step(key)
            start = steps.starting_value(step, own_key, self._pretrained_model(), self._arm.code_files)
            require(isinstance(start, int | float) and start > 0, f"tune cannot start from {key}={start}")
        return start

    def _is_allowed(self, key: str, value: Any) -> bool:
        """Whether the config takes this value: a dropout rate ends at 1, and a batch size at one row."""
        with contextlib.suppress(UserError):
            arm = trials.with_keys(self._arm, {**self.chosen, key: value})
            for step in arm.then:
                steps.check(step, read_data=False)
            return True
        return False

    def _trial(self, key: str, value: Any) -> Trial:
        """The run that tries this value."""
        if key in self._arm.flat:
            return self._pretraining({key: value})
        step, own_key = self._step(key)
        step = dataclasses.replace(
            step, test=None, config=steps.config_with(step.config, {own_key: value, **_ON_TUNING_DATA})
        )
        if isinstance(step, SuiteTask):
            step = dataclasses.replace(step, mismatched=None)
        prefix = key.removesuffix(own_key)
        keys = {name: value for name, value in self.chosen.items() if name.startswith(prefix)} | {key: value}
        arm = Arm(_name(keys), then=(step,), model=self._pretrained_model(), code=self._arm.code_files)
        return Trial(arm, trials.TUNING_SEED, trials.tuning_path(self._root, self._arm.name))

    def _pretraining(self, candidate: Keys) -> Trial:
        """The keys that are still to be searched have their starting values."""
        arm = self._arm
        starts = {key: _first(start) for key, start in arm.tune.items() if key in arm.flat}
        keys = starts | {key: value for key, value in self.chosen.items() if key in arm.flat} | dict(candidate)
        tried = trials.with_keys(arm, keys)
        # A branch is pretrained whole here, which gives the same model.
        tried = dataclasses.replace(
            tried, name=_name(keys), then=(), flat=tried.flat | _ON_TUNING_DATA, trunk=None, pretrained_by=None
        )
        return Trial(tried, trials.TUNING_SEED, trials.tuning_path(self._root, arm.pretrained_by or arm.name))

    def _pretrained_model(self) -> str:
        """The model that the fine-tunings start from."""
        if self._arm.model:
            return self._arm.model
        trial = self._pretraining({})
        if not self._score(trial):
            raise Diverged("the pretraining diverged at the tuning seed")
        return str(trial.path)

    def _score(self, trial: Trial) -> dict[str, Any]:
        """The trial's metrics, or none if it diverged. It is run if it has not been."""
        if trial.path in self._scores:
            return self._scores[trial.path]
        if not running.is_finished(trial) and not running.has_diverged(trial):
            console.say(f"\nTuning {self._arm.name}: {trial.arm.name}")
            try:
                running.run(trial, self._allow_code_change)
            except Diverged as error:
                console.say(f"It diverged: {error}")
        entry = Entry("", trial.path)
        is_usable = hosts.is_first() and entry.result and not entry.has_diverged
        self._scores[trial.path] = hosts.broadcast(entry.final_metrics if is_usable else {})
        return self._scores[trial.path]


def _first(start: Any) -> Any:
    return start[0] if isinstance(start, list | tuple) else start


def _name(keys: Keys) -> str:
    return ",".join(f"{key}={value}" for key, value in keys.items()) or "pretraining"
