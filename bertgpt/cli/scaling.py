"""Fit L = E + A/N^alpha + B/D^beta and IsoFLOP minima to runs or to a table, with 95% bootstrap intervals.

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
from bertgpt.utils.errors import require


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "sources", metavar="DIR|FILE.csv", nargs="+", help="runs, sweeps or folders of them; or one table"
    )
    parser.add_argument("--by", action="append", default=[], metavar="KEY", help="fit each value of this setting apart")
    parser.add_argument(
        "--best-of", action="append", default=[], metavar="KEY", help="at each size and length, keep its best value"
    )
    parser.add_argument("--metric", metavar="NAME", help="(default: valid/loss)")
    parser.add_argument(
        "--count", choices=("total", "non-embedding"), default="total", help="which parameters (default: total)"
    )
    parser.add_argument(
        "--columns", default="", metavar="ROLE=COL,...", help="of a table: parameters, tokens, flops, loss"
    )
    parser.add_argument("--drop-highest", type=int, default=0, metavar="N", help="leave out the N highest losses")
    parser.add_argument("--budget", type=float, metavar="FLOPS", help="give the best size and token count for it")
    parser.add_argument("--plot", metavar="FILE", help=".pdf, .png or .svg")
    common.add_json(parser)


def run(args: Namespace) -> None:
    require(args.drop_highest >= 0, "--drop-highest must be 0 or more")
    require(args.budget is None or 0 < args.budget < math.inf, "--budget must be a number of FLOPs above 0")
    from bertgpt.study import ladders, scaling

    by, best_of = ([key for keys in given for key in keys.split(",")] for given in (args.by, args.best_of))
    choice, path = (
        ladders.Choice(by, best_of, args.metric, args.count, args.columns, args.drop_highest),
        args.plot and figures.check(args.plot),
    )
    is_table = storage.to_path(args.sources[0]).is_file()
    require(
        len(args.sources) == 1 if is_table else not args.columns, "give either one table, or runs without --columns"
    )
    groups = ladders.from_table(args.sources[0], choice) if is_table else ladders.from_runs(args.sources, choice)
    for group, points in groups.items():
        require(not (why := scaling.obstacle(points)), f"{f'{group}: ' if group else ''}{why}")
    fits = [{"group": group, **scaling.fit(points, args.budget)} for group, points in groups.items()]
    if path:
        figures.save(ladders.draw(groups, fits), path)
    common.emit(args, {"results": fits}, (line for found in fits for line in _lines(found, args.budget)))


def _lines(found: dict[str, Any], budget: float | None) -> Iterator[str]:
    def estimates(values: dict[str, Any]) -> Iterator[str]:
        return (
            f"  {name:11}{values[name]:<11.4g}({low:.4g} to {high:.4g})"
            for name, (low, high) in values["intervals"].items()
        )

    group = f"{found['group']}: " if found["group"] else ""
    yield f"{group}L = E + A/N^alpha + B/D^beta, from {found['runs']} runs, with 95% intervals"
    yield from estimates(found)
    if test := found["holdout"]:
        yield (
            f"Fitted without the {test['left_out']} largest, it predicts {test['predicted']:.4g} for a run with "
            f"{test['compute_ratio']:.2g} times the compute of any other, whose loss is {test['loss']:.4g}: "
            f"an error of {test['error']:+.1%}. Over all those left out, the mean is {test['mean_absolute_error']:.1%}."
        )
    else:
        yield "There are too few runs to leave the largest out, so the fit is untested."
    for minimum in (isoflop := found["isoflop"])["minima"]:
        yield "IsoFLOP minimum at {flops:.3g}: N {parameters:.3g}, D {tokens:.3g}, loss {loss:.4g}".format(**minimum)
    if isoflop["exponent"] is not None:
        interval = " ({:.3g} to {:.3g})".format(*isoflop["interval"]) if isoflop["interval"] else ""
        yield f"By those, the best size grows as FLOPs^{isoflop['exponent']:.3g}{interval}."
    if budget:
        yield f"The best for {budget:.3g} FLOPs:"
        yield from estimates(found["optimal"])
