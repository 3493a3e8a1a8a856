"""The figures of a scaling study. Each takes a `width` in inches for print, or None for a screen."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps, colors
from matplotlib.figure import Figure

from bertgpt.study import plots
from bertgpt.study.scaling import isoflops
from bertgpt.study.scaling.analysis import Analysis
from bertgpt.study.scaling.forecasts import ScoreLaw
from bertgpt.study.scaling.law import Fit
from bertgpt.study.scaling.live import METRIC, Tracked
from bertgpt.utils import figures
from bertgpt.utils.errors import require

_MAX_CURVES = 6
_BAND_ROOM = 3  # A multiplier's band may have no end, so the axis stops at this factor beyond the medians.
_COST_LABELS = {"flops": "FLOPs", "seconds": "seconds of training"}
_MARKERS = "os^Dv<>p"


def draw(name: str, analysis: Analysis, width: float | None) -> Figure:
    with figures.styled(for_print=bool(width)):
        return _FIGURES[name](analysis, width)


def _grid(rows: int, columns: int, width: float | None) -> tuple[Figure, np.ndarray]:
    """`[rows, columns]` of panels. In one column of print they are stacked."""
    if width and width < 2.2 * columns:
        figure = Figure(figsize=(width, 0.58 * width * rows * columns), layout="constrained")
        return figure, figure.subplots(rows * columns, 1, squeeze=False).reshape(rows, columns)
    panel_width = width / columns if width else 4.6
    figure = Figure(figsize=(panel_width * columns, 0.75 * panel_width * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def _finish(panel: Any, x: str, y: str, title: str = "") -> None:
    plots.log_axis(panel.xaxis)
    plots.finish(panel, x, y, title)


def _band(panel: Any, xs: np.ndarray, draws_SX: np.ndarray, colour: str, alpha: float = 0.15) -> Any:
    low, middle, high = np.percentile(draws_SX, [2.5, 50, 97.5], axis=0)
    panel.fill_between(xs, low, high, color=colour, alpha=alpha, linewidth=0)
    return panel.plot(xs, middle, color=colour, linewidth=1)[0]


def _error_bar(panel: Any, x: float, y: float, interval: Sequence[float], colour: str) -> None:
    panel.plot([x], [y], "o", color=colour, markerfacecolor="white", markersize=3)
    panel.plot([x, x], interval, color=colour, marker="_", linewidth=0.8)


def _key(panel: Any, line: str, **style: Any) -> Any:
    """A legend's entry for a kind of mark."""
    return panel.plot([], [], line, color=plots.GREY, markersize=3, linewidth=1, **style)[0]


def _fit(analysis: Analysis, width: float | None) -> Figure:
    """For each ladder, the runs with the law's curves, and the residuals."""
    require(analysis.fits, "--figure fit needs a law, and none was fitted")
    figure, panel_rows = _grid(len(analysis.fits), 2, width)
    for (law_panel, error_panel), (name, fit) in zip(panel_rows, analysis.fits.items(), strict=True):
        _draw_law(law_panel, fit, name)
        error_panel.scatter(fit.points.flops, -100 * fit.residuals_R, s=10, color=plots.BLUE)
        error_panel.axhline(0, color=plots.GREY, linewidth=0.8)
        _finish(error_panel, "FLOPs", "error of the fit, %")
    return figure


def _draw_law(panel: Any, fit: Fit, name: str) -> None:
    points = fit.points
    if fit.is_curve:
        _draw_frontier(panel, fit, plots.BLUE)
        _finish(panel, "FLOPs", "loss", name)
        return
    size_norm = colors.LogNorm(points.parameters.min(), 1.5 * points.parameters.max())
    panel.scatter(points.tokens, points.loss, s=10, c=points.parameters, norm=size_norm, cmap="viridis")
    sizes = np.unique(points.parameters)
    evenly_spaced = np.linspace(0, len(sizes) - 1, _MAX_CURVES).round().astype(int)
    tokens = np.geomspace(points.tokens.min(), points.tokens.max())
    for size in np.unique(sizes[evenly_spaced]):
        colour = colormaps["viridis"](size_norm(size))
        panel.plot(tokens, fit.predict(fit.unmade(size, tokens)), color=colour, linewidth=1, label=f"N = {size:.3g}")
    panel.legend(frameon=False, fontsize=7)
    _finish(panel, "tokens", "loss", name)


def _draw_frontier(panel: Any, fit: Fit, colour: str, marker: str = "o", up_to: float = 0) -> Any:
    """The runs, and the least loss for each budget in its 95% band."""
    flops = np.geomspace(fit.points.flops.min(), max(fit.points.flops.max(), up_to))
    panel.plot(fit.points.flops, fit.points.loss, marker, color=colour, markersize=2.5)
    return _band(panel, flops, fit.frontier(np.log(flops)), colour)


def _isoflop(analysis: Analysis, width: float | None) -> Figure:
    """Each ladder's curves with their minima, then the best size of every ladder against compute."""
    ladders = [ladder for ladder in analysis.ladders if analysis.isoflops.get(ladder.name, {}).get("exponent")]
    require(ladders, "--figure isoflop needs two budgets that have three sizes or more with the best inside")
    count = len(ladders) + 1
    columns = min(count, 3)
    figure, panels = _grid(-(-count // columns), columns, width)
    for unused in panels.flat[count:]:
        unused.set_axis_off()
    summary = panels.flat[len(ladders)]
    for index, (panel, ladder) in enumerate(zip(panels.flat, ladders, strict=False)):
        _draw_isoflop_curves(panel, isoflops.curves(ladder.points))
        _finish(panel, "parameters", "loss", ladder.name)

        found = analysis.isoflops[ladder.name]
        flops, sizes = (np.array([minimum[key] for minimum in found["minima"]]) for key in ("flops", "parameters"))
        line = np.exp(np.polyval(np.polyfit(np.log(flops), np.log(sizes), 1), np.log(flops)))
        style = plots.line_style(index)
        label = "{} {:.2f} ({:.2f} to {:.2f})".format(
            plots.label(ladder.name) or "exponent", found["exponent"], *found["interval"]
        )
        summary.plot(flops, sizes, "o", color=style["color"], markersize=3)
        summary.plot(flops, line, linewidth=1, label=label, **style)
    plots.log_axis(summary.yaxis)
    summary.legend(frameon=False, fontsize=7)
    _finish(summary, "FLOPs", "best size, in parameters")
    return figure


def _draw_isoflop_curves(panel: Any, curves: Sequence[isoflops.Curve]) -> None:
    """A budget that is left out is dotted."""
    for curve, shade in zip(curves, np.linspace(0, 0.9, len(curves)), strict=True):
        colour = colormaps["viridis"](shade)
        grid, log_losses = curve.interpolated(curve.log_losses)
        panel.scatter(np.exp(curve.log_sizes), np.exp(curve.log_losses), s=6, color=colour)
        panel.plot(np.exp(grid), np.exp(log_losses), ":" if curve.edge else "-", color=colour, linewidth=1)
        if not curve.edge:
            minimum = curve.minimum()
            panel.plot(minimum["parameters"], minimum["loss"], "k*", markersize=5)
    least_losses = np.exp([curve.log_losses.min() for curve in curves])
    margin = 0.05 * np.ptp(least_losses)
    _, top = panel.get_ylim()
    panel.set_ylim(least_losses.min() - margin, min(top, least_losses.max() + 6 * margin))  # The far arms rise steeply.


def _multipliers(analysis: Analysis, width: float | None) -> Figure:
    """Loss against compute, and each multiplier in its 95% band. A hollow point is extrapolated."""
    require(analysis.comparisons, "--figure multipliers needs --baseline")
    cost = analysis.question.cost
    fits = list(analysis.frontiers.values())
    rivals = list(dict.fromkeys(fit.ladder.group for fit in fits if fit.ladder.group != analysis.study.baseline))
    style_of = dict(zip(rivals, _styles_but_black(), strict=False))
    style_of[analysis.study.baseline] = {"color": "black", "linestyle": "solid"}
    withins = list(dict.fromkeys(fit.ladder.within for fit in fits))
    marker_of = {within: _MARKERS[index % len(_MARKERS)] for index, within in enumerate(withins)}

    figure, ((loss_panel, panel),) = _grid(1, 2, width)
    handles = {}
    for fit in fits:
        style = style_of[fit.ladder.group]
        line = _draw_frontier(loss_panel, fit, style["color"], marker_of[fit.ladder.within])
        line.set_linestyle(style["linestyle"])
        handles[str(fit.ladder.group)] = line
    for within in filter(None, withins):
        (handles[within],) = panel.plot([], [], marker_of[within], color=plots.GREY, markersize=4)

    medians = [1.0]
    for comparison in analysis.comparisons:
        ladder = comparison.fit.ladder
        colour = style_of[ladder.group]["color"]
        shown_B = comparison.is_reached_B
        line = _band(panel, comparison.budgets_B[shown_B], np.exp(comparison.log_multipliers_SB[:, shown_B]), colour)
        line.set_linestyle(style_of[ladder.group]["linestyle"])
        faces = ["white" if is_extrapolated else colour for is_extrapolated in comparison.is_extrapolated_B[shown_B]]
        panel.scatter(
            *line.get_data(), s=16, marker=marker_of[ladder.within], facecolors=faces, edgecolors=colour, zorder=3
        )
        medians += list(line.get_ydata())
    panel.sharex(loss_panel)
    panel.axhline(1, color="black", linewidth=0.8)
    low, high = panel.get_ylim()
    panel.set_ylim(max(low, min(medians) / _BAND_ROOM), min(high, max(medians) * _BAND_ROOM))
    if max(medians) > 4 * min(medians):
        plots.log_axis(panel.yaxis)
    if any(comparison.is_extrapolated_B.any() for comparison in analysis.comparisons):
        handles["extrapolated"] = _key(panel, "o", markerfacecolor="white")
    has_best_sizes = any(not fit.is_curve for fit in fits)
    _finish(loss_panel, _COST_LABELS[cost], "loss (line: at the best size)" if has_best_sizes else "loss")
    _finish(panel, _COST_LABELS[cost], "compute multiplier" if cost == "flops" else "speed-up")
    plots.add_legend(figure, handles)
    return figure


def _styles_but_black() -> Iterator[dict[str, Any]]:
    return (style for style in map(plots.line_style, itertools.count()) if style["color"] != "#000000")


def _forecast(analysis: Analysis, width: float | None) -> Figure:
    """The runs, their frontier, and each forecast with its prediction interval. With a score, the second step too."""
    require(analysis.question.predict, "--figure forecast needs --predict")
    score = analysis.study.score
    figure, (panels,) = _grid(1, 2 if score else 1, width)
    handles = {}
    for index, (ladder, result) in enumerate(zip(analysis.ladders, analysis.results, strict=True)):
        colour = plots.line_style(index)["color"]
        fit = analysis.fits[ladder.name]
        predictions = result["predictions"]
        farthest = max((run["flops"] for run in predictions), default=0)
        handles[ladder.name or "runs, and the least loss"] = _draw_frontier(panels[0], fit, colour, up_to=farthest)
        for run in predictions:
            _error_bar(panels[0], run["flops"], run["loss"], run["interval"], colour)
        if score:
            _draw_score_law(panels[1], ScoreLaw(ladder, score, fit.rng("score")), predictions, colour)
            plots.finish(panels[1], "loss", score.name)
    _finish(panels[0], "FLOPs", "loss")
    plots.add_legend(figure, handles | {"forecast, 95%": _key(panels[0], "o", markerfacecolor="white")})
    return figure


def _draw_score_law(panel: Any, law: ScoreLaw, predictions: Sequence[dict[str, Any]], colour: str) -> None:
    shown_losses = [*law.losses_R, *(run["loss"] for run in predictions)]
    losses = np.linspace(min(shown_losses), max(shown_losses))
    panel.plot(law.losses_R, law.scores_R, "o", color=colour, markersize=2.5)
    _band(panel, losses, law.scores(losses), colour)
    for run in predictions:
        _error_bar(panel, run["loss"], run["score"], run["score_interval"], colour)


def live(all_tracked: Sequence[Tracked], width: float | None = None) -> Figure:
    """Each run's curve and its forecast."""
    with figures.styled(for_print=bool(width)):
        figure, ((panel,),) = _grid(1, 1, width)
        handles = {}
        for index, tracked in enumerate(all_tracked):
            colour = plots.line_style(index)["color"]
            forecast = tracked.forecast
            fit = tracked.forecaster.fit
            (handles[tracked.entry.name],) = panel.plot(*tracked.curve, "o-", color=colour, markersize=2.5, linewidth=1)
            if not fit.is_curve:
                tokens = np.linspace(0.2, 1) * forecast["tokens"]
                panel.plot(
                    tokens, fit.predict(fit.unmade(forecast["parameters"], tokens)), "--", color=colour, linewidth=1
                )
            _error_bar(panel, forecast["tokens"], forecast["loss"], forecast["interval"], colour)
        handles["forecast, 95%"] = _key(panel, "o", markerfacecolor="white")
        if not all(tracked.forecaster.fit.is_curve for tracked in all_tracked):
            handles["law, for a run that ends there"] = _key(panel, "--")
        plots.finish(panel, "tokens", METRIC)
        plots.add_legend(figure, handles)
    return figure


_FIGURES: dict[str, Callable[[Analysis, float | None], Figure]] = {
    "fit": _fit,
    "isoflop": _isoflop,
    "multipliers": _multipliers,
    "forecast": _forecast,
}
