"""Runs beside what a ladder forecasts for them, while they train and once they have finished."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bertgpt.study import comparable
from bertgpt.study.entries import Entry
from bertgpt.study.grids import Grid, Interval
from bertgpt.study.scaling import law, reading
from bertgpt.study.scaling.forecasts import Forecaster
from bertgpt.study.scaling.points import Ladder
from bertgpt.utils import console
from bertgpt.utils.errors import UserError, naming, require

METRIC = "valid/loss"


class Tracked(NamedTuple):
    entry: Entry
    forecaster: Forecaster
    forecast: dict[str, Any]
    differences: list[str]
    """The settings in which it is unlike the ladder's runs."""

    @property
    def curve(self) -> np.ndarray:
        """The tokens and the loss at each validation so far."""
        lines = [line for line in self.entry.history if line.get(METRIC) is not None]
        return np.array([(line["tokens"], line[METRIC]) for line in lines], float).reshape(-1, 2).T

    def fields(self) -> dict[str, Any]:
        loss = self.entry.final_metrics.get(METRIC)
        error = self.forecast["loss"] / loss - 1 if self.entry.has_ended and loss else None
        done = 1.0 if self.entry.has_ended else self.entry.history[-1]["step"] / self.entry.record["steps"]
        return {"run": self.entry.name, **self.forecast, "done": done, "latest": loss, "error": error}


def track(entries: Sequence[Entry], source: str, variant: str | None = None) -> list[Tracked]:
    """Each run is forecast by `variant` of the ladder in `source`, or by the one with the nearest settings."""
    study = reading.read([source], reading.Choice(only=[variant] if variant else [], compares=False))
    if not study.entries:
        console.warn(f"{source} is a table, so nothing checks that its losses compare with these runs'")
    forecasters: dict[str, Forecaster] = {}
    tracked = []
    for entry in entries:
        if not entry.history:
            continue
        ladder, differences = _nearest(entry, study)
        if reason := law.why_no_fit(ladder.points) or comparable.why_not_comparable(
            METRIC, [entry, *study.entries.get(ladder.name, ())]
        ):
            raise UserError(f"{source} cannot forecast {entry.name}: {reason}")
        if ladder.name not in forecasters:
            forecasters[ladder.name] = Forecaster(law.Fit(ladder))
        latest = entry.history[-1]
        planned_tokens = latest["tokens"] / latest["step"] * entry.record["steps"]
        with naming(entry.name):
            forecast = forecasters[ladder.name].predict(reading.parameters_of(entry), planned_tokens)
        tracked.append(Tracked(entry, forecasters[ladder.name], {"group": ladder.group, **forecast}, differences))
    require(tracked, "--forecast needs a pretraining run that has logged a step")
    return tracked


def _nearest(entry: Entry, study: reading.Study) -> tuple[Ladder, list[str]]:
    def differences(ladder: Ladder) -> list[str]:
        each = (reading.confounds([entry, member]) for member in study.entries.get(ladder.name, ()))
        return min(each, key=len, default=[])

    def paths(ladder: Ladder) -> list[Path]:
        return [member.path for member in study.entries.get(ladder.name, ())]

    own = [ladder for ladder in study.ladders if entry.path in paths(ladder)]
    fewest = min(len(differences(ladder)) for ladder in study.ladders)
    nearest = own or [ladder for ladder in study.ladders if len(differences(ladder)) == fewest]
    names = " and ".join(ladder.name for ladder in nearest)
    require(len(nearest) == 1, f"{entry.name} is equally like {names}: choose with --variant")
    return nearest[0], differences(nearest[0])


def table(all_tracked: Sequence[Tracked]) -> Grid:
    rows = []
    notes = []
    for tracked in all_tracked:
        fields = tracked.fields()
        rows.append(
            {
                "run": fields["run"],
                "ladder": fields["group"],
                "done": f"{fields['done']:.0%}",
                METRIC: fields["latest"],
                "forecast": fields["loss"],
                "95% interval": Interval(fields["interval"]),
                "error": None if fields["error"] is None else f"{fields['error']:+.1%}",
            }
        )
        if tracked.differences:
            notes.append(f"The forecast ignores that {fields['run']} has another {', '.join(tracked.differences)}.")
    if not all(tracked.entry.has_ended for tracked in all_tracked):
        notes.append("A forecast is for the run's end. Until its rate has decayed, a run is usually above the law.")
    return Grid(rows, notes)
