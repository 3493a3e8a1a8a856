"""Everything that `bertgpt scaling` finds in a study's ladders, as the fields of `--json`."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bertgpt.study.grids import Grid, Interval
from bertgpt.study.scaling import isoflops, law, multipliers, pitfalls, points
from bertgpt.study.scaling.forecasts import Forecaster, off_the_line
from bertgpt.study.scaling.law import Fit
from bertgpt.study.scaling.multipliers import Multipliers
from bertgpt.study.scaling.points import MIN_CURVE_RUNS, Ladder, Points
from bertgpt.study.scaling.reading import Study
from bertgpt.utils.errors import UserError, naming, require

_POOR_FIT = 0.02  # The median residual in log loss.


@dataclass(frozen=True)
class Question:
    """The flags of `bertgpt scaling` that say what to find."""

    method: str = "auto"
    budget: float | None = None
    predict: Sequence[tuple[float, float]] = ()  # Parameters and tokens.
    cost: str = "flops"


class Analysis:
    def __init__(self, study: Study, question: Question) -> None:
        self.study = study
        self.question = question
        groups = list(dict.fromkeys(str(ladder.group) for ladder in study.ladders))
        require(study.baseline in (None, *groups), f"--baseline {study.baseline} is none of: {', '.join(groups)}")
        require(not study.baseline or len(groups) > 1, f"there is no group to compare with {study.baseline}")

        self.isoflops: dict[str, dict[str, Any]] = {}
        if question.method != "parametric":
            self.isoflops = {ladder.name: isoflops.analyse(ladder.points) for ladder in study.ladders}
        self.ladders = []
        self.warnings = []
        for ladder in study.ladders:
            if not (reason := self._why_unusable(ladder)):
                self.ladders.append(ladder)
            elif study.baseline and (ladder.within or ladder.group != study.baseline):
                self.warnings.append(f"{ladder.name} is left out: {reason}")
            else:
                raise UserError(_prefix(ladder) + reason)

        with_law = [ladder for ladder in self.ladders if not self._why_no_law(ladder)]
        self.fits = _fit_all(with_law if question.method != "isoflop" else [])
        self.forecasters = {name: Forecaster(fit) for name, fit in self.fits.items()}
        for run in question.predict:
            require(any(forecaster.can_predict(*run) for forecaster in self.forecasters.values()), off_the_line(*run))
        has_best_size = any(not fit.is_curve for fit in self.fits.values())
        require(
            not question.budget or has_best_size or study.baseline,
            "--budget needs runs that vary in both size and tokens, or --baseline",
        )
        self.comparisons = self._compare() if study.baseline else []
        for ladder in self.ladders:
            self.warnings += [_prefix(ladder) + warning for warning in self._warnings(ladder)]

    def _why_no_law(self, ladder: Ladder) -> str | None:
        """A law in compute alone has no best size, so it serves only to compare and to forecast."""
        curve_will_do = self.study.baseline or self.question.predict
        return law.why_no_fit(ladder.points) if curve_will_do else points.why_no_law(ladder.points)

    def _why_unusable(self, ladder: Ladder) -> str | None:
        minima = len(self.isoflops.get(ladder.name, {}).get("minima", ()))
        needed = MIN_CURVE_RUNS if self.study.baseline else 2
        if self.question.method == "isoflop" and minima < needed:
            return f"{minima} budgets have three sizes or more with the best inside, and {needed} are needed"
        needs_law = self.question.predict or self.question.budget or self.study.baseline
        if self.question.method == "isoflop" or (minima >= needed and not needs_law):
            return None
        return self._why_no_law(ladder)

    @functools.cached_property
    def frontiers(self) -> dict[str, Fit]:
        """The fits that multipliers come from. IsoFLOP minima assume less than the law does, so they come first."""
        if self.question.cost == "seconds":
            timed = [ladder.runs._replace(flops=ladder.extras["seconds"]) for ladder in self.ladders]
            return _fit_all(
                [dataclasses.replace(ladder, runs=runs) for ladder, runs in zip(self.ladders, timed, strict=True)]
            )
        all_minima = [self.isoflops.get(ladder.name, {}).get("minima", []) for ladder in self.ladders]
        if any(len(minima) < MIN_CURVE_RUNS for minima in all_minima):
            return self.fits
        fits = {}
        for ladder, minima in zip(self.ladders, all_minima, strict=True):
            best = Points(*(np.array([minimum[field] for minimum in minima]) for field in Points._fields))
            fits[ladder.name] = Fit(Ladder(best, ladder.group, ladder.within), is_curve=True)
        return fits

    def _compare(self) -> list[Multipliers]:
        baseline = self.study.baseline
        baselines = {fit.ladder.within: fit for fit in self.frontiers.values() if fit.ladder.group == baseline}
        more_budgets = [self.question.budget] if self.question.budget else []
        comparisons = []
        for name, fit in self.frontiers.items():
            if fit.ladder.within not in baselines:
                self.warnings.append(f"{name} has no multiplier: {baseline} has no curve at {fit.ladder.within}")
            elif fit.ladder.group != baseline:
                comparisons.append(multipliers.compare(fit, baselines[fit.ladder.within], more_budgets))
        require(comparisons, f"nothing can be compared with {baseline}: {next(iter(self.warnings), '')}")
        return comparisons

    def _warnings(self, ladder: Ladder) -> Iterator[str]:
        yield from pitfalls.find(ladder)
        yield from pitfalls.of_exponent(self.isoflops.get(ladder.name, {}).get("interval"))
        frontier = self.frontiers.get(ladder.name) if self.comparisons else None
        if side := frontier and frontier.side_of_best_size():
            remedy = "longer" if side == "below" else "shorter"
            yield (
                f"at most budgets, the law's best size is {side} every size tried, so the multipliers are for models "
                f"that were not trained: add {remedy} runs, or compare at each size with --within"
            )
        if fit := self.fits.get(ladder.name):
            for name in fit.weak_terms():
                yield f"these runs do not settle how the loss falls with {name}: do not rely on that term"
            if (misfit := np.median(np.abs(fit.residuals_R))) > _POOR_FIT:
                yield f"the law is {misfit:.1%} off the typical run, so it describes these runs poorly"
        elif self.question.method == "auto":
            yield f"there is no law, since {self._why_no_law(ladder)}"

    @functools.cached_property
    def results(self) -> list[dict[str, Any]]:
        return [self._result(ladder) for ladder in self.ladders]

    def _result(self, ladder: Ladder) -> dict[str, Any]:
        result: dict[str, Any] = {
            "group": ladder.group,
            "within": ladder.within,
            "runs": len(ladder.distinct_runs.loss),
        }
        result["points"] = len(ladder.points.loss)
        if ladder.name in self.isoflops:
            result["isoflop"] = self.isoflops[ladder.name]
        if not (fit := self.fits.get(ladder.name)):
            return result

        forecaster = self.forecasters[ladder.name]
        result |= fit.constants()
        result["holdout"] = forecaster.holdout_test()
        if self.question.budget and not fit.is_curve:
            result["optimal"] = fit.optimal(self.question.budget)
        if self.question.predict:
            runs = [run for run in self.question.predict if forecaster.can_predict(*run)]
            with naming(ladder.name or "--predict"):
                result["predictions"] = [forecaster.predict(*run, self.study.score) for run in runs]
        return result

    @functools.cached_property
    def multipliers(self) -> list[dict[str, Any]]:
        return [row for comparison in self.comparisons for row in comparison.rows(self.question.cost)]

    @functools.cached_property
    def trends(self) -> list[dict[str, Any]]:
        by_group = collections.defaultdict(list)
        for comparison in self.comparisons:
            by_group[comparison.fit.ladder.group].append(comparison)
        trends = (multipliers.trend(of_group, self.question.cost) for of_group in by_group.values())
        return [trend for trend in trends if trend]

    def multiplier_table(self) -> Grid:
        cost = self.question.cost
        rows = [
            {
                "group": row["group"],
                "within": row["within"],
                cost: row[cost],
                "multiplier": row["multiplier"] or np.inf,
                "95% interval": Interval(bound or np.inf for bound in row["interval"]),
                "note": "extrapolated" if row["extrapolated"] else None,
            }
            for row in self.multipliers
        ]
        notes = [f"A multiplier is how many times the {_NAMES[cost]} {self.study.baseline} needs for the same loss."]
        if any(not comparison.fit.is_curve for comparison in self.comparisons):
            notes.append("Each side has the size that its law finds best for the budget.")
        for trend in self.trends:
            low, high = trend["interval"]
            change = "has no clear trend" if trend["direction"] == "unclear" else trend["direction"]
            basis = ", by extrapolation" if trend["extrapolated"] else ""
            notes.append(
                f"{trend['group']}'s multiplier {change} with {_NAMES[trend['scale']]}: "
                f"times {trend['factor_per_tenfold']:.3g} ({low:.3g} to {high:.3g}) for each tenfold{basis}."
            )
        return Grid(rows, notes)


_NAMES = {"flops": "compute", "seconds": "time", "parameters": "size"}


def _fit_all(ladders: Sequence[Ladder]) -> dict[str, Fit]:
    by_group = collections.defaultdict(list)
    for ladder in ladders:
        by_group[ladder.group].append(ladder)
    return {fit.ladder.name: fit for siblings in by_group.values() for fit in law.fit_siblings(siblings)}


def _prefix(ladder: Ladder) -> str:
    return f"{ladder.name}: " if ladder.name else ""
