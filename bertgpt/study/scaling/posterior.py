"""Draws the laws that a ladder's runs allow. Every interval of a law, a multiplier or a forecast comes from these.

A bootstrap would not do: with few runs the fit passes through nearly all of them, and the resamples show no noise.

Each run is off the law by a noise of its own, and by one that all runs of its size share, as cool-downs share their
trunk's luck. Given the exponents and those two standard deviations, the model is linear and Gaussian. So the floor and
the terms are integrated out, and Metropolis chains explore the rest.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import special, stats

from bertgpt.study.scaling.regression import MAX_EXPONENT, PowerLaws

# Log-normal priors, each as its median and the standard deviation of its logarithm. Noise is relative to y.
_EXPONENT_PRIOR = (0.35, 0.9)
_NOISE_PRIOR = (0.004, 1.5)
_KNOWN_NOISE_SPREAD = 0.5
_SHARED_NOISE_SPREAD = 0.8
_SHARED_NOISE_RATIO = 0.2  # The prior's median, as a share of a run's own noise, where nothing more is known.
_LEAST_NOISE = 1e-4

_CHAINS = 250
_BURN_IN = 100
_THINNING = 10
_DRAWS_PER_CHAIN = 6
_LEAST_TERM = 1e-6  # As a share of the mean y.


class Data(NamedTuple):
    log_x_RK: np.ndarray
    y_R: np.ndarray
    scale_R: np.ndarray
    """What the noise is proportional to. It must not be y itself, which a shared noise could then explain whole."""
    sizes_R: np.ndarray
    """Runs with the same value here share a noise."""
    outlier_factors_R: np.ndarray | float = 1.0
    """Each run's own noise is this many times the usual."""
    shared_noise: float | None = None
    own_noise: float | None = None
    """About how large these two are, if something besides the residuals says so."""


class Draws(NamedTuple):
    laws: PowerLaws
    noise_S: np.ndarray
    """The relative standard deviation of a new run around the law."""


def interval(draws: np.ndarray, estimate: float | None = None) -> list[float]:
    """The central 95%. A robust `estimate` can lie outside that, and the interval is then stretched to it."""
    low, high = np.percentile(draws, [2.5, 97.5], method="nearest").tolist()
    return [low, high] if estimate is None else [min(low, estimate), max(high, estimate)]


def draw(data: Data, rng: np.random.Generator) -> Draws:
    model = _Model(data)
    medians = [_EXPONENT_PRIOR[0]] * data.log_x_RK.shape[1] + [_NOISE_PRIOR[0]] * 2
    states_SP = np.log(medians) + rng.normal(0, 0.7, (_CHAINS, len(medians)))
    density_S = model.log_density(states_SP)
    kept = []
    for step in range(_BURN_IN + _THINNING * _DRAWS_PER_CHAIN):
        if step in (_BURN_IN // 4, _BURN_IN // 2):  # The worse half restarts from the better, so that none strays.
            better_half = np.argsort(density_S)[_CHAINS // 2 :].repeat(2)
            states_SP = states_SP[better_half]
            density_S = density_S[better_half]
        # Differential evolution (ter Braak 2006): the gap between two other chains has the posterior's shape.
        gaps_SP = rng.permutation(states_SP) - rng.permutation(states_SP)
        proposed_SP = states_SP + rng.uniform(0.1, 1, (_CHAINS, 1)) * gaps_SP
        proposed_density_S = model.log_density(proposed_SP)
        accepted_S = np.log(rng.random(_CHAINS)) + density_S < proposed_density_S
        states_SP = np.where(accepted_S[:, None], proposed_SP, states_SP)
        density_S = np.where(accepted_S, proposed_density_S, density_S)
        if step >= _BURN_IN and (step + 1) % _THINNING == 0:
            kept.append(states_SP)
    return model.complete(np.concatenate(kept), rng)


class _Linear(NamedTuple):
    """The Gaussian posterior of the T terms, of which the floor is the first, and the evidence for the state."""

    mean_ST: np.ndarray
    covariance_STT: np.ndarray
    log_evidence_S: np.ndarray


class _Model:
    """A state holds the logarithms of the exponents, of a run's own noise and of the shared noise."""

    def __init__(self, data: Data) -> None:
        self._data = data
        self._centre_K = data.log_x_RK.mean(axis=0)
        self._unit = np.abs(data.y_R).mean()
        is_member_GR = np.unique(data.sizes_R)[:, None] == data.sizes_R
        self._shared_GR = is_member_GR / data.outlier_factors_R

    def log_density(self, states_SP: np.ndarray) -> np.ndarray:
        exponents_SK, own_S, shared_S = _split(states_SP)
        linear = self._linear(np.minimum(exponents_SK, MAX_EXPONENT), own_S, shared_S)
        deviations_ST = np.sqrt(np.diagonal(linear.covariance_STT, axis1=1, axis2=2))
        terms_are_positive_S = special.log_ndtr(linear.mean_ST / deviations_ST).sum(axis=1)

        usual_shared_S = np.maximum(_SHARED_NOISE_RATIO * own_S, self._data.shared_noise or 0)
        own_prior = _NOISE_PRIOR
        if self._data.own_noise:
            own_prior = max(self._data.own_noise, _LEAST_NOISE), _KNOWN_NOISE_SPREAD
        log_prior_S = (
            _log_normal(exponents_SK, *_EXPONENT_PRIOR).sum(axis=1)
            + _log_normal(own_S, *own_prior)
            + _log_normal(shared_S, usual_shared_S, _SHARED_NOISE_SPREAD)
        )
        is_allowed_S = exponents_SK.max(axis=1) < MAX_EXPONENT
        return np.where(is_allowed_S, log_prior_S + linear.log_evidence_S + terms_are_positive_S, -np.inf)

    def _linear(self, exponents_SK: np.ndarray, own_S: np.ndarray, shared_S: np.ndarray) -> _Linear:
        """Generalised least squares. Woodbury's identity inverts the noise's covariance one size at a time."""
        data = self._data
        draws, variables = exponents_SK.shape
        columns_SRC = np.ones((draws, len(data.y_R), variables + 2))  # The floor, each term, and y.
        columns_SRC[..., 1:-1] = np.exp(-exponents_SK[:, None] * (data.log_x_RK - self._centre_K))
        columns_SRC[..., -1] = data.y_R / self._unit
        columns_SRC *= (self._unit / data.scale_R / data.outlier_factors_R)[:, None]

        own_variance_S1 = (own_S**2 + _LEAST_NOISE**2)[:, None]
        ratio_S1 = shared_S[:, None] ** 2 / own_variance_S1
        inflation_SG = 1 + ratio_S1 * (self._shared_GR**2).sum(axis=1)
        sums_SGC = self._shared_GR @ columns_SRC * np.sqrt(ratio_S1 / inflation_SG)[..., None]
        products_SCC = (columns_SRC.mT @ columns_SRC - sums_SGC.mT @ sums_SGC) / own_variance_S1[..., None]
        log_determinant_S = len(data.y_R) * np.log(own_variance_S1[:, 0]) + np.log(inflation_SG).sum(axis=1)

        # In units of the mean y, each term's prior is a standard normal.
        precision_STT = products_SCC[:, :-1, :-1] + np.eye(variables + 1)
        covariance_STT = np.linalg.inv(precision_STT)
        projections_ST = products_SCC[:, :-1, -1]
        mean_ST = np.linalg.solve(precision_STT, projections_ST[..., None])[..., 0]
        misfit_S = products_SCC[:, -1, -1] - (mean_ST * projections_ST).sum(axis=1)
        log_evidence_S = -0.5 * (misfit_S + log_determinant_S + np.linalg.slogdet(precision_STT).logabsdet)
        return _Linear(mean_ST, covariance_STT, log_evidence_S)

    def complete(self, states_SP: np.ndarray, rng: np.random.Generator) -> Draws:
        """Draws the terms in turn, each from its Gaussian given those before it, cut off at 0."""
        exponents_SK, own_S, shared_S = _split(states_SP)
        terms_ST, covariance_STT, _evidence = self._linear(exponents_SK, own_S, shared_S)
        factor_STT = np.linalg.cholesky(covariance_STT)
        for index in range(terms_ST.shape[1]):
            least_S = (_LEAST_TERM - terms_ST[:, index]) / factor_STT[:, index, index]
            normal_S = stats.truncnorm.rvs(least_S, np.inf, random_state=rng)
            terms_ST = terms_ST + factor_STT[:, :, index] * normal_S[:, None]
        terms_ST = self._unit * terms_ST
        return Draws(
            PowerLaws(terms_ST[:, 0], terms_ST[:, 1:], exponents_SK, self._centre_K), np.hypot(own_S, shared_S)
        )


def _split(states_SP: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    values_SP = np.exp(states_SP)
    return values_SP[:, :-2], values_SP[:, -2], values_SP[:, -1]


def _log_normal(values: np.ndarray, median: Any, spread: float) -> np.ndarray:
    """The log density of `log(values)`, up to a constant."""
    return -0.5 * (np.log(values / median) / spread) ** 2
