"""Say whether a config fits a TPU or H100s, and how long it would take. It needs no device, data or cloud account.

With the `tpu` extra, the memory figure for a TPU comes from the TPU compiler. Otherwise it is estimated.

examples:
  bertgpt plan --config gpt:small --on v5e-8 --price 1.20
  bertgpt plan --config gpt:gpt3-6.7b --on v6e-32 --fit
"""

import math
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any

from bertgpt.cli import common
from bertgpt.devices import tpus
from bertgpt.utils.errors import require

UTILISATION = 0.4


def add_arguments(parser: ArgumentParser) -> None:
    common.add_config(parser)
    add_tpu(parser, required=True, chips="v4, v5e, v5p, v6e, tpu7x or h100")
    parser.add_argument(
        "--fit", action="store_true", help="search for the fastest mesh, remat and accumulation that fit"
    )
    parser.add_argument("--price", type=float, metavar="PER_CHIP_HOUR", help="also show the cost at this price")
    parser.add_argument(
        "--utilisation",
        type=float,
        default=UTILISATION,
        metavar="SHARE",
        help="the share of the peak FLOP/s (MFU) to assume (default: 0.4)",
    )


def add_tpu(parser: ArgumentParser, required: bool, chips: str = "v4, v5e, v5p, v6e or tpu7x") -> None:
    parser.add_argument("--on", required=required, metavar="TPU", help=f"{chips}, with a size, as in v5e-8")
    parser.add_argument("--slices", type=int, default=1, metavar="N", help="the number of such slices (default: 1)")


def use_cpu_only(args: Namespace) -> None:
    """With libtpu installed, JAX would otherwise look for a real TPU. A notebook keeps its devices."""
    import jax

    if not args.from_python:
        jax.config.update("jax_platforms", "cpu")


def run(args: Namespace) -> None:
    tpu = tpus.find(args.on, args.slices)
    require(0 < args.utilisation <= 1, f"--utilisation must be above 0 and at most 1, not {args.utilisation}")
    require(args.price is None or 0 <= args.price < math.inf, f"--price must be a number, 0 or more, not {args.price}")
    use_cpu_only(args)
    from bertgpt.cloud import plan

    job = common.job(args)
    if not job.existing and not job.counts_epochs:
        job = job.without_bucket()
    job_plan = plan.fit(job, tpu, fixed=args.overrides) if args.fit else plan.make(job, tpu)
    report = plan.report(job_plan, args.utilisation, args.price)
    output = list(lines(report))
    if not job_plan.fits:
        output.append("Nothing that --fit may change makes it fit: use more chips." if args.fit else "Try --fit.")
    common.emit(args, report, output)


def lines(report: dict[str, Any]) -> Iterator[str]:
    """The text form of `plan --json`."""
    from bertgpt.devices import memory, sharding

    verdict = "Fits" if report["fits"] else "Does not fit"
    usage = f"{_gigabytes(report['peak_bytes'])} of {_gigabytes(report['memory_bytes'])}"
    source = "estimated" if report["estimated"] else "compiled"
    yield f"{verdict} on {report['tpu']}: {usage} per device ({source})."

    step = f"{report['precision']}, remat {report['remat']}, accumulate {report['accumulate']}"
    if report["gather_once"]:
        step += ", gathering once"
    attention = report["attention_kernel"]
    if report["cross_attention_kernel"]:
        attention += f", {report['cross_attention_kernel']} across"
    rows = {
        "parameters": _gigabytes(report["parameter_bytes"]),
        "optimizer": _gigabytes(report["optimizer_bytes"]),
        "activations": f"{_gigabytes(report['activation_bytes'])}, with gradients and working space",
        "mesh": "; ".join([sharding.describe(report["mesh"]), *report["uneven"]]),
        "step": step,
        "attention": attention,
        "vocabulary": f"{report['vocab_size']:,}",
        "exchanges": f"{_gigabytes(report['exchange_bytes'])} per device and step",
        "roofline": f"{report['step_seconds']:.3g} s a step at best, limited by {report['limited_by']}",
        "time": _time_and_cost(report),
    }
    for name, value in rows.items():
        yield f"  {name:13}{value}"

    if report["estimated"] and 1 / memory.MARGIN < report["peak_bytes"] / report["memory_bytes"] < memory.MARGIN:
        yield "That is close to the limit, and the estimate may be off by a quarter."
    if report["fits"] and report["overrides"]:
        yield common.as_flags(report["overrides"])


def _gigabytes(size_bytes: int | None) -> str:
    return "unknown" if size_bytes is None else f"{size_bytes / 1e9:,.2f} GB"


def _time_and_cost(report: dict[str, Any]) -> str:
    rate = f"{report['utilisation']:.0%} of peak"
    roofline_hours = report["step_seconds"] * report["steps"] / 3600
    if math.isclose(roofline_hours, report["hours"]):
        rate = f"the roofline, below {rate}"
    text = f"{report['hours']:,.1f} hours for {report['steps']:,} steps at {rate}"
    if report["cost"] is not None:
        text += f", costing {report['cost']:,.2f}"
    return text
