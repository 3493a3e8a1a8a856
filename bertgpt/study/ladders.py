"""Collects the points of a scaling fit, from runs or from a table, and draws the fit."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from bertgpt import config
from bertgpt.checkpoints import formats
from bertgpt.data.tables import columns
from bertgpt.data.tables.columns import Columns, Wanted
from bertgpt.model import cost
from bertgpt.model.transformer import Transformer
from bertgpt.study import plots, results, scaling
from bertgpt.study.grids import shown
from bertgpt.study.scaling import Law, Points
from bertgpt.utils import console, figures
from bertgpt.utils.errors import nearest, require

# What a ladder varies by its nature.
_SIZE = [f"model.{name}" for name in "width heads kv_heads head_size mlp_width encoder_layers decoder_layers".split()]
_RUNGS = {*_SIZE, *config.LENGTH_KEYS, "branch", "seed", "data.seed", "variant"}
_ADVICE = "fit each value apart with --by, or take the best with --best-of"
_NAMES = {
    "parameters": "parameters params model_size n size".split(),
    "non-embedding": "non_embedding_parameters params_no_embed non_embedding_params".split(),
    "tokens": "tokens training_tokens train_tokens d".split(),
    "flops": "flops training_flop training_flops flop compute c".split(),
    "loss": "loss valid_loss val_loss validation_loss".split(),
}


@dataclass(frozen=True)
class Choice:
    """The flags of `scaling`."""

    by: Sequence[str] = ()
    best_of: Sequence[str] = ()
    metric: str | None = None
    count: str = "total"
    columns: str = ""
    drop_highest: int = 0


class _Point(NamedTuple):
    group: str | None
    choice: str
    values: Sequence[float]


def _titles(keys: Sequence[str], values: Sequence[Any]) -> str | None:
    return (
        shown(values[0]) if len(keys) == 1 else ", ".join(f"{k}={shown(v)}" for k, v in zip(keys, values, strict=True))
    ) or None


def from_runs(names: Sequence[str], choice: Choice) -> dict[str | None, Points]:
    entries = [entry for entry in results.gather(names)[0] if entry.record]
    require(entries, f"{', '.join(names)} holds no pretraining run")
    unfinished = [entry.name for entry in entries if not entry.is_trained]
    require(
        not unfinished,
        f"{', '.join(unfinished[:3])} is unfinished, and a loss from before the end of its schedule "
        "would bend the fit: finish it, or name the others",
    )
    known, metric = (
        {key for entry in entries for key in entry.settings},
        results.full_name(choice.metric or "valid/loss", entries),
    )
    for key in (*choice.by, *choice.best_of):
        require(key in known, f"no run has the setting {key}: the nearest is {nearest(key, known)}")

    groups, found = collections.defaultdict(list), []
    for entry in entries:
        groups[_titles(choice.by, [entry.settings.get(key) for key in choice.by])].append(entry)
    for group, members in groups.items():
        others = [key for key in results.differing(members) if key not in {*_RUNGS, *choice.best_of}]
        require(
            not others,
            f"the runs also differ in {', '.join(others)}: {_ADVICE}",
        )
        require(not (why := results.why_not_comparable(metric, members)), str(why))
        for entry in members:
            parts = cost.parameters(Transformer(*formats.shape(entry.record)[:2]))
            size, loss = sum(parts.values()) - parts["embeddings"] * (choice.count != "total"), entry.final.get(metric)
            require(isinstance(loss, float) and loss > 0, f"{entry.name} has no positive {metric}")
            own = repr([entry.settings.get(key) for key in choice.best_of])
            found.append(_Point(group, own, (size, entry.final["tokens"], entry.final["flops"], entry.final[metric])))
    return _grouped(found, choice)


def from_table(name: str, choice: Choice) -> dict[str | None, Points]:
    pairs = [part.partition("=") for part in choice.columns.split(",") if part]
    asked = {role.strip(): column for role, _, column in pairs} | ({"loss": choice.metric} if choice.metric else {})
    require(
        asked.keys() <= set(Points._fields) and all(asked.values()),
        "--columns is like parameters=COL,tokens=COL,flops=COL,loss=COL",
    )
    table = Wanted([name]).open(also=[*asked.values(), *(usual for names in _NAMES.values() for usual in names)])
    chosen = {
        role: [table.exactly(asked[role])] if role in asked else _usual(table, role, choice.count)
        for role in Points._fields
    }
    for role, found in chosen.items():
        needed = role in ("parameters", "loss") or not chosen["tokens"] + chosen["flops"]
        require(
            len(found) == 1 or not (found or needed),
            f"{name}: cannot tell which column holds {role}; give --columns {role}=COL, from {table.listing()}",
        )
    by, best_of = ([table.exactly(key) for key in keys] for keys in (choice.by, choice.best_of))
    _refuse_hidden_settings(
        table, [*chosen["parameters"], *(chosen["tokens"] or chosen["flops"]), *by], best_of + chosen["loss"]
    )

    rows, roles = list(table.rows(chosen | {"by": by, "best of": best_of})), [role for role in chosen if chosen[role]]
    numbers = {
        role: np.array(columns.as_numbers([(where, cells[n]) for where, cells in rows])) for n, role in enumerate(roles)
    }
    for role, values in numbers.items():
        require(values.min() > 0, f"{rows[values.argmin()][0]}: {role} must be above 0")
    if "tokens" not in numbers:
        numbers["tokens"] = numbers["flops"] / (6 * numbers["parameters"])
    numbers.setdefault("flops", 6 * numbers["parameters"] * numbers["tokens"])
    settings = [cells[len(roles) :] for _, cells in rows]
    points = [
        _Point(_titles(by, own[: len(by)]), repr(own[len(by) :]), [numbers[role][n] for role in Points._fields])
        for n, own in enumerate(settings)
    ]
    return _grouped(points, choice)


def _usual(table: Columns, role: str, count: str) -> list[str]:
    found = table.usual(_NAMES["non-embedding" if role == "parameters" and count != "total" else role])
    return found or [name for name in table.table.columns if role == "loss" and "loss" in name.lower()]


def _refuse_hidden_settings(found: Columns, same: list[str], allowed: list[str]) -> None:
    """A column of a few values that tells apart many runs of one size and length is a setting."""
    table = found.table.columns
    keys = list(zip(*(map(str, table[name]) for name in same), strict=True))
    for name, cells in table.items():
        apart = len(set(zip(keys, map(str, cells), strict=True))) - len(set(keys))
        is_setting = (
            name not in allowed and "seed" not in name.lower() and len(set(map(str, cells))) <= min(10, len(cells) / 2)
        )
        require(
            not is_setting or 5 * apart < len(keys),
            f"the runs also differ in {name!r}: {_ADVICE}",
        )


def _grouped(found: list[_Point], choice: Choice) -> dict[str | None, Points]:
    groups = {}
    for group in dict.fromkeys(point.group for point in found):
        own = [point for point in found if point.group == group]
        values = np.array([point.values for point in (_best(own) if choice.best_of else own)], float)
        kept = np.sort(np.argsort(values[:, 3], kind="stable")[: max(0, len(values) - choice.drop_highest)])
        if len(kept) < len(own):
            console.say(f"Using {len(kept)} of {len(own)} runs{f' of {group}' if group else ''}.")
        groups[group] = Points(*values[kept].T)
    return groups


def _best(points: list[_Point]) -> list[_Point]:
    """At each size and length, the seeds of the choice with the lowest mean."""
    starts = scaling.distinct(np.array([point.values[1] for point in points]))
    cells: dict[Any, dict[str, list[_Point]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for point in points:
        cells[point.values[0], np.searchsorted(starts, point.values[1], "right")][point.choice].append(point)
    return [
        point
        for cell in cells.values()
        for point in min(cell.values(), key=lambda own: float(np.mean([p.values[3] for p in own])))
    ]


def draw(groups: dict[str | None, Points], fits: Sequence[dict[str, Any]]) -> Figure:
    """For each group: the runs beside the fitted curves, the fit's errors, and any IsoFLOP minima."""
    across = 2 + any(found["isoflop"]["minima"] for found in fits)
    with figures.styled():
        figure = Figure(figsize=(4.3 * across, 3.5 * len(groups)), layout="constrained")
        for panels, (group, points), found in zip(
            figure.subplots(len(groups), across, squeeze=False), groups.items(), fits, strict=True
        ):
            law = Law(*(found[name] for name in Law._fields))
            _draw_law(panels[0], points, law, f"{group}: " if group else "")
            panels[1].scatter(
                points.flops,
                100 * (law(points.parameters, points.tokens) / points.loss - 1),
                s=12,
                color=plots.COLOURS[0],
            )
            panels[1].axhline(0, color="grey", linewidth=0.8)
            panels[1].set(xlabel="FLOPs", ylabel="error of the fit, %")
            if across == 3:
                _draw_minima(panels[2], points, found["isoflop"]["minima"])
            for panel in panels:
                panel.grid(alpha=0.25)
                if panel.has_data():
                    plots.log_axis(panel.xaxis)
    return figure


def _draw_law(panel: Any, points: Points, law: Law, title: str) -> None:
    from matplotlib import colormaps, colors

    sizes, shade = np.unique(points.parameters), colors.LogNorm(points.parameters.min(), 1.5 * points.parameters.max())
    panel.scatter(points.tokens, points.loss, s=14, c=points.parameters, norm=shade, cmap="viridis")
    tokens = np.geomspace(points.tokens.min(), points.tokens.max())
    for size in np.unique(sizes[np.linspace(0, len(sizes) - 1, 6).round().astype(int)]):
        panel.plot(
            tokens, law(size, tokens), color=colormaps["viridis"](shade(size)), linewidth=1, label=f"N = {size:.3g}"
        )
    panel.set(xlabel="tokens", ylabel="loss")
    panel.set_title(
        f"{title}{law.E:.3g} + {law.A:.3g} / N^{law.alpha:.3f} + {law.B:.3g} / D^{law.beta:.3f}", fontsize=9
    )
    panel.legend(frameon=False, fontsize=7)


def _draw_minima(panel: Any, points: Points, minima: Sequence[dict[str, float]]) -> None:
    for index, group in enumerate(scaling.budgets(points)):
        if own := [
            found for found in minima if 0.999 * group.flops.min() <= found["flops"] <= 1.001 * group.flops.max()
        ]:
            sizes, colour = np.geomspace(group.parameters.min(), group.parameters.max()), plots.look(index)["color"]
            panel.scatter(group.parameters, group.loss, s=8, color=colour)
            panel.plot(sizes, np.polyval(scaling.parabola(group), np.log(sizes)), color=colour, linewidth=1)
            panel.plot(own[0]["parameters"], own[0]["loss"], "k*", markersize=8)
    panel.set(xlabel="parameters", ylabel="loss")
    panel.set_title("IsoFLOP curves, and their minima", fontsize=9)
