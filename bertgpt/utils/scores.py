"""Figures over a set of examples, with bootstrap intervals."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

RESAMPLES = 1000


def lower_is_better(metric: str) -> bool:
    return any(word in metric for word in ("loss", "perplexity", "bits_per_byte", "rmse"))


class Scores(NamedTuple):
    stats: np.ndarray
    """One row for each example: all that `summarise` needs of it."""
    summarise: Callable[[np.ndarray], dict[str, float]]
    predictions: Sequence[dict[str, Any]]

    def metrics(self, rows: np.ndarray | slice = slice(None)) -> dict[str, float]:
        with np.errstate(all="ignore"):
            return {name: float(value) for name, value in self.summarise(self.stats[rows]).items()}

    def intervals(self) -> dict[str, list[float]]:
        """95%, by the percentile bootstrap over examples. One example gives none."""
        count, draw = len(self.stats), np.random.default_rng(0)
        samples = [self.metrics(draw.integers(count, size=count)) for _ in range(RESAMPLES * (count > 1))]
        found = {name: [sample[name] for sample in samples if math.isfinite(sample[name])] for name in self.metrics()}
        return {
            name: np.percentile(values, [2.5, 97.5]).tolist() if values else [math.nan] * 2
            for name, values in found.items()
        }

    def report(self) -> dict[str, Any]:
        """The fields of `eval --json`."""
        return {"metrics": self.metrics(), "intervals": self.intervals(), "examples": len(self.stats)}


def means(predictions: Sequence[dict[str, Any]], **values: Any) -> Scores:
    """For metrics that are each the mean of one value for each example."""
    stats = np.array(list(values.values()), float).T
    return Scores(stats, lambda rows: dict(zip(values, rows.mean(0), strict=True)), predictions)


def share(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def classification(predictions: Sequence[dict[str, Any]], true: Sequence[int], log_p: np.ndarray) -> Scores:
    """From each example's log-probability for each class."""
    classes = log_p.shape[1]

    def summarise(rows: np.ndarray) -> dict[str, float]:
        true, found = rows[:, :2].T.astype(int)
        right, wanted, given = (np.bincount(x, minlength=classes) * 1.0 for x in (true[true == found], true, found))
        count, f1 = len(rows), 2 * right / (wanted + given)
        spread = math.sqrt((count**2 - given @ given) * (count**2 - wanted @ wanted))
        return {
            "accuracy": right.sum() / count,
            "f1": np.nanmean(f1),
            **({"f1_binary": np.nan_to_num(f1[1])} if classes == 2 else {}),
            "matthews": share(count * right.sum() - wanted @ given, spread),
            "loss": rows[:, 2].mean(),
        }

    return Scores(np.stack([true, log_p.argmax(1), -log_p[np.arange(len(true)), true]], 1), summarise, predictions)
