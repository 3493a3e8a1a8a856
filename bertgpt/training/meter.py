"""Sums the losses, tokens and time of the steps between two lines of metrics."""

import collections
import contextlib
import math
import time
from collections.abc import Iterable, Iterator
from typing import Any

import jax

from bertgpt.loaders.prefetch import Prefetcher
from bertgpt.training import spikes
from bertgpt.training.metrics import Line
from bertgpt.training.step import Result
from bertgpt.utils.errors import Diverged


class Sums:
    """Losses and their weights, by target, in float64."""

    def __init__(self, losses: dict[str, float] | None = None, weights: dict[str, float] | None = None) -> None:
        self.losses = collections.Counter(losses)
        self.weights = collections.Counter(weights)

    def add(self, results: Iterable[Result]) -> "Sums":
        for result in results:
            self.losses.update(jax.tree.map(float, result.losses))
            self.weights.update(jax.tree.map(float, result.weights))
        return self

    def means(self) -> dict[str, float]:
        return {
            name: loss / self.weights[name] if self.weights[name] else math.nan for name, loss in self.losses.items()
        }

    def loss(self) -> float:
        """Nats per predicted token; for a task that predicts none, the sum of its terms."""
        means = self.means()
        return means.get("tokens", sum(means.values()))


class Meter:
    """Results stay on the devices until `settle`, so steps are queued without a wait."""

    def __init__(self, progress: dict[str, Any], peak_flops: float, prefetcher: Prefetcher) -> None:
        self._peak_flops = peak_flops
        self._prefetcher = prefetcher
        self._host_tokens = 0  # Read by this host since the last `settle`.
        self._totals = {name: progress.get(name, 0) for name in ("tokens", "flops", "seconds")}
        self._sums = Sums(progress.get("losses"), progress.get("weights"))
        self._metric_sums = collections.Counter[str](progress.get("metric_sums"))
        self._metric_counts = collections.Counter[str](progress.get("metric_counts"))
        self.first_loss: float | None = progress.get("first_loss")
        self._watcher = spikes.Watcher()
        self._grad_norm = 0.0
        self._grad_norm_max = progress.get("grad_norm_max", 0.0)
        self._pending: dict[int, Result] = {}
        self.restart_clock()

    def restart_clock(self) -> None:
        """Speed is measured from here, which leaves out compilation and evaluation."""
        self._totals_at_start = dict(self._totals)
        self._clock = time.perf_counter()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves the time inside out of the speed."""
        if self._pending:
            self.settle()
        began = time.perf_counter()
        yield
        self._clock += time.perf_counter() - began

    def add(self, step: int, result: Result, tokens: int, flops: float) -> None:
        self._pending[step] = result
        self._host_tokens += tokens
        self._totals["flops"] += flops

    def settle(self) -> None:
        """Waits for the queued steps."""
        for step, result in jax.device_get(self._pending).items():
            self._grad_norm = float(result.grad_norm)
            if not all(map(math.isfinite, [self._grad_norm, *result.losses.values()])):
                raise Diverged(f"the loss or its gradient is not finite at step {step}")
            self._sums.add([result])
            self._note(step, result)
            self._grad_norm_max = max(self._grad_norm_max, self._grad_norm)
        self._totals["tokens"] += round(self._prefetcher.total(self._host_tokens))
        self._pending = {}
        self._host_tokens = 0
        self._totals["seconds"] = self._totals_at_start["seconds"] + time.perf_counter() - self._clock

    def _note(self, step: int, result: Result) -> None:
        metrics = jax.tree.map(float, result.metrics or {})
        self._metric_sums.update(metrics)
        self._metric_counts.update(metrics.keys())
        loss = Sums().add([result]).loss()
        if math.isnan(loss):  # The batch had no target.
            return
        if step == 1:
            self.first_loss = loss
        self._watcher.see(step, loss)

    def line(self) -> Line:
        """The metrics since the last line."""
        self.settle()
        spent = {name: total - self._totals_at_start[name] for name, total in self._totals.items()}
        line = {
            **self._totals,
            "train/loss": self._sums.loss(),
            **{f"train/{name}_loss": mean for name, mean in self._sums.means().items() if name != "tokens"},
            **{name: total / self._metric_counts[name] for name, total in self._metric_sums.items()},
            "grad_norm": self._grad_norm,
            "grad_norm_max": self._grad_norm_max,
            "tokens_per_second": spent["tokens"] / spent["seconds"],
            "mfu": spent["flops"] / spent["seconds"] / self._peak_flops,
        }
        self._sums = Sums()
        self._metric_sums.clear()
        self._metric_counts.clear()
        self._grad_norm_max = 0.0
        return line

    def progress(self) -> dict[str, Any]:
        """What a checkpoint must hold for the next line to come out as if nothing had happened."""
        self.settle()
        sums = {"losses": dict(self._sums.losses), "weights": dict(self._sums.weights)}
        metrics = {"metric_sums": dict(self._metric_sums), "metric_counts": dict(self._metric_counts)}
        return {**self._totals, **sums, **metrics, "grad_norm_max": self._grad_norm_max, "first_loss": self.first_loss}
