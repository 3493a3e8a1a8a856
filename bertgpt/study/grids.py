"""A table of results, as text, CSV, Markdown, LaTeX or HTML. In each, a cell's text stays text."""

import html
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bertgpt.utils import console, sheets

_LATEX = {c: f"\\{c}" for c in "&%$#_{}"} | {c: f"{{{c}}}" for c in "[]*"}
_LATEX |= {
    c: f"\\text{name}{{}}"
    for c, name in zip("\\~^<>|", "backslash asciitilde asciicircum less greater bar".split(), strict=True)
}


@dataclass(frozen=True)
class Grid:
    rows: Sequence[dict[str, Any]]
    notes: Sequence[str] = ()

    @property
    def cells(self) -> list[list[str]]:
        """The header, then the rows. A column with nothing in it is left out."""
        names = list(dict.fromkeys(name for row in self.rows for name in row))
        names = [name for name in names if any(row.get(name) is not None for row in self.rows)]
        return [list(map(shown, names)), *([shown(row.get(name)) for name in names] for row in self.rows)]

    def text(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.cells, strict=True)]
        return "\n".join(
            [*("  ".join(map(str.ljust, row, widths)).rstrip() for row in self.cells), *map(shown, self.notes)]
        )

    def csv(self) -> str:
        """With every digit, and an interval in two columns."""

        def flat(name: str, value: Any) -> dict[str, Any]:
            return (
                dict(zip((f"{name} low", f"{name} high"), value, strict=True))
                if isinstance(value, Interval)
                else {name: value}
            )

        return sheets.delimited(
            [{k: v for cell in row.items() if cell[1] is not None for k, v in flat(*cell).items()} for row in self.rows]
        ).decode()

    def markdown(self) -> str:
        def plain(text: str) -> str:
            return re.sub(r"([\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", text)

        header, *rows = [[plain(cell) for cell in row] for row in self.cells]
        table = "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))
        return table + "".join("\n" + re.sub(r"^([#+=-])", r"\\\1", plain(shown(note))) + "\n" for note in self.notes)

    def latex(self) -> str:
        header, *rows = [
            " & ".join("".join(_LATEX.get(c, c) for c in cell) for cell in row) + r" \\" for row in self.cells
        ]
        lines = [
            rf"\begin{{tabular}}{{{'l' * len(self.cells[0])}}}",
            r"\hline",
            header,
            r"\hline",
            *rows,
            r"\hline",
            r"\end{tabular}",
        ]
        return "\n".join([*lines, *(f"% {shown(note)}" for note in self.notes), ""])

    def html(self) -> str:
        rows = [
            "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)
            for n, row in enumerate(self.cells)
            for tag in ["td" if n else "th"]
        ]
        notes = "".join(f'<p class="note">{html.escape(shown(note))}</p>' for note in self.notes)
        return f'<div class="wide"><table>{"".join(f"<tr>{row}</tr>" for row in rows)}</table></div>{notes}'


class Interval(list[float]):
    pass


def shown(value: Any) -> str:
    if isinstance(value, list | tuple):
        return (" to " if isinstance(value, Interval) else ",").join(map(shown, value))
    if isinstance(value, float):
        return f"{value:.4g}"
    return "" if value is None else console.visible(str(value))


def of_verdicts(rows: Sequence[dict[str, Any]], baseline: str | None, notes: Sequence[str]) -> Grid:
    def verdict(row: dict[str, Any]) -> str | None:
        if row["verdict"] == "within noise":
            return f"within noise (could have seen {row['detectable']:.2g})"
        return row["verdict"] or ("(baseline)" if row["variant"] == baseline else None)

    return Grid(
        [
            {
                **{name: row[name] for name in ("variant", "metric", "seeds", "mean")},
                "95% interval": row["interval"] and Interval(row["interval"]),
                "difference": row["difference"],
                "from": row.get("against") if any(r.get("against", baseline) != baseline for r in rows) else None,
                "verdict": verdict(row),
            }
            for row in rows
        ],
        notes,
    )
