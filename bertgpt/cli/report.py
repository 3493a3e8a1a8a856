"""Compare runs or sweeps: the settings that differ, the results, and their curves.

examples:
  bertgpt report runs/ --out report.html
  bertgpt report runs/a runs/b --plot loss.pdf --x flops --y valid/loss --by optim.lr
  bertgpt report runs/large --forecast runs/ladder --plot live.png
  bertgpt report runs/masking_rate --out table.tex --plot verdicts.png --x variant
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bertgpt.cli import common
from bertgpt.utils import console, figures, storage
from bertgpt.utils.errors import require

if TYPE_CHECKING:
    from bertgpt.study.grids import Grid
    from bertgpt.study.report import Report

GRID_METHODS = {".csv": "csv", ".md": "markdown", ".tex": "latex"}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folders", metavar="DIR", nargs="+", help="a run, a sweep, or a folder of them")
    parser.add_argument(
        "--out",
        action="append",
        default=[],
        metavar="FILE",
        help="write a page (.html) or a table (.csv, .md or .tex); may be repeated",
    )
    parser.add_argument(
        "--table",
        choices=("runs", "verdicts"),
        help="which table --out writes (default: verdicts for a single sweep, otherwise runs)",
    )
    parser.add_argument("--plot", metavar="FILE", help="write a plot, as .pdf, .png or .svg")
    add_width(parser)
    parser.add_argument(
        "--x",
        default="tokens",
        help="the plot's x axis: step, tokens, flops or seconds; a setting; variant, for confidence intervals; "
        "or tuning (default: tokens)",
    )
    parser.add_argument(
        "--y",
        metavar="METRIC",
        help="the metric to rank by and plot, or `layers` for log.layers (default: the sweep's, or valid/loss)",
    )
    parser.add_argument("--by", metavar="KEY", help="colour the curves by this setting")
    parser.add_argument(
        "--forecast", metavar="LADDER", help="show each run against the loss that this ladder forecasts for it"
    )
    parser.add_argument("--variant", metavar="NAME", help="which of that ladder's variants (default: the nearest)")
    common.add_json(parser)


def add_width(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--width", type=float, metavar="INCHES", help="the plot's width in print (default: a column's 3.25 for a .pdf)"
    )


def width_of(args: Namespace) -> float | None:
    """Of the figure that `--plot` names. None is for a screen."""
    from bertgpt.study import plots

    require(args.width is None or 2 <= args.width <= 20, f"--width must be from 2 to 20 inches, not {args.width}")
    return args.width or (plots.COLUMN_INCHES if (args.plot or "").lower().endswith(".pdf") else None)


def table_path(name: str) -> Path:
    path = storage.to_path(name)
    require(path.suffix in GRID_METHODS and not path.is_dir(), f"--out must name a .csv, .md or .tex file, not {path}")
    storage.make_directory(path.parent, "choose another --out")
    return path


def write_table(table: "Grid", path: Path) -> None:
    storage.write_whole(path, getattr(table, GRID_METHODS[path.suffix])().encode(errors="replace"))


def run(args: Namespace) -> None:
    from bertgpt.study.report import Report
    from bertgpt.study.scaling import live, plots

    width = width_of(args)
    require(args.forecast or not args.variant, "--variant needs --forecast")
    out_paths = [storage.to_path(name) for name in args.out]
    for path in out_paths:
        require(
            path.suffix in (".html", *GRID_METHODS) and not path.is_dir(),
            f"--out must name a .html, .csv, .md or .tex file, not {path}",
        )
        storage.make_directory(path.parent, "choose another --out")

    report = Report.of(args.folders, args.y, args.by)
    runs = report.runs()
    verdicts = report.verdicts()
    require(args.table != "verdicts" or len(verdicts) == 1, "--table verdicts needs one sweep")
    table = verdicts[0] if report.is_one_sweep and args.table != "runs" else runs
    tables = [runs, *verdicts]
    fields = _json_fields(report)
    if args.forecast:
        require(args.x == "tokens" and not args.y, "--forecast shows valid/loss against tokens: leave out --x and --y")
        report.tracked = live.track(report.entries, args.forecast, args.variant)
        tables.append(live.table(report.tracked))
        table = table if args.table else tables[-1]
        fields["forecasts"] = [tracked.fields() for tracked in report.tracked]
    if args.plot:
        path = figures.check(args.plot)
        figures.save(plots.live(report.tracked, width) if args.forecast else report.plot(args.x, args.y, width), path)
    for path in out_paths:
        if path.suffix == ".html":
            storage.write_whole(path, report.page().encode(errors="replace"))
        else:
            write_table(table, path)
        console.say(f"Wrote {path}.")

    if args.json and report.why_not_comparable:
        console.warn(report.why_not_comparable)
    common.emit(args, fields, ["\n\n".join(grid.text() for grid in tables)])


def _json_fields(report: "Report") -> dict[str, Any]:
    from bertgpt.study import comparable

    reason = report.why_not_comparable
    return {
        "results": report.rows(),
        "metric": report.metric,
        "comparable": not reason,
        "note": reason or next(iter(comparable.mixed_precision_notes(report.entries)), None),
        "sweeps": [
            {
                "sweep": sweep.name,
                "results": sweep.comparison.rows,
                "notes": sweep.comparison.notes,
                "tuning": sweep.tunings,
            }
            for sweep in report.sweeps
        ],
    }
