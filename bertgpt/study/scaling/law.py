"""A ladder's scaling law, and the least loss that it promises for a budget.

Runs that vary in size and in length get L = E + A / N^alpha + B / D^beta (Hoffmann et al. 2022). Runs along one line,
such as one size at several lengths, get L = E + A / C^gamma.
"""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from bertgpt.study.scaling import posterior, regression
from bertgpt.study.scaling.points import Ladder, Points, is_one_line, levels, slope, why_no_curve, why_no_law
from bertgpt.study.scaling.regression import HUBER_DELTA, MAX_EXPONENT, PowerLaws
from bertgpt.utils.errors import require

_TRUNK_NOISE = 0.003  # Taken for what cool-downs share, where no second seed shows it.
_BEYOND_SIZES = 2.0
_LEAST_COST_EXPONENT = 0.05
_RUNS_FOR_BOOTSTRAP = 50
_ENOUGH_RESIDUALS = 3
_OUTLIER = 3.0  # In robust standard deviations.
_MEDIAN_TO_DEVIATION = 1.4826


def why_no_fit(points: Points) -> str | None:
    return why_no_curve(points) if is_one_line(points) else why_no_law(points)


class Fit:
    """The best law for a ladder of which `why_no_fit` is None, and draws of the others that its runs allow."""

    def __init__(self, ladder: Ladder, is_curve: bool | None = None) -> None:
        self.ladder = ladder
        self.points = ladder.points
        self.is_curve = is_one_line(self.points) if is_curve is None else is_curve
        runs = ladder.distinct_runs
        self.law = regression.fit(self.variables(runs), runs.loss)

    def rng(self, purpose: str) -> np.random.Generator:
        """The same at each call, and independent of another ladder's."""
        return np.random.default_rng(zlib.crc32(f"{self.ladder.name}/{purpose}".encode(errors="replace")))

    def variables(self, points: Points) -> np.ndarray:
        """`[R, K]`: the logarithms of what the law depends on."""
        return np.log([points.flops] if self.is_curve else [points.parameters, points.tokens]).T

    def predict(self, points: Points) -> np.ndarray:
        return self.law(self.variables(points))[0]

    @functools.cached_property
    def draws(self) -> posterior.Draws:
        points = self.points
        shared_noise = (self.ladder.seed_noise or _TRUNK_NOISE) if self.ladder.has_cool_downs else None
        data = posterior.Data(
            self.variables(points),
            points.loss,
            scale_R=self.predict(points),
            sizes_R=points.parameters,
            outlier_factors_R=self._outlier_factors(),
            shared_noise=shared_noise,
            own_noise=self.ladder.usual_noise,
        )
        return posterior.draw(data, self.rng("law"))

    @property
    def residuals_R(self) -> np.ndarray:
        return np.log(self.points.loss / self.predict(self.points))

    @property
    def degrees_of_freedom(self) -> int:
        return len(self.points.loss) - 1 - 2 * len(self.law.centre_K)

    def _outlier_factors(self) -> np.ndarray:
        """A run far off the law is taken to be that much noisier, so that it does not pull the draws away."""
        errors_R = np.abs(self.residuals_R)
        free_errors = np.sort(errors_R)[-self.degrees_of_freedom :]  # The fit passes through the others.
        deviation = max(HUBER_DELTA, _MEDIAN_TO_DEVIATION * float(np.median(free_errors)))
        return np.maximum(1, errors_R / (_OUTLIER * deviation))

    @functools.cached_property
    def _resampled(self) -> PowerLaws | None:
        """With many runs a bootstrap is valid too, and it sees more of a misfit that has a pattern."""
        if len(self.points.loss) < _RUNS_FOR_BOOTSTRAP:
            return None
        return regression.bootstrap(self.law, self.variables(self.points), self.points.loss)

    def _with_intervals(self, quantities: Callable[[PowerLaws], dict[str, np.ndarray]]) -> dict[str, Any]:
        """The law's quantities, and `intervals` with the same names."""
        estimates = {name: float(value_S[0]) for name, value_S in quantities(self.law).items()}
        all_draws = [quantities(laws) for laws in (self.draws.laws, self._resampled) if laws]
        intervals = {}
        for name, estimate in estimates.items():
            bounds = [bound for draws in all_draws for bound in posterior.interval(draws[name], estimate)]
            intervals[name] = [min(bounds), max(bounds)]
        return estimates | {"intervals": intervals}

    def constants(self) -> dict[str, Any]:
        return self._with_intervals(self._constants)

    def _constants(self, laws: PowerLaws) -> dict[str, np.ndarray]:
        names = ("E", "A", "gamma") if self.is_curve else ("E", "A", "B", "alpha", "beta")
        values = [laws.floor_S, *np.exp(laws.log_coefficients_SK).T, *laws.exponents_SK.T]
        return dict(zip(names, values, strict=True))

    def weak_terms(self) -> Iterator[str]:
        """The variables whose term the runs do not settle."""
        names = ("compute",) if self.is_curve else ("size", "tokens")
        lowest_K = self.variables(self.points).min(axis=0)
        (exponents_K,) = self.law.exponents_SK
        largest_terms_K = self.law.terms_SK[0] * np.exp(exponents_K * (self.law.centre_K - lowest_K))
        for name, exponent, term in zip(names, exponents_K, largest_terms_K, strict=True):
            if not 0.01 < exponent < 0.99 * MAX_EXPONENT or term < HUBER_DELTA * self.points.loss.min():
                yield name

    @functools.cached_property
    def cost_per_token(self) -> tuple[float, float]:
        """log k and g, where a token costs k N^g. Only for a large model is that 6 N FLOPs."""
        log_sizes = np.log(self.points.parameters)
        log_costs = np.log(self.points.flops / self.points.tokens)
        g = float(slope(log_sizes, log_costs)) if len(levels(self.points.parameters)) > 1 else 1.0
        return float((log_costs - g * log_sizes).mean()), g

    def unmade(self, parameters: Any, tokens: Any) -> Points:
        """Runs of these sizes and lengths, with their cost and no loss."""
        log_k, g = self.cost_per_token
        parameters, tokens = np.broadcast_arrays(np.atleast_1d(parameters).astype(float), tokens)
        return Points(parameters, tokens, np.exp(log_k) * parameters**g * tokens, np.full(len(tokens), np.nan))

    def optimal(self, budget: float) -> dict[str, Any] | None:
        """The N and D that minimise the law for a budget, and the loss there. None if a term is not settled."""
        if any(self.weak_terms()):
            return None
        with np.errstate(over="ignore"):  # A draw with almost no size term has no best size.
            return self._with_intervals(lambda laws: self._optimal(laws, budget))

    def _optimal(self, laws: PowerLaws, budget: float) -> dict[str, np.ndarray]:
        log_budget_1 = np.log([budget])
        log_size_S1 = self._best_log_sizes(laws, log_budget_1)
        parameters_S = np.exp(log_size_S1[:, 0])
        tokens_S = np.exp(self._log_tokens(log_size_S1, log_budget_1)[:, 0])
        return {
            "parameters": parameters_S,
            "tokens": tokens_S,
            "loss": self._losses(laws, log_size_S1, log_budget_1)[:, 0],
        }

    def _log_tokens(self, log_sizes: np.ndarray, log_budgets: np.ndarray) -> np.ndarray:
        log_k, g = self.cost_per_token
        return log_budgets - log_k - g * log_sizes

    def _best_log_sizes(self, laws: PowerLaws, log_budgets: np.ndarray) -> np.ndarray:
        """`[S, B]`, for budgets of shape `[B]` or `[S, B]`: where the law's derivative along the budget is 0."""
        log_k, g = self.cost_per_token
        require(
            g > _LEAST_COST_EXPONENT,
            "a token costs no more in the larger models, as when they had more chips, so no size is best for a budget: "
            "compare each size apart with --within, or give chip-seconds",
        )
        alpha_S1, beta_S1 = laws.exponents_SK.T[..., None]
        log_a_S1, log_b_S1 = laws.log_coefficients_SK.T[..., None]
        log_ratio_S1 = np.log(alpha_S1 / (g * beta_S1)) + log_a_S1 - log_b_S1
        return (log_ratio_S1 + beta_S1 * (log_budgets - log_k)) / (alpha_S1 + g * beta_S1)

    def _losses(self, laws: PowerLaws, log_sizes_SB: np.ndarray, log_budgets: np.ndarray) -> np.ndarray:
        return laws(np.stack([log_sizes_SB, self._log_tokens(log_sizes_SB, log_budgets)], axis=-1))

    def _frontier_log_sizes(self, log_budgets: np.ndarray) -> np.ndarray:
        """The best sizes, kept near those tried. Far from them, a term that the runs hardly see would decide."""
        log_flops_R = np.log(self.points.flops)
        log_sizes_R = np.log(self.points.parameters)
        beyond = log_budgets - np.clip(log_budgets, log_flops_R.min(), log_flops_R.max())
        least = log_sizes_R.min() - np.log(_BEYOND_SIZES) + np.minimum(0, beyond) / 2
        most = log_sizes_R.max() + np.log(_BEYOND_SIZES) + np.maximum(0, beyond) / 2
        return np.clip(self._best_log_sizes(self.draws.laws, log_budgets), least, most)

    def frontier(self, log_budgets: np.ndarray) -> np.ndarray:
        """`[S, B]`: each drawn law's least loss, for budgets of shape `[B]` or `[S, B]`."""
        if self.is_curve:
            return self.draws.laws(log_budgets[..., None])
        return self._losses(self.draws.laws, self._frontier_log_sizes(log_budgets), log_budgets)

    def has_runs_around(self, budget: float) -> bool:
        """Whether the frontier at this budget lies within the runs' range of compute, of size and of tokens."""
        points = self.points
        if not _is_within(budget, points.flops):
            return False
        if self.is_curve:
            return True
        log_budget_1 = np.log([budget])
        log_size_1 = np.median(self._frontier_log_sizes(log_budget_1), axis=0)
        (tokens,) = np.exp(self._log_tokens(log_size_1, log_budget_1))
        return _is_within(np.exp(log_size_1[0]), points.parameters) and _is_within(tokens, points.tokens)

    def side_of_best_size(self) -> str | None:
        """Whether, at most of the runs' budgets, the best size is "below" or "above" all the sizes tried."""
        if self.is_curve:
            return None
        best_sizes_R = np.exp(np.median(self._frontier_log_sizes(np.log(self.points.flops)), axis=0))
        if np.mean(best_sizes_R < self.points.parameters.min()) > 0.5:
            return "below"
        return "above" if np.mean(best_sizes_R > self.points.parameters.max()) > 0.5 else None

    def without(self, left_out: np.ndarray) -> "Fit | None":
        """The same kind of fit to the other points, if they are enough."""
        points = self.points.take(~left_out)
        why_not = why_no_curve if self.is_curve else why_no_law
        if left_out.all() or why_not(points):
            return None
        return Fit(dataclasses.replace(self.ladder, runs=points, extras={}), self.is_curve)


def _is_within(value: float, tried: np.ndarray) -> bool:
    return bool(0.97 * tried.min() <= value <= 1.03 * tried.max())


def fit_siblings(ladders: Sequence[Ladder]) -> list[Fit]:
    """Fits one group's curves. Four runs show little of their noise, so each curve learns it from the others too."""
    alone = [Fit(ladder) for ladder in ladders]
    if len(alone) == 1:
        return alone
    fits = []
    for fit in alone:
        others = [other for other in alone if other is not fit]
        squares = sum((other.residuals_R**2).sum() for other in others)
        degrees_of_freedom = sum(other.degrees_of_freedom for other in others)
        usual_noise = float(np.sqrt(squares / degrees_of_freedom)) if degrees_of_freedom >= _ENOUGH_RESIDUALS else None
        fits.append(Fit(dataclasses.replace(fit.ladder, usual_noise=usual_noise)))
    return fits
