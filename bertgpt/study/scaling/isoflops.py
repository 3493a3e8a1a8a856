"""The best model size at each budget, and how it grows with compute.

Real IsoFLOP curves are steep on one side and flat on the other, so a parabola through all their points misplaces the
minimum. As Porian et al. (2024) do, this interpolates log loss against log size with Akima's spline.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import special
from scipy.interpolate import Akima1DInterpolator

from bertgpt.study.scaling.points import MIN_LEVELS, Points, slope

_SAME_BUDGET = 1.25  # Runs whose FLOPs are within this factor share a curve.
_GRID = 400
_DRAWS = 1000
_BUDGETS_FOR_SCATTER = 4
_SPLINE_ERROR = 0.13  # How far the spline misplaces a minimum, as a share of the gap between two sizes.
_NEAR_MINIMUM = 6  # The points whose scatter around a cubic shows the noise.
_USUAL_NOISE = 0.004  # In log loss. It counts as a few more residuals, since four sizes leave none.
_USUAL_RESIDUALS = 4


class Curve(NamedTuple):
    """One budget's runs, in order of size."""

    flops: float
    log_sizes: np.ndarray
    log_tokens: np.ndarray
    log_losses: np.ndarray

    @property
    def edge(self) -> str | None:
        """Which end has the lowest loss, if one has. The minimum may then lie anywhere beyond it."""
        return {0: "smallest", len(self.log_sizes) - 1: "largest"}.get(int(self.log_losses.argmin()))

    def interpolated(self, log_losses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A fine grid of log sizes, and the spline there. `log_losses` may have a leading axis of draws."""
        grid = np.linspace(self.log_sizes[0], self.log_sizes[-1], _GRID)
        return grid, Akima1DInterpolator(self.log_sizes, log_losses, axis=-1)(grid)

    def minimum(self) -> dict[str, float]:
        grid, log_losses = self.interpolated(self.log_losses)
        log_size = grid[log_losses.argmin()]
        return {
            "flops": self.flops,
            "parameters": float(np.exp(log_size)),
            "tokens": float(np.exp(np.interp(log_size, self.log_sizes, self.log_tokens))),
            "loss": float(np.exp(log_losses.min())),
        }


def analyse(points: Points) -> dict[str, Any]:
    """The `minima`, the budgets `left_out`, and the `exponent` a in N ~ FLOPs^a, with its 95% `interval`."""
    all_curves = curves(points)
    usable = [curve for curve in all_curves if not curve.edge]
    minima = [curve.minimum() for curve in usable]
    left_out = [{"flops": curve.flops, "best": curve.edge} for curve in all_curves if curve.edge]
    result = {"minima": minima, "left_out": left_out, "exponent": None, "interval": None}
    if len(usable) < 2:
        return result

    log_flops = np.log([curve.flops for curve in usable])
    log_sizes = np.log([minimum["parameters"] for minimum in minima])
    exponent = float(slope(log_flops, log_sizes))
    has_scatter = len(usable) >= _BUDGETS_FOR_SCATTER
    margin = _margin_from_scatter(log_flops, log_sizes) if has_scatter else _margin_from_noise(usable, exponent)
    return result | {"exponent": exponent, "interval": [exponent - margin, exponent + margin]}


def curves(points: Points) -> list[Curve]:
    """Each budget with three sizes or more. A run with a little more than the budget has its loss raised to match."""
    groups = _groups(points)
    budgets = np.array([np.exp(np.log(group.flops).mean()) for group in groups])
    least_losses = np.array([group.loss.min() for group in groups])
    fall = slope(np.log(budgets), np.log(least_losses)) if len(groups) > 1 else 0.0
    found = []
    for budget, group in zip(budgets.tolist(), groups, strict=True):
        excess_R = np.log(group.flops / budget)
        sizes = np.unique(group.parameters)
        has_size = sizes[:, None] == group.parameters
        averaging = has_size / has_size.sum(axis=1, keepdims=True)
        log_tokens = averaging @ (np.log(group.tokens) - excess_R)
        log_losses = averaging @ (np.log(group.loss) - fall * excess_R)
        found.append(Curve(budget, np.log(sizes), log_tokens, log_losses))
    return found


def _groups(points: Points) -> list[Points]:
    """Runs with about the same FLOPs. It takes the largest group first."""
    # Row i marks the runs from run i's FLOPs up to `_SAME_BUDGET` times that.
    lower_bounds = points.flops[:, None]
    windows = (points.flops >= lower_bounds) & (points.flops <= _SAME_BUDGET * lower_bounds)
    ungrouped = np.ones(len(points.loss), bool)
    groups = []
    while ungrouped.any():
        candidates = windows & ungrouped
        members = candidates[candidates.sum(1).argmax()]
        if members.sum() < MIN_LEVELS:
            break
        if len(set(points.parameters[members])) >= MIN_LEVELS:
            groups.append(points.take(members))
        ungrouped &= ~members
    return sorted(groups, key=lambda group: group.flops[0])


def _margin_from_noise(usable: list[Curve], exponent: float) -> float:
    """How far noise in the losses moves the exponent. The noise's size is itself uncertain, and is drawn too."""
    squares = _USUAL_RESIDUALS * _USUAL_NOISE**2
    degrees_of_freedom = _USUAL_RESIDUALS
    for curve in usable:
        near = np.argsort(np.abs(np.arange(len(curve.log_sizes)) - curve.log_losses.argmin()))[:_NEAR_MINIMUM]
        if len(near) > 4:
            cubic = np.polynomial.Polynomial.fit(curve.log_sizes[near], curve.log_losses[near], 3)
            squares += ((cubic(curve.log_sizes[near]) - curve.log_losses[near]) ** 2).sum()
            degrees_of_freedom += len(near) - 4

    rng = np.random.default_rng(0)
    noise_S1 = np.sqrt(squares / rng.chisquare(degrees_of_freedom, (_DRAWS, 1)))
    best_log_sizes = []
    for curve in usable:
        noisy_SR = curve.log_losses + noise_S1 * rng.normal(size=(_DRAWS, len(curve.log_losses)))
        grid, log_losses = curve.interpolated(noisy_SR)
        spline_error = _SPLINE_ERROR * np.diff(curve.log_sizes).mean()
        best_log_sizes.append(grid[log_losses.argmin(axis=1)] + rng.normal(0, spline_error, _DRAWS))
    exponents_S = slope(np.log([curve.flops for curve in usable]), np.transpose(best_log_sizes))
    return float(np.percentile(np.abs(exponents_S - exponent), 95))


def _margin_from_scatter(log_flops: np.ndarray, log_sizes: np.ndarray) -> float:
    """Student's margin for the slope, which also covers minima that are off a power law."""
    degrees_of_freedom = len(log_flops) - 2
    residuals = log_sizes - slope(log_flops, log_sizes) * log_flops
    standard_error = np.sqrt(residuals.var() / log_flops.var() / degrees_of_freedom)
    return float(special.stdtrit(degrees_of_freedom, 0.975) * standard_error)
