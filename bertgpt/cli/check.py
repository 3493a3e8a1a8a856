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
        "--tune", action="store_true", help="find the config's fastest remat, attention block and loss chunk settings"
    )
    parser.add_argument(
        "--workdir", metavar="DIR", help="where to save a test checkpoint (default: a temporary folder)"
    )
    common.add_processes(parser)


def run(args: Namespace) -> None:
    from bertgpt.devices import hosts, process

    process.prepare()
    hosts.join(args.coordinator, args.processes, args.process_id)
    with hosts.failing_together():
        report, lines = _check(args)
    common.emit(args, report, lines)
    if not report["ok"]:
        failed = [result["name"] for result in report["results"] if not result["ok"]]
        raise Failed(f"failed: {'; '.join(failed)}")


def _job(args: Namespace) -> "Job":
    """The job to check. If `args` names no config, this sets one that suits the devices."""
    import jax

    if not args.config and jax.default_backend() == "cpu":
        args.config = "gpt"
    elif not args.config:
        args.config = "gpt:small"
        args.overrides = {"batch_size": ROWS_PER_DEVICE * jax.device_count()} | args.overrides
    job = common.job(args)
    starts_from_model = job.settings.init or job.settings.branch
    require(not starts_from_model, "check trains new models, so its config can have neither init nor branch")
    return job


def _check(args: Namespace) -> tuple[dict[str, Any], list[str]]:
    """Runs the checks. Returns the fields of `--json`, and the lines to print otherwise."""
    import jax

    from bertgpt.check import attention, speed, training
    from bertgpt.check.outcome import Outcome
    from bertgpt.training import setup

    job = _job(args)
    setup.make_trainer(job)  # It refuses a config that cannot run here, before minutes are spent.
    workdir = storage.to_path(args.workdir) if args.workdir else None
    if workdir:
        storage.make_directory(workdir, "choose another --workdir")
    device_kind = jax.devices()[0].device_kind
    devices = f"{jax.device_count()} x {device_kind}"
    console.say(f"Checking {devices}, with JAX {jax.__version__}.")
    outcomes = [*attention.run(job.settings.splash), *training.run(job, workdir)]

    timing = None
    tuning: dict[str, Any] = {}
    if all(outcome.ok for outcome in outcomes):  # The speed of a wrong answer is of no use.
        console.say(f"Timing {args.config}, with batches of {job.settings.batch_rows} x {job.settings.seq_len}.")
        timing = speed.measure(job)
        if args.tune:
            console.say(f"As it is: {timing or 'out of memory'}")
            tuning["overrides"], timing = speed.tune(job, timing)
        if not timing:
            advice = "raise accumulate, or see `bertgpt plan --fit`"
            outcomes.append(Outcome(f"{args.config} fits in memory", False, None, 0.0, advice))

    failed = [outcome for outcome in outcomes if not outcome.ok]
    lines = [str(outcome) for outcome in failed]
    lines.append(f"{len(outcomes) - len(failed)} of {len(outcomes)} checks passed on {devices}.")
    if timing:
        lines.append(f"{args.config}: {timing}")
    if timing and args.tune:
        lines.append(common.as_flags(tuning["overrides"]))
    report = {
        "ok": not failed,
        "devices": jax.device_count(),
        "device_kind": device_kind,
        "results": [outcome._asdict() for outcome in outcomes],
        "tokens_per_second": timing.tokens_per_second if timing else None,
        "mfu": timing.mfu if timing else None,
        **tuning,
    }
    return report, lines
