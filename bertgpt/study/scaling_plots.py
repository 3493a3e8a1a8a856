"""Draws a fitted scaling law: the runs with the fitted curves, the residuals, and the IsoFLOP curves."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps, colors
from matplotlib.figure import Figure

from bertgpt.study import plots, scaling
from bertgpt.study.scaling import Law, Points
from bertgpt.utils import figures

_MAX_CURVES = 6


def draw(groups: dict[str | None, Points], fits: Sequence[dict[str, Any]]) -> Figure:
    """A row of panels for each group of runs. `fits` holds each group's result of `scaling.fit`."""
    has_minima = any(fit["isoflop"]["minima"] for fit in fits)
    panels_across = 3 if has_minima else 2
    with figures.styled():
        figure = Figure(figsize=(4.3 * panels_across, 3.5 * len(groups)), layout="constrained")
        panel_rows = figure.subplots(len(groups), panels_across, squeeze=False)
        for panels, (group, points), fit in zip(panel_rows, groups.items(), fits, strict=True):
            law = Law(*(fit[name] for name in Law._fields))
            _draw_law(panels[0], points, law, f"{group}: " if group else "")
            _draw_residuals(panels[1], points, law)
            if has_minima:
                _draw_isoflop(panels[2], points, fit["isoflop"]["minima"])
            for panel in panels:
                panel.grid(alpha=0.25)
                if panel.has_data():
                    plots.log_axis(panel.xaxis)
    return figure


def _draw_law(panel: Any, points: Points, law: Law, title_prefix: str) -> None:
    size_norm = colors.LogNorm(points.parameters.min(), 1.5 * points.parameters.max())
    panel.scatter(points.tokens, points.loss, s=14, c=points.parameters, norm=size_norm, cmap="viridis")

    sizes = np.unique(points.parameters)
    evenly_spaced = np.linspace(0, len(sizes) - 1, _MAX_CURVES).round().astype(int)
    tokens = np.geomspace(points.tokens.min(), points.tokens.max())
    for size in np.unique(sizes[evenly_spaced]):
        colour = colormaps["viridis"](size_norm(size))
        panel.plot(tokens, law(size, tokens), color=colour, linewidth=1, label=f"N = {size:.3g}")

    formula = f"{law.E:.3g} + {law.A:.3g} / N^{law.alpha:.3f} + {law.B:.3g} / D^{law.beta:.3f}"
    panel.set(xlabel="tokens", ylabel="loss")
    panel.set_title(title_prefix + formula, fontsize=9)
    panel.legend(frameon=False, fontsize=7)


def _draw_residuals(panel: Any, points: Points, law: Law) -> None:
    relative_errors = law(points.parameters, points.tokens) / points.loss - 1
    panel.scatter(points.flops, 100 * relative_errors, s=12, color=plots.BLUE)
    panel.axhline(0, color="grey", linewidth=0.8)
    panel.set(xlabel="FLOPs", ylabel="error of the fit, %")


def _draw_isoflop(panel: Any, points: Points, minima: Sequence[dict[str, float]]) -> None:
    for index, group in enumerate(scaling.isoflop_groups(points)):
        low = 0.999 * group.flops.min()
        high = 1.001 * group.flops.max()
        minimum = next((minimum for minimum in minima if low <= minimum["flops"] <= high), None)
        if minimum is None:
            continue
        colour = plots.line_style(index)["color"]
        sizes = np.geomspace(group.parameters.min(), group.parameters.max())
        panel.scatter(group.parameters, group.loss, s=8, color=colour)
        panel.plot(sizes, np.polyval(scaling.isoflop_parabola(group), np.log(sizes)), color=colour, linewidth=1)
        panel.plot(minimum["parameters"], minimum["loss"], "k*", markersize=8)
    panel.set(xlabel="parameters", ylabel="loss")
    panel.set_title("IsoFLOP curves, and their minima", fontsize=9)
