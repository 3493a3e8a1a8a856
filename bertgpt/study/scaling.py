"""Fits the scaling law L = E + A / N^alpha + B / D^beta, and the minima of IsoFLOP curves (Hoffmann et al. 2022).

N is a model's parameter count, D its training tokens, and L its final loss.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

from bertgpt.utils import console
from bertgpt.utils.errors import UserError

HUBER_DELTA = 1e-3  # The Huber loss is taken of the residuals in log L.
RESAMPLES = 400  # Of each bootstrap.
MAX_EXPONENT = 3.0  # alpha and beta lie between 0 and this.
_PERCENTILES = [2.5, 97.5]  # A 95% percentile interval.

# What a fit needs of its runs.
MIN_RUNS = 6
MIN_LEVELS = 3  # Distinct values of N, and of D.
MIN_SPAN = 2.0  # The ratio of the largest N to the smallest, and likewise for D.
_MIN_RESIDUAL_SPAN = 1.3  # The same ratio for D, after regressing log D on log N. Below it, the two are collinear.

_SAME_LEVEL = 1.03  # Token counts vary by this factor with the seed.
_SAME_BUDGET = 1.25  # Runs whose FLOPs are within this factor share an IsoFLOP curve.
_HOLDOUT_RATIOS = (4, 2, 1.001)  # The largest run's FLOPs over those of any run that is fitted, in order of preference.


class Points(NamedTuple):
    """The data of a fit. Each array has one entry for each run."""

    parameters: np.ndarray
    tokens: np.ndarray
    flops: np.ndarray
    loss: np.ndarray

    def take(self, rows: Any) -> "Points":
        return Points(*(column[rows] for column in self))


class Law(NamedTuple):
    E: float
    A: float
    B: float
    alpha: float
    beta: float

    def __call__(self, parameters: Any, tokens: Any) -> Any:
        """The predicted loss."""
        return self.E + self.A / parameters**self.alpha + self.B / tokens**self.beta


def fit(points: Points, budget: float | None = None) -> dict[str, Any]:
    """The fields of `scaling --json`. Confidence intervals are 95%, from a percentile bootstrap over the runs."""
    if reason := why_unidentifiable(points):
        raise UserError(reason)
    regression = _HuberRegression(points)
    theta = regression.fit()
    law = regression.to_law(theta)
    _warn_of_weak_terms(law, points)
    resampled_laws = regression.bootstrap(theta)

    result = {
        **law._asdict(),
        "intervals": _percentile_intervals([resampled._asdict() for resampled in resampled_laws]),
        "runs": len(points.loss),
        "holdout": _holdout_test(points),
        "isoflop": isoflop(points),
    }
    if budget:
        resampled_optima = [compute_optimal(resampled, points, budget) for resampled in resampled_laws]
        result["optimal"] = {
            **compute_optimal(law, points, budget),
            "intervals": _percentile_intervals(resampled_optima),
        }
    return result


def why_unidentifiable(points: Points) -> str | None:
    """Why these runs cannot determine the law's five constants, or None if they can."""
    count = len(set(zip(points.parameters, points.tokens, strict=True)))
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

    log_sizes = np.log(points.parameters)
    log_tokens = np.log(points.tokens)
    residuals = log_tokens - np.polyval(np.polyfit(log_sizes, log_tokens, 1), log_sizes)
    if np.ptp(residuals) < np.log(_MIN_RESIDUAL_SPAN):
        return "the runs are too narrow: tokens grow in step with size; vary them at each size, to separate the two"

    log_loss = np.log(points.loss)
    if _slope(log_sizes, log_loss) >= 0 and _slope(log_tokens, log_loss) >= 0:
        return "this metric falls with neither size nor tokens, so it is not a loss that the law can describe"
    return None


def levels(values: np.ndarray) -> list[float]:
    """The distinct values in ascending order. Values within 3% count as one, and the least stands for them."""
    distinct = [values.min()]
    for value in np.sort(values):
        if value > _SAME_LEVEL * distinct[-1]:
            distinct.append(value)
    return distinct


def _slope(x: np.ndarray, y: np.ndarray) -> float:
    """Of the least-squares line."""
    slope, _intercept = np.polyfit(x, y, 1)
    return float(slope)


class _HuberRegression:
    """Fits the law by minimising the Huber loss of the residuals in log L.

    log N and log D are centred, since the five estimates are far less correlated there than at N = D = 1. The parameter
    vector `theta` holds the logarithms of the law's three terms at that centre, then the two exponents' logits.
    In shapes, T is the three terms and R is the runs.
    """

    def __init__(self, points: Points) -> None:
        log_predictors = np.log([points.parameters, points.tokens])
        self.centre = log_predictors.mean(1)
        self.log_loss_R = np.log(points.loss)
        constant_term_R = np.zeros_like(self.log_loss_R)
        self.predictors_TR = np.vstack([constant_term_R, log_predictors - self.centre[:, None]])

    def fit(self) -> np.ndarray:
        """The best `theta` from a grid of initial guesses, since the objective is not convex."""
        exponent_logits = logit(np.array([0.1, 0.35, 0.9]) / MAX_EXPONENT)
        guesses = []
        for irreducible_share, size_share in itertools.product((0.1, 0.5, 0.85), (0.2, 0.8)):
            reducible_share = 1 - irreducible_share
            shares_T = [irreducible_share, reducible_share * size_share, reducible_share * (1 - size_share)]
            log_terms_T = np.log(shares_T) + self.log_loss_R.mean()
            for alpha_logit, beta_logit in itertools.product(exponent_logits, repeat=2):
                guesses.append([*log_terms_T, alpha_logit, beta_logit])
        return self._minimise(guesses, np.ones(len(self.log_loss_R)))

    def bootstrap(self, theta: np.ndarray) -> list[Law]:
        """A law for each resample of the runs, fitted from the point estimate `theta`."""
        rng = np.random.default_rng(0)
        count = len(self.log_loss_R)
        laws = []
        for _ in range(RESAMPLES):
            times_drawn_R = rng.multinomial(count, np.ones(count) / count)
            laws.append(self.to_law(self._minimise([theta], times_drawn_R)))
        return laws

    def to_law(self, theta: np.ndarray) -> Law:
        exponents = self._exponents(theta)
        log_coefficients_T = theta[:3] + np.r_[0, exponents * self.centre]
        return Law(*np.exp(log_coefficients_T).tolist(), *exponents.tolist())

    @staticmethod
    def _exponents(theta: np.ndarray) -> np.ndarray:
        return MAX_EXPONENT * expit(theta[3:])

    def _minimise(self, guesses: Sequence[Any], weights_R: np.ndarray) -> np.ndarray:
        results = [
            minimize(self._loss_and_gradient, guess, (weights_R,), "BFGS", jac=True, options={"maxiter": 300})
            for guess in guesses
        ]
        return min(results, key=lambda result: result.fun).x

    def _loss_and_gradient(self, theta: np.ndarray, weights_R: np.ndarray) -> tuple[float, np.ndarray]:
        """The weighted Huber loss, divided by its delta, and its gradient with respect to `theta`."""
        exponents = self._exponents(theta)
        log_terms_TR = theta[:3, None] - np.array([0, *exponents])[:, None] * self.predictors_TR
        log_constant_R, log_size_term_R, log_token_term_R = log_terms_TR
        log_prediction_R = np.logaddexp(np.logaddexp(log_constant_R, log_size_term_R), log_token_term_R)
        residuals_R = log_prediction_R - self.log_loss_R
        huber_slope_R = np.clip(residuals_R / HUBER_DELTA, -1, 1)
        loss = (weights_R * huber_slope_R * (residuals_R - huber_slope_R * HUBER_DELTA / 2)).sum()

        term_grads_TR = np.exp(log_terms_TR - log_prediction_R) * (huber_slope_R * weights_R)
        exponent_grads = -(term_grads_TR * self.predictors_TR).sum(1)[1:]
        logit_grads = exponent_grads * exponents * (1 - exponents / MAX_EXPONENT)
        return loss, np.concatenate([term_grads_TR.sum(1), logit_grads])


def _warn_of_weak_terms(law: Law, points: Points) -> None:
    terms = (("size", law.A, law.alpha, points.parameters), ("tokens", law.B, law.beta, points.tokens))
    for name, coefficient, exponent, values in terms:
        is_at_bound = not 0.01 < exponent < 0.99 * MAX_EXPONENT
        is_negligible = coefficient / values.min() ** exponent < HUBER_DELTA * points.loss.min()
        if is_at_bound or is_negligible:
            console.warn(f"these runs do not settle how the loss falls with {name}: do not rely on that term")


def _percentile_intervals(resamples: list[dict[str, float]]) -> dict[str, list[float]]:
    intervals = {}
    for name in resamples[0]:
        estimates = [resample[name] for resample in resamples]
        intervals[name] = np.nanpercentile(estimates, _PERCENTILES).tolist()
    return intervals


def compute_optimal(law: Law, points: Points, budget: float) -> dict[str, float]:
    """The N and D that minimise the law for a budget of FLOPs, and the loss there.

    FLOPs per token are taken as k N^g, fitted to the runs: 6 N for a large model, and not quite for a small one.
    """
    g, log_k = np.polyfit(np.log(points.parameters), np.log(points.flops / points.tokens), 1)
    log_budget = np.log(budget) - log_k  # The constraint is g log N + log D = log_budget.
    with np.errstate(all="ignore"):
        log_ratio = np.log(law.alpha * law.A / (g * law.beta * law.B))
        log_size = (log_ratio + law.beta * log_budget) / (law.alpha + g * law.beta)
        log_tokens = log_budget - g * log_size
        parameters, tokens = np.exp([log_size, log_tokens])
        return {"parameters": float(parameters), "tokens": float(tokens), "loss": float(law(parameters, tokens))}


def _holdout_test(points: Points) -> dict[str, float] | None:
    """Tests extrapolation: refits without the largest runs, and predicts them. With few runs, it holds out fewer."""
    largest = points.flops.argmax()
    for ratio in _HOLDOUT_RATIOS:
        is_fitted = points.flops * ratio <= points.flops[largest]
        fitted_points = points.take(is_fitted)
        if why_unidentifiable(fitted_points):
            continue
        regression = _HuberRegression(fitted_points)
        law = regression.to_law(regression.fit())
        relative_errors = law(points.parameters, points.tokens) / points.loss - 1
        return {
            "left_out": int((~is_fitted).sum()),
            "compute_ratio": float(points.flops[largest] / fitted_points.flops.max()),
            "loss": float(points.loss[largest]),
            "predicted": float(points.loss[largest] * (1 + relative_errors[largest])),
            "error": float(relative_errors[largest]),
            "mean_absolute_error": float(np.abs(relative_errors[~is_fitted]).mean()),
        }
    return None


def isoflop(points: Points) -> dict[str, Any]:
    """The best N at each compute budget, and the exponent a in N ~ FLOPs^a, with its bootstrap interval."""
    minima = []
    for group in isoflop_groups(points):
        if minimum := _isoflop_minimum(group):
            minima.append(minimum)
    if len(minima) < 2:
        return {"minima": minima, "exponent": None, "interval": None}

    log_flops = np.log([minimum["flops"] for minimum in minima])
    log_sizes = np.log([minimum["parameters"] for minimum in minima])
    interval = _bootstrap_slope(log_flops, log_sizes) if len(minima) > 3 else None
    return {"minima": minima, "exponent": _slope(log_flops, log_sizes), "interval": interval}


def isoflop_groups(points: Points) -> list[Points]:
    """Groups of runs with about the same FLOPs and at least three sizes. It takes the largest group first."""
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


def isoflop_parabola(group: Points) -> np.ndarray:
    """The least-squares coefficients of the loss as a quadratic in log N."""
    return np.polyfit(np.log(group.parameters), group.loss, 2)


def _isoflop_minimum(group: Points) -> dict[str, float] | None:
    """The parabola's vertex, if that is a minimum and lies among the sizes tried."""
    parabola = isoflop_parabola(group)
    quadratic, linear, _constant = parabola
    if not quadratic > 0:
        return None
    log_sizes = np.log(group.parameters)
    best_log_size = -linear / (2 * quadratic)
    if not log_sizes.min() < best_log_size < log_sizes.max():
        return None
    log_tokens_line = np.polyfit(log_sizes, np.log(group.tokens), 1)
    return {
        "flops": float(np.exp(np.log(group.flops).mean())),
        "parameters": float(np.exp(best_log_size)),
        "tokens": float(np.exp(np.polyval(log_tokens_line, best_log_size))),
        "loss": float(np.polyval(parabola, best_log_size)),
    }


def _bootstrap_slope(x: np.ndarray, y: np.ndarray) -> list[float]:
    """A confidence interval for the slope. A resample that repeats a single point has no slope, and is skipped."""
    resamples = np.random.default_rng(0).integers(len(x), size=(RESAMPLES, len(x)))
    slopes = [_slope(x[rows], y[rows]) for rows in resamples if np.ptp(rows) > 0]
    return np.percentile(slopes, _PERCENTILES).tolist()
