"""Run an experiment's variants over seeds, and test each against the baseline.

Run the same command again to resume.

--config.KEY=VALUE applies to every variant. --then.KEY=VALUE applies to the fine-tuning or evaluation that follows:
KEY is train, valid, test, text, label, a config key or a flag of eval, and --then.tag.KEY means only the step "tag".

examples:
  bertgpt sweep --list
  bertgpt sweep modern_recipe --workdir runs/modern_recipe
  bertgpt sweep masking_rate --config.data.train=corpus/ --then.train=a.conll --then.valid=b.conll --workdir runs/m
"""

import re
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from bertgpt.cli import common
from bertgpt.utils import console, figures, storage
from bertgpt.utils.errors import Failed, UserError, require

if TYPE_CHECKING:
    from bertgpt.study.trials import Shard, Trial


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "experiment", metavar="EXPERIMENT", nargs="?", help="a built-in name or FILE.py, with an optional :SIZE"
    )
    add_seeds(parser)
    parser.add_argument("--dry-run", action="store_true", help="list the runs and their FLOPs, and train nothing")
    parser.add_argument("--list", action="store_true", help="list the built-in experiments")
    common.add_workdir(parser, required=False)
    common.add_code(parser)
    common.add_json(parser)
    parser.set_defaults(overrides={})


def add_seeds(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--seeds", type=int, metavar="N", help="the number of seeds for each variant (default: the experiment's)"
    )
    parser.add_argument("--shard", metavar="I/N", help="run only part I of N; number the parts from 0 or from 1")


def parse_shard(args: Namespace) -> "Shard":
    """Checks `--seeds` and `--shard`, and returns the shard. Shard N of N is the same as shard 0."""
    from bertgpt.study.experiment import MOST_SEEDS
    from bertgpt.study.trials import Shard

    require(
        args.seeds is None or 1 <= args.seeds <= MOST_SEEDS,
        f"--seeds must be from 1 to {MOST_SEEDS:,}, not {args.seeds}",
    )
    if match := re.fullmatch(r"(\d{1,9})/(\d{1,9})", args.shard or "0/1"):
        number, total = map(int, match.groups())
        if total > 0 and number <= total:
            return Shard(number % total, total)
    raise UserError(f"--shard is I/N with I at most N, as in 1/4, not {args.shard}")


def run(args: Namespace) -> None:
    if args.list:
        _list_experiments(args)
        return
    require(args.experiment, "name an experiment: `bertgpt sweep --list` shows the built-in ones")
    require(args.workdir or args.dry_run, "sweep needs --workdir DIR")
    from bertgpt.devices import hosts, process
    from bertgpt.study import experiment, manifest, sweep, trials

    process.prepare()
    shard = parse_shard(args)
    root = storage.to_path(args.workdir or ".")
    hosts.join(args.coordinator, args.processes, args.process_id)
    with hosts.failing_together():
        source = experiment.find(args.experiment, common.code(args))
        arms = sweep.plan(source, args.overrides, root)
        seeds = args.seeds or source.experiment.seeds
        shard_trials = trials.make_trials(arms, seeds, root, shard)
        if args.dry_run:
            _show_plan(args, shard_trials)
            return
        with hosts.first_then_others():
            if hosts.is_first():
                sweep.check_resume(source, arms, root, args.allow_code_change)
                unfinished = {trial.arm.name for trial in shard_trials if not manifest.read_result(trial.path)}
                sweep.check_data([arm for arm in arms if arm.name in unfinished])
                sweep.write_manifest(source, arms, seeds, root)
        failures = sweep.run(shard_trials, args.allow_code_change)

    if hosts.is_first():
        _show_results(args, root, source.question, failures)
    if failures:
        summary = f"{len(failures)} of {len(shard_trials)} runs failed ({'; '.join(failures)})"
        raise Failed(f"{summary}. Run the same command again to retry them")


def _list_experiments(args: Namespace) -> None:
    from bertgpt.study import experiment

    rows = [
        {"experiment": name, "question": experiment.question_of(path)} for name, path in experiment.built_in().items()
    ]
    common.emit(args, {"results": rows}, [f"{row['experiment']:19}{row['question']}" for row in rows])


def _show_plan(args: Namespace, trials: list["Trial"]) -> None:
    from bertgpt.study import grids, manifest, steps

    rows = [
        {
            "variant": trial.arm.name,
            "seed": trial.seed,
            "steps": trial.arm.steps - trial.arm.first_step,
            "flops": trial.arm.flops,
            "then": ", ".join(map(steps.name_of, trial.arm.then)) or None,
            "state": "finished" if args.workdir and manifest.read_result(trial.path) else None,
        }
        for trial in trials
    ]
    total_flops = sum(trial.arm.flops for trial in trials)
    table = grids.Grid(rows, notes=[f"{len(rows)} runs; {total_flops:.3g} FLOPs of pretraining."])
    common.emit(args, {"results": rows, "flops": total_flops}, [table.text()])


def _show_results(args: Namespace, root: Path, question: str, failures: dict[str, str]) -> None:
    from bertgpt.study import results
    from bertgpt.study.transfer_findings import Findings

    sweep = results.read_sweep(root, args.workdir)
    if findings := Findings(sweep.entries):
        figures.save(findings.figure(), root / "transfer.png")
        console.say(f"Wrote {root / 'transfer.png'}.")
    rows, notes = sweep.comparison
    primary_metric = rows[0]["metric"]
    report = {
        "results": [row for row in rows if row["metric"] == primary_metric],
        "other_metrics": [row for row in rows if row["metric"] != primary_metric],
        "failed": failures,
        "notes": notes,
    }
    common.emit(args, report, [console.visible(question), sweep.grid().text()])
    if all(entry.result for entry in sweep.entries):
        results.check_primary_metric(sweep)
