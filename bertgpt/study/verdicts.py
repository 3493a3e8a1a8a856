"""Judges each variant against its control: `better`, `worse`, `equivalent` or `within noise`.

Each comparison has a variance of its own. A pooled one finds more, but too often calls a noisy variant different.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bertgpt.study import bootstrap
from bertgpt.study.significance import ALPHA, SampleMean, Until, holm_correction, paired_difference, sample_mean
from bertgpt.utils.metric import Metric

Row = dict[str, Any]
OPEN = "within noise"
_SEEDS_TO_CONDEMN = 3  # A variant is worse if it diverges at all its seeds, and at this many, and its control at none.


class Sample(NamedTuple):
    """One variant's results for one metric."""

    values: Mapping[int, float]
    """By seed. All are finite."""
    diverged: frozenset[int] = frozenset()
    """The seeds that diverged, with or without a value, and those whose value is not a number."""
    over_examples: bootstrap.Bootstrap | None = None
    """Its noise, if it is of an existing model, which gives one value whatever the seed."""

    @property
    def seeds(self) -> set[int]:
        return self.values.keys() | self.diverged


class Measured(NamedTuple):
    metric: Metric
    samples: Mapping[str, Sample]
    """By variant."""
    controls: Mapping[str, str]
    """What each variant is compared with. One that has no entry gets no verdict."""


class _Look(NamedTuple):
    difference: SampleMean
    alpha_share: float

    @property
    def p_value(self) -> float:
        return min(1.0, self.difference.p_value / self.alpha_share)

    def equivalence_p_value(self, margin: float) -> float:
        return min(1.0, self.difference.equivalence_p_value(margin) / self.alpha_share)


@dataclass
class _Comparison:
    row: Row
    metric: Metric
    sample: Sample
    control: Sample
    looks: list[_Look] = field(default_factory=list)

    @property
    def seeds(self) -> set[int]:
        return self.sample.seeds & self.control.seeds

    @property
    def excess_divergences(self) -> int:
        """How many more of their common seeds diverged for the variant than for its control."""
        return len(self.sample.diverged & self.seeds) - len(self.control.diverged & self.seeds)

    @property
    def clearest_look(self) -> _Look:
        return min(self.looks, key=lambda look: look.p_value)

    def difference(self, seeds: set[int]) -> SampleMean | None:
        paired = sorted(seeds & self.sample.values.keys() & self.control.values.keys())
        if not paired:
            return None
        values = [self.sample.values[seed] for seed in paired]
        controls = [self.control.values[seed] for seed in paired]
        if self.sample.over_examples and self.control.over_examples:
            difference = values[0] - controls[0]
            return bootstrap.paired_difference(difference, self.sample.over_examples, self.control.over_examples)
        return paired_difference(values, controls)


def judge(measured: Sequence[Measured], until: Until | None = None) -> list[Row]:
    """A row for each metric and variant. All the tests of a difference are one family for Holm's correction.

    With `until`, the first metric is also tested for equivalence, and an open row has its `next_seeds`.
    """
    rows = []
    comparisons = []
    for metric, samples, controls in measured:
        for variant, sample in samples.items():
            row = _summary(variant, metric, sample)
            rows.append(row)
            if variant in controls and sample.seeds & samples[controls[variant]].seeds:
                row["against"] = controls[variant]
                comparisons.append(_Comparison(row, metric, sample, samples[controls[variant]]))

    for comparison in comparisons:
        _measure(comparison, until)
    tested = [comparison for comparison in comparisons if comparison.looks]
    _test_differences(tested)
    primary = [comparison for comparison in tested if comparison.metric == measured[0].metric]
    if until:
        _test_equivalence(primary, until.margin)
    for comparison in comparisons:
        _count_divergences(comparison)
    if until:
        _ask_for_seeds(primary, until)
    return rows


def _summary(variant: str, metric: Metric, sample: Sample) -> Row:
    values = list(sample.values.values())
    mean = sample_mean(values) if values else None
    interval = mean.confidence_interval if mean else None
    if sample.over_examples:
        interval = sample.over_examples.interval
    if interval and metric.low <= min(values) and max(values) <= metric.high:  # A probe may give percentages.
        interval = _clipped(interval, metric.low, metric.high)
    return {
        "variant": variant,
        "metric": metric.name,
        "seeds": len(values),
        "mean": mean.value if mean else None,
        "interval": interval,
        "difference": None,
        "verdict": None,
        "diverged": len(sample.diverged),
        **({"over_examples": True} if sample.over_examples else {}),
    }


def _clipped(interval: Sequence[float], low: float, high: float) -> list[float]:
    return [float(min(max(bound, low), high)) for bound in interval]


def _measure(comparison: _Comparison, until: Until | None) -> None:
    """Fills in the difference over all the seeds, and the looks that can be tested."""
    if difference := comparison.difference(comparison.seeds):
        interval = difference.confidence_interval
        widest = comparison.metric.high - comparison.metric.low
        if interval and abs(difference.value) <= widest:
            interval = _clipped(interval, -widest, widest)
        comparison.row["difference"] = difference.value
        comparison.row["difference_interval"] = interval
        if difference.sample_size > 1 and not interval:
            comparison.row["is_noiseless"] = True

    looks = [(difference, 1.0)]
    if until:
        reached = {seeds: share for seeds, share in until.alpha_shares.items() if set(range(seeds)) <= comparison.seeds}
        looks = [(comparison.difference(set(range(seeds))), share) for seeds, share in reached.items()]
    for difference, alpha_share in looks:
        if difference and not math.isnan(difference.standard_error):
            comparison.looks.append(_Look(difference, alpha_share))


def _test_differences(comparisons: Sequence[_Comparison]) -> None:
    """Holm's procedure holds for each comparison's lowest p-value over its looks (Maurer and Bretz 2013)."""
    p_values = holm_correction([comparison.clearest_look.p_value for comparison in comparisons])
    not_rejected = sum(p_value >= ALPHA for p_value in p_values)
    for comparison, p_value in zip(comparisons, p_values, strict=True):
        row = comparison.row
        row["p"] = p_value
        if p_value < ALPHA:
            is_lower = comparison.clearest_look.difference.value < 0
            row["verdict"] = "better" if is_lower == comparison.metric.lower_is_better else "worse"
        else:
            row["verdict"] = OPEN
            # The critical difference: at this standard error, Holm's next step would reject a larger one.
            difference, alpha_share = comparison.looks[-1]
            row["detectable"] = difference.margin_of_error(ALPHA * alpha_share / not_rejected)


def _test_equivalence(comparisons: Sequence[_Comparison], margin: float) -> None:
    lowest = [min(look.equivalence_p_value(margin) for look in comparison.looks) for comparison in comparisons]
    for comparison, p_value in zip(comparisons, holm_correction(lowest), strict=True):
        if p_value < ALPHA and comparison.row["verdict"] == OPEN:
            comparison.row["verdict"] = "equivalent"


def _count_divergences(comparison: _Comparison) -> None:
    """The side that diverges more often can neither win nor draw."""
    row = comparison.row
    excess = comparison.excess_divergences
    if not excess:
        return
    verdict_against_it = "worse" if excess > 0 else "better"
    if abs(excess) == len(comparison.seeds) >= _SEEDS_TO_CONDEMN:
        row["verdict"] = verdict_against_it
    elif row["verdict"] not in (None, OPEN, verdict_against_it):
        row["withheld"] = row["verdict"]
        row["verdict"] = None


def _ask_for_seeds(comparisons: Sequence[_Comparison], until: Until) -> None:
    for comparison in comparisons:
        ahead = [seeds for seeds in until.looks if not set(range(seeds)) <= comparison.seeds]
        seeds_can_help = not (comparison.sample.over_examples and comparison.control.over_examples)
        if comparison.row["verdict"] == OPEN and ahead and seeds_can_help:
            comparison.row["next_seeds"] = ahead[0]


def seeds_wanted(rows: Sequence[Row]) -> dict[str, int]:
    """How many seeds each side of an open comparison needs for its next look."""
    wanted: dict[str, int] = {}
    for row in rows:
        if "next_seeds" in row:
            for variant in (row["variant"], row["against"]):
                wanted[variant] = max(row["next_seeds"], wanted.get(variant, 0))
    return wanted
