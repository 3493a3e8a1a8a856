"""The runs of a ladder as numbers, and what they can determine."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

MIN_RUNS = 6  # For the law in N and D.
MIN_CURVE_RUNS = 4  # For a law in one variable.
MIN_LEVELS = 3  # Distinct values of N, and of D.
MIN_SPAN = 2.0  # The ratio of the largest N to the smallest, and likewise for D.
MIN_RESIDUAL_SPAN = 1.3  # The same ratio for D, after regressing log D on log N. Below it, the two are collinear.
_SAME_LEVEL = 1.03  # Token counts vary by this factor with the seed.


class Points(NamedTuple):
    """Each array has one entry for each run."""

    parameters: np.ndarray
    tokens: np.ndarray
    flops: np.ndarray
    loss: np.ndarray

    def take(self, rows: Any) -> "Points":
        return Points(*(column[rows] for column in self))


@dataclass(frozen=True)
class Ladder:
    """The runs that one law is fitted to."""

    runs: Points
    group: str | None = None  # Their values of the `--by` settings.
    within: str | None = None  # And of `--within`.
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)
    """What else is known of every run: `seconds`, a downstream `score`, and what `pitfalls` looks at."""
    has_cool_downs: bool = False
    """Whether runs of one size branch from one trunk, and so share its luck."""
    usual_noise: float | None = None
    """How far the runs of its sibling ladders are off their laws, in log loss."""

    @property
    def name(self) -> str:
        return ", ".join(filter(None, (self.group, self.within)))

    @functools.cached_property
    def cells(self) -> list[list[int]]:
        """The indices of the runs at each size and length. Of rows that are copies of each other, only the first."""
        by_cell: dict[Any, dict[Any, int]] = {}
        rows = zip(*self.runs, strict=True)
        for index, (cell, row) in enumerate(zip(cell_keys(self.runs), rows, strict=True)):
            by_cell.setdefault(cell, {}).setdefault(row, index)
        return [list(indices.values()) for indices in by_cell.values()]

    @property
    def distinct_runs(self) -> Points:
        return self.runs.take(sorted(index for rows in self.cells for index in rows))

    @functools.cached_property
    def points(self) -> Points:
        """One for each size and length. Seeds share the law's error there, so they do not count as more evidence."""
        means = [np.exp(np.log(self.runs.take(rows)).mean(axis=1)) for rows in self.cells]
        points = Points(*np.transpose(means))
        return points._replace(parameters=np.array([self.runs.parameters[rows[0]] for rows in self.cells]))

    @property
    def seed_noise(self) -> float | None:
        """The standard error of a point's log loss, as its seeds show it. None if there is one seed."""
        log_losses = [np.log(self.runs.loss[rows]) for rows in self.cells]
        variances = [np.var(values, ddof=1) / len(values) for values in log_losses if len(values) > 1]
        return float(np.sqrt(np.mean(variances))) if variances else None


def cell_keys(points: Points) -> list[tuple[float, int]]:
    """For each run, a value that the runs of its size and length share."""
    token_levels = np.searchsorted(levels(points.tokens), points.tokens, "right")
    return list(zip(points.parameters, token_levels, strict=True))


def levels(values: np.ndarray) -> list[float]:
    """The distinct values in ascending order. Values within 3% count as one, and the least stands for them."""
    distinct = [values.min()]
    for value in np.sort(values):
        if value > _SAME_LEVEL * distinct[-1]:
            distinct.append(value)
    return distinct


def slope(x: np.ndarray, y: np.ndarray) -> Any:
    """Of the least-squares line. `y` may have a leading axis of draws."""
    centred_x = x - x.mean()
    return y @ centred_x / (centred_x @ centred_x)


def is_one_line(points: Points) -> bool:
    """Whether the runs have one size, or tokens that grow in step with size. Then their compute describes them."""
    if len(levels(points.parameters)) == 1:
        return True
    log_sizes = np.log(points.parameters)
    log_tokens = np.log(points.tokens)
    residuals = log_tokens - slope(log_sizes, log_tokens) * log_sizes
    return bool(np.ptp(residuals) < np.log(MIN_RESIDUAL_SPAN))


def why_no_law(points: Points) -> str | None:
    """Why these points cannot determine the five constants of the law in N and D, or None if they can."""
    count = len(points.loss)
    if count < MIN_RUNS:
        return f"{count} different runs are too few for five constants: a fit needs at least {MIN_RUNS}"

    for name, values in (("model sizes", points.parameters), ("token counts", points.tokens)):
        level_count = len(levels(values))
        span = values.max() / values.min()
        if level_count < MIN_LEVELS or span < MIN_SPAN:
            return (
                f"the runs are too narrow: {level_count} {name} span {span:.2g}x, "
                f"and a fit needs {MIN_LEVELS} over {MIN_SPAN:g}x"
            )
    if is_one_line(points):
        return "the runs are too narrow: tokens grow in step with size; vary them at each size, to separate the two"

    log_loss = np.log(points.loss)
    if slope(np.log(points.parameters), log_loss) >= 0 and slope(np.log(points.tokens), log_loss) >= 0:
        return "this metric falls with neither size nor tokens, so it is not a loss that the law can describe"
    return None


def why_no_curve(points: Points) -> str | None:
    """The same for the three constants of a law in compute alone."""
    count = len(levels(points.flops))
    span = points.flops.max() / points.flops.min()
    if count < MIN_CURVE_RUNS or span < MIN_SPAN:
        return (
            f"a curve needs {MIN_CURVE_RUNS} budgets that span {MIN_SPAN:g}x, and it has {count} that span {span:.2g}x"
        )
    if slope(np.log(points.flops), np.log(points.loss)) >= 0:
        return "this metric does not fall with compute, so it is not a loss that the law can describe"
    return None
