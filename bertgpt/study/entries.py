"""A run or a sweep's trial as it is read back, and the names of its settings and metrics."""

import collections
import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bertgpt.checkpoints import runs
from bertgpt.settings import FREE_KEYS
from bertgpt.study import bootstrap, manifest
from bertgpt.study.experiment import folder_name
from bertgpt.training import metrics
from bertgpt.utils import console, records, schema, storage
from bertgpt.utils.errors import UserError, nearest, require


@dataclass
class Entry:
    """A run, or a sweep's trial, which may have pretrained nothing. Its files are read when first needed."""

    name: str
    path: Path
    variant: str | None = None
    seed: int | None = None
    tags: dict[str, Any] = field(default_factory=dict)
    shared_run: Path | None = None
    """Another variant's pretraining run, if the trial shares it."""
    downstream: dict[str, Any] = field(default_factory=dict)
    """A trial's existing model and downstream steps, as the manifest describes them."""

    @property
    def run(self) -> runs.Run:
        return runs.Run(self.shared_run or self.path)

    @functools.cached_property
    def _records(self) -> tuple[dict[str, Any], dict[str, Any] | None, str | None]:
        """Its `run.json` and its `result.json`, or else the damage, which must not hide the other runs."""
        try:
            return (self.run.record() if self.run.exists() else {}), manifest.read_result(self.path), None
        except records.Damaged as error:
            console.say_once(f"warning: leaving out {self.name}: {error}")
            return {}, None, str(error)

    @property
    def record(self) -> dict[str, Any]:
        """Its `run.json`, or an empty dict."""
        return self._records[0]

    @property
    def result(self) -> dict[str, Any] | None:
        """A finished trial's `result.json`."""
        return self._records[1]

    @property
    def damage(self) -> str | None:
        return self._records[2]

    @functools.cached_property
    def history(self) -> list[metrics.Line]:
        """The lines of its `metrics.jsonl`."""
        return metrics.read(self.run.path)

    @functools.cached_property
    def settings(self) -> schema.Flat:
        """Its config keys, and for a trial also its variant, seed and tags."""
        trial_settings = {"variant": self.variant, "seed": self.seed, **self.tags} if self.variant else {}
        horizon = {"horizon": self.record["horizon"]} if self.record.get("horizon") else {}
        return trial_settings | schema.flatten(self.record.get("config", {})) | horizon

    @functools.cached_property
    def final_metrics(self) -> dict[str, Any]:
        """The latest value of each metric. For a run that keeps its best checkpoint, the latest at that step."""
        best_step = None
        if self.settings.get("eval.best") and self.is_trained:
            best_step = runs.best_step(self.run.checkpoints)
        latest: dict[str, Any] = {}
        for line in [] if self.damage or self.has_lost_metrics else self.history:
            if best_step is None or line["step"] <= best_step:
                latest.update(line)
        if self.result:
            latest.update(self.result["metrics"])
        return latest

    @functools.cached_property
    def bootstraps(self) -> dict[str, bootstrap.Bootstrap]:
        """By metric, for a finished trial that prompted an existing model with a suite."""
        return bootstrap.read(self.path) if self.result and self.downstream.get("model") else {}

    def conditions(self, step_name: str) -> dict[str, Any]:
        """What `steps.conditions` recorded for a downstream step."""
        return (self.result or {}).get("steps", {}).get(step_name, {})

    @property
    def is_trained(self) -> bool:
        return bool(self.history and self.record) and self.history[-1]["step"] >= self.record["steps"]

    @functools.cached_property
    def has_lost_metrics(self) -> bool:
        """Whether it has finished, but the end of its `metrics.jsonl` is gone, and with it the final values."""
        if not self.record or self.is_trained or self.record["steps"] not in runs.saved_steps(self.run.checkpoints):
            return False
        console.say_once(f"warning: {metrics.lost_end(self.run.path, self.record['steps'])}")
        return True

    @property
    def has_ended(self) -> bool:
        """Whether its training reached its last step, even if the metrics no longer show it."""
        return self.is_trained or self.has_lost_metrics

    @property
    def has_diverged(self) -> bool:
        """Whether its training ended far worse than it began."""
        return self.is_trained and metrics.has_diverged(self.history)

    def has_diverged_downstream(self, metric: str) -> bool:
        """Whether the fine-tuning that gave the metric ended far worse than it began. An average comes of them all."""
        step, _, quantity = metric.partition("/")
        names = storage.names(self.path / "then") if quantity == "average" else [folder_name(step)]
        return any(Entry(name, self.path / "then" / name).has_diverged for name in names)

    @property
    def has_blown_up(self) -> bool:
        """Whether the trial failed because its loss stopped being finite."""
        return not self.result and storage.exists(self.path / manifest.DIVERGED)

    @property
    def state(self) -> str:
        """`finished`, `diverged`, `unfinished`, or `failed: ` and the error message."""
        if self.damage:
            return f"failed: {self.damage}"
        if self.result or (self.variant is None and self.has_ended):
            return "diverged" if self.has_diverged else "finished"
        failure = storage.read(self.path / manifest.FAILURE)
        return f"failed: {failure.decode(errors='replace')}" if failure else "unfinished"


def short_names(entries: Sequence[Entry]) -> list[str]:
    """The entries' names, without the leading folders that all of them share."""
    all_parts = [entry.name.split("/") for entry in entries]
    shared_count = len(os.path.commonprefix(all_parts))  # noqa: RUF071
    shortest = min(len(parts) for parts in all_parts)
    dropped = min(shared_count, shortest - 1)
    return ["/".join(parts[dropped:]) for parts in all_parts]


def differing_settings(entries: Sequence[Entry]) -> list[str]:
    """The settings that vary among the entries and can change a result. A key that a run lacks is no difference."""
    values_by_key = collections.defaultdict(set)
    for entry in entries:
        for key, value in entry.settings.items():
            if not key.startswith(FREE_KEYS):
                values_by_key[key].add(repr(value))
    return [key for key, values in values_by_key.items() if len(values) > 1]


def is_named(metric: str, name: str) -> bool:
    """Whether `name` is the metric's full name or its last parts, as `f1` is of `tag/f1`."""
    return metric == name or metric.endswith(f"/{name}")


def full_metric_name(name: str, entries: Sequence[Entry]) -> str:
    """Expands `f1` to `tag/f1`, if no other metric of the entries ends that way."""
    known = list(dict.fromkeys(metric for entry in entries for metric in entry.final_metrics))
    if not known or name in known:
        return name
    matches = [metric for metric in known if is_named(metric, name)]
    if not matches:
        raise UserError(f"no run has {name}: the nearest is {nearest(name, known)}")
    if len(matches) > 1 and "train/loss" in matches:
        matches.remove("train/loss")
    if name == "bits_per_byte":  # That of a text comes before that of a prompted task's answers.
        marks = ("centred", "average")  # Only prompted tasks and suites have these.
        of_texts = [metric for metric in matches if not any(metric.replace(name, mark) in known for mark in marks)]
        matches = of_texts or matches
    require(len(matches) == 1, f"{name} could be {' or '.join(matches)}")
    return matches[0]
