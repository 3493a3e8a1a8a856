"""Compares runs: a table of what differs, and a page that needs no other file."""

import collections
import html
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib.figure import Figure

from bertgpt.study import grids, plots, results
from bertgpt.study.grids import Grid
from bertgpt.study.results import Entry, Sweep
from bertgpt.utils import figures
from bertgpt.utils.errors import nearest, require
from bertgpt.utils.scores import lower_is_better

AXES = ("step", "tokens", "flops", "seconds")
_STYLE = """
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


@dataclass
class Report:
    entries: list[Entry]
    sweeps: list[Sweep]
    metric: str
    by: str | None = None

    @classmethod
    def of(cls, names: Sequence[str], metric: str | None, by: str | None) -> "Report":
        entries, sweeps = results.gather(names)
        require(entries, f"no run in {', '.join(names)} has begun")
        known = {key for entry in entries for key in entry.settings}
        require(
            by is None or by in known, f"--by {by}: no run has that setting; the nearest is {nearest(by or '', known)}"
        )
        if metric:
            return cls(entries, sweeps, results.full_name(metric, entries), by)
        judged = [found.record["metrics"][0] for found in sweeps] + [
            f"valid/{e.settings.get('eval.best') or 'loss'}" for e in entries
        ]
        there = [key for entry in entries for key in entry.final if key == judged[0] or key.endswith(f"/{judged[0]}")]
        return cls(entries, sweeps, next(iter(there), "valid/loss"), by)

    @property
    def obstacle(self) -> str | None:
        return results.why_not_comparable(self.metric, self.entries)

    @property
    def is_one_sweep(self) -> bool:
        return len(self.sweeps) == 1 and all(entry.variant for entry in self.entries)

    def rows(self) -> list[dict[str, Any]]:
        """The fields of `--json`, best first. Only finished runs whose figures are comparable have a rank."""
        wants_less = self.sweeps[0].wants_less if self.sweeps else lower_is_better
        keys, sign = results.differing(self.entries), 1 if wants_less(self.metric) else -1
        scored = [
            e for e in self.entries if e.state == "finished" and isinstance(e.final.get(self.metric), int | float)
        ]
        ranked = [] if self.obstacle else sorted(scored, key=lambda entry: sign * entry.final[self.metric])
        names = dict(zip((entry.path for entry in self.entries), results.short_names(self.entries), strict=True))
        return [
            {
                "run": entry.name,
                "name": names[entry.path],
                "settings": {key: entry.settings.get(key) for key in keys},
                "metrics": entry.final,
                "state": entry.state,
                "rank": number if number <= len(ranked) else None,
            }
            for number, entry in enumerate([*ranked, *(entry for entry in self.entries if entry not in ranked)], 1)
        ]

    def runs(self) -> Grid:
        shown = dict.fromkeys((self.metric, "valid/loss", "valid/bits_per_byte", "step", "tokens", "flops"))
        rows = [
            {
                "rank": row["rank"],
                "run": row["name"],
                **{key: row["metrics"].get(key) for key in shown},
                **{key: value for key, value in row["settings"].items() if key != "variant"},
                "state": None if row["state"] == "finished" else row["state"].partition(":")[0],
            }
            for row in self.rows()
        ]
        mixed = [] if self.is_one_sweep else results.mixed_precisions(self.entries)  # Its verdicts have the note.
        return Grid(rows, [self.obstacle or f"Ranked by {self.metric}.", *mixed])

    def verdicts(self) -> list[Grid]:
        return [found.grid() for found in self.sweeps]

    def groups(self) -> plots.Groups:
        """By `by`; or else a sweep's runs by variant, and others each alone."""
        found = collections.defaultdict(list)
        for entry, name in zip(self.entries, results.short_names(self.entries), strict=True):
            own = name.rpartition("/")[0] if len(self.sweeps) > 1 and entry.variant else entry.variant or name
            found[f"{self.by}={grids.shown(entry.settings.get(self.by))}" if self.by else own].append(entry.lines)
        return {name: runs for name, runs in found.items() if any(runs)}

    def plot(self, x: str, y: str | None) -> Figure:
        if x == "variant":
            require(len(self.sweeps) == 1, "--x variant needs one sweep")
            return _intervals(self.sweeps[0], self.sweeps[0].record["question"])
        logged, x = self._logged(), {"steps": "step", "time": "seconds"}.get(x, x)
        if x not in logged and any(x in entry.settings for entry in self.entries):
            return self._against_setting(x)
        y = self.metric if y or self.metric in logged else "valid/loss"
        for name in (x, y):
            require(name in logged, f"no run logs {name} as it trains: choose from {', '.join(logged)}")
        return plots.curves(self.groups(), x, y, results.why_not_comparable(y, self.entries) or "")

    def _against_setting(self, key: str) -> Figure:
        """The final metric of each finished run, and a line through the means."""
        found: dict[str, list[tuple[float, float]]] = collections.defaultdict(list)
        for entry in self.entries:
            x, y = entry.settings.get(key), entry.final.get(self.metric)
            if entry.state == "finished" and isinstance(x, int | float) and isinstance(y, int | float):
                found[grids.shown(entry.settings.get(self.by or ""))].append((x, y))
        require(found, f"--x {key}: no finished run has a number for both that and {self.metric}")
        return plots.trends(found, key, self.metric, self.obstacle or "")

    def _logged(self) -> list[str]:
        return list(dict.fromkeys(key for entry in self.entries for line in entry.lines for key in line))

    def page(self) -> str:
        parts, groups = [], self.groups()
        for found, grid in zip(self.sweeps, self.verdicts(), strict=True):
            parts += [f"<h2>{html.escape(found.record['question'] or found.name)}</h2>", grid.html()]
            parts += [_svg(_intervals(found, ""))] if any(row["seeds"] for row in grid.rows) else []
        parts += ["<h2>Runs</h2>", self.runs().html()]
        key = "".join(
            '<span class="key"><i style="border-top: 3px {linestyle} {color}"></i>{}</span>'.format(
                html.escape(grids.shown(name)), **plots.look(index)
            )
            for index, name in enumerate(groups)
        )
        for y in (
            y
            for y in dict.fromkeys((self.metric, "valid/loss", "valid/bits_per_byte", "train/loss"))
            if y in self._logged()
        ):
            obstacle = results.why_not_comparable(y, self.entries)
            parts += [
                f"<h2>{html.escape(y)}</h2>",
                f'<p class="note">{html.escape(obstacle)}</p>' if obstacle else "",
                f"<p>{key}</p>",
            ]
            parts.append(
                f'<div class="curves">{"".join(_svg(plots.curves(groups, x, y, small=True)) for x in AXES)}</div>'
            )
        head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        head += f"<title>bertgpt report</title><style>{_STYLE}</style>"
        return "\n".join(['<!doctype html><html lang="en">', f"<head>{head}</head><body>", *parts, "</body></html>\n"])


def _intervals(found: Sweep, title: str) -> Figure:
    rows, _ = found.judged
    seeds = {
        (r["metric"], r["variant"]): [
            v for e in found.done if e.variant == r["variant"] and (v := e.final.get(r["metric"])) is not None
        ]
        for r in rows
    }
    return plots.intervals(rows, seeds, title)


def _svg(figure: Figure) -> str:
    """To stand inside a page, where it needs no prologue and no namespace."""
    text = figures.render(figure, "svg").decode()
    return re.sub(r'<metadata>.*?</metadata>| xmlns(:\w+)?="[^"]*"', "", text[text.index("<svg") :], flags=re.DOTALL)
