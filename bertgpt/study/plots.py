"""The figures of a report. The colours are Okabe and Ito's, which colour-blind readers can tell apart."""

import collections
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
import matplotlib.ticker
import numpy as np
from matplotlib.figure import Figure

from bertgpt.study import search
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
X_AXES = ("step", "tokens", "flops", "seconds")
_VERDICT_COLOURS = {"better": GREEN, "worse": VERMILION, "equivalent": BLUE, "within noise": GREY}
_AXIS_LABELS = {"seconds": "seconds of training", "flops": "FLOPs"}
_WIDEST_LINEAR_SPAN = 10  # From the shortest run to the longest. Beyond it, the short ones would be squeezed flat.
_MAX_LABEL_LENGTH = 50
_MIN_POINTS_WITHOUT_MARKERS = 12
_MAX_PANELS_ACROSS = 3

COLUMN_INCHES = 3.25  # A column of an ICML paper. ACL's are a little narrower, and NeurIPS's text is 5.5.
_SCREEN_INCHES = 6.5
_INCHES_PER_CHARACTER = 0.06  # In a legend.

History = Sequence[metrics.Line]
Groups = Mapping[str, Sequence[Sequence[History]]]
"""For each entry of a legend, its sets of runs that differ only in their seed."""


class TuningCurve(NamedTuple):
    variant: str
    key: str
    metric: str
    values: Sequence[Any]
    scores: Sequence[float | None]
    """None where the run diverged."""
    best: Any


def line_style(index: int) -> dict[str, Any]:
    """Cycles through the colours, then through the dashes."""
    cycle, colour_index = divmod(index, len(COLOURS))
    return {"color": COLOURS[colour_index], "linestyle": DASHES[cycle % len(DASHES)]}


def log_axis(axis: Any) -> None:
    """Makes an axis logarithmic. Its tick labels are plain text, since mathtext is turned off."""
    getattr(axis.axes, f"set_{axis.axis_name}scale")("log")
    low, high = axis.get_data_interval()
    if high >= 200 * low:
        ticks_in_a_decade = [1]
    elif high >= 20 * low and axis.axis_name == "x":  # Side by side, labels need more room.
        ticks_in_a_decade = [1, 3]
    else:
        ticks_in_a_decade = [1, 2, 5]
    axis.set_major_locator(matplotlib.ticker.LogLocator(subs=ticks_in_a_decade))
    axis.set_major_formatter(_tick_label)
    axis.set_minor_formatter(matplotlib.ticker.NullFormatter())


def _tick_label(value: float, _position: int) -> str:
    if value < 1e4:
        return f"{value:g}"
    return f"{value:.0e}".replace("e+0", "e").replace("e+", "e")


def label(name: str) -> str:
    """A long name loses its middle, since paths and settings differ most at their ends."""
    text = format_value(name)
    if len(text) <= _MAX_LABEL_LENGTH:
        return text
    start = _MAX_LABEL_LENGTH // 3
    return f"{text[:start]}…{text[start - _MAX_LABEL_LENGTH :]}"


def add_legend(figure: Figure, handles: Mapping[str, Any]) -> None:
    """Puts it below the panels, in as many columns as fit, and makes the figure taller by as much."""
    width, height = figure.get_size_inches()
    labels = [label(name) for name in handles]
    column_width = 0.5 + _INCHES_PER_CHARACTER * max(map(len, labels))
    columns = max(1, min(len(handles), int(width / column_width)))
    figure.set_size_inches(width, height + 0.17 * math.ceil(len(handles) / columns))
    figure.legend(list(handles.values()), labels, loc="outside lower center", ncols=columns, frameon=False, fontsize=8)


def finish(panel: Any, x: str, y: str, title: str = "") -> None:
    panel.set(xlabel=_AXIS_LABELS.get(x, x), ylabel=y)
    panel.set_title(title, fontsize=9, wrap=True)
    panel.grid(alpha=0.25)
    panel.tick_params(labelsize=matplotlib.rcParams["font.size"])


def curves(groups: Groups, x: str, y: str, title: str = "", width: float | None = None, small: bool = False) -> Figure:
    """Training curves, coloured by group: the mean over seeds, in a band from the lowest to the highest.

    A `small` figure has no legend.
    """
    screen_size = (3.6, 2.7) if small else (7.5, 4)
    size = (width, 0.7 * width) if width else screen_size
    with styled(for_print=bool(width)):
        figure = Figure(figsize=size, layout="constrained")
        panel = figure.subplots()
        handles = {}
        for index, (name, replicate_sets) in enumerate(groups.items()):
            for histories in replicate_sets:
                if curve := _draw_band(panel, histories, x, y, line_style(index)):
                    handles[name] = curve
        if x in X_AXES and _differ_widely_in_length(panel.lines):
            log_axis(panel.xaxis)
        finish(panel, x, y, title)
        if handles and not small:
            add_legend(figure, handles)
    return figure


def _differ_widely_in_length(lines: Sequence[Any]) -> bool:
    ends = [line.get_xdata()[-1] for line in lines]
    return bool(ends) and max(ends) > _WIDEST_LINEAR_SPAN * min(ends)


def _draw_band(panel: Any, histories: Sequence[History], x: str, y: str, style: dict[str, Any]) -> Any:
    """It ends with the shortest run, since a mean over fewer seeds would jump there."""
    runs = [
        {line["step"]: (line[x], line[y]) for line in history if line.get(x) is not None and line.get(y) is not None}
        for history in histories
    ]
    runs = [run for run in runs if run]
    steps = sorted(set.intersection(*map(set, runs))) if runs else []
    if not steps:
        return None
    xs_RT, ys_RT = np.array([[run[step] for step in steps] for run in runs], float).transpose(2, 0, 1)
    xs_T = xs_RT.mean(axis=0)
    marker = "o" if len(steps) < _MIN_POINTS_WITHOUT_MARKERS else None
    (curve,) = panel.plot(xs_T, ys_RT.mean(axis=0), linewidth=1.2, marker=marker, markersize=3, **style)
    if len(runs) > 1:
        panel.fill_between(xs_T, ys_RT.min(axis=0), ys_RT.max(axis=0), color=style["color"], alpha=0.2, linewidth=0)
    return curve


def trends(
    groups: Mapping[str, Sequence[tuple[float, float]]], x: str, y: str, title: str, width: float | None = None
) -> Figure:
    """Each group's (x, y) points, and a line through the mean y at each x."""
    with styled(for_print=bool(width)):
        figure = Figure(figsize=(width, 0.7 * width) if width else (6, 3.8), layout="constrained")
        panel = figure.subplots()
        handles = {}
        for index, (name, points) in enumerate(groups.items()):
            style = line_style(index)
            xs, ys = np.array(points).T
            distinct_xs = np.unique(xs)
            means = [ys[xs == value].mean() for value in distinct_xs]
            panel.plot(xs, ys, "o", color=style["color"], markersize=3)
            (handles[name],) = panel.plot(distinct_xs, means, **style)

        all_xs = sorted({value for points in groups.values() for value, _ in points})
        _scale_for_setting(panel, x, all_xs)
        finish(panel, x, y, title)
        if any(groups):
            add_legend(figure, handles)
    return figure


def _scale_for_setting(panel: Any, key: str, values: Sequence[float]) -> None:
    """The axis is logarithmic for a rate, and for values that span a wide range. `values` are in order."""
    least_positive = min((value for value in values if value > 0), default=1)
    if not key.endswith((".lr", ".lr_scale")) and max(values) <= 20 * least_positive:
        return
    if min(values) > 0:
        panel.set_xscale("log")
    else:
        panel.set_xscale("symlog", linthresh=least_positive)  # It has a place for 0.
    panel.minorticks_off()
    most_ticks = int(1.5 * panel.figure.get_figwidth() / panel.get_gridspec().ncols)
    ticks = values[:: math.ceil(len(values) / max(2, most_ticks))]
    panel.set_xticks(ticks, [f"{tick:.3g}" for tick in ticks])


def _panels(
    count: int, width: float | None, inches_each: float, height_each: float, **options: Any
) -> tuple[Figure, Any]:
    """A figure with `count` panels, as many across as its width allows."""
    across = min(count, max(1, int(width / (inches_each if count <= 3 else 1.6))) if width else _MAX_PANELS_ACROSS)
    down = math.ceil(count / across)
    figure = Figure(
        figsize=(width or max(_SCREEN_INCHES, 2 + inches_each * across), 0.3 + down * height_each), layout="constrained"
    )
    panels = figure.subplots(down, across, squeeze=False, **options).ravel()
    for unused in panels[count:]:
        unused.set_axis_off()
    return figure, panels[:count]


def tuning(all_curves: Sequence[TuningCurve], title: str, width: float | None = None) -> Figure:
    """A panel for each tuned key. A ring marks each variant's best value, and a cross at the top one that diverged."""
    panel_keys = list(dict.fromkeys((curve.key, curve.metric) for curve in all_curves))
    variants = list(dict.fromkeys(curve.variant for curve in all_curves))
    with styled(for_print=bool(width)):
        figure, panels = _panels(len(panel_keys), width, 3, 1.6 if width else 3.3)
        handles = {}
        for panel, (key, metric) in zip(panels, panel_keys, strict=True):
            shown = [curve for curve in all_curves if (curve.key, curve.metric) == (key, metric)]
            if _are_far_apart(shown):
                shown = [_from_its_best(curve) for curve in shown]
                metric = f"{metric}, less its best"
            values = [value for curve in shown for value in curve.values]
            are_numbers = search.are_numbers(values)
            for curve in shown:
                xs = list(curve.values if are_numbers else map(label, curve.values))
                style = line_style(variants.index(curve.variant))
                handles[curve.variant] = _draw_search(panel, curve, xs, style)
            if are_numbers:
                _scale_for_setting(panel, key, sorted(set(values)))
            finish(panel, key, metric)
        figure.suptitle(title, fontsize=9)
        add_legend(figure, handles)
    return figure


def _best_score(curve: TuningCurve) -> float:
    return curve.scores[list(curve.values).index(curve.best)] or 0.0


def _are_far_apart(all_curves: Sequence[TuningCurve]) -> bool:
    """Whether one axis would flatten them, as it does the losses of two objectives."""
    best_scores = [_best_score(curve) for curve in all_curves]
    return max(best_scores) > 3 * min(best_scores) > 0


def _from_its_best(curve: TuningCurve) -> TuningCurve:
    return curve._replace(scores=[None if score is None else score - _best_score(curve) for score in curve.scores])


def _draw_search(panel: Any, curve: TuningCurve, xs: list[Any], style: dict[str, Any]) -> Any:
    scores = np.array(curve.scores, float)
    (line,) = panel.plot(xs, scores, marker="o", markersize=3, linewidth=1.2, **style)
    for x, value, score in zip(xs, curve.values, scores, strict=True):
        if np.isnan(score):
            panel.plot([x], [0.97], "x", color=style["color"], transform=panel.get_xaxis_transform())
        elif value == curve.best:
            panel.plot([x], [score], "o", color=style["color"], markersize=8, markerfacecolor="none")
    return line


def intervals(rows: Sequence[dict[str, Any]], title: str, width: float | None = None) -> Figure:
    """A forest plot for each metric: every variant's mean, its 95% confidence interval, and its value at each seed.

    `rows` are from `verdicts.judge`, each with its `sweep` and its `values`. The colours show the verdicts, or if
    there are several sweeps, the sweep.
    """
    rows = [row for row in rows if row["seeds"]]
    # A metric that only one variant has compares nothing.
    variant_counts = collections.Counter(row["metric"] for row in rows)
    rows = [row for row in rows if variant_counts[row["metric"]] > 1] or rows
    metric_names, variants, sweeps = (
        list(dict.fromkeys(row[key] for row in rows)) for key in ("metric", "variant", "sweep")
    )
    require(metric_names, "no run has finished, so there is nothing to plot")

    labels = [_wrapped(name, width or _SCREEN_INCHES) for name in variants]
    label_lines = 1 + max(text.count("\n") for text in labels)
    row_height = (0.2 if width else 0.3) * max(1, 0.7 * len(sweeps), 0.75 * label_lines)
    with styled(for_print=bool(width)):
        figure, panels = _panels(len(metric_names), width, 3, 0.6 + row_height * len(variants), sharey=True)
        handles = {}
        for panel, metric in zip(panels, metric_names, strict=True):
            for row in rows:
                if row["metric"] != metric:
                    continue
                sweep_index = sweeps.index(row["sweep"])
                y = variants.index(row["variant"]) + 0.8 * ((sweep_index + 0.5) / len(sweeps) - 0.5)
                if len(sweeps) > 1:
                    name = row["sweep"]
                    colour = line_style(sweep_index)["color"]
                else:
                    name = row["verdict"] or "baseline or untested"
                    colour = _VERDICT_COLOURS.get(row["verdict"], "black")
                handles[name] = _draw_interval(panel, row, y, colour, offset=0.25 / len(sweeps))
            panel.set(xlabel=metric, ylim=(len(variants) - 0.4, -0.6))
            panel.set_yticks(range(len(variants)), labels)
            panel.grid(axis="x", alpha=0.25)
        figure.suptitle(format_value(title), fontsize=10, wrap=True)
        if len(handles) > 1:
            add_legend(figure, handles)
    return figure


def _wrapped(name: str, width: float) -> str:
    """On lines that take under half of the figure's width."""
    return textwrap.fill(label(name), max(12, int(0.42 * width / _INCHES_PER_CHARACTER)))


def _draw_interval(panel: Any, row: dict[str, Any], y: float, colour: str, offset: float) -> Any:
    if row["interval"]:
        panel.plot(row["interval"], [y, y], color=colour, marker="|", linewidth=1.2)
    if len(row["values"]) > 1:
        panel.plot(row["values"], np.full(len(row["values"]), y + offset), "|", color=GREY, markersize=4)
    (point,) = panel.plot([row["mean"]], [y], "o", color=colour, markersize=5)
    return point
