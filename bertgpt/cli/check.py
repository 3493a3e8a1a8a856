"""Test the attached devices: attention kernels, sharding and checkpoints, then speed. Run it first on new hardware.

It needs no data. The exit status is 1 if a check fails.

examples:
  bertgpt check
  bertgpt check --config modern_gpt:small --config.batch_size=256 --tune
"""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from bertgpt.cli import common
from bertgpt.utils import console, storage
from bertgpt.utils.errors import Failed, require

if TYPE_CHECKING:
    from bertgpt.training.job import Job

ROWS_PER_DEVICE = 16


def add_arguments(parser: ArgumentParser) -> None:
    common.add_config(parser, required=False)
    parser.add_argument(
        "--tune", action="store_true", help="time remat, attention blocks and loss chunks for the config"
    )
    parser.add_argument("--workdir", metavar="DIR", help="where to try a checkpoint (default: a temporary folder)")
    common.add_processes(parser)


def run(args: Namespace) -> None:
    from bertgpt.devices import hosts, process

    process.prepare()
    hosts.join(args.coordinator, args.processes, args.process_id)
    with hosts.failing_together():
        report, lines = _check(args)
    common.emit(args, report, lines)
    if not report["ok"]:
        raise Failed(f"failed: {'; '.join(result['name'] for result in report['results'] if not result['ok'])}")


def _job(args: Namespace) -> "Job":
    import jax

    if not args.config and jax.default_backend() == "cpu":
        args.config = "gpt"
    elif not args.config:
        args.config = "gpt:small"
        args.overrides = {"batch_size": ROWS_PER_DEVICE * jax.device_count()} | args.overrides
    job = common.job(args)
    from_model = job.settings.init or job.settings.branch
    require(not from_model, "check trains new models, so its config can have neither init nor branch")
    return job


def _check(args: Namespace) -> tuple[dict[str, Any], list[str]]:
    import jax

    from bertgpt.check import attention, speed, training
    from bertgpt.check.outcome import Outcome
    from bertgpt.training import setup

    job = _job(args)
    setup.make_trainer(job)  # It refuses a config that cannot run here, before minutes are spent.
    if workdir := args.workdir and storage.to_path(args.workdir):
        storage.make_directory(workdir, "choose another --workdir")
    devices = f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    console.say(f"Checking {devices}, with JAX {jax.__version__}.")
    outcomes = [*attention.run(job.settings.splash), *training.run(job, workdir or None)]

    report: dict[str, Any] = {}
    found = None
    if all(outcome.ok for outcome in outcomes):  # The speed of a wrong answer is of no use.
        console.say(f"Timing {args.config}, with batches of {job.settings.batch_size} x {job.settings.seq_len}.")
        found = speed.measure(job)
        if args.tune:
            console.say(f"As it is: {found or 'out of memory'}")
            report["overrides"], found = speed.tune(job, found)
        if not found:
            advice = "raise accumulate, or see `bertgpt plan --fit`"
            outcomes.append(Outcome(f"{args.config} fits in memory", False, None, 0.0, advice))

    failed = [outcome for outcome in outcomes if not outcome.ok]
    lines = [*map(str, failed), f"{len(outcomes) - len(failed)} of {len(outcomes)} checks passed on {devices}."]
    if found:
        lines.append(f"{args.config}: {found}")
    if found and args.tune:
        lines.append(common.as_flags(report["overrides"]))
    return {
        "ok": not failed,
        "devices": jax.device_count(),
        "device_kind": jax.devices()[0].device_kind,
        "results": [outcome._asdict() for outcome in outcomes],
        "tokens_per_second": found and found.tokens_per_second,
        "mfu": found and found.mfu,
        **report,
    }, lines
