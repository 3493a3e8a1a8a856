"""Whether variants differ from a baseline: a paired t-test over seeds, with Holm's correction.

A bootstrap over three seeds would call a difference between equal variants about a quarter of the time.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

LEVEL = 0.05  # The chance of any false verdict in one sweep.
BySeed = Mapping[int, float]


class Mean(NamedTuple):
    value: float
    error: float  # Standard error.
    seeds: int

    def margin(self, level: float = LEVEL) -> float:
        return float(special.stdtrit(self.seeds - 1, 1 - level / 2) * self.error)

    @property
    def interval(self) -> list[float] | None:
        return [self.value - self.margin(), self.value + self.margin()] if self.seeds > 1 else None

    @property
    def p(self) -> float:
        """Two-sided, that the true mean is 0."""
        return (
            float(2 * special.stdtr(self.seeds - 1, -abs(self.value) / self.error))
            if self.error
            else float(not self.value)
        )


def mean_of(values: Sequence[float]) -> Mean:
    count = len(values)
    return Mean(
        float(np.mean(values)), float(np.std(values, ddof=1)) / math.sqrt(count) if count > 1 else math.nan, count
    )


def judge(
    values: Mapping[str, Mapping[str, BySeed]],
    baseline: str | None,
    lower: Mapping[str, bool],
    unranked: Sequence[str] = (),
    against: Mapping[str, str] | None = None,
) -> list[dict[str, Any]]:
    """A row for each metric and variant. The correction covers all the comparisons at once.

    `lower` says for each metric whether less is better. Those in `unranked` get only their means. `against` names
    other baselines for some variants.
    """
    rows, tests = [], []
    for metric, variants in values.items():
        for variant, own in variants.items():
            other = (against or {}).get(variant, baseline)
            base = variants.get(other, {}) if other is not None and metric not in unranked else {}
            mean = mean_of(list(own.values())) if own else None
            row: dict[str, Any] = {"variant": variant, "metric": metric, "seeds": len(own), "mean": mean and mean.value}
            row |= {"interval": mean and mean.interval, "difference": None, "verdict": None}
            rows.append(row)
            if variant != other and (pairs := [own[seed] - base[seed] for seed in own if seed in base]):
                difference = mean_of(pairs)
                row |= {"difference": difference.value, "difference_interval": difference.interval, "against": other}
                # A difference that no seed moves says that the seeds change nothing, not that there is no noise.
                tests += [(row, difference)] * (len(pairs) > 1 and (len(set(pairs)) > 1 or not pairs[0]))

    tests.sort(key=lambda test: test[1].p)
    adjusted = np.minimum(
        1, np.maximum.accumulate([(len(tests) - rank) * test[1].p for rank, test in enumerate(tests)])
    )
    undecided = int((adjusted >= LEVEL).sum())
    for (row, difference), p in zip(tests, adjusted.tolist(), strict=True):
        if p < LEVEL:
            row |= {"p": p, "verdict": "better" if (difference.value < 0) == lower[row["metric"]] else "worse"}
        else:  # With this spread, a larger difference would have been the next to pass.
            row |= {"p": p, "verdict": "within noise", "detectable": difference.margin(LEVEL / undecided)}
    return rows
