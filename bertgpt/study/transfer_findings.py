"""What a `transfer` experiment's runs show, in sentences and in a figure."""

import collections
import statistics
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from matplotlib.figure import Figure

from bertgpt.study import coordinates, plots
from bertgpt.utils.figures import styled

if TYPE_CHECKING:
    from bertgpt.study.entries import Entry

TOLERANCE = 0.02  # In nats: what the smallest model's best rate may cost at another size, and still have stayed put.
_CHANGE = "coordinates/"

Curves = dict[str, dict[Any, float]]


class Findings:
    """From a sweep's runs. It is empty for any other experiment's."""

    def __init__(self, entries: Sequence["Entry"]) -> None:
        losses: dict[Any, list[float]] = collections.defaultdict(list)
        changes: dict[Any, list[float]] = collections.defaultdict(list)
        self.missing = [entry for entry in entries if not entry.result]
        for entry in entries:
            if not entry.result:
                continue
            if "transfer_size" in entry.tags:
                losses[entry.tags["transfer_size"], entry.settings["optim.lr"]].append(
                    entry.final_metrics["valid/loss"]
                )
            if "coordinate_width" in entry.tags:
                for metric, change in entry.final_metrics.items():
                    if metric.startswith(_CHANGE):
                        changes[metric.removeprefix(_CHANGE), entry.tags["coordinate_width"]].append(change)
        self.losses = _means(losses)  # By size, then by rate. The first size is the base.
        self.changes = _means(changes)  # By activation, then by width.

    def __bool__(self) -> bool:
        return bool(self.losses or self.changes)

    def notes(self) -> list[str]:
        return [*self._coordinate_notes(), *self._rate_notes()]

    def _missing(self, tag: str) -> str:
        """The variants with this tag that have a run with no result, for a message."""
        return "; ".join(dict.fromkeys(entry.variant or "" for entry in self.missing if tag in entry.tags))

    def _coordinate_notes(self) -> Iterator[str]:
        slopes = {name: coordinates.slope(curve) for name, curve in self.changes.items() if len(curve) > 1}
        if missing := self._missing("coordinate_width"):
            yield f"The coordinate check has no verdict, since these have no result: {missing}."
        if missing or not slopes:
            return
        flat = [name for name, slope in slopes.items() if abs(slope) <= coordinates.MAX_SLOPE]
        failing = [f"{name} (width^{slope:.2f})" for name, slope in slopes.items() if name not in flat]
        if failing:
            yield f"The coordinate check fails. Training moves these more or less as width grows: {', '.join(failing)}."
        else:
            steepest = max(slopes.values(), key=abs)
            yield f"The coordinate check is flat: the steepest change goes as width^{steepest:.2f}."

    def _rate_notes(self) -> Iterator[str]:
        if missing := self._missing("transfer_size"):
            yield f"There is no verdict on the rate, since these have no result: {missing}."
        if missing or len(self.losses) < 2:
            return
        (base_size, base_curve), *larger = self.losses.items()
        rate = _best(base_curve)
        costs = []
        for size, curve in larger:
            costs.append(curve[rate] - min(curve.values()))
            yield f"At {size}, the best rate is {_best(curve):g}, and {rate:g} is {costs[-1]:.3f} nats worse."

        base_rate = f"{rate:g}, the best at {base_size},"
        if rate in (min(base_curve), max(base_curve)):
            yield f"There is no verdict: {base_rate} is at the end of the range. Try other rates."
        elif all(cost <= TOLERANCE for cost in costs):
            yield f"The best rate stayed put: {base_rate} is within {TOLERANCE} nats of the best at every size."
        else:
            yield f"The best rate moved: {base_rate} costs over {TOLERANCE} nats at another size."

    def figure(self) -> Figure:
        panels = {
            ("optim.lr", "valid/loss"): self.losses,
            ("width", f"RMS change in {coordinates.STEPS} steps"): self.changes,
        }
        panels = {labels: curves for labels, curves in panels.items() if curves}
        with styled():
            figure = Figure(figsize=(5.5 * len(panels), 3.8), layout="constrained")
            for number, ((x_label, y_label), curves) in enumerate(panels.items(), 1):
                panel = figure.add_subplot(1, len(panels), number)
                for index, (name, curve) in enumerate(curves.items()):
                    panel.plot(list(curve), list(curve.values()), marker="o", label=name, **plots.line_style(index))
                plots.log_axis(panel.xaxis)
                if curves is self.changes:
                    plots.log_axis(panel.yaxis)
                panel.set(xlabel=x_label, ylabel=y_label)
                panel.grid(alpha=0.25)
                panel.legend(frameon=False, fontsize=8)
        return figure


def _means(values: dict[Any, list[float]]) -> Curves:
    """From values by curve and x, to each curve's means over seeds, in order of x."""
    curves: Curves = {name: {} for name, _ in values}
    for name, x in sorted(values):
        curves[name][x] = statistics.fmean(values[name, x])
    return curves


def _best(losses: dict[float, float]) -> float:
    return min(losses, key=losses.__getitem__)
