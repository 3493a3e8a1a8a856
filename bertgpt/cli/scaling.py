"""Fit the scaling law L = E + A/N^alpha + B/D^beta, and IsoFLOP minima, to runs or to a table.

N is the parameter count and D the training tokens. Each estimate has a 95% bootstrap confidence interval.

examples:
  bertgpt scaling runs/scaling_ladder --budget 1e15 --plot ladder.png
  bertgpt scaling points.csv --columns 'parameters=Model Size,flops=Training FLOP' --drop-highest 5
"""

import math
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any

from bertgpt.cli import common
from bertgpt.utils import figures, storage
from bertgpt.utils.errors import UserError, require


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "sources", metavar="DIR|FILE.csv", nargs="+", help="runs, sweeps or folders of them; or one table"
    )
    parser.add_argument(
        "--by", action="append", default=[], metavar="KEY", help="fit a separate law for each value of this setting"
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
        help="name a table's columns; ROLE is parameters, tokens, flops or loss",
    )
    parser.add_argument(
        "--drop-highest", type=int, default=0, metavar="N", help="leave out the N runs with the highest loss"
    )
    parser.add_argument(
        "--budget", type=float, metavar="FLOPS", help="show the compute-optimal size and token count for this budget"
    )
    parser.add_argument("--plot", metavar="FILE", help="write a plot of the fit, as .pdf, .png or .svg")
    common.add_json(parser)


def run(args: Namespace) -> None:
    require(args.drop_highest >= 0, "--drop-highest must be 0 or more")
    require(args.budget is None or 0 < args.budget < math.inf, "--budget must be a number of FLOPs above 0")
    from bertgpt.study import ladders, scaling, scaling_plots

    choice = ladders.Choice(
        by=_split_at_commas(args.by),
        best_of=_split_at_commas(args.best_of),
        metric=args.metric,
        count=args.count,
        columns=args.columns,
        drop_highest=args.drop_highest,
    )
    plot_path = figures.check(args.plot) if args.plot else None
    usage = "give either one table, or runs without --columns"
    if storage.to_path(args.sources[0]).is_file():
        require(len(args.sources) == 1, usage)
        groups = ladders.from_table(args.sources[0], choice)
    else:
        require(not args.columns, usage)
        groups = ladders.from_runs(args.sources, choice)

    for group, points in groups.items():
        if reason := scaling.why_unidentifiable(points):
            raise UserError(_prefix(group) + reason)
    fits = [{"group": group, **scaling.fit(points, args.budget)} for group, points in groups.items()]
    if plot_path:
        figures.save(scaling_plots.draw(groups, fits), plot_path)
    common.emit(args, {"results": fits}, (line for fit in fits for line in _lines(fit, args.budget)))


def _split_at_commas(arguments: list[str]) -> list[str]:
    return [key for argument in arguments for key in argument.split(",")]


def _prefix(group: str | None) -> str:
    return f"{group}: " if group else ""


def _lines(fit: dict[str, Any], budget: float | None) -> Iterator[str]:
    yield f"{_prefix(fit['group'])}L = E + A/N^alpha + B/D^beta, from {fit['runs']} runs, with 95% intervals"
    yield from _estimate_lines(fit)
    yield _holdout_line(fit["holdout"])
    yield from _isoflop_lines(fit["isoflop"])
    if budget:
        yield f"The best for {budget:.3g} FLOPs:"
        yield from _estimate_lines(fit["optimal"])


def _estimate_lines(estimates: dict[str, Any]) -> Iterator[str]:
    for name, (low, high) in estimates["intervals"].items():
        yield f"  {name:11}{estimates[name]:<11.4g}({low:.4g} to {high:.4g})"


def _holdout_line(test: dict[str, float] | None) -> str:
    if not test:
        return "There are too few runs to leave the largest out, so the fit is untested."
    return (
        f"Fitted without the {test['left_out']} largest, it predicts {test['predicted']:.4g} for a run with "
        f"{test['compute_ratio']:.2g} times the compute of any other, whose loss is {test['loss']:.4g}: "
        f"an error of {test['error']:+.1%}. Over all those left out, the mean is {test['mean_absolute_error']:.1%}."
    )


def _isoflop_lines(isoflop: dict[str, Any]) -> Iterator[str]:
    for minimum in isoflop["minima"]:
        yield "IsoFLOP minimum at {flops:.3g}: N {parameters:.3g}, D {tokens:.3g}, loss {loss:.4g}".format(**minimum)
    if isoflop["exponent"] is not None:
        interval = " ({:.3g} to {:.3g})".format(*isoflop["interval"]) if isoflop["interval"] else ""
        yield f"By those, the best size grows as FLOPs^{isoflop['exponent']:.3g}{interval}."
