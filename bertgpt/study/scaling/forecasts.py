"""The loss of a run not yet made, and a downstream score from that loss.

A prediction interval has three parts: the laws that the runs allow, one run's noise, and a drift from the law that
grows with the distance from the runs. Holding out the largest runs measures that drift.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from bertgpt.study.scaling import posterior
from bertgpt.study.scaling.law import Fit
from bertgpt.study.scaling.points import MIN_CURVE_RUNS, MIN_RESIDUAL_SPAN, Ladder, Points, levels, slope
from bertgpt.utils.errors import require
from bertgpt.utils.metric import Metric

LEAST_DRIFT = 0.005  # The standard deviation of the log loss, for each tenfold of distance.
_HOLDOUT_RATIOS = (4, 2, 1.001)  # The largest run's FLOPs over those of any run that is fitted, in order of preference.


class Holdout(NamedTuple):
    """A fit without the largest runs, and those runs."""

    fit: Fit
    points: Points


class Forecaster:
    def __init__(self, fit: Fit) -> None:
        self.fit = fit

    @functools.cached_property
    def holdout(self) -> Holdout | None:
        """With few runs, it holds out fewer."""
        points = self.fit.points
        for ratio in _HOLDOUT_RATIOS:
            left_out = points.flops * ratio > points.flops.max()
            if smaller_fit := self.fit.without(left_out):
                return Holdout(smaller_fit, points.take(left_out))
        return None

    @functools.cached_property
    def drift(self) -> float:
        """The least drift, and what the held-out runs were off by, beyond their own noise."""
        if not self.holdout:
            return LEAST_DRIFT
        fit, points = self.holdout
        errors_R = np.log(fit.predict(points) / points.loss)
        expected_R = _loss_draws(fit, points, drift=0).var(axis=0) / points.loss**2
        excess = (errors_R**2 - expected_R).sum() / (_distances(fit, points) ** 2).sum()
        return float(np.sqrt(LEAST_DRIFT**2 + max(0, excess)))

    def holdout_test(self) -> dict[str, Any] | None:
        """How the fit without the largest runs predicts them. Its intervals have only the least drift."""
        if not self.holdout:
            return None
        fit, points = self.holdout
        largest = points.flops.argmax()
        predicted_R = fit.predict(points)
        errors_R = predicted_R / points.loss - 1
        draws_SR = _loss_draws(fit, points, LEAST_DRIFT)
        intervals = [posterior.interval(draws_S, loss) for draws_S, loss in zip(draws_SR.T, predicted_R, strict=True)]
        return {
            "left_out": len(points.loss),
            "compute_ratio": float(points.flops[largest] / fit.points.flops.max()),
            "loss": float(points.loss[largest]),
            "predicted": float(predicted_R[largest]),
            "interval": intervals[largest],
            "error": float(errors_R[largest]),
            "mean_absolute_error": float(np.abs(errors_R).mean()),
            "within_interval": sum(
                bool(low <= loss <= high) for (low, high), loss in zip(intervals, points.loss, strict=True)
            ),
        }

    def can_predict(self, parameters: float, tokens: float) -> bool:
        return not self.fit.is_curve or _is_on_line(self.fit.points, parameters, tokens)

    def predict(self, parameters: float, tokens: float, score: Metric | None = None) -> dict[str, Any]:
        """`score` declares the ladder's downstream scores, to forecast one too."""
        fit = self.fit
        require(self.can_predict(parameters, tokens), off_the_line(parameters, tokens))
        run = fit.unmade(parameters, tokens)
        loss = float(fit.predict(run)[0])
        losses_S = _loss_draws(fit, run, self.drift)[:, 0]
        prediction = {
            "parameters": parameters,
            "tokens": tokens,
            "flops": float(run.flops[0]),
            "loss": loss,
            "interval": posterior.interval(losses_S, loss),
            "compute_ratio": float(run.flops[0] / fit.points.flops.max()),
        }
        if score:
            scores_S = ScoreLaw(fit.ladder, score, fit.rng("score")).new_scores(losses_S)
            prediction |= {"score": float(np.median(scores_S)), "score_interval": posterior.interval(scores_S)}
        return prediction


def off_the_line(parameters: float, tokens: float) -> str:
    return (
        f"the runs lie on one line of size and tokens, so they say nothing of {parameters:.3g} parameters with "
        f"{tokens:.3g} tokens, which is off it: vary both"
    )


def _loss_draws(fit: Fit, points: Points, drift: float) -> np.ndarray:
    """`[S, R]`."""
    laws, noise_S = fit.draws
    deviations_SR = np.hypot(noise_S[:, None], drift * _distances(fit, points))
    normal_S1 = fit.rng("forecast").normal(size=(len(noise_S), 1))
    return laws(fit.variables(points)) * np.exp(deviations_SR * normal_S1)


def _distances(fit: Fit, points: Points) -> np.ndarray:
    """From each of the points to the nearest fitted run, in tenfolds of size and of tokens together."""
    gaps_RRK = fit.variables(points)[:, None] - fit.variables(fit.points)
    return np.abs(gaps_RRK).sum(axis=2).min(axis=1) / np.log(10)


def _is_on_line(points: Points, parameters: float, tokens: float) -> bool:
    log_sizes = np.log(points.parameters)
    if len(levels(points.parameters)) == 1:
        return len(levels(np.r_[points.parameters, parameters])) == 1
    log_tokens = np.log(points.tokens)
    on_line = log_tokens.mean() + slope(log_sizes, log_tokens) * (np.log(parameters) - log_sizes.mean())
    return bool(abs(np.log(tokens) - on_line) < np.log(MIN_RESIDUAL_SPAN))


class ScoreLaw:
    """A score rises from a floor as exp(-gamma L) (Gadre et al. 2024)."""

    def __init__(self, ladder: Ladder, metric: Metric, rng: np.random.Generator) -> None:
        self.losses_R = ladder.points.loss
        self.scores_R = np.array([ladder.extras["score"][rows].mean() for rows in ladder.cells])
        self._metric = metric
        self._rng = rng
        require(len(self.losses_R) >= MIN_CURVE_RUNS, f"a law for {metric.name} needs {MIN_CURVE_RUNS} different runs")

        # The law is fitted to a gain that is above 0 and grows as the loss falls.
        self._sign = -1 if metric.lower_is_better else 1
        signed_R = self._sign * self.scores_R
        require(
            slope(self.losses_R, signed_R) < 0,
            f"{metric.name} does not improve as these runs' loss falls, so the loss cannot forecast it",
        )
        self._origin = signed_R.min() - np.ptp(signed_R)
        gains_R = signed_R - self._origin
        noise_scale_R = np.full(len(gains_R), 10 * np.ptp(gains_R))  # Scores are far noisier than losses.
        data = posterior.Data(self._variables(self.losses_R), gains_R, noise_scale_R, ladder.points.parameters)
        self._draws = posterior.draw(data, rng)
        self._noise_S = self._draws.noise_S * noise_scale_R[0]

    def _variables(self, losses: np.ndarray) -> np.ndarray:
        """Scaled by the runs' range of loss, for the exponent's prior to suit any range."""
        return 2 * losses[:, None] / np.ptp(self.losses_R)

    def scores(self, losses_R: np.ndarray) -> np.ndarray:
        """`[S, R]`: each drawn law at each loss."""
        return self._to_scores(self._draws.laws(self._variables(losses_R)))

    def new_scores(self, losses_S: np.ndarray) -> np.ndarray:
        """A new run's score, at one loss for each drawn law."""
        gains_S = np.diagonal(self._draws.laws(self._variables(losses_S)))
        return self._to_scores(gains_S + self._noise_S * self._rng.normal(size=len(gains_S)))

    def _to_scores(self, gains: np.ndarray) -> np.ndarray:
        return np.clip(self._sign * (gains + self._origin), self._metric.low, self._metric.high)
