"""Fits y = floor + a sum of falling power laws, by minimising the Huber loss of the residuals in log y."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize, nnls
from scipy.special import expit, logit

HUBER_DELTA = 1e-3
MAX_EXPONENT = 3.0
_STARTING_EXPONENTS = np.geomspace(0.05, 2, 12)
_STARTS = 5
RESAMPLES = 400
_LEAST_SHARE = 0.01  # Of the mean y, that a term starts with.


class PowerLaws(NamedTuple):
    """One or more laws. A term is given at the centre of the data, where its estimate least depends on its exponent."""

    floor_S: np.ndarray
    terms_SK: np.ndarray
    exponents_SK: np.ndarray
    centre_K: np.ndarray  # The mean of log x.

    def __call__(self, log_x_RK: np.ndarray) -> np.ndarray:
        """`[S, R]`. Each law may have its own x, as `[S, R, K]`."""
        factors_SRK = np.exp(-self.exponents_SK[:, None] * (log_x_RK - self.centre_K))
        return self.floor_S[:, None] + (self.terms_SK[:, None] * factors_SRK).sum(axis=2)

    @property
    def log_coefficients_SK(self) -> np.ndarray:
        """The logarithms of the terms at x = 1."""
        return np.log(self.terms_SK) + self.exponents_SK * self.centre_K


def fit(log_x_RK: np.ndarray, y_R: np.ndarray) -> PowerLaws:
    """The objective is not convex, so it is minimised from several starts."""
    centre_K = log_x_RK.mean(axis=0)
    objective = _Huber.of(log_x_RK - centre_K, y_R)
    grid = itertools.product(_STARTING_EXPONENTS, repeat=len(centre_K))
    guesses = [objective.guess(np.array(exponents)) for exponents in grid]
    guesses.sort(key=lambda theta: objective(theta)[0])
    return _as_laws([objective.minimise(guesses[:_STARTS])], centre_K)


def bootstrap(law: PowerLaws, log_x_RK: np.ndarray, y_R: np.ndarray) -> PowerLaws:
    """A law for each resample of the runs, fitted from `law`."""
    theta = np.r_[np.log(law.floor_S), np.log(law.terms_SK[0]), logit(law.exponents_SK[0] / MAX_EXPONENT)]
    resamples = np.random.default_rng(0).integers(len(y_R), size=(RESAMPLES, len(y_R)))
    fitted = [_Huber.of(log_x_RK[rows] - law.centre_K, y_R[rows]).minimise([theta]) for rows in resamples]
    return _as_laws(fitted, law.centre_K)


def _as_laws(fitted: Sequence[tuple[np.ndarray, np.ndarray]], centre_K: np.ndarray) -> PowerLaws:
    terms_ST = np.exp([log_terms_T for log_terms_T, _ in fitted])
    exponents_SK = np.array([exponents_K for _, exponents_K in fitted])
    return PowerLaws(terms_ST[:, 0], terms_ST[:, 1:], exponents_SK, centre_K)


class _Huber(NamedTuple):
    """A function of `theta`: the logarithms of the T terms (the floor first), then the exponents' logits."""

    predictors_TR: np.ndarray
    log_y_R: np.ndarray

    @classmethod
    def of(cls, centred_log_x_RK: np.ndarray, y_R: np.ndarray) -> "_Huber":
        return cls(np.vstack([np.zeros(len(y_R)), centred_log_x_RK.T]), np.log(y_R))

    def minimise(self, guesses: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        results = [minimize(self, theta, method="BFGS", jac=True, options={"maxiter": 300}) for theta in guesses]
        return self.split(min(results, key=lambda result: result.fun).x)

    def split(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        terms = len(self.predictors_TR)
        return theta[:terms], MAX_EXPONENT * expit(theta[terms:])

    def guess(self, exponents_K: np.ndarray) -> np.ndarray:
        """For given exponents the law is linear in its terms, so least squares finds them."""
        factors_TR = np.exp(-np.r_[0, exponents_K][:, None] * self.predictors_TR - self.log_y_R)
        terms_T, _residual = nnls(factors_TR.T, np.ones(len(self.log_y_R)))
        terms_T = np.maximum(terms_T, _LEAST_SHARE * np.exp(self.log_y_R.mean()))
        return np.r_[np.log(terms_T), logit(exponents_K / MAX_EXPONENT)]

    def __call__(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        """The Huber loss, divided by its delta, and its gradient."""
        log_terms_T, exponents_K = self.split(theta)
        log_terms_TR = log_terms_T[:, None] - np.array([0, *exponents_K])[:, None] * self.predictors_TR
        log_prediction_R = np.logaddexp.reduce(log_terms_TR)
        residuals_R = log_prediction_R - self.log_y_R
        huber_slope_R = np.clip(residuals_R / HUBER_DELTA, -1, 1)
        loss = (huber_slope_R * (residuals_R - huber_slope_R * HUBER_DELTA / 2)).sum()

        term_grads_TR = np.exp(log_terms_TR - log_prediction_R) * huber_slope_R
        exponent_grads_K = -(term_grads_TR * self.predictors_TR).sum(axis=1)[1:]
        logit_grads_K = exponent_grads_K * exponents_K * (1 - exponents_K / MAX_EXPONENT)
        return loss, np.concatenate([term_grads_TR.sum(axis=1), logit_grads_K])
