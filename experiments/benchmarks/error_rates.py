"""Simulates sweeps, to measure how often the verdicts are wrong and how often they find a true shift.

python experiments/benchmarks/error_rates.py [SWEEPS]
"""

import sys

import numpy as np

from bertgpt.study import verdicts
from bertgpt.study.significance import Until
from bertgpt.utils.metric import Metric

LOSS = Metric("loss", lower_is_better=True)
VARIANTS = 7
FIRST_SEEDS = 3
MOST_SEEDS = 8
SPREADS = {
    "equal": np.ones(VARIANTS),
    "one variant 10 times": np.array([1, 10, 1, 1, 1, 1, 1]),
    "three variants 10 times": np.array([1, 10, 1, 10, 1, 10, 1]),
    "the baseline 10 times": np.array([10, 1, 1, 1, 1, 1, 1]),
}


def sweep(values_VS: np.ndarray, until: Until | None) -> list[verdicts.Row]:
    """The rows of a sweep whose runs would give these values. The first variant is the baseline."""
    names = [str(index) for index in range(len(values_VS))]
    seeds = dict.fromkeys(names, until.looks[0] if until else values_VS.shape[1])
    controls = dict.fromkeys(names[1:], names[0])
    while True:
        samples = {name: verdicts.Sample(dict(enumerate(values_VS[int(name), : seeds[name]]))) for name in names}
        rows = verdicts.judge([verdicts.Measured(LOSS, samples, controls)], until)
        wanted = verdicts.seeds_wanted(rows)
        if not wanted:
            return rows
        seeds |= {name: max(count, seeds[name]) for name, count in wanted.items()}


def share_with(
    outcomes: tuple[str, ...], means: np.ndarray, spreads: np.ndarray, seeds: int, margin: float | None, sweeps: int
) -> float:
    """The share of sweeps in which a variant gets one of these verdicts. With a `margin`, they use `--until`."""
    noise_NVS = np.random.default_rng(0).standard_normal((sweeps, len(means), seeds))
    values_NVS = means[:, None] + spreads[:, None] * noise_NVS
    until = Until.planned(margin, FIRST_SEEDS, seeds) if margin else None
    shifted = means != 0 if means.any() else np.ones(len(means), bool)
    found = [
        any(row["verdict"] in outcomes for row, counts in zip(sweep(values_VS, until), shifted, strict=True) if counts)
        for values_VS in values_NVS
    ]
    return float(np.mean(found))


def main(sweeps: int) -> None:
    alike = np.zeros(VARIANTS)
    at_the_margin = np.array([0] + [3] * (VARIANTS - 1))
    print("| Spreads | Any false difference, 3 seeds | The same with `--until` | Any false `equivalent` |")
    for name, spreads in SPREADS.items():
        fixed = share_with(("better", "worse"), alike, spreads, FIRST_SEEDS, None, sweeps)
        sequential = share_with(("better", "worse"), alike, spreads, MOST_SEEDS, 1.0, sweeps)
        equivalent = share_with(("equivalent",), at_the_margin, spreads, MOST_SEEDS, 3.0, sweeps)
        print(f"| {name} | {fixed:.1%} | {sequential:.1%} | {equivalent:.1%} |", flush=True)

    one_shifted = np.array([0, 3, 0, 0, 0, 0, 0])
    for name, seeds, margin in (("3 seeds", FIRST_SEEDS, None), ("--until", MOST_SEEDS, 1.0)):
        power = share_with(("worse",), one_shifted, SPREADS["equal"], seeds, margin, sweeps)
        print(f"A shift of 3 standard deviations is found in {power:.1%} with {name}.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10_000)
