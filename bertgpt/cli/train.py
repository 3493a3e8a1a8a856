"""Pretrain a model. Run the same command again to resume.

example:
  bertgpt train --config modern_gpt --config.data.train=corpus/ --config.steps=2000 --workdir runs/gpt
"""

from argparse import ArgumentParser, Namespace

from bertgpt.cli import common
from bertgpt.utils import storage

_SUMMARY_METRICS = ("train/loss", "valid/loss", "valid/bits_per_byte")


def add_arguments(parser: ArgumentParser) -> None:
    common.add_config(parser)
    common.add_workdir(parser)
    common.add_kernel_check(parser)
    parser.add_argument("--profile", action="store_true", help="write an XProf trace of a few steps to DIR/profile")


def run(args: Namespace) -> None:
    from bertgpt import config
    from bertgpt.check import attention
    from bertgpt.checkpoints import runs
    from bertgpt.devices import hosts, process
    from bertgpt.training import loop, metrics, record

    process.prepare()
    hosts.join(args.coordinator, args.processes, args.process_id)
    with hosts.failing_together():
        workdir = runs.Run(storage.to_path(args.workdir))
        recipe = record.recipe(args.config, workdir, common.code(args))
        overrides = {"log.profile": args.profile} | args.overrides
        resolved = config.resolve(config.override(recipe.values, overrides))
        if args.check:
            attention.require_correct([resolved.settings.splash])
        model = loop.run_job(resolved, workdir, recipe, args.allow_code_change, code=common.code(args))
    if not hosts.is_first():
        return
    history = metrics.read(workdir.path)
    final = history[-1] if history else {"step": model.step}
    summary = [f"step {final['step']}"]
    summary += [f"{name} {final[name]:.3f}" for name in _SUMMARY_METRICS if final.get(name)]
    common.emit(args, final, [f"{args.workdir}: " + "  ".join(summary)])
