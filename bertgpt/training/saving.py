"""When a run saves a checkpoint: by steps, by the clock, and at each new best validation score."""

import math
import time
from typing import Any

import jax
import numpy as np

from bertgpt.checkpoints import checkpoint, runs
from bertgpt.devices import hosts
from bertgpt.training import metrics
from bertgpt.training.job import Job
from bertgpt.training.schedule import is_due
from bertgpt.training.step import State
from bertgpt.utils.metric import Metric

_STEPS_BETWEEN_CLOCK_BROADCASTS = 8


class Checkpoints:
    """Every host makes the same calls, and gets the same answers."""

    def __init__(self, job: Job, run: runs.Run, first_step: int) -> None:
        self._settings = job.settings.checkpoint
        self._best_metric = job.data.valid_metrics.get(job.settings.eval.best or "")
        self._last_step = job.steps
        self._saver = checkpoint.Saver(run.checkpoints, self._settings, first_step, bool(self._best_metric))
        saved_scores = runs.checkpoint_scores(run.checkpoints).values()
        self._best_score = hosts.broadcast(max(saved_scores, default=-math.inf))
        self._best_step: int | None = None
        self._saved_at = time.monotonic()

    def note_validation(self, step: int, line: metrics.Line) -> None:
        if not self._best_metric:
            return
        score = hosts.broadcast(_score(line, self._best_metric))
        if score >= self._best_score:
            self._best_score = score
            self._best_step = step

    def is_due(self, step: int) -> bool:
        settings = self._settings
        is_overdue = self._is_overdue(step)
        is_periodic = is_due(step, self._last_step, settings.every)
        is_kept = step in settings.keep_steps or is_due(step, self._last_step, settings.keep_every)
        return is_overdue or is_periodic or is_kept or step == self._best_step

    def save(self, step: int, state: State, progress: dict[str, Any]) -> None:
        if step == self._best_step:
            progress = progress | {runs.SCORE_KEY: self._best_score}
        self._saver.save(step, state.saved, progress)
        self._saved_at = time.monotonic()

    def close(self) -> None:
        self._saver.close()

    def _is_overdue(self, step: int) -> bool:
        """Whether `checkpoint.minutes` have passed."""
        is_overdue = 0 < self._settings.minutes * 60 < time.monotonic() - self._saved_at
        if jax.process_count() > 1:  # The hosts' clocks differ, so process 0 decides.
            return step % _STEPS_BETWEEN_CLOCK_BROADCASTS == 0 and hosts.broadcast(is_overdue)
        return is_overdue


def _score(line: metrics.Line, metric: Metric) -> float:
    """Higher is better. A correlation of constant predictions is not a number, and the worst of all."""
    value = line[f"valid/{metric.name}"]
    if metric.lower_is_better:
        value = -value
    return float(np.nan_to_num(value, nan=-1e300))
