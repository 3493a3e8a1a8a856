"""Fit scaling laws to runs or to a table: compute multipliers, forecasts and the best size for a budget.

The law is L = E + A/N^alpha + B/D^beta, for N parameters and D training tokens. Each estimate has a 95% interval.

examples:
  bertgpt scaling runs/ladder --predict 1.2e8:2.4e9 --plot forecast.pdf
  bertgpt scaling runs.csv --by optimizer --baseline adamw --within size --out multipliers.tex
  bertgpt scaling points.csv --columns 'parameters=Model Size,flops=Training FLOP' --drop-highest 5
"""

import math
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from bertgpt.cli import common, report
from bertgpt.utils import console, figures
from bertgpt.utils.errors import UserError, require

if TYPE_CHECKING:
    from bertgpt.study.scaling.analysis import Analysis


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "sources", metavar="DIR|FILE.csv", nargs="+", help="runs, sweeps or folders of them; or one table"
    )
    parser.add_argument(
        "--by", action="append", default=[], metavar="KEY", help="fit a separate law for each value of this setting"
    )
    parser.add_argument("--baseline", metavar="VALUE", help="give the other --by groups' compute multipliers over this")
    parser.add_argument(
        "--within",
        action="append",
        default=[],
        metavar="KEY",
        help="compare groups at each value of this, such as size",
    )
    parser.add_argument(
        "--only", action="append", default=[], metavar="VALUE", help="keep this group and the baseline; may be repeated"
    )
    parser.add_argument(
        "--cost", choices=("flops", "seconds"), default="flops", help="what multipliers count (default: flops)"
    )
    parser.add_argument(
        "--predict",
        action="append",
        default=[],
        metavar="PARAMETERS:TOKENS",
        help="forecast the loss of such a run; may be repeated",
    )
    parser.add_argument("--score", metavar="NAME", help="forecast this downstream metric too, from the loss")
    parser.add_argument(
        "--method",
        choices=("auto", "parametric", "isoflop"),
        default="auto",
        help="fit the law, or find IsoFLOP minima (default: auto, whichever the runs allow)",
    )
    parser.add_argument(
        "--best-of",
        action="append",
        default=[],
        metavar="KEY",
        help="at each size and length, keep only this setting's best value",
    )
    parser.add_argument("--metric", metavar="NAME", help="the loss to fit (default: valid/loss)")
    parser.add_argument(
        "--count",
        choices=("total", "non-embedding"),
        default="total",
        help="which parameters N counts (default: total)",
    )
    parser.add_argument(
        "--columns",
        default="",
        metavar="ROLE=COL,...",
        help="name a table's columns; ROLE is parameters, tokens, flops, loss or seconds",
    )
    parser.add_argument(
        "--drop-highest", type=int, default=0, metavar="N", help="leave out the N runs with the highest loss"
    )
    parser.add_argument(
        "--budget", type=float, metavar="FLOPS", help="show the compute-optimal size and token count for this budget"
    )
    parser.add_argument("--out", metavar="FILE", help="write the table of multipliers, as .csv, .md or .tex")
    parser.add_argument("--plot", metavar="FILE", help="write a figure, as .pdf, .png or .svg")
    parser.add_argument(
        "--figure",
        choices=("fit", "isoflop", "multipliers", "forecast"),
        help="which figure --plot writes (default: that of --predict, --baseline or --method, or else the fit)",
    )
    report.add_width(parser)
    common.add_json(parser)


def run(args: Namespace) -> None:
    _check(args)
    from bertgpt.study.scaling import plots, reading
    from bertgpt.study.scaling.analysis import Analysis, Question

    choice = reading.Choice(
        by=_split_at_commas(args.by),
        within=_split_at_commas(args.within),
        best_of=_split_at_commas(args.best_of),
        baseline=args.baseline,
        only=args.only,
        metric=args.metric,
        score=args.score,
        cost=args.cost,
        count=args.count,
        columns=args.columns,
        drop_highest=args.drop_highest,
    )
    question = Question(
        args.method, args.budget, [_size_and_tokens(run) for run in _split_at_commas(args.predict)], args.cost
    )
    plot_path = figures.check(args.plot) if args.plot else None
    width = report.width_of(args)
    out = report.table_path(args.out) if args.out else None
    study = reading.read(args.sources, choice)
    for flag, is_given in {"--within": args.within, "--cost seconds": args.cost == "seconds", "--out": out}.items():
        require(study.baseline or not is_given, f"{flag} is for multipliers, which need --by KEY --baseline VALUE")
    analysis = Analysis(study, question)
    fields = {"results": analysis.results, **comparison_fields(analysis)}
    if plot_path:
        figures.save(plots.draw(args.figure or default_figure(analysis), analysis, width), plot_path)
    if out:
        report.write_table(analysis.multiplier_table(), out)
    common.emit(args, fields, all_lines(analysis))


def comparison_fields(analysis: "Analysis") -> dict[str, Any]:
    """It also prints the warnings."""
    for warning in analysis.warnings:
        console.warn(warning)
    return {"multipliers": analysis.multipliers, "trends": analysis.trends, "warnings": analysis.warnings}


def _check(args: Namespace) -> None:
    require(args.drop_highest >= 0, "--drop-highest must be 0 or more")
    require(args.budget is None or 0 < args.budget < math.inf, "--budget must be a number of FLOPs above 0")
    require(args.predict or not args.score, "--score needs --predict")
    require(not args.budget or args.cost == "flops", "--budget is in FLOPs, so it cannot go with --cost seconds")
    require(args.plot or not args.figure, "--figure needs --plot")
    if args.method == "isoflop":
        needs_law = {
            "--predict": args.predict,
            "--budget": args.budget and not args.baseline,
            "--cost seconds": args.cost == "seconds",
        }
        for flag, is_given in needs_law.items():
            require(not is_given, f"{flag} needs the law, which --method isoflop does not fit")


def _split_at_commas(arguments: list[str]) -> list[str]:
    return [key for argument in arguments for key in argument.split(",")]


def _size_and_tokens(text: str) -> tuple[float, float]:
    usage = f"--predict is PARAMETERS:TOKENS, each from 1 to 1e20, as in 1.2e8:2.4e9, not {text!r}"
    try:
        parameters, tokens = map(float, text.split(":"))
    except ValueError:
        raise UserError(usage) from None
    require(1 <= parameters <= 1e20 and 1 <= tokens <= 1e20, usage)
    return parameters, tokens


def default_figure(analysis: "Analysis") -> str:
    if analysis.question.predict:
        return "forecast"
    if analysis.comparisons:
        return "multipliers"
    return "fit" if analysis.fits else "isoflop"


def all_lines(analysis: "Analysis") -> Iterator[str]:
    for ladder, result in zip(analysis.ladders, analysis.results, strict=True):
        if not ladder.within or result.get("predictions"):  # Dozens of small curves would bury the table.
            yield from _lines(console.visible(f"{ladder.name}: " if ladder.name else ""), result, analysis)
            yield ""
    if analysis.comparisons:
        yield analysis.multiplier_table().text()


def _lines(prefix: str, result: dict[str, Any], analysis: "Analysis") -> Iterator[str]:
    runs = f"{result['runs']} runs"
    if result["points"] < result["runs"]:
        runs += f" at {result['points']} sizes and lengths"
    if "intervals" in result:
        law = "E + A/C^gamma" if "gamma" in result else "E + A/N^alpha + B/D^beta"
        yield f"{prefix}L = {law}, from {runs}, with 95% intervals"
        yield from _estimate_lines(result)
        yield _holdout_line(result["holdout"])
    else:
        yield f"{prefix}{runs}"
    if "isoflop" in result:
        yield from _isoflop_lines(result["isoflop"])
    if "optimal" in result and not result["optimal"]:
        yield "There is no best size for a budget, since the runs do not settle both terms."
    elif "optimal" in result:
        yield f"The best for {analysis.question.budget:.3g} FLOPs:"
        yield from _estimate_lines(result["optimal"])
    for prediction in result.get("predictions", ()):
        yield _prediction_line(prediction, analysis.study.score.name if analysis.study.score else None)


def _prediction_line(prediction: dict[str, Any], score: str | None) -> str:
    line = "Forecast for N {parameters:.3g} and D {tokens:.3g}, ".format(**prediction)
    line += f"at {prediction['compute_ratio']:.3g} times the largest run's compute: "
    line += "loss {:.4g} ({:.4g} to {:.4g})".format(prediction["loss"], *prediction["interval"])
    if score:
        line += ", {} {:.3g} ({:.3g} to {:.3g})".format(score, prediction["score"], *prediction["score_interval"])
    return line


def _estimate_lines(estimates: dict[str, Any]) -> Iterator[str]:
    for name, (low, high) in estimates["intervals"].items():
        yield f"  {name:11}{estimates[name]:<11.4g}({low:.4g} to {high:.4g})"


def _holdout_line(test: dict[str, float] | None) -> str:
    if not test:
        return "There are too few runs to leave the largest out, so the fit is untested."
    return (
        f"Fitted without the {test['left_out']} largest, it predicts {test['predicted']:.4g} for a run with "
        f"{test['compute_ratio']:.2g} times the compute of any other, whose loss is {test['loss']:.4g}: "
        f"an error of {test['error']:+.1%}. Over all those left out, the mean is {test['mean_absolute_error']:.1%}, "
        f"and the prediction intervals hold {test['within_interval']} of {test['left_out']}."
    )


def _isoflop_lines(isoflop: dict[str, Any]) -> Iterator[str]:
    for minimum in isoflop["minima"]:
        yield "IsoFLOP minimum at {flops:.3g}: N {parameters:.3g}, D {tokens:.3g}, loss {loss:.4g}".format(**minimum)
    for budget in isoflop["left_out"]:
        yield "The budget {flops:.3g} is left out: its best model is the {best} tried.".format(**budget)
    if isoflop["exponent"] is not None:
        yield "By those, the best size grows as FLOPs^{:.3g} ({:.3g} to {:.3g}).".format(
            isoflop["exponent"], *isoflop["interval"]
        )
