"""The figures of a report. The colours are Okabe and Ito's, which colour-blind readers can tell apart."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import matplotlib.ticker
import numpy as np
from matplotlib.figure import Figure

from bertgpt.study.grids import format_value
from bertgpt.training import metrics
from bertgpt.utils.errors import require
from bertgpt.utils.figures import styled

BLUE = "#0072b2"
VERMILION = "#d55e00"
GREEN = "#009e73"
GREY = "#888888"
COLOURS = (BLUE, VERMILION, GREEN, "#cc79a7", "#e69f00", "#56b4e9", "#000000", GREY)
DASHES = ("solid", "dashed", "dotted")
_VERDICT_COLOURS = {"better": GREEN, "worse": VERMILION}
_AXIS_LABELS = {"seconds": "seconds of training", "flops": "FLOPs"}
_MAX_LABEL_LENGTH = 50
_MIN_POINTS_WITHOUT_MARKERS = 12
_MAX_PANELS_ACROSS = 3

Groups = Mapping[str, Sequence[Sequence[metrics.Line]]]
"""For each entry of a legend, the logged metrics of each of its runs."""


def line_style(index: int) -> dict[str, Any]:
    """Cycles through the colours, then through the dashes."""
    cycle, colour_index = divmod(index, len(COLOURS))
    return {"color": COLOURS[colour_index], "linestyle": DASHES[cycle % len(DASHES)]}


def log_axis(axis: Any) -> None:
    """Makes an axis logarithmic. Its tick labels are plain text, since mathtext is turned off."""
    getattr(axis.axes, f"set_{axis.axis_name}scale")("log")
    low, high = axis.get_data_interval()
    is_narrow = high < 200 * low
    axis.set_major_locator(matplotlib.ticker.LogLocator(subs=(1, 2, 5) if is_narrow else (1,)))
    axis.set_major_formatter(_tick_label)
    axis.set_minor_formatter(matplotlib.ticker.NullFormatter())


def _tick_label(value: float, _position: int) -> str:
    if value < 1e4:
        return f"{value:g}"
    return f"{value:.0e}".replace("e+0", "e").replace("e+", "e")


def _label(name: str) -> str:
    return format_value(name)[:_MAX_LABEL_LENGTH]


def curves(groups: Groups, x: str, y: str, title: str = "", small: bool = False) -> Figure:
    """Training curves: one line for each run, coloured by its group. A `small` figure has no legend."""
    with styled():
        figure = Figure(figsize=(3.6, 2.7) if small else (7.5, 4), layout="constrained")
        panel = figure.subplots()
        handles = {}
        for index, (name, histories) in enumerate(groups.items()):
            for history in histories:
                lines = [line for line in history if line.get(x) is not None and line.get(y) is not None]
                if not lines:
                    continue
                xs = [line[x] for line in lines]
                ys = [line[y] for line in lines]
                marker = "o" if len(lines) < _MIN_POINTS_WITHOUT_MARKERS else None
                (curve,) = panel.plot(xs, ys, linewidth=1.2, marker=marker, markersize=3, **line_style(index))
                handles[_label(name)] = curve
        panel.set(xlabel=_AXIS_LABELS.get(x, x), ylabel=y)
        panel.set_title(title, fontsize=9, wrap=True)
        panel.grid(alpha=0.25)
        if handles and not small:
            figure.legend(list(handles.values()), list(handles), loc="outside right center", frameon=False, fontsize=8)
    return figure


def trends(groups: Mapping[str, Sequence[tuple[float, float]]], x: str, y: str, title: str) -> Figure:
    """Each group's (x, y) points, and a line through the mean y at each x."""
    with styled():
        figure = Figure(figsize=(6, 3.8), layout="constrained")
        panel = figure.subplots()
        for index, (name, points) in enumerate(groups.items()):
            style = line_style(index)
            xs, ys = np.array(points).T
            distinct_xs = np.unique(xs)
            means = [ys[xs == value].mean() for value in distinct_xs]
            panel.plot(xs, ys, "o", color=style["color"], markersize=4)
            panel.plot(distinct_xs, means, label=f" {format_value(name)}", **style)

        all_xs = sorted({value for points in groups.values() for value, _ in points})
        least_positive = min((value for value in all_xs if value > 0), default=1)
        if max(all_xs) > 20 * least_positive:
            panel.set_xscale("symlog", linthresh=least_positive)  # Logarithmic, with a place for 0.
            panel.minorticks_off()
            tick_stride = len(all_xs) // 9 + 1
            ticks = all_xs[::tick_stride]
            panel.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        panel.set(xlabel=x, ylabel=y)
        panel.set_title(title, fontsize=9, wrap=True)
        panel.grid(alpha=0.25)
        if any(groups):
            panel.legend(frameon=False, fontsize=8)
    return figure


def intervals(rows: Sequence[dict[str, Any]], samples: Mapping[tuple[str, str], Sequence[float]], title: str) -> Figure:
    """A forest plot for each metric: every variant's mean, its 95% confidence interval, and its value at each seed.

    `rows` are from `significance.compare_to_baseline`, and `samples` holds those values by metric and variant.
    """
    rows = [row for row in rows if row["seeds"]]
    # A metric that only one variant has compares nothing.
    variant_counts = collections.Counter(row["metric"] for row in rows)
    rows = [row for row in rows if variant_counts[row["metric"]] > 1] or rows
    metric_names = list(dict.fromkeys(row["metric"] for row in rows))
    variants = list(dict.fromkeys(row["variant"] for row in rows))
    require(metric_names, "no run has finished, so there is nothing to plot")

    panels_across = min(len(metric_names), _MAX_PANELS_ACROSS)
    panels_down = math.ceil(len(metric_names) / panels_across)
    width = max(6.5, 2.2 + 3 * panels_across)
    height = 0.5 + panels_down * (0.7 + 0.3 * len(variants))
    with styled():
        figure = Figure(figsize=(width, height), layout="constrained")
        panels = figure.subplots(panels_down, panels_across, sharey=True, squeeze=False).ravel()
        for panel, metric in zip(panels, metric_names, strict=False):
            for row in rows:
                if row["metric"] == metric:
                    _draw_interval(panel, row, samples[metric, row["variant"]], y=variants.index(row["variant"]))
            panel.set(xlabel=metric, yticks=range(len(variants)), ylim=(len(variants) - 0.4, -0.6))
            panel.grid(axis="x", alpha=0.25)
        panels[0].set_yticklabels([_label(name) for name in variants])
        for unused_panel in panels[len(metric_names) :]:
            unused_panel.set_axis_off()
        figure.suptitle(format_value(title), fontsize=10, wrap=True)
    return figure


def _draw_interval(panel: Any, row: dict[str, Any], sample: Sequence[float], y: int) -> None:
    margin = None
    if row["interval"]:
        _low, high = row["interval"]
        margin = high - row["mean"]
    panel.errorbar(row["mean"], y, xerr=margin, fmt="o", color=_VERDICT_COLOURS.get(row["verdict"], BLUE), capsize=3)
    if len(sample) > 1:
        panel.plot(sample, np.full(len(sample), y + 0.25), "|", color=GREY, markersize=5)
