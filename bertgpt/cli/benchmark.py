"""Score models on every task of a suite, and compare them in one table.

glue fine-tunes on each task at its own best rate. --config.KEY=VALUE applies to every fine-tuning, and
--config.optim.lr takes the place of the search for a rate.

base prompts a language model with 11 zero-shot tasks, and trains nothing. It gives accuracy above chance, and the bits
per byte of the right answers.

Run the same command again to resume. See docs/benchmarks.md.

examples:
  bertgpt benchmark runs/a runs/b --suite base --data hf --workdir runs/base --out base.md
  bertgpt benchmark runs/a runs/b --suite glue --data glue_data/ --workdir runs/glue --out glue.tex
  bertgpt benchmark hf:google-bert/bert-base-uncased --data tfds --tasks rte,cola --seeds 5 --workdir runs/bert
"""

from argparse import ArgumentParser, Namespace

from bertgpt.cli import common, report, sweep
from bertgpt.utils.errors import require


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("models", metavar="MODEL", nargs="+", help="the others are tested against the first")
    parser.add_argument("--suite", choices=("glue", "base"), default="glue", help="the suite of tasks (default: glue)")
    parser.add_argument(
        "--data", required=True, metavar="DIR", help="a folder with a folder for each task, or tfds, or hf for the hub"
    )
    parser.add_argument("--tasks", metavar="A,B", default="", help="only these tasks (default: all that --data has)")
    parser.add_argument("--limit", type=int, metavar="N", help="score only the first N examples of each task")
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
    from bertgpt.study import results, suite_results, suites
    from bertgpt.study.experiment import Benchmark, Experiment, Variant

    require(len(set(args.models)) == len(args.models), "a model is named twice")
    require(args.limit is None or args.limit >= 1, f"--limit must be at least 1, not {args.limit}")
    out = report.table_path(args.out) if args.out else None
    task_names = [name for name in args.tasks.split(",") if name]
    benchmark = Benchmark(args.suite, args.data, task_names, limit=args.limit)
    is_prompted = suites.is_prompted(benchmark)
    averages = [suites.AVERAGE, suites.BITS_PER_BYTE] if is_prompted else [suites.AVERAGE]
    title = "the base suite" if is_prompted else args.suite.upper()
    args.experiment = Experiment(
        variants={name: Variant(model=config.absolute(name)) for name in args.models},
        then=benchmark,
        metric=[f"{args.suite}/{average}" for average in averages],
        question=f"How do these models do on {title}?",
    )
    runner = sweep.execute(args)
    if not runner:
        return

    if hosts.is_first():
        finished = results.read_sweep(runner.root, args.workdir)
        by_model = [suite_results.of_model(finished, arm, args.suite) for arm in runner.arms]
        notes = finished.comparison.notes
        make_table = suite_results.by_task if is_prompted else suite_results.by_model
        table = make_table(by_model, notes)
        if out:
            report.write_table(table, out)
        common.emit(args, {"results": by_model, "notes": notes}, [table.text()])
    runner.raise_failures()
