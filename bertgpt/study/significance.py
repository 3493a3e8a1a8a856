"""The statistics behind a verdict: the paired t-test, the test of equivalence, Holm's correction and repeated looks.

A bootstrap would not do: over three seeds, it finds a difference between equal variants about a quarter of the time.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

# The significance level. It bounds the family-wise error rate: the chance of any false positive in a sweep.
ALPHA = 0.05
_MOST_STEPS = 10_000  # A finer step than 1 / this is too small to matter.
_ROUNDING = 1e-7  # The relative error of a float32.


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
        if math.isnan(self.standard_error):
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

    def equivalence_p_value(self, margin: float) -> float:
        """Of two one-sided t-tests (TOST), whose null hypothesis is that the true mean is `margin` or more from 0."""
        if self.standard_error == 0:
            return 0.0 if abs(self.value) < margin else 1.0
        t_statistic = (abs(self.value) - margin) / self.standard_error
        return float(special.stdtr(self.degrees_of_freedom, t_statistic))


def sample_mean(values: Sequence[float]) -> SampleMean:
    size = len(values)
    standard_error = float(np.std(values, ddof=1)) / math.sqrt(size) if size > 1 else math.nan
    return SampleMean(float(np.mean(values)), standard_error, size)


def resolution(values: Sequence[float]) -> float:
    """The step that the values move in, as 1 / N for an accuracy over N examples. It is 0 if they show none."""
    denominators = np.arange(1, _MOST_STEPS + 1)
    for value in values:
        multiples = value * denominators
        is_whole = np.abs(multiples - np.rint(multiples)) <= _ROUNDING * np.abs(multiples)
        denominators = denominators[is_whole]
        if not denominators.size:
            return 0.0
    return 1 / int(denominators[0])


def paired_difference(values: Sequence[float], controls: Sequence[float]) -> SampleMean:
    """The mean of `values - controls`. Its standard error is NaN if the pairs show nothing of the noise."""
    difference = sample_mean(np.subtract(values, controls).tolist())
    if difference.sample_size < 2:
        return difference
    both = [*values, *controls]
    rounding = _ROUNDING * max(map(abs, both))
    seeds_matter = max(values) - min(values) > rounding or max(controls) - min(controls) > rounding
    # Differences that are rounded to a step can all be equal by chance, which would make the test certain.
    least_deviation = resolution(both) if seeds_matter else 0.0
    standard_error = max(difference.standard_error, least_deviation / math.sqrt(difference.sample_size))
    if standard_error <= rounding and difference.value != 0:
        standard_error = math.nan
    return difference._replace(standard_error=standard_error)


def holm_correction(p_values: Sequence[float]) -> list[float]:
    """Holm's step-down adjusted p-values, in the order of `p_values`."""
    count = len(p_values)
    ascending = sorted(range(count), key=lambda index: p_values[index])
    scaled = [(count - rank) * p_values[index] for rank, index in enumerate(ascending)]
    adjusted = np.empty(count)
    adjusted[ascending] = np.minimum(1, np.maximum.accumulate(scaled))
    return adjusted.tolist()


class Until(NamedTuple):
    """A group-sequential design: each comparison is tested whenever its seeds reach one of the `looks`."""

    margin: float
    """A difference smaller than this makes two variants equivalent."""
    looks: Sequence[int]

    @classmethod
    def planned(cls, margin: float, first_seeds: int, most_seeds: int) -> "Until":
        """Each look has half as many seeds again as the one before: 3, 5, 8, 12."""
        looks = [first_seeds]
        while looks[-1] < most_seeds:
            looks.append(min(math.ceil(1.5 * looks[-1]), most_seeds))
        return cls(margin, looks)

    @property
    def alpha_shares(self) -> dict[int, float]:
        """How the looks divide the significance level. By n of N seeds, (n / N)² is spent (Kim and DeMets 1987)."""
        spent = [0.0] + [(seeds / self.looks[-1]) ** 2 for seeds in self.looks]
        return dict(zip(self.looks, np.diff(spent).tolist(), strict=True))
