"""How often do the 95% intervals of `scaling` hold the truth?

    python experiments/benchmarks/coverage.py [LADDERS]

Each simulated study has a baseline and a better group, of 6 to 30 runs each, with noise of 0.2% to 1%. For a truth that
is off the fitted law, the true exponents are those of a fit to the same runs without noise.
"""

import collections
import sys
from collections.abc import Callable, Iterator

import numpy as np

from bertgpt.study.grids import Grid
from bertgpt.study.scaling import isoflops, multipliers
from bertgpt.study.scaling.forecasts import Forecaster
from bertgpt.study.scaling.law import Fit
from bertgpt.study.scaling.points import Ladder, Points, slope

Loss = Callable[[np.ndarray, np.ndarray], np.ndarray]

SHAPES = [(3, 2), (3, 3), (4, 3), (5, 4), (6, 5)]  # Sizes, and lengths of each.
NOISES = (0.002, 0.005, 0.01)
ALL_SIZES = np.geomspace(1e5, 1e12, 5000)


def chinchilla(n: np.ndarray, d: np.ndarray) -> np.ndarray:
    return 1.82 + 482 / n**0.348 + 2085 / d**0.366


def coupled(n: np.ndarray, d: np.ndarray) -> np.ndarray:
    """Kaplan's form, in which size and tokens do not add."""
    return 1.5 + ((3.5e8 / n) ** 0.9 + 5e9 / d) ** 0.25


def bending(n: np.ndarray, d: np.ndarray) -> np.ndarray:
    """Small models and short runs are worse than the law says."""
    return chinchilla(n, d) + 0.1 * (1e7 / n) + 0.1 * (1e8 / d)


# Each kind's true loss, whether runs of a size are cool-downs that share most of their noise, and whether size varies.
KINDS = {
    "on the law": (chinchilla, False, True),
    "cool-downs": (chinchilla, True, True),
    "coupled": (coupled, False, True),
    "bending": (bending, False, True),
    "one size": (bending, False, False),
}


def noisy(points: Points, noise: float, has_cool_downs: bool, rng: np.random.Generator) -> Points:
    errors = rng.normal(0, noise, len(points.loss))
    if has_cool_downs:
        sizes, size_of_run = np.unique(points.parameters, return_inverse=True)
        errors = 0.6 * errors + 0.8 * rng.normal(0, noise, len(sizes))[size_of_run]
    return points._replace(loss=points.loss * np.exp(errors))


def exact(loss: Loss, sizes: np.ndarray, tokens: np.ndarray) -> Points:
    return Points(sizes, tokens, 6 * sizes * tokens, loss(sizes, tokens))


def true_multiplier(better: Loss, baseline: Loss, sizes: np.ndarray, budget: float) -> float:
    factors = np.geomspace(0.5, 20, 200)
    least = [baseline(sizes, factor * budget / 6 / sizes).min() for factor in factors]
    return float(np.interp(-better(sizes, budget / 6 / sizes).min(), np.negative(least), factors))


def study(kind: str, shape: tuple[int, int], rng: np.random.Generator) -> Iterator[tuple[str, float, list]]:
    """Yields each quantity's name, its true value and its interval."""
    loss, has_cool_downs, size_varies = KINDS[kind]
    size_count, length_count = shape
    sizes = np.geomspace(2e7, 2e7 * 2.5 ** (size_count - 1), size_count).repeat(length_count)
    tokens = sizes * np.tile(np.geomspace(8, 64, length_count), size_count)
    if not size_varies:
        sizes = np.full(len(sizes), 1e8)
        tokens = np.geomspace(5e8, 2e10, len(sizes))
    size_gain, token_gain = rng.uniform(1, 1.5, 2)

    def better(n: np.ndarray, d: np.ndarray) -> np.ndarray:
        return loss(size_gain * n if size_varies else n, token_gain * d)

    noise = rng.choice(NOISES)
    baseline, group = (
        Fit(Ladder(noisy(exact(truth, sizes, tokens), noise, has_cool_downs, rng), name, has_cool_downs=has_cool_downs))
        for truth, name in ((loss, f"baseline {rng.random()}"), (better, f"better {rng.random()}"))
    )

    (true_exponents,) = Fit(Ladder(exact(loss, sizes, tokens))).law.exponents_SK
    intervals = baseline.constants()["intervals"]
    for name, exponent in zip(("alpha", "beta") if size_varies else ("gamma",), true_exponents, strict=True):
        yield "exponents", exponent, intervals[name]

    for row in multipliers.compare(group, baseline).rows("flops"):
        yield (
            "multipliers",
            true_multiplier(better, loss, ALL_SIZES if size_varies else sizes[:1], row["flops"]),
            row["interval"],
        )

    growth = np.sqrt(10) if size_varies else 1
    larger = exact(loss, growth * sizes[-1:], 10 / growth * tokens[-1:])
    forecast = Forecaster(baseline).predict(larger.parameters[0], larger.tokens[0])
    yield "forecasts", noisy(larger, noise, has_cool_downs, rng).loss[0], forecast["interval"]

    if size_varies and not has_cool_downs:
        yield from isoflop_study(loss, shape, noise, rng)


def isoflop_study(loss: Loss, shape: tuple[int, int], noise: float, rng: np.random.Generator) -> Iterator:
    size_count, budget_count = shape
    budgets = np.geomspace(1e17, 1e19, budget_count)
    best_sizes = np.array([ALL_SIZES[loss(ALL_SIZES, budget / 6 / ALL_SIZES).argmin()] for budget in budgets])
    guesses = best_sizes * rng.uniform(0.7, 1.4, budget_count)
    sizes = np.outer(guesses, np.geomspace(1 / 5, 5, size_count)).ravel()
    points = noisy(exact(loss, sizes, budgets.repeat(size_count) / 6 / sizes), noise, False, rng)
    if interval := isoflops.analyse(points)["interval"]:
        yield "IsoFLOP exponents", slope(np.log(budgets), np.log(best_sizes)), interval


def main(ladders: int) -> None:
    rng = np.random.default_rng(2)
    hits: dict[str, dict[str, list[bool]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for number in range(ladders):
        kind = list(KINDS)[number % len(KINDS)]
        shape = SHAPES[number // len(KINDS) % len(SHAPES)]
        for quantity, truth, (low, high) in study(kind, shape, rng):
            for row in ("all", kind, f"{shape[0] * shape[1]} runs"):
                hits[row][quantity].append((low or np.inf) <= truth <= (high or np.inf))
    order = ["all", *KINDS, *(f"{sizes * lengths} runs" for sizes, lengths in SHAPES)]
    rows = [{"ladders": row, **{name: f"{np.mean(held):.1%}" for name, held in hits[row].items()}} for row in order]
    print(Grid(rows).markdown())


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 400)
