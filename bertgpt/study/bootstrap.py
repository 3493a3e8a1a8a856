"""The noise in a score of an existing model. Seeds show none of it, so it comes from resampling the examples."""

import math
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bertgpt.study import manifest, suites
from bertgpt.study.significance import SampleMean
from bertgpt.study.suites import SuiteEvaluation
from bertgpt.utils import records, storage
from bertgpt.utils.scores import Scores, percentile_interval

_FILE = "bootstrap.json"
_FORMAT = 1
_SCHEMA = {"metrics": {"*": {"examples": int, "resampled": [int | float | None]}}}
_ROUNDING = 1e-9


class Bootstrap(NamedTuple):
    """A metric over resamples of the examples. They are the same resamples for every model."""

    resampled: np.ndarray
    examples: int
    """For an average, those of its smallest task."""

    @property
    def interval(self) -> list[float] | None:
        interval = percentile_interval(self.resampled)
        return None if math.isnan(interval[0]) else interval


def of_tasks(steps: Sequence[SuiteEvaluation], scores: Mapping[str, Scores]) -> dict[str, Bootstrap]:
    """Every metric of the steps, and their averages, by full name. `scores` are by step."""
    found = {}
    for name, task_scores in scores.items():
        own_seed = zlib.crc32(name.encode())  # Tasks are independent, so each is resampled by itself.
        for metric, values in task_scores.resamples(own_seed).items():
            found[f"{name}/{metric}"] = Bootstrap(np.array(values), len(task_scores.stats))
    fewest_examples = min(len(task_scores.stats) for task_scores in scores.values())
    if fewest_examples > 1:
        resampled = {metric: bootstrap.resampled for metric, bootstrap in found.items()}
        averages = suites.averages(steps, resampled)
        found |= {metric: Bootstrap(values, fewest_examples) for metric, values in averages.items()}
    return found


def paired_difference(difference: float, own: Bootstrap, control: Bootstrap) -> SampleMean:
    """Two models' difference on the same examples. Its standard error is NaN if they show nothing of the noise."""
    examples = own.examples
    if examples < 2:
        return SampleMean(difference, math.nan, 1)
    bessel_correction = math.sqrt(examples / (examples - 1))
    standard_error = float(np.std(own.resampled - control.resampled)) * bessel_correction
    if standard_error > _ROUNDING or difference == standard_error == 0:
        return SampleMean(difference, standard_error, examples)
    return SampleMean(difference, math.nan, 1)


def write(trial_path: Path, by_metric: Mapping[str, Bootstrap]) -> None:
    stored = {
        metric: {"examples": bootstrap.examples, "resampled": bootstrap.resampled.tolist()}
        for metric, bootstrap in by_metric.items()
    }
    records.write(trial_path / _FILE, _FORMAT, {"metrics": manifest.as_stored(stored)})


def read(trial_path: Path) -> dict[str, Bootstrap]:
    """What `write` wrote, or an empty dict."""
    if not storage.exists(trial_path / _FILE):
        return {}
    remedy = f"Delete it and {manifest.RESULT}, and run the sweep again"
    stored = records.read(trial_path / _FILE, _FORMAT, _SCHEMA, remedy)["metrics"]
    return {metric: Bootstrap(np.array(each["resampled"], float), each["examples"]) for metric, each in stored.items()}
