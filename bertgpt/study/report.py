"""Compares runs and sweeps: a ranked table with the settings that differ, plots, and a self-contained HTML page."""

import collections
import html
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib.figure import Figure

from bertgpt.study import comparable, layer_plots, plots, results
from bertgpt.study.entries import Entry, differing_settings, full_metric_name, is_named, short_names
from bertgpt.study.grids import Grid, format_value
from bertgpt.study.results import Sweep
from bertgpt.study.scaling import live
from bertgpt.study.scaling import plots as scaling_plots
from bertgpt.study.transfer_findings import Findings
from bertgpt.utils import figures
from bertgpt.utils import metric as declarations
from bertgpt.utils.errors import nearest, require

_X_AXIS_SYNONYMS = {"steps": "step", "time": "seconds"}
_CSS = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1b1b1b; background: #fff }
body { max-width: 1400px; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
.wide { overflow-x: auto; margin-bottom: 1em }
th, td { text-align: left; padding: .25em 1.2em .25em 0; border-bottom: 1px solid #ddd; white-space: nowrap }
.note { border-left: 3px solid #e69f00; padding-left: .7em; overflow-wrap: anywhere }
svg { max-width: 100%; height: auto }
.curves { display: grid; grid-template-columns: repeat(auto-fit, minmax(280px, 1fr)) }
.key { display: inline-block; margin-right: 1.5em }
.key i { display: inline-block; width: 2em; margin-right: .4em; vertical-align: middle }
"""
_HEAD = (
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    f"<title>bertgpt report</title><style>{_CSS}</style>"
)


@dataclass
class Report:
    entries: list[Entry]
    sweeps: list[Sweep]
    metric: str  # What the runs are ranked by.
    by: str | None = None  # The setting that the curves are coloured by.
    tracked: Sequence[live.Tracked] = ()  # The runs that have a forecast.

    @classmethod
    def of(cls, folders: Sequence[str], metric: str | None, by: str | None) -> "Report":
        entries, sweeps = results.gather(folders)
        require(entries, f"no run in {', '.join(folders)} has begun")
        if by is not None:
            settings = {key for entry in entries for key in entry.settings}
            require(by in settings, f"--by {by}: no run has that setting; the nearest is {nearest(by, settings)}")
        if metric is None or metric == "layers":
            return cls(entries, sweeps, _default_metric(entries, sweeps), by)
        metric = full_metric_name(metric, entries)
        return cls(entries, sweeps, metric, by)

    @property
    def why_not_comparable(self) -> str | None:
        return comparable.why_not_comparable(self.metric, self.entries)

    @property
    def is_one_sweep(self) -> bool:
        return len(self.sweeps) == 1 and all(entry.variant for entry in self.entries)

    def rows(self) -> list[dict[str, Any]]:
        """The fields of `--json` for each run, best first."""
        ranked = self._ranked()
        ranks = {entry.path: rank for rank, entry in enumerate(ranked, 1)}
        unranked = [entry for entry in self.entries if entry.path not in ranks]
        paths = [entry.path for entry in self.entries]
        names = dict(zip(paths, short_names(self.entries), strict=True))
        differing = differing_settings(self.entries)
        return [
            {
                "run": entry.name,
                "name": names[entry.path],
                "settings": {key: entry.settings.get(key) for key in differing},
                "metrics": entry.final_metrics,
                "state": entry.state,
                "rank": ranks.get(entry.path),
            }
            for entry in (*ranked, *unranked)
        ]

    def _ranked(self) -> list[Entry]:
        """The finished runs, best first. None is ranked unless the metric is comparable across all."""
        if self.why_not_comparable:
            return []
        sign = 1 if self._lower_is_better else -1
        return sorted(self._scored(), key=lambda entry: sign * entry.final_metrics[self.metric])

    @property
    def _lower_is_better(self) -> bool:
        declared = self.sweeps[0].metric(self.metric) if self.sweeps else declarations.of(self.metric)
        return declared.lower_is_better

    def _scored(self) -> list[Entry]:
        """The finished runs that have a number for the metric."""
        finished = [entry for entry in self.entries if entry.state == "finished"]
        return [entry for entry in finished if isinstance(entry.final_metrics.get(self.metric), int | float)]

    def runs(self) -> Grid:
        """The table with a row for each run."""
        metric_columns = (self.metric, "valid/loss", "valid/bits_per_byte", "step", "tokens", "flops")
        table_rows = []
        for row in self.rows():
            state, _, _error = row["state"].partition(":")
            settings = {
                f"config.{key}" if key in metric_columns else key: value for key, value in row["settings"].items()
            }
            settings.pop("variant", None)
            table_rows.append(
                {
                    "rank": row["rank"],
                    "run": row["name"],
                    **{name: row["metrics"].get(name) for name in metric_columns},
                    **settings,
                    "state": None if state == "finished" else state,
                }
            )
        order = "lowest" if self._lower_is_better else "highest"
        notes = [self.why_not_comparable or f"Ranked by {self.metric}, {order} first."]
        if not self.is_one_sweep:  # A sweep's table of verdicts has this note already.
            notes += comparable.mixed_precision_notes(self.entries)
        return Grid(table_rows, notes)

    def verdicts(self) -> list[Grid]:
        """Each sweep's table of significance tests."""
        return [sweep.grid() for sweep in self.sweeps]

    def groups(self) -> plots.Groups:
        """The runs' curves, grouped by the setting `by`. Without it, a group is a variant, or runs that are alike."""
        names = dict(zip((entry.path for entry in self.entries), short_names(self.entries), strict=True))
        groups = collections.defaultdict(list)
        for replicates in _replicates(self.entries):
            first = replicates[0]
            histories = [entry.history for entry in replicates if entry.history]
            if histories:
                groups[self._group_name(first, [names[entry.path] for entry in replicates])].append(histories)
        return groups

    def _group_name(self, entry: Entry, run_names: Sequence[str]) -> str:
        if self.by:
            return f"{self.by}={format_value(entry.settings.get(self.by))}"
        if not entry.variant:
            return ", ".join(run_names)
        if len(self.sweeps) > 1:
            sweep_and_variant, _, _seed = run_names[0].rpartition("/")
            return sweep_and_variant
        return entry.variant

    def plot(self, x: str, y: str | None, width: float | None = None) -> Figure:
        """The figure for `--x` and `--y`: intervals, tuning curves, a metric against a setting, or training curves.

        `width` is in inches, for print. Such a figure has no title, unless that is a warning.
        """
        if x == "variant":
            require(self.sweeps, "--x variant needs a sweep")
            question = self.sweeps[0].record["question"] if len(self.sweeps) == 1 and not width else ""
            title = _warning(self.why_not_comparable, width) or question
            return _plot_intervals(self.sweeps, title, width, only=self.metric if y else None)
        if x == "tuning":
            require(any(sweep.tunings for sweep in self.sweeps), "--x tuning needs a sweep that has tuned a variant")
            return _plot_tuning(self.sweeps, width)

        x = _X_AXIS_SYNONYMS.get(x, x)
        if y == "layers":
            measured = [entry for entry in self.entries if layer_plots.quantities(entry.history)]
            require(len(measured) == 1, f"--y layers needs one run with log.layers=true, and found {len(measured)}")
            return layer_plots.draw(measured[0].history)
        logged = self._logged_metrics()
        if x not in logged and any(x in entry.settings for entry in self.entries):
            return self._plot_against_setting(x, width)

        y = self.metric if y or self.metric in logged else "valid/loss"
        for name in (x, y):
            require(name in logged, f"no run logs {name} as it trains: choose from {', '.join(logged)}")
        return plots.curves(self.groups(), x, y, _warning(comparable.why_not_comparable(y, self.entries), width), width)

    def _plot_against_setting(self, key: str, width: float | None) -> Figure:
        """The final metric of each finished run. A line joins the runs that differ only in `key` and the seed."""
        scored = [entry for entry in self._scored() if isinstance(entry.settings.get(key), int | float)]
        require(scored, f"--x {key}: no finished run has a number for both that and {self.metric}")
        all_settings = [entry.downstream | entry.settings for entry in scored]
        candidates = [*_differing_beyond_seed(scored), *(other for entry in scored for other in entry.downstream)]
        named_by = [other for other in dict.fromkeys(candidates) if other not in ("variant", self.by)]
        named_by = [other for other in named_by if not _follows(other, key, all_settings)]
        points: dict[str, list[tuple[float, float]]] = collections.defaultdict(list)
        for entry, settings in zip(scored, all_settings, strict=True):
            parts = [format_value(settings.get(self.by))] if self.by else []
            parts += [f"{other}={settings.get(other)}" for other in named_by]
            points[", ".join(parts)].append((settings[key], entry.final_metrics[self.metric]))
        return plots.trends(points, key, self.metric, _warning(self.why_not_comparable, width), width)

    def _logged_metrics(self) -> list[str]:
        lines = [line for entry in self.entries for line in entry.history]
        return list(dict.fromkeys(name for line in lines for name in line))

    def page(self) -> str:
        """The report as HTML that needs no other file."""
        body = [
            *self._sweeps_html(),
            "<h2>Runs</h2>",
            self.runs().html(),
            *self._forecasts_html(),
            *self._curves_html(),
            *self._layers_html(),
        ]
        return "\n".join(['<!doctype html><html lang="en">', f"<head>{_HEAD}</head><body>", *body, "</body></html>\n"])

    def _sweeps_html(self) -> Iterator[str]:
        for sweep in self.sweeps:
            grid = sweep.grid()
            yield f"<h2>{html.escape(sweep.record['question'] or sweep.name)}</h2>"
            yield grid.html()
            if findings := Findings(sweep.entries):
                yield _inline_svg(findings.figure())
            elif any(row["seeds"] for row in grid.rows):
                yield _inline_svg(_plot_intervals([sweep], title=""))
            if any(tuning["searches"] for tuning in sweep.tunings.values()):
                yield "<h3>Tuning</h3>"
                yield _inline_svg(_plot_tuning([sweep]))

    def _forecasts_html(self) -> Iterator[str]:
        if self.tracked:
            yield "<h2>Forecasts</h2>"
            yield live.table(self.tracked).html()
            yield _inline_svg(scaling_plots.live(self.tracked))

    def _curves_html(self) -> Iterator[str]:
        groups = self.groups()
        legend = "".join(_legend_entry(index, name) for index, name in enumerate(groups))
        logged = self._logged_metrics()
        usual = dict.fromkeys((self.metric, "valid/loss", "valid/bits_per_byte", "train/loss"))
        for metric in usual:
            if metric not in logged:
                continue
            note = comparable.why_not_comparable(metric, self.entries)
            curves = "".join(_inline_svg(plots.curves(groups, x, metric, small=True)) for x in plots.X_AXES)
            yield f"<h2>{html.escape(metric)}</h2>"
            yield f'<p class="note">{html.escape(note)}</p>' if note else ""
            yield f"<p>{legend}</p>"
            yield f'<div class="curves">{curves}</div>'

        others = [name for name in logged if name.startswith(("train/", "eval/", "valid/ema_")) and name not in usual]
        if others:
            curves = "".join(_inline_svg(plots.curves(groups, "step", name, small=True)) for name in others)
            yield f'<h2>Other metrics</h2><p>{legend}</p><div class="curves">{curves}</div>'

    def _layers_html(self) -> Iterator[str]:
        """A figure for each run with `log.layers`. Of a sweep's, it takes the first seed's and those that diverged."""
        for entry, name in zip(self.entries, short_names(self.entries), strict=True):
            if layer_plots.quantities(entry.history) and (not entry.seed or entry.has_diverged):
                yield f"<h2>Layers of {html.escape(format_value(name))}</h2>"
                yield _inline_svg(layer_plots.draw(entry.history))


def _default_metric(entries: Sequence[Entry], sweeps: Sequence[Sweep]) -> str:
    """The first sweep's primary metric, or else the one that chooses the first run's best checkpoint."""
    name = sweeps[0].primary_metric if sweeps else f"valid/{entries[0].settings.get('eval.best') or 'loss'}"
    for entry in entries:
        for metric in entry.final_metrics:
            if is_named(metric, name):
                return metric
    return "valid/loss"


def _differing_beyond_seed(entries: Sequence[Entry]) -> list[str]:
    seed_keys = ["seed", "data.seed"]
    if all(entry.variant for entry in entries):  # A trial's `branch` names its trunk at its own seed.
        seed_keys.append("branch")
    return [key for key in differing_settings(entries) if key not in seed_keys]


def _replicates(entries: Sequence[Entry]) -> list[list[Entry]]:
    """The entries, in sets that differ only in their seed. Only such runs may be averaged."""
    keys = _differing_beyond_seed(entries)
    sets = collections.defaultdict(list)
    for entry in entries:
        if entry.variant:
            sets[str(entry.path.parent)].append(entry)
        else:  # Runs of different code or on different text can have the same settings.
            sets[repr([*map(entry.settings.get, keys), entry.record.get("code"), entry.record.get("data")])].append(
                entry
            )
    return list(sets.values())


def _follows(other: str, key: str, all_settings: Sequence[dict[str, Any]]) -> bool:
    """Whether `other` has one value at each value of `key`, as the steps have at each width under equal FLOPs."""
    pairs = {(settings[key], repr(settings.get(other))) for settings in all_settings}
    return len(pairs) == len({settings[key] for settings in all_settings})


def _warning(reason: str | None, width: float | None) -> str:
    """As a figure's title. Print has no room for the reason."""
    return "These runs do not compare." if reason and width else reason or ""


def _prefix(sweep: Sweep, sweeps: Sequence[Sweep]) -> str:
    return f"{sweep.name}/" if len(sweeps) > 1 else ""


def _plot_intervals(sweeps: Sequence[Sweep], title: str, width: float | None = None, only: str | None = None) -> Figure:
    """Of the sweeps' own metrics, or `only` one, which may be any."""
    rows = []
    for sweep in sweeps:
        shown = [row for row in sweep.comparison.rows if only in (None, row["metric"])]
        if only and not shown:
            shown = [sweep.summary(variant, only) for variant in sweep.record["variants"]]
        for row in shown:
            trials = [entry for entry in sweep.finished if entry.variant == row["variant"]]
            values = [entry.final_metrics.get(row["metric"]) for entry in trials]
            rows.append(row | {"sweep": sweep.name, "values": [value for value in values if value is not None]})
    return plots.intervals(rows, title, width)


def _plot_tuning(sweeps: Sequence[Sweep], width: float | None = None) -> Figure:
    curves = []
    for sweep in sweeps:
        for variant, tuning in sweep.tunings.items():
            for search in tuning["searches"]:
                name = _prefix(sweep, sweeps) + variant
                best = tuning["chosen"].get(search["key"])
                curves.append(
                    plots.TuningCurve(name, search["key"], search["metric"], search["values"], search["scores"], best)
                )
    costs = [sweep.tuning_cost for sweep in sweeps]
    total = results.TuningCost(*map(sum, zip(*costs, strict=True)))
    return plots.tuning(curves, "" if width else str(total), width)


def _legend_entry(index: int, name: str) -> str:
    style = plots.line_style(index)
    swatch = f'<i style="border-top: 3px {style["linestyle"]} {style["color"]}"></i>'
    return f'<span class="key">{swatch}{html.escape(format_value(name))}</span>'


def _inline_svg(figure: Figure) -> str:
    """The figure as an `<svg>` element. Inside a page it needs no XML prologue, metadata or namespaces."""
    document = figures.render(figure, "svg").decode()
    element = document[document.index("<svg") :]
    return re.sub(r'<metadata>.*?</metadata>| xmlns(:\w+)?="[^"]*"', "", element, flags=re.DOTALL)
