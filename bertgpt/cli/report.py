"""Compare runs or sweeps: the settings that differ, the results, and their curves.

examples:
  bertgpt report runs/ --out report.html
  bertgpt report runs/a runs/b --plot loss.pdf --x flops --y valid/loss --by optim.lr
  bertgpt report runs/masking_rate --out table.tex --plot verdicts.png --x variant
"""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from bertgpt.cli import common
from bertgpt.utils import console, figures, storage
from bertgpt.utils.errors import require

if TYPE_CHECKING:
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
    parser.add_argument(
        "--width", type=float, metavar="INCHES", help="the plot's width in print (default: a column's 3.25 for a .pdf)"
    )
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
    common.add_json(parser)


def run(args: Namespace) -> None:
    from bertgpt.study import plots
    from bertgpt.study.report import Report

    require(args.width is None or 2 <= args.width <= 20, f"--width must be from 2 to 20 inches, not {args.width}")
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
    if args.plot:
        path = figures.check(args.plot)
        width = args.width or (plots.COLUMN_INCHES if path.suffix.lower() == ".pdf" else None)
        figures.save(report.plot(args.x, args.y, width), path)
    for path in out_paths:
        render = report.page if path.suffix == ".html" else getattr(table, GRID_METHODS[path.suffix])
        storage.write_whole(path, render().encode(errors="replace"))
        console.say(f"Wrote {path}.")

    if args.json and report.why_not_comparable:
        console.warn(report.why_not_comparable)
    common.emit(args, _json_fields(report), ["\n\n".join(grid.text() for grid in (runs, *verdicts))])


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
