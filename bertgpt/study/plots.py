"""Figures. The colours are Okabe and Ito's, which colour-blind readers can tell apart."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import matplotlib.ticker
import numpy as np
from matplotlib.figure import Figure

from bertgpt.study.grids import shown
from bertgpt.training import metrics
from bertgpt.utils.errors import require
from bertgpt.utils.figures import styled

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#888888")
DASHES = ("solid", "dashed", "dotted")
_UNITS = {"seconds": "seconds of training", "flops": "FLOPs"}
Groups = Mapping[str, Sequence[Sequence[metrics.Line]]]


def look(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "linestyle": DASHES[index // len(COLOURS) % len(DASHES)]}


def log_axis(axis: Any) -> None:
    """With plain labels, since formulas are turned off."""
    getattr(axis.axes, f"set_{axis.axis_name}scale")("log")
    low, high = axis.get_data_interval()
    axis.set_major_locator(matplotlib.ticker.LogLocator(subs=(1, 2, 5) if high < 200 * low else (1,)))
    axis.set_major_formatter(
        lambda value, _: f"{value:g}" if value < 1e4 else f"{value:.0e}".replace("e+0", "e").replace("e+", "e")
    )
    axis.set_minor_formatter(matplotlib.ticker.NullFormatter())


def curves(groups: Groups, x: str, y: str, title: str = "", small: bool = False) -> Figure:
    """One line for each run, coloured by its group. A `small` one has no legend."""
    with styled():
        figure = Figure(figsize=(3.6, 2.7) if small else (7.5, 4), layout="constrained")
        panel, handles = figure.subplots(), {}
        for index, (name, runs) in enumerate(groups.items()):
            for lines in runs:
                if points := [(line[x], line[y]) for line in lines if None not in (line.get(x), line.get(y))]:
                    marker = "o" if len(points) < 12 else None
                    (handles[shown(name)[:50]],) = panel.plot(
                        *zip(*points, strict=True), linewidth=1.2, marker=marker, markersize=3, **look(index)
                    )
        panel.set(xlabel=_UNITS.get(x, x), ylabel=y)
        panel.set_title(title, fontsize=9, wrap=True)
        panel.grid(alpha=0.25)
        if handles and not small:
            figure.legend(list(handles.values()), list(handles), loc="outside right center", frameon=False, fontsize=8)
    return figure


def trends(groups: Mapping[str, Sequence[tuple[float, float]]], x: str, y: str, title: str) -> Figure:
    """Each group's points, and a line through their means."""
    with styled():
        figure = Figure(figsize=(6, 3.8), layout="constrained")
        panel, everywhere = figure.subplots(), sorted({place for points in groups.values() for place, _ in points})
        for index, (name, points) in enumerate(groups.items()):
            places, values = np.array(points).T
            panel.plot(places, values, "o", color=look(index)["color"], markersize=4)
            panel.plot(
                np.unique(places),
                [values[places == p].mean() for p in np.unique(places)],
                label=f" {shown(name)}",
                **look(index),
            )
        least = min((place for place in everywhere if place > 0), default=1)
        if everywhere[-1] > 20 * least:
            panel.set_xscale("symlog", linthresh=least)  # Logarithmic, with a place for 0.
            panel.minorticks_off()
            ticks = everywhere[:: len(everywhere) // 9 + 1]
            panel.set_xticks(ticks, [f"{place:g}" for place in ticks])
        panel.set(xlabel=x, ylabel=y)
        panel.set_title(title, fontsize=9, wrap=True)
        panel.grid(alpha=0.25)
        if any(groups):
            panel.legend(frameon=False, fontsize=8)
    return figure


def intervals(rows: Sequence[dict[str, Any]], seeds: Mapping[tuple[str, str], Sequence[float]], title: str) -> Figure:
    """A panel for each metric: every variant's mean, its 95% interval, and its seeds."""
    rows = [row for row in rows if row["seeds"]]
    # A figure that only one variant has compares nothing.
    rows = [row for row in rows if sum(other["metric"] == row["metric"] for other in rows) > 1] or rows
    names, variants = (list(dict.fromkeys(row[key] for row in rows)) for key in ("metric", "variant"))
    require(names, "no run has finished, so there is nothing to plot")
    across = min(len(names), 3)
    down = -(-len(names) // across)
    with styled():
        figure = Figure(
            figsize=(max(6.5, 2.2 + 3 * across), 0.5 + down * (0.7 + 0.3 * len(variants))), layout="constrained"
        )
        panels = figure.subplots(down, across, sharey=True, squeeze=False).ravel()
        for panel, metric in zip(panels, names, strict=False):
            for row in (row for row in rows if row["metric"] == metric):
                place, colour = (
                    variants.index(row["variant"]),
                    {"better": COLOURS[2], "worse": COLOURS[1]}.get(row["verdict"], COLOURS[0]),
                )
                margin = row["interval"] and row["interval"][1] - row["mean"]
                panel.errorbar(row["mean"], place, xerr=margin, fmt="o", color=colour, capsize=3)
                if len(own := seeds[metric, row["variant"]]) > 1:
                    panel.plot(own, np.full(len(own), place + 0.25), "|", color=COLOURS[7], markersize=5)
            panel.set(xlabel=metric, yticks=range(len(variants)), ylim=(len(variants) - 0.4, -0.6))
            panel.grid(axis="x", alpha=0.25)
        panels[0].set_yticklabels([shown(name)[:50] for name in variants])
        for panel in panels[len(names) :]:
            panel.set_axis_off()
        figure.suptitle(shown(title), fontsize=10, wrap=True)
    return figure
