"""Compute multipliers: how many times a group's compute the baseline needs to reach the same loss."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bertgpt.study.scaling import posterior
from bertgpt.study.scaling.forecasts import LEAST_DRIFT
from bertgpt.study.scaling.law import Fit
from bertgpt.study.scaling.points import levels, slope

_MOST_BUDGETS = 8
_BUDGETS_ALONG_FRONTIER = 5
_BISECTIONS = 18
_NEVER = 1e6  # Stands for a loss that the baseline's law does not reach with any compute.


class Multipliers(NamedTuple):
    """One group against its baseline, at each of B budgets."""

    fit: Fit
    budgets_B: np.ndarray
    log_multipliers_SB: np.ndarray
    is_extrapolated_B: np.ndarray

    def rows(self, cost: str) -> list[dict[str, Any]]:
        """A multiplier or a bound is None where the baseline would never reach the loss."""
        rows = []
        for budget, draws_S, is_extrapolated in zip(
            self.budgets_B, self.log_multipliers_SB.T, self.is_extrapolated_B, strict=True
        ):
            rows.append(
                {
                    "group": self.fit.ladder.group,
                    "within": self.fit.ladder.within,
                    cost: float(budget),
                    "multiplier": _multiplier(np.median(draws_S)),
                    "interval": [_multiplier(bound) for bound in posterior.interval(draws_S)],
                    "extrapolated": bool(is_extrapolated),
                }
            )
        return rows

    @property
    def is_reached_B(self) -> np.ndarray:
        return np.median(self.log_multipliers_SB, axis=0) < np.log(_NEVER)

    @property
    def is_mostly_extrapolated(self) -> bool:
        """Whether fewer than two budgets are measured, which are too few for a trend."""
        return bool((~self.is_extrapolated_B).sum() < 2)

    @property
    def measured(self) -> np.ndarray:
        """The budgets that a trend is taken from."""
        return ~self.is_extrapolated_B | self.is_mostly_extrapolated


def _multiplier(log_multiplier: Any) -> float | None:
    return float(np.exp(log_multiplier)) if log_multiplier < np.log(_NEVER) else None


def compare(fit: Fit, baseline: Fit, more_budgets: Sequence[float] = ()) -> Multipliers:
    budgets_B = np.unique([*_budgets(fit), *more_budgets])
    log_budgets_B = np.log(budgets_B)
    losses_SB = fit.frontier(log_budgets_B) * _drift(fit, log_budgets_B)
    # The baseline's own drift is taken where it is expected to reach the loss.
    log_needed_B = log_budgets_B + np.median(_solve(baseline, losses_SB, log_budgets_B), axis=0)
    log_multipliers_SB = _solve(baseline, losses_SB / _drift(baseline, log_needed_B), log_budgets_B)

    needed_B = budgets_B * np.exp(np.median(log_multipliers_SB, axis=0))
    is_measured_B = [
        fit.has_runs_around(budget) and baseline.has_runs_around(needed)
        for budget, needed in zip(budgets_B, needed_B, strict=True)
    ]
    return Multipliers(fit, budgets_B, log_multipliers_SB, ~np.array(is_measured_B))


def _budgets(fit: Fit) -> Sequence[float]:
    """Those of the runs, or if these are many, a few that span them."""
    own = levels(fit.points.flops)
    if len(own) <= _MOST_BUDGETS:
        return own
    return np.geomspace(own[0], own[-1], _BUDGETS_ALONG_FRONTIER).tolist()


def _drift(fit: Fit, log_budgets_B: np.ndarray) -> np.ndarray:
    """`[S, B]`: factors on the loss, by which the truth may leave the law beyond the runs."""
    log_flops_R = np.log(fit.points.flops)
    tenfolds_B = np.abs(log_budgets_B - np.clip(log_budgets_B, log_flops_R.min(), log_flops_R.max())) / np.log(10)
    normal_S1 = fit.rng("multipliers").normal(size=(len(fit.draws.noise_S), 1))
    return np.exp(LEAST_DRIFT * tenfolds_B * normal_S1)


def _solve(baseline: Fit, losses_SB: np.ndarray, log_budgets_B: np.ndarray) -> np.ndarray:
    """By bisection, the log multipliers of the budgets at which each drawn frontier reaches the losses."""
    low_SB = np.full(losses_SB.shape, -np.log(_NEVER))
    high_SB = -low_SB
    for _ in range(_BISECTIONS):
        middle_SB = (low_SB + high_SB) / 2
        reaches_SB = baseline.frontier(log_budgets_B + middle_SB) <= losses_SB
        low_SB = np.where(reaches_SB, low_SB, middle_SB)
        high_SB = np.where(reaches_SB, middle_SB, high_SB)
    return high_SB


def trend(of_group: Sequence[Multipliers], cost: str) -> dict[str, Any]:
    """The factor by which a group's multiplier changes with each tenfold of scale.

    Scale is the model size, if the group has a curve at each of several sizes, and otherwise the budget.
    """
    sizes = np.array([np.median(curve.fit.points.parameters) for curve in of_group])
    if len(levels(sizes)) > 1:
        scale = "parameters"
        scales = sizes
        log_multipliers = np.transpose([curve.log_multipliers_SB[:, curve.measured].mean(axis=1) for curve in of_group])
    else:
        scale = cost
        scales = np.concatenate([curve.budgets_B[curve.measured] for curve in of_group])
        log_multipliers = np.hstack([curve.log_multipliers_SB[:, curve.measured] for curve in of_group])

    factors_S = np.exp(slope(np.log10(scales), log_multipliers))
    low, high = posterior.interval(factors_S)
    direction = "grows" if low > 1 else "shrinks" if high < 1 else "unclear"
    return {
        "group": of_group[0].fit.ladder.group,
        "scale": scale,
        "factor_per_tenfold": float(np.median(factors_S)),
        "interval": [low, high],
        "direction": direction,
        "extrapolated": any(curve.is_mostly_extrapolated for curve in of_group),
    }
