"""A table of results, rendered as text, CSV, Markdown, LaTeX or HTML. Each format escapes the cells' text."""

import collections
import html
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bertgpt.utils import console, sheets

_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}
# An underscore between two letters or digits is not emphasis, so it needs no escape.
_MARKDOWN_INLINE = re.compile(r"([\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_]))")
_MARKDOWN_LINE_START = re.compile(r"^([#+=-])")


class Interval(list[float]):
    """A cell that holds a low and a high bound."""


@dataclass(frozen=True)
class Grid:
    rows: Sequence[dict[str, Any]]
    notes: Sequence[str] = ()

    @property
    def _columns(self) -> list[str]:
        """An empty column is left out."""
        all_columns = dict.fromkeys(column for row in self.rows for column in row)
        return [column for column in all_columns if any(row.get(column) is not None for row in self.rows)]

    @property
    def cells(self) -> list[list[str]]:
        """The header, then the rows."""
        columns = self._columns
        header = [format_value(column) for column in columns]
        body = [[format_value(row.get(column)) for column in columns] for row in self.rows]
        return [header, *body]

    def text(self) -> str:
        cells = self.cells
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        lines += [format_value(note) for note in self.notes]
        return "\n".join(lines)

    def csv(self) -> str:
        """Numbers keep every digit, and an interval takes two columns."""
        return sheets.delimited([_csv_row(row) for row in self.rows]).decode()

    def markdown(self) -> str:
        header, *body = [[_escape_markdown(cell) for cell in row] for row in self.cells]
        rule = ["---"] * len(header)
        lines = [f"| {' | '.join(row)} |" for row in (header, rule, *body)]
        for note in self.notes:
            paragraph = _MARKDOWN_LINE_START.sub(r"\\\1", _escape_markdown(format_value(note)))
            lines += ["", paragraph]
        return "\n".join(lines) + "\n"

    def latex(self) -> str:
        """For the booktabs package. An interval joins the column before it, as a mean ± its margin."""
        columns = [column for column in self._columns if not self._holds(column, Interval)]
        next_column = dict(itertools.pairwise(self._columns))
        alignment = "".join("r" if self._holds(column, int | float) else "l" for column in columns)
        header = [_escape_latex(format_value(column)) for column in columns]
        body = zip(*(self._latex_column(column, next_column.get(column, "")) for column in columns), strict=True)
        header_line, *body_lines = [" & ".join(cells) + r" \\" for cells in (header, *body)]
        lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header_line, r"\midrule", *body_lines]
        lines += [r"\bottomrule", r"\end{tabular}", r"% Needs \usepackage{booktabs}."]
        lines += [f"% {format_value(note)}" for note in self.notes]
        return "\n".join(lines) + "\n"

    def _latex_column(self, column: str, next_column: str) -> list[str]:
        """The means of one metric have the same decimals, which show two significant digits of their least margin."""
        cells = [(str(row.get("metric")), row.get(column), row.get(next_column)) for row in self.rows]
        margins = collections.defaultdict(list)
        for metric, value, next_value in cells:
            if _is_mean_and_interval(value, next_value):
                margins[metric].append(_margin(value, next_value))
        decimals = {metric: _decimals(of_metric) for metric, of_metric in margins.items()}
        return [_latex_cell(value, next_value, decimals.get(metric)) for metric, value, next_value in cells]

    def _holds(self, column: str, kind: Any) -> bool:
        return all(isinstance(row.get(column), kind | None) for row in self.rows)

    def html(self) -> str:
        header, *body = self.cells
        rows = _html_row("th", header) + "".join(_html_row("td", row) for row in body)
        notes = "".join(f'<p class="note">{html.escape(format_value(note))}</p>' for note in self.notes)
        return f'<div class="wide"><table>{rows}</table></div>{notes}'


def _csv_row(row: dict[str, Any]) -> dict[str, Any]:
    cells = {}
    for column, value in row.items():
        if isinstance(value, Interval):
            cells[f"{column} low"], cells[f"{column} high"] = value
        elif value is not None:
            cells[column] = value
    return cells


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_INLINE.sub(r"\\\1", text)


def _is_mean_and_interval(value: Any, next_value: Any) -> bool:
    """Only the interval's upper end may be infinite."""
    if not isinstance(value, float) or not isinstance(next_value, Interval):
        return False
    low, high = next_value
    return math.isfinite(value) and math.isfinite(low) and not math.isnan(high)


def _margin(mean: Any, interval: Any) -> float:
    """The longer side of the interval. It is 0 if every seed agrees but for rounding."""
    low, high = interval
    margin = max(mean - low, high - mean)
    return margin if margin > 1e-9 * abs(mean) else 0


def _decimals(margins: Sequence[float]) -> int | None:
    finite_margins = [margin for margin in margins if 0 < margin < math.inf]
    if not finite_margins:
        return None
    return max(0, 1 - math.floor(math.log10(min(finite_margins))))


def _latex_cell(value: Any, next_value: Any, decimals: int | None) -> str:
    if isinstance(value, float) and math.isinf(value):
        return r"$\infty$" if value > 0 else r"$-\infty$"
    if _is_mean_and_interval(value, next_value):
        return _with_margin(value, next_value, decimals)
    if isinstance(value, float):
        mantissa, _, exponent = format_value(value).partition("e")
        return rf"${mantissa} \times 10^{{{int(exponent)}}}$" if exponent else f"${mantissa}$"
    return _escape_latex(format_value(value))


def _with_margin(mean: float, interval: Interval, decimals: int | None) -> str:
    """The two sides differ where the metric's range cut the interval."""
    low, high = interval
    if math.isinf(high):
        return rf"${mean:.3g}^{{+\infty}}_{{-{mean - low:.3g}}}$"
    if decimals is None:
        return rf"${format_value(mean)} \pm 0$"
    centre, below, above = (f"{number:.{decimals}f}" for number in (mean, abs(mean - low), abs(high - mean)))
    if below == above:
        return rf"${centre} \pm {above}$"
    return f"${centre}^{{+{above}}}_{{-{below}}}$"


def _escape_latex(text: str) -> str:
    return "".join(_LATEX_ESCAPES.get(character, character) for character in text)


def _html_row(tag: str, row: Sequence[str]) -> str:
    cells = "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)
    return f"<tr>{cells}</tr>"


def format_value(value: Any) -> str:
    """A value as one line of text. A float keeps four significant digits."""
    if value is None:
        return ""
    if isinstance(value, Interval):
        return " to ".join(map(format_value, value))
    if isinstance(value, list | tuple):
        return ",".join(map(format_value, value))
    if isinstance(value, dict):
        return f"({' '.join(f'{key}={format_value(entry)}' for key, entry in value.items())})"
    if isinstance(value, float):
        return f"{value:.4g}"
    return console.visible(str(value))


def of_verdicts(rows: Sequence[dict[str, Any]], baseline: str | None, notes: Sequence[str]) -> Grid:
    """The table of the rows from `verdicts.judge`."""
    baselines = {baseline, *(row.get("against", baseline) for row in rows)}
    table_rows = [
        {
            "variant": row["variant"],
            "metric": row["metric"],
            "seeds": row["seeds"],
            "mean": row["mean"],
            "95% interval": Interval(row["interval"]) if row["interval"] else None,
            "published": row.get("published"),
            "difference": row["difference"],
            "its 95% interval": Interval(row["difference_interval"]) if row.get("difference_interval") else None,
            "from": row.get("against") if len(baselines) > 1 else None,
            "p (Holm)": row.get("p"),
            "verdict": _verdict_cell(row, baselines),
            "diverged": row.get("diverged") or None,
            **row.get("tuned", {}),
        }
        for row in rows
    ]
    return Grid(table_rows, notes)


def _verdict_cell(row: dict[str, Any], baselines: set[str | None]) -> str | None:
    if row["verdict"] == "within noise":
        return f"within noise (could have seen {row['detectable']:.2g})"
    if row["verdict"]:
        return row["verdict"]
    return "(baseline)" if row["variant"] in baselines and row["difference"] is None else None
