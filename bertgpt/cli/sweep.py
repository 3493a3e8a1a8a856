"""Run an experiment's variants over seeds, and test each against the baseline.

Run the same command again to resume.

--config.KEY=VALUE applies to every variant. --then.KEY=VALUE applies to the fine-tuning or evaluation that follows:
KEY is train, valid, test, text, label, a config key or a flag of eval, and --then.tag.KEY means only the step "tag".

examples:
  bertgpt sweep --list
  bertgpt sweep modern_recipe --workdir runs/modern_recipe
  bertgpt sweep modern_recipe --until 0.02 --workdir runs/modern_recipe
  bertgpt sweep masking_rate --config.data.train=corpus/ --then.train=a.conll --then.valid=b.conll --workdir runs/m
"""

import contextlib
import dataclasses
import math
import os
import re
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from bertgpt.cli import common, scaling
from bertgpt.utils import console, figures, storage
from bertgpt.utils.errors import UserError, require

if TYPE_CHECKING:
    from bertgpt.study.results import Sweep
    from bertgpt.study.significance import Until
    from bertgpt.study.sweep import Runner
    from bertgpt.study.trials import Shard, Trial


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "experiment", metavar="EXPERIMENT", nargs="?", help="a built-in name or FILE.py, with an optional :SIZE"
    )
    add_seeds(parser)
    parser.add_argument(
        "--dry-run", action="store_true", help="list the runs with their sizes and FLOPs, and train nothing"
    )
    parser.add_argument("--list", action="store_true", help="list the built-in experiments")
    common.add_workdir(parser, required=False)
    common.add_kernel_check(parser)
    common.add_code(parser)
    common.add_json(parser)
    parser.set_defaults(overrides={})


def add_seeds(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--seeds", type=int, metavar="N", help="the number of seeds for each variant (default: the experiment's)"
    )
    parser.add_argument(
        "--until",
        type=float,
        metavar="DIFFERENCE",
        help="add seeds until each variant is better, worse, or equivalent to within this much of the first metric",
    )
    parser.add_argument(
        "--max-seeds",
        type=int,
        metavar="N",
        help="the most seeds that --until gives a variant (default: 8, or twice --seeds)",
    )
    parser.add_argument("--shard", metavar="I/N", help="run only part I of N; number the parts from 0 or from 1")


def parse_shard(args: Namespace) -> "Shard":
    """Checks the flags of `add_seeds`, and returns the shard. Shard N of N is the same as shard 0."""
    from bertgpt.study.experiment import MOST_SEEDS
    from bertgpt.study.trials import Shard

    for flag, count in {"--seeds": args.seeds, "--max-seeds": args.max_seeds}.items():
        require(count is None or 1 <= count <= MOST_SEEDS, f"{flag} must be from 1 to {MOST_SEEDS:,}, not {count}")
    if args.until is None:
        require(args.max_seeds is None, "--max-seeds needs --until")
    else:
        require(0 < args.until < math.inf, f"--until must be a difference above 0, not {args.until:g}")
        require(
            not args.shard, "--until needs every variant's results: run the shards first, then --until without --shard"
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
    from bertgpt.devices import hosts

    if runner := execute(args):
        if hosts.is_first():
            _show_results(args, runner.root, runner.failures)
        runner.raise_failures()


def execute(args: Namespace) -> "Runner | None":
    """Runs `args.experiment`, or with `--dry-run` shows its plan."""
    from bertgpt.check import attention
    from bertgpt.devices import hosts, process
    from bertgpt.study import experiment, manifest, sweep

    process.prepare()
    shard = parse_shard(args)
    root = storage.to_path(args.workdir or os.devnull)  # A dry run may have no workdir, and so no earlier sweep.
    hosts.join(args.coordinator, args.processes, args.process_id)
    with hosts.failing_together(), manifest.keeping_hub_commits(root):
        source = experiment.find(args.experiment, common.code(args))
        arms = sweep.plan(source, args.overrides, root)
        earlier = manifest.read(root)
        seeds, until = sweep.plan_seeds(source, sweep.Seeds(args.seeds, args.until, args.max_seeds), earlier)
        shard_trials = sweep.trials_of(arms, earlier, seeds, root, shard)
        if args.dry_run:
            if earlier:
                sweep.check_resume(source, arms, root, args.allow_code_change)
            _show_plan(args, shard_trials, until)
            return None
        with hosts.first_then_others():
            if hosts.is_first():
                sweep.check_resume(source, arms, root, args.allow_code_change)
                unfinished_names = {trial.arm.name for trial in shard_trials if not manifest.read_result(trial.path)}
                unfinished = [arm for arm in arms if arm.name in unfinished_names]
                sweep.check_data(unfinished)
                sweep.write_manifest(source, arms, seeds, until, root, unfinished)
                if unfinished:
                    console.say(" ".join(_cost(shard_trials, until).notes))
        if args.check:
            attention.require_correct(arm.job.config.settings.splash for arm in arms if arm.recipe)
        runner = sweep.Runner(arms, root, args.allow_code_change)
        with manifest.keeping_hub_commits(root):  # Again, for the commits that were recorded just now.
            runner.run(seeds, shard, adds_seeds=until is not None)
    return runner


def _list_experiments(args: Namespace) -> None:
    from bertgpt.study import experiment

    rows = [
        {"experiment": name, "question": experiment.question_of(path)} for name, path in experiment.built_in().items()
    ]
    common.emit(args, {"results": rows}, [f"{row['experiment']:19}{row['question']}" for row in rows])


def _show_plan(args: Namespace, trials: list["Trial"], until: "Until | None") -> None:
    from bertgpt.study import budgets, grids, manifest, steps

    arms = {trial.arm.name: trial.arm for trial in trials}
    parameters = {name: budgets.parameters(arm) for name, arm in arms.items() if arm.recipe}
    rows = [
        {
            "variant": trial.arm.name,
            "seed": trial.seed,
            "parameters": parameters.get(trial.arm.name),
            "first_step": trial.arm.first_step or None,
            "steps": trial.arm.steps - trial.arm.first_step,
            "flops": trial.arm.own_flops,
            "then": ", ".join(map(steps.name_of, trial.arm.then)) or None,
            "state": "finished" if args.workdir and manifest.read_result(trial.path) else None,
        }
        for trial in trials
    ]
    cost = _cost(trials, until)
    fields = {"results": rows, "flops": cost.flops, "tuning_flops": cost.tuning_flops}
    notes = cost.notes
    if any(trial.arm.trunk for trial in trials):
        notes = ["A run with a first_step is a cool-down. Its steps and FLOPs are those after it branches.", *notes]
    common.emit(args, fields, [grids.Grid(rows, notes).text()])


class _Cost(NamedTuple):
    flops: float
    tuning_flops: float
    notes: list[str]


def _cost(trials: list["Trial"], until: "Until | None") -> _Cost:
    from bertgpt.study import tuning
    from bertgpt.study.experiment import Finetune

    total_flops = sum(trial.arm.own_flops for trial in trials)
    notes = [f"{len(trials)} runs; {total_flops:.3g} FLOPs of pretraining."]
    arms = {trial.arm.name: trial.arm for trial in trials}.values()
    tuning_flops = sum(tuning.least_pretraining_runs(arm) * arm.flops for arm in arms)
    if tuning_flops:
        notes.append(f"Tuning adds at least {tuning_flops:.3g} FLOPs of pretraining, and more where a search widens.")
    if finetunings := sum(isinstance(step, Finetune) for trial in trials for step in trial.arm.then):
        searched = sum(map(tuning.least_finetunings, arms))
        to_tune = f", and at least {searched} more to tune them" if searched else ""
        notes.append(f"Those FLOPs leave out {finetunings} fine-tunings{to_tune}.")
    if until:
        most_flops = until.looks[-1] * sum(arm.own_flops for arm in arms)
        notes.append(f"If every variant needs {until.looks[-1]} seeds, the runs take {most_flops:.3g} FLOPs.")
    return _Cost(total_flops, tuning_flops, notes)


def _show_results(args: Namespace, root: Path, failures: dict[str, str]) -> None:
    from bertgpt.study import results
    from bertgpt.study.experiment import RUNG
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
        "rank_agreement": results.rank_agreement(rows),
        "failed": failures,
        "notes": notes,
    }
    lines = [console.visible(sweep.record["question"]), sweep.grid().text()]
    is_finished = all(entry.result for entry in sweep.entries)
    if is_finished and RUNG in sweep.entries[0].tags:
        fields, table = _ladder_results(sweep)
        report |= fields
        lines += ["", table]
    common.emit(args, report, lines)
    if is_finished:
        results.check_primary_metric(sweep)


def _ladder_results(sweep: "Sweep") -> tuple[dict[str, Any], str]:
    """What `bertgpt scaling` gives for the sweep, as fields and as text. It also writes the figure."""
    from bertgpt.study.experiment import RUNG
    from bertgpt.study.scaling import plots, reading
    from bertgpt.study.scaling.analysis import Analysis, Question

    is_a_loss = sweep.metric(sweep.primary_metric).lower_is_better
    choice = reading.Choice(metric=sweep.primary_metric if is_a_loss else None)
    try:
        analysis = Analysis(reading.read([str(sweep.root)], choice), Question())
    except UserError as error:  # The runs are worth showing without it.
        return {"multipliers": []}, console.visible(f"This ladder gives no law: {error}.")
    figures.save(plots.draw(scaling.default_figure(analysis), analysis, width=None), sweep.root / "ladder.png")
    console.say(f"Wrote {sweep.root / 'ladder.png'}.")
    fields = {"laws": analysis.results, **scaling.comparison_fields(analysis)}
    lines = list(scaling.all_lines(analysis))
    if analysis.comparisons:
        with contextlib.suppress(UserError):  # There may be too few budgets for a curve at each size.
            by_size = Analysis(reading.read([str(sweep.root)], dataclasses.replace(choice, within=[RUNG])), Question())
            fields["by_size"] = {"multipliers": by_size.multipliers, "trends": by_size.trends}
            lines += ["", "With both sides at the same size:", by_size.multiplier_table().text()]
    return fields, "\n".join(lines)
