"""Run an experiment's variants over seeds, and judge each against the baseline. The same line again resumes.

--config.KEY=VALUE applies to every variant. --then.KEY=VALUE applies to the fine-tuning or evaluation that follows:
KEY is train, valid, test, text, label, a config key or a flag of eval, and --then.tag.KEY means only the step "tag".

examples:
  bertgpt sweep --list
  bertgpt sweep modern_recipe --workdir runs/modern_recipe
  bertgpt sweep masking_rate --config.data.train=corpus/ --then.train=a.conll --then.valid=b.conll --workdir runs/m
"""

import re
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from bertgpt.cli import common
from bertgpt.utils import console, storage
from bertgpt.utils.errors import Failed, UserError, require

if TYPE_CHECKING:
    from bertgpt.study.trials import Trial


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "experiment", metavar="EXPERIMENT", nargs="?", help="a built-in name or FILE.py, with an optional :SIZE"
    )
    add_seeds(parser)
    parser.add_argument("--dry-run", action="store_true", help="show the runs and their FLOPs")
    parser.add_argument("--list", action="store_true", help="show the built-in experiments")
    common.add_workdir(parser, required=False)
    common.add_json(parser)
    parser.set_defaults(overrides={})


def add_seeds(parser: ArgumentParser) -> None:
    parser.add_argument("--seeds", type=int, metavar="N", help="(default: the experiment's)")
    parser.add_argument("--shard", metavar="I/N", help="do one of N parts, numbered from 0 or from 1")


def shard(args: Namespace) -> tuple[int, int]:
    from bertgpt.study.experiment import MOST_SEEDS

    require(
        args.seeds is None or 1 <= args.seeds <= MOST_SEEDS,
        f"--seeds must be from 1 to {MOST_SEEDS:,}, not {args.seeds}",
    )
    found = re.fullmatch(r"(\d{1,9})/(\d{1,9})", args.shard or "0/1")
    if not found or not int(found[1]) <= int(found[2]) > 0:
        raise UserError(f"--shard is I/N with I at most N, as in 1/4, not {args.shard}")
    return int(found[1]) % int(found[2]), int(found[2])


def run(args: Namespace) -> None:
    from bertgpt.study import experiment

    if args.list:
        listed = [
            {"experiment": name, "question": experiment.question_of(path)}
            for name, path in experiment.built_in().items()
        ]
        return common.emit(args, {"results": listed}, [f"{row['experiment']:19}{row['question']}" for row in listed])
    require(args.experiment, "name an experiment: `bertgpt sweep --list` shows the built-in ones")
    require(args.workdir or args.dry_run, "sweep needs --workdir DIR")
    from bertgpt.devices import hosts, process
    from bertgpt.study import manifest, results, sweep, trials

    process.prepare()
    part, root = shard(args), storage.to_path(args.workdir or ".")
    hosts.join(args.coordinator, args.processes, args.process_id)
    with hosts.failing_together():
        source = experiment.find(args.experiment)
        arms, seeds = sweep.plan(source, args.overrides, root), args.seeds or source.experiment.seeds
        chosen = trials.trials(arms, seeds, root, part)
        if args.dry_run:
            return _show_plan(args, chosen)
        with hosts.first_then_others():
            if hosts.is_first():
                sweep.check_resume(source, arms, root, args.allow_code_change)
                sweep.check_data(
                    [arm for arm in arms if any(t.arm is arm and not manifest.result(t.path) for t in chosen)]
                )
                sweep.write(source, arms, seeds, root)
        failures = sweep.run(chosen, args.allow_code_change)
    if hosts.is_first():
        found = results.read_sweep(root, args.workdir)
        rows, notes = found.judged
        first = [row for row in rows if row["metric"] == rows[0]["metric"]]
        report = {"results": first, "other_metrics": rows[len(first) :], "failed": failures, "notes": notes}
        common.emit(args, report, [console.visible(source.question), found.grid().text()])
        if all(entry.result for entry in found.entries):
            results.check_metric(found)
    if failures:
        raise Failed(
            f"{len(failures)} of {len(chosen)} runs failed ({'; '.join(failures)}). The same line tries them again"
        )


def _show_plan(args: Namespace, chosen: list["Trial"]) -> None:
    from bertgpt.study import grids, manifest, steps

    rows = [
        {
            "variant": trial.arm.name,
            "seed": trial.seed,
            "steps": trial.arm.steps - trial.arm.first_step,
            "flops": trial.arm.flops,
            "then": ", ".join(map(steps.name_of, trial.arm.then)) or None,
            "state": "finished" if args.workdir and manifest.result(trial.path) else None,
        }
        for trial in chosen
    ]
    total = sum(trial.arm.flops for trial in chosen)
    common.emit(
        args,
        {"results": rows, "flops": total},
        [grids.Grid(rows, [f"{len(rows)} runs; {total:.3g} FLOPs of pretraining."]).text()],
    )
