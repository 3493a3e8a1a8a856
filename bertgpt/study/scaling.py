"""Fits L = E + A / N^alpha + B / D^beta, and the minima of IsoFLOP curves (Hoffmann et al. 2022)."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

from bertgpt.utils import console
from bertgpt.utils.errors import require

DELTA = 1e-3  # Of the Huber loss on log loss.
RESAMPLES = 400
STEEPEST = 3.0  # Exponents lie between 0 and this.
FEWEST, NARROWEST = 6, 2.0  # Different runs; and the least ratio of the largest size to the smallest, and of lengths.
BEYOND = 4  # How many times the compute of any fitted run the largest has, in the test of the fit.
_SAME_BUDGET = 1.25


class Points(NamedTuple):
    """One entry in each for each run."""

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
        return self.E + self.A / parameters**self.alpha + self.B / tokens**self.beta


def distinct(values: np.ndarray) -> list[float]:
    """The least of each run of values within 3%. Token counts vary that much with the seed."""
    found = [values.min()]
    for value in np.sort(values):
        found += [value] * int(value > 1.03 * found[-1])
    return found


def obstacle(points: Points) -> str | None:
    """Why these runs cannot settle five constants."""
    count = len(set(zip(points.parameters, points.tokens, strict=True)))
    if count < FEWEST:
        return f"{count} different runs are too few for five constants: a fit needs at least {FEWEST}"
    for name, values in (("model sizes", points.parameters), ("token counts", points.tokens)):
        kinds, span = len(distinct(values)), values.max() / values.min()
        if kinds < 3 or span < NARROWEST:
            return f"the runs are too narrow: {kinds} {name} span {span:.2g}x, and a fit needs 3 over {NARROWEST:g}x"
    sizes, lengths = np.log(points.parameters), np.log(points.tokens)
    if np.ptp(lengths - np.polyval(np.polyfit(sizes, lengths, 1), sizes)) < np.log(1.3):
        return "the runs are too narrow: tokens grow in step with size; vary them at each size, to part the two"
    if (np.polyfit(sizes, np.log(points.loss), 1)[0] >= 0) and np.polyfit(lengths, np.log(points.loss), 1)[0] >= 0:
        return "this metric falls with neither size nor tokens, so it is not a loss that the law can describe"
    return None


class _Problem:
    """In logarithms, and about the middle of the data, where the five are far less entangled than at N = D = 1."""

    def __init__(self, points: Points) -> None:
        logs = np.log([points.parameters, points.tokens])
        self.middle, self.target = logs.mean(1), np.log(points.loss)
        self.offsets = np.vstack([0 * self.target, logs - self.middle[:, None]])

    def cost(self, theta: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """`theta` is the logarithms of the three terms at the middle, then the exponents before they are bounded."""
        powers = STEEPEST * expit(theta[3:])
        terms = theta[:3, None] - np.array([0, *powers])[:, None] * self.offsets
        total = np.logaddexp(np.logaddexp(terms[0], terms[1]), terms[2])
        error = total - self.target
        slope = np.clip(error / DELTA, -1, 1)
        pulls = np.exp(terms - total) * (slope * weights)
        by_power = -(pulls * self.offsets).sum(1)[1:] * powers * (1 - powers / STEEPEST)
        return (weights * slope * (error - slope * DELTA / 2)).sum(), np.concatenate([pulls.sum(1), by_power])

    def solve(self, starts: Any, weights: np.ndarray) -> np.ndarray:
        found = [minimize(self.cost, start, (weights,), "BFGS", jac=True, options={"maxiter": 300}) for start in starts]
        return min(found, key=lambda result: result.fun).x

    def best(self) -> np.ndarray:
        shares = [
            (floor, (1 - floor) * part, (1 - floor) * (1 - part)) for floor in (0.1, 0.5, 0.85) for part in (0.2, 0.8)
        ]
        powers = logit(np.array([0.1, 0.35, 0.9]) / STEEPEST)
        starts = [
            [*np.log(share) + self.target.mean(), *rest] for share, *rest in itertools.product(shares, powers, powers)
        ]
        return self.solve(starts, np.ones(len(self.target)))

    def law(self, theta: np.ndarray) -> Law:
        powers = STEEPEST * expit(theta[3:])
        return Law(*np.exp(theta[:3] + np.r_[0, powers * self.middle]).tolist(), *powers.tolist())


def fit(points: Points, budget: float | None = None) -> dict[str, Any]:
    """The fields of `scaling --json`. Intervals are 95%, from a bootstrap over runs."""
    require(not obstacle(points), str(obstacle(points)))
    problem, count, draw = _Problem(points), len(points.loss), np.random.default_rng(0)
    theta = problem.best()
    law = problem.law(theta)
    for name, power, scale, values in (
        ("size", law.alpha, law.A, points.parameters),
        ("tokens", law.beta, law.B, points.tokens),
    ):
        if not 0.01 < power < 0.99 * STEEPEST or scale / values.min() ** power < DELTA * points.loss.min():
            console.warn(f"these runs do not settle how the loss falls with {name}: do not rely on that term")
    others = [
        problem.law(problem.solve([theta], draw.multinomial(count, np.ones(count) / count))) for _ in range(RESAMPLES)
    ]
    found = {**law._asdict(), "intervals": _intervals([other._asdict() for other in others]), "runs": count}
    found |= {"holdout": _holdout(points), "isoflop": isoflop(points)}
    if budget:
        found["optimal"] = optimum(law, points, budget) | {
            "intervals": _intervals([optimum(o, points, budget) for o in others])
        }
    return found


def _intervals(samples: list[dict[str, float]]) -> dict[str, list[float]]:
    return {name: np.nanpercentile([sample[name] for sample in samples], [2.5, 97.5]).tolist() for name in samples[0]}


def optimum(law: Law, points: Points, budget: float) -> dict[str, float]:
    """FLOPs per token are taken as k N^g, fitted to the runs: 6 N for a large model, and not quite for a small one."""
    g, log_k = np.polyfit(np.log(points.parameters), np.log(points.flops / points.tokens), 1)
    room = np.log(budget) - log_k
    with np.errstate(all="ignore"):
        size = (np.log(law.alpha * law.A / (g * law.beta * law.B)) + law.beta * room) / (law.alpha + g * law.beta)
        parameters, tokens = np.exp([size, room - g * size])
        return {"parameters": float(parameters), "tokens": float(tokens), "loss": float(law(parameters, tokens))}


def _holdout(points: Points) -> dict[str, float] | None:
    """Fits again without the largest runs, and predicts the very largest. With few runs, it leaves out less."""
    largest = points.flops.argmax()
    for ratio in (BEYOND, 2, 1.001):
        kept = points.flops * ratio <= points.flops[largest]
        if not obstacle(points.take(kept)):
            problem = _Problem(points.take(kept))
            errors = problem.law(problem.best())(points.parameters, points.tokens) / points.loss - 1
            return {
                "left_out": int((~kept).sum()),
                "compute_ratio": float(points.flops[largest] / points.flops[kept].max()),
                "loss": float(points.loss[largest]),
                "predicted": float(points.loss[largest] * (1 + errors[largest])),
                "error": float(errors[largest]),
                "mean_absolute_error": float(np.abs(errors[~kept]).mean()),
            }
    return None


def budgets(points: Points) -> list[Points]:
    """Groups of runs with about the same FLOPs and at least three sizes, the fullest taken first."""
    left, found = np.ones(len(points.loss), bool), []
    near = (points.flops >= points.flops[:, None]) & (points.flops <= _SAME_BUDGET * points.flops[:, None])
    while left.any() and (group := near[(near & left).sum(1).argmax()] & left).sum() >= 3:
        found += [points.take(group)] * (len(set(points.parameters[group])) >= 3)
        left &= ~group
    return sorted(found, key=lambda group: group.flops[0])


def parabola(group: Points) -> np.ndarray:
    """Of loss in log N."""
    return np.polyfit(np.log(group.parameters), group.loss, 2)


def isoflop(points: Points) -> dict[str, Any]:
    """The best size at each budget, where its parabola turns among the sizes tried; and how that size grows."""
    minima = []
    for group in budgets(points):
        curve, sizes = parabola(group), np.log(group.parameters)
        if curve[0] > 0 and sizes.min() < (best := -curve[1] / (2 * curve[0])) < sizes.max():
            tokens = np.exp(np.polyval(np.polyfit(sizes, np.log(group.tokens), 1), best))
            values = np.exp(np.log(group.flops).mean()), np.exp(best), tokens, np.polyval(curve, best)
            minima.append(dict(zip(("flops", "parameters", "tokens", "loss"), map(float, values), strict=True)))
    if len(minima) < 2:
        return {"minima": minima, "exponent": None, "interval": None}
    x, y = np.log([[minimum[name] for minimum in minima] for name in ("flops", "parameters")])
    draws = [rows for rows in np.random.default_rng(0).integers(len(x), size=(RESAMPLES, len(x))) if np.ptp(rows)]
    slopes = [np.polyfit(x[rows], y[rows], 1)[0] for rows in draws]
    interval = np.percentile(slopes, [2.5, 97.5]).tolist() if len(minima) > 3 else None
    return {"minima": minima, "exponent": float(np.polyfit(x, y, 1)[0]), "interval": interval}
