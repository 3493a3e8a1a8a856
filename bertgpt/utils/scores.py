"""Metrics over a set of examples, with bootstrap confidence intervals."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

RESAMPLES = 1000
_PERCENTILES = [2.5, 97.5]


class Scores(NamedTuple):
    stats: np.ndarray
    """One row for each example, with all that `summarise` needs to know of it."""
    summarise: Callable[[np.ndarray], dict[str, float]]
    """Computes the metrics from rows of `stats`."""
    predictions: Sequence[dict[str, Any]]

    def metrics(self, rows: np.ndarray | slice = slice(None)) -> dict[str, float]:
        with np.errstate(all="ignore"):
            return {name: float(value) for name, value in self.summarise(self.stats[rows]).items()}

    def resamples(self, seed: int = 0) -> dict[str, list[float]]:
        """Returns each metric's values over bootstrap resamples of the examples. One example gives none.

        The seed and the number of examples alone decide what is drawn, so two models' resamples are paired.
        """
        count = len(self.stats)
        rng = np.random.default_rng(seed)
        resamples = []
        if count > 1:
            resamples = [self.metrics(rng.integers(count, size=count)) for _ in range(RESAMPLES)]
        return {name: [resample[name] for resample in resamples] for name in self.metrics()}

    def intervals(self) -> dict[str, list[float]]:
        """Returns each metric's 95% interval, by the percentile bootstrap over examples. One example gives NaNs."""
        return {name: percentile_interval(values) for name, values in self.resamples().items()}

    def report(self) -> dict[str, Any]:
        """Returns the fields of `eval --json`."""
        return {"metrics": self.metrics(), "intervals": self.intervals(), "examples": len(self.stats)}


def percentile_interval(resampled: Iterable[float]) -> list[float]:
    """Returns the central 95% of the values that are finite."""
    finite = [value for value in resampled if math.isfinite(value)]
    return np.percentile(finite, _PERCENTILES).tolist() if finite else [math.nan, math.nan]


def joined(first: Scores, second: Scores) -> Scores:
    """Returns the metrics of both, which are of the same examples, with the first's predictions."""
    width = first.stats.shape[1]

    def summarise(rows: np.ndarray) -> dict[str, float]:
        return first.summarise(rows[:, :width]) | second.summarise(rows[:, width:])

    return Scores(np.hstack([first.stats, second.stats]), summarise, first.predictions)


def centred(chance: Sequence[float], **correct: Sequence[bool]) -> Scores:
    """Returns `chance`, and each accuracy on a scale where guessing gives 0 and no mistake gives 1.

    `chance` is the probability of guessing each example's answer.
    """

    def summarise(rows: np.ndarray) -> dict[str, float]:
        mean_chance, *accuracies = rows.mean(axis=0)
        rescaled = [(accuracy - mean_chance) / (1 - mean_chance) for accuracy in accuracies]
        return {"chance": mean_chance, **dict(zip(correct, rescaled, strict=True))}

    return Scores(np.array([chance, *correct.values()], float).T, summarise, ())


def bits_per_byte(log_p: Sequence[float], texts: Sequence[str]) -> Scores:
    """Returns the texts' total bits over their total UTF-8 bytes, from each one's log-probability."""

    def summarise(rows: np.ndarray) -> dict[str, float]:
        total_log_p, total_bytes = rows.sum(axis=0)
        return {"bits_per_byte": -total_log_p / math.log(2) / total_bytes}

    byte_counts = [len(text.encode(errors="replace")) for text in texts]
    return Scores(np.array([log_p, byte_counts], float).T, summarise, ())


def means(predictions: Sequence[dict[str, Any]], **values: Any) -> Scores:
    """Returns scores in which each metric is a mean. `values` has, for each metric, one number for each example."""

    def summarise(rows: np.ndarray) -> dict[str, float]:
        return dict(zip(values, rows.mean(axis=0), strict=True))

    stats = np.array(list(values.values()), float).T
    return Scores(stats, summarise, predictions)


def share(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def classification(predictions: Sequence[dict[str, Any]], true: Sequence[int], log_p: np.ndarray) -> Scores:
    """Returns accuracy, F1, Matthews correlation and loss, from each example's label and class log-probabilities."""
    classes = log_p.shape[1]

    def count_by_class(labels: np.ndarray) -> np.ndarray:
        return np.bincount(labels, minlength=classes).astype(float)

    def summarise(rows: np.ndarray) -> dict[str, float]:
        count = len(rows)
        labels = rows[:, 0].astype(int)
        predicted = rows[:, 1].astype(int)
        losses = rows[:, 2]
        correct_C = count_by_class(labels[labels == predicted])
        labelled_C = count_by_class(labels)
        predicted_C = count_by_class(predicted)

        f1_C = 2 * correct_C / (labelled_C + predicted_C)
        metrics = {"accuracy": correct_C.sum() / count, "f1": np.nanmean(f1_C)}
        if classes == 2:
            metrics["f1_binary"] = np.nan_to_num(f1_C[1])

        covariance = count * correct_C.sum() - labelled_C @ predicted_C
        predicted_variance = count**2 - predicted_C @ predicted_C
        label_variance = count**2 - labelled_C @ labelled_C
        metrics["matthews"] = share(covariance, math.sqrt(predicted_variance * label_variance))
        metrics["loss"] = losses.mean()
        return metrics

    cross_entropy = -log_p[np.arange(len(true)), true]
    stats = np.stack([true, log_p.argmax(axis=1), cross_entropy], axis=1)
    return Scores(stats, summarise, predictions)
