"""Pretrain a model. The same line again resumes it.

example:
  bertgpt train --config modern_gpt --config.data.train=corpus/ --config.steps=2000 --workdir runs/gpt
"""

from argparse import ArgumentParser, Namespace

from bertgpt.cli import common
from bertgpt.utils import storage


def add_arguments(parser: ArgumentParser) -> None:
    common.add_config(parser)
    common.add_workdir(parser)
    parser.add_argument("--profile", action="store_true", help="write an XProf trace of a few steps to DIR/profile")


def run(args: Namespace) -> None:
    from bertgpt import config
    from bertgpt.checkpoints import runs
    from bertgpt.devices import hosts, process
    from bertgpt.training import loop, metrics, record

    process.prepare()
    hosts.join(args.coordinator, args.processes, args.process_id)
    with hosts.failing_together():
        workdir = runs.Run(storage.to_path(args.workdir))
        recipe = record.recipe(args.config, workdir)
        resolved = config.resolve(config.override(recipe.values, {"log.profile": args.profile} | args.overrides))
        model = loop.run_job(resolved, workdir, recipe, args.allow_code_change)
    if not hosts.is_first():
        return
    last = ([{"step": model.step}, *metrics.read(workdir.path)])[-1]
    shown = [f"{key} {last[key]:.3f}" for key in ("train/loss", "valid/loss", "valid/bits_per_byte") if last.get(key)]
    common.emit(args, last, [f"{args.workdir}: " + "  ".join([f"step {last['step']}", *shown])])
