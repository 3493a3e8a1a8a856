"""The figure for `log.layers`: a panel for each quantity, with a curve for each layer."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from bertgpt.study import plots
from bertgpt.study.grids import format_value
from bertgpt.training.metrics import Line
from bertgpt.utils.figures import styled

_PANELS_ACROSS = 3
_LOGARITHMIC = ("activation_rms", "grad_norm", "update_norm", "update_ratio")
_COLOUR_MAPS = {"encoder": "autumn", "decoder": "viridis"}
_MAX_LAYERS_IN_LEGEND = 12


def quantities(history: Sequence[Line]) -> dict[str, list[str]]:
    """Each quantity that the run logged by layer, with its places, such as `decoder.3` or `embedding`."""
    places = collections.defaultdict(list)
    for name in dict.fromkeys(name for line in history for name in line if name.startswith("layers/")):
        quantity, _, place = name.removeprefix("layers/").rpartition("/")
        places[quantity].append(place)
    return dict(sorted(places.items()))


def draw(history: Sequence[Line]) -> Figure:
    places_by_quantity = quantities(history)
    all_places = {place for places in places_by_quantity.values() for place in places}
    styles = _styles(sorted(all_places, key=_stack_and_layer))
    panels_down = math.ceil(len(places_by_quantity) / _PANELS_ACROSS)

    with styled():
        figure = Figure(figsize=(12, 0.4 + 2.6 * panels_down), layout="constrained")
        curves = {}
        for number, (quantity, places) in enumerate(places_by_quantity.items(), 1):
            panel = figure.add_subplot(panels_down, _PANELS_ACROSS, number)
            for place in places:
                name = f"layers/{quantity}/{place}"
                points = {line["step"]: line[name] for line in history if line.get(name) is not None}
                (curves[place],) = panel.plot(list(points), list(points.values()), ".-", markersize=3, **styles[place])
            if quantity in _LOGARITHMIC and panel.dataLim.ymax > 0:
                plots.log_axis(panel.yaxis)
            panel.set(xlabel="step", title=format_value(quantity))
            panel.grid(alpha=0.25)

        stride = math.ceil(len(styles) / _MAX_LAYERS_IN_LEGEND)
        shown = [place for index, place in enumerate(styles) if index % stride == 0 or "." not in place]
        labels = [format_value(place) for place in shown]
        figure.legend([curves[place] for place in shown], labels, loc="outside right center", frameon=False, fontsize=8)
    return figure


def _stack_and_layer(place: str) -> tuple[str, int]:
    stack, _, layer = place.partition(".")
    return stack, int(layer) if layer.isdecimal() else -1


def _styles(places: list[str]) -> dict[str, dict[str, Any]]:
    """A stack's layers run through one colour map. The parameters outside the layers are grey."""
    styles = {}
    outside_count = 0
    for place in places:
        stack, layer = _stack_and_layer(place)
        if stack in _COLOUR_MAPS:
            depth = sum(other.startswith(f"{stack}.") for other in places)
            colour: Any = matplotlib.colormaps[_COLOUR_MAPS[stack]](0.85 * layer / max(1, depth - 1))
            styles[place] = {"color": colour, "linewidth": 1.2}
        else:
            dashes = [(4, 0), (4, 2), (1, 2), (6, 2, 1, 2)][outside_count % 4]
            styles[place] = {"color": plots.GREY, "linewidth": 1, "dashes": dashes}
            outside_count += 1
    return styles
