"""Fine-tune models on every task of a suite, each at its own best rate, and compare them in one table.

Run the same command again to resume. --config.KEY=VALUE applies to every fine-tuning, and --config.optim.lr takes the
place of the search for a rate.

examples:
  bertgpt benchmark runs/a runs/b --suite glue --data glue_data/ --workdir runs/glue --out glue.tex
  bertgpt benchmark hf:google-bert/bert-base-uncased --data tfds --tasks rte,cola --seeds 5 --workdir runs/bert
"""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from bertgpt.cli import common, report, sweep
from bertgpt.utils.errors import require

if TYPE_CHECKING:
    from bertgpt.study.arm import Arm
    from bertgpt.study.results import Sweep


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("models", metavar="MODEL", nargs="+", help="the others are tested against the first")
    parser.add_argument("--suite", choices=("glue",), default="glue", help="the suite of tasks (default: glue)")
    parser.add_argument("--data", required=True, metavar="DIR", help="a folder with a folder for each task, or tfds")
    parser.add_argument("--tasks", metavar="A,B", default="", help="only these tasks (default: all that --data has)")
    parser.add_argument("--out", metavar="FILE", help="write the table, as .csv, .md or .tex")
    parser.add_argument("--dry-run", action="store_true", help="count the runs, and train nothing")
    sweep.add_seeds(parser)
    common.add_workdir(parser)
    common.add_kernel_check(parser)
    common.add_code(parser)
    common.add_json(parser)
    parser.set_defaults(overrides={})


def run(args: Namespace) -> None:
    from bertgpt import config
    from bertgpt.devices import hosts
    from bertgpt.study import results, suites
    from bertgpt.study.experiment import Benchmark, Experiment, Variant

    require(len(set(args.models)) == len(args.models), "a model is named twice")
    out = report.table_path(args.out) if args.out else None
    args.experiment = Experiment(
        variants={name: Variant(model=config.absolute(name)) for name in args.models},
        then=Benchmark(args.suite, args.data, tasks=list(filter(None, args.tasks.split(",")))),
        metric=f"{args.suite}/{suites.AVERAGE}",
        question=f"How do these models do on {args.suite.upper()}?",
    )
    runner = sweep.execute(args)
    if not runner:
        return
    if hosts.is_first():
        _show(args, results.read_sweep(runner.root, args.workdir), runner.arms, out)
    runner.raise_failures()


def _show(args: Namespace, finished: "Sweep", arms: list["Arm"], out: Any) -> None:
    from bertgpt.study import grids, suites

    rows, notes = finished.comparison
    results = [_result(finished, arm, row) for arm, row in zip(arms, rows, strict=True)]
    table_rows = []
    for result in results:
        cells: dict[str, Any] = {"model": result["model"]}
        columns = {name: (task["score"], task["interval"]) for name, task in result["tasks"].items()}
        for name, (score, interval) in (columns | {"average": (result["average"], result["interval"])}).items():
            cells[name] = score
            cells[f"{name} 95%"] = grids.Interval(interval) if interval else None
        cells["against the first"] = result["verdict"]
        table_rows.append(cells)

    if missing := [name for name in suites.SUITES[args.suite] if name not in results[0]["tasks"]]:
        notes = [f"The average lacks {', '.join(missing)}, so it does not compare with a published one.", *notes]
    table = grids.Grid(table_rows, notes)
    if out:
        report.write_table(table, out)
    common.emit(args, {"results": results, "notes": notes}, [table.text()])


def _result(finished: "Sweep", arm: "Arm", row: dict[str, Any]) -> dict[str, Any]:
    from bertgpt.study.suites import SuiteTask

    tasks = {}
    for step in arm.then:
        assert isinstance(step, SuiteTask)
        rate = row["tuned"].get(f"then.{step.name}.optim.lr") or step.config.get("optim.lr")
        for name, metric in step.scores.items():
            summary = finished.summary(arm.name, metric)
            tasks[name] = {"score": summary["mean"], "interval": summary["interval"], "lr": rate and float(rate)}
    return {
        "model": arm.name,
        "tasks": tasks,
        "average": row["mean"],
        "interval": row["interval"],
        "verdict": row["verdict"],
    }
