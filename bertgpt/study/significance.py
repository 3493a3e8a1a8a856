"""Whether variants differ from a baseline: a paired t-test over seeds, with Holm's correction for multiple comparisons.

A bootstrap would not do: over three seeds, it finds a difference between equal variants about a quarter of the time.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

# The significance level. It bounds the family-wise error rate: the chance of any false positive in a sweep.
ALPHA = 0.05
BySeed = Mapping[int, float]
Row = dict[str, Any]


class SampleMean(NamedTuple):
    """The mean of a sample with one value for each seed, and what Student's t distribution says about it."""

    value: float
    standard_error: float
    sample_size: int

    @property
    def degrees_of_freedom(self) -> int:
        return self.sample_size - 1

    def margin_of_error(self, alpha: float = ALPHA) -> float:
        """Half the width of the confidence interval at level 1 - alpha."""
        critical_t = special.stdtrit(self.degrees_of_freedom, 1 - alpha / 2)
        return float(critical_t * self.standard_error)

    @property
    def confidence_interval(self) -> list[float] | None:
        if self.sample_size < 2:
            return None
        margin = self.margin_of_error()
        return [self.value - margin, self.value + margin]

    @property
    def p_value(self) -> float:
        """Of a two-sided t-test, whose null hypothesis is that the true mean is 0."""
        if self.standard_error == 0:
            return 1.0 if self.value == 0 else 0.0
        t_statistic = self.value / self.standard_error
        return float(2 * special.stdtr(self.degrees_of_freedom, -abs(t_statistic)))


def sample_mean(values: Sequence[float]) -> SampleMean:
    size = len(values)
    standard_error = float(np.std(values, ddof=1)) / math.sqrt(size) if size > 1 else math.nan
    return SampleMean(float(np.mean(values)), standard_error, size)


def paired_differences(variant: BySeed, baseline: BySeed) -> list[float]:
    """The variant's value minus the baseline's, for each seed that both have."""
    return [variant[seed] - baseline[seed] for seed in variant if seed in baseline]


def holm_correction(p_values: Sequence[float]) -> list[float]:
    """Holm's step-down adjusted p-values, in the order of `p_values`."""
    count = len(p_values)
    ascending = sorted(range(count), key=lambda index: p_values[index])
    scaled = [(count - rank) * p_values[index] for rank, index in enumerate(ascending)]
    adjusted = np.empty(count)
    adjusted[ascending] = np.minimum(1, np.maximum.accumulate(scaled))
    return adjusted.tolist()


class _PairedTest(NamedTuple):
    row: Row
    mean_difference: SampleMean


def compare_to_baseline(
    values: Mapping[str, Mapping[str, BySeed]],
    baseline: str | None,
    lower_is_better: Mapping[str, bool],
    incomparable: Sequence[str] = (),
    against: Mapping[str, str] | None = None,
) -> list[Row]:
    """Tests `values[metric][variant][seed]` against the baseline, and returns a row for each metric and variant.

    All the tests, over all the metrics, are one family for Holm's correction. The metrics in `incomparable` get their
    means but no test. `against` gives some variants another baseline.
    """
    against = against or {}
    rows = []
    tests = []
    for metric, by_variant in values.items():
        for variant, by_seed in by_variant.items():
            row = _summary_row(variant, metric, by_seed)
            rows.append(row)

            control = against.get(variant, baseline)
            if control is None or control == variant or metric in incomparable:
                continue
            differences = paired_differences(by_seed, by_variant.get(control, {}))
            if not differences:
                continue
            mean_difference = sample_mean(differences)
            row["difference"] = mean_difference.value
            row["difference_interval"] = mean_difference.confidence_interval
            row["against"] = control
            if _is_testable(differences):
                tests.append(_PairedTest(row, mean_difference))

    _add_verdicts(tests, lower_is_better)
    return rows


def _summary_row(variant: str, metric: str, by_seed: BySeed) -> Row:
    mean = sample_mean(list(by_seed.values())) if by_seed else None
    return {
        "variant": variant,
        "metric": metric,
        "seeds": len(by_seed),
        "mean": mean.value if mean else None,
        "interval": mean.confidence_interval if mean else None,
        "difference": None,
        "verdict": None,
    }


def _is_testable(differences: Sequence[float]) -> bool:
    if len(differences) < 2:
        return False
    # The same nonzero difference at every seed shows that the seed changes nothing, not that there is no noise.
    has_variance = len(set(differences)) > 1
    return has_variance or differences[0] == 0


def _add_verdicts(tests: Sequence[_PairedTest], lower_is_better: Mapping[str, bool]) -> None:
    """Writes each test's adjusted p-value and verdict into its row."""
    adjusted_p_values = holm_correction([test.mean_difference.p_value for test in tests])
    not_rejected = sum(p_value >= ALPHA for p_value in adjusted_p_values)
    for (row, mean_difference), p_value in zip(tests, adjusted_p_values, strict=True):
        row["p"] = p_value
        if p_value < ALPHA:
            is_lower = mean_difference.value < 0
            row["verdict"] = "better" if is_lower == lower_is_better[row["metric"]] else "worse"
        else:
            row["verdict"] = "within noise"
            # The critical difference: at this standard error, Holm's next step would reject a larger one.
            row["detectable"] = mean_difference.margin_of_error(ALPHA / not_rejected)
