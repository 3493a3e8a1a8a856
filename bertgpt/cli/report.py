"""Compare runs or sweeps: the settings that differ, the results, and their curves.

examples:
  bertgpt report runs/ --out report.html
  bertgpt report runs/a runs/b --plot loss.pdf --x flops --y valid/loss --by optim.lr
  bertgpt report runs/masking_rate --out table.tex --plot verdicts.png --x variant
"""

from argparse import ArgumentParser, Namespace

from bertgpt.cli import common
from bertgpt.utils import console, figures, storage
from bertgpt.utils.errors import require

_TABLES = {".csv": "csv", ".md": "markdown", ".tex": "latex"}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folders", metavar="DIR", nargs="+", help="a run, a sweep, or a folder of them")
    parser.add_argument(
        "--out", action="append", default=[], metavar="FILE", help=".html, .csv, .md or .tex; may be repeated"
    )
    parser.add_argument(
        "--table", choices=("runs", "verdicts"), help="for those last three (default: one sweep's verdicts)"
    )
    parser.add_argument("--plot", metavar="FILE", help=".pdf, .png or .svg")
    parser.add_argument(
        "--x", default="tokens", help="step, tokens, flops, seconds; a setting; or variant, for verdicts"
    )
    parser.add_argument(
        "--y", metavar="METRIC", help="what is ranked and plotted (default: the sweep's, or valid/loss)"
    )
    parser.add_argument("--by", metavar="KEY", help="colour the curves by this setting")
    common.add_json(parser)


def run(args: Namespace) -> None:
    from bertgpt.study import results
    from bertgpt.study.report import Report

    outs = list(map(storage.to_path, args.out))
    for out in outs:
        require(
            out.suffix in (".html", *_TABLES) and not out.is_dir(),
            f"--out must name a .html, .csv, .md or .tex file, not {out}",
        )
        storage.make_directory(out.parent, "choose another --out")
    report = Report.of(args.folders, args.y, args.by)
    runs, verdicts = report.runs(), report.verdicts()
    require(args.table != "verdicts" or len(verdicts) == 1, "--table verdicts needs one sweep")
    table = verdicts[0] if report.is_one_sweep and args.table != "runs" else runs
    if args.plot:
        figures.save(report.plot(args.x, args.y), figures.check(args.plot))
    for out in outs:
        text = report.page() if out.suffix == ".html" else getattr(table, _TABLES[out.suffix])()
        storage.write_whole(out, text.encode(errors="replace"))
        console.say(f"Wrote {out}.")
    if args.json and report.obstacle:
        console.warn(report.obstacle)
    judged = [{"sweep": s.name, "results": s.judged.rows, "notes": s.judged.notes} for s in report.sweeps]
    found = {
        "results": report.rows(),
        "metric": report.metric,
        "comparable": not report.obstacle,
        "note": report.obstacle or next(iter(results.mixed_precisions(report.entries)), None),
    }
    common.emit(args, found | {"sweeps": judged}, ["\n\n".join(grid.text() for grid in (runs, *verdicts))])
