"""Pretrain a model. The same line again resumes it.

example:
  bertgpt train --config modern_gpt --config.data.train=corpus/ --config.steps=2000 --workdir runs/gpt
"""

from argparse import ArgumentParser, Namespace

from bertgpt import storage
from bertgpt.cli import common


def add_arguments(parser: ArgumentParser) -> None:
    common.add_config(parser)
    parser.add_argument("--workdir", required=True, metavar="DIR", help="the run directory")
    parser.add_argument("--allow-code-change", action="store_true", help="resume although your .py files changed")
    others = parser.add_argument_group("several processes", "On Cloud TPU, GKE and Slurm they need none of these.")
    others.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    others.add_argument("--processes", type=int, metavar="N")
    others.add_argument("--process-id", type=int, metavar="I", help="from 0")


def run(args: Namespace) -> None:
    from bertgpt import config, hardware, hosts, metrics, runs
    from bertgpt.training import loop, record

    hardware.prepare_process()
    hosts.join(args.coordinator, args.processes, args.process_id)
    with hosts.failing_together():
        workdir = runs.Run(storage.to_path(args.workdir))
        recipe = record.recipe(args.config, workdir)
        resolved = config.resolve(config.override(recipe.values, args.overrides))
        model = loop.run_job(resolved, workdir, recipe, args.allow_code_change)
    if not hosts.is_first():
        return
    last = ([{"step": model.step}, *metrics.read(workdir.path)])[-1]
    shown = [f"{key} {last[key]:.3f}" for key in ("train/loss", "valid/loss", "valid/bits_per_byte") if last.get(key)]
    common.emit(args, last, [f"{args.workdir}: " + "  ".join([f"step {last['step']}", *shown])])
