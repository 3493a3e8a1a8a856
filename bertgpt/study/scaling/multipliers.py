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
    def for_trend_B(self) -> np.ndarray:
        """The budgets that are not extrapolated, or if those are under two, all whose interval has an upper end."""
        is_bounded_B = np.percentile(self.log_multipliers_SB, 97.5, axis=0) < np.log(_NEVER)
        is_measured_B = is_bounded_B & ~self.is_extrapolated_B
        return is_measured_B if is_measured_B.sum() > 1 else is_bounded_B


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


def trend(of_group: Sequence[Multipliers], cost: str) -> dict[str, Any] | None:
    """The factor by which a group's multiplier changes with each tenfold of scale. None if too few are bounded.

    Scale is the model size, if each of the group's curves is of another one size, and otherwise the budget.
    """
    curves = [curve for curve in of_group if curve.for_trend_B.sum() > 1]
    if not curves:
        return None
    all_draws = [curve.log_multipliers_SB[:, curve.for_trend_B] for curve in curves]
    sizes = [levels(curve.fit.points.parameters) for curve in curves]
    if all(len(own) == 1 for own in sizes) and len(levels(np.ravel(sizes))) == len(curves) > 1:
        scale = "parameters"
        slopes_S = slope(np.log10(np.ravel(sizes)), np.transpose([draws_SB.mean(axis=1) for draws_SB in all_draws]))
    else:
        scale = cost
        tenfolds = [np.log10(curve.budgets_B[curve.for_trend_B]) for curve in curves]
        # Each curve's budgets are centred, so that a gap between two curves is no trend.
        slopes_S = slope(np.concatenate([own - own.mean() for own in tenfolds]), np.hstack(all_draws))

    low, high = posterior.interval(np.exp(slopes_S))
    return {
        "group": curves[0].fit.ladder.group,
        "scale": scale,
        "factor_per_tenfold": float(np.exp(np.median(slopes_S))),
        "interval": [low, high],
        "direction": "grows" if low > 1 else "shrinks" if high < 1 else "unclear",
        "extrapolated": any(curve.is_extrapolated_B[curve.for_trend_B].any() for curve in curves),
    }
