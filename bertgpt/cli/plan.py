"""Say whether a config fits a TPU or H100s, and how long it would take. It needs no device, data or cloud account.

With the `tpu` extra, a TPU's memory comes from its own compiler. Otherwise it is estimated.

examples:
  bertgpt plan --config gpt:small --on v5e-8 --price 1.20
  bertgpt plan --config gpt:gpt3-6.7b --on v6e-32 --fit
"""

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
    parser.add_argument("--fit", action="store_true", help="search for the fastest mesh, remat and accumulation")
    parser.add_argument("--price", type=float, metavar="PER_CHIP_HOUR", help="also give the cost")
    parser.add_argument(
        "--utilisation", type=float, default=UTILISATION, metavar="SHARE", help="of the peak FLOP/s (default: 0.4)"
    )


def add_tpu(parser: ArgumentParser, required: bool, chips: str = "v4, v5e, v5p, v6e or tpu7x") -> None:
    parser.add_argument("--on", required=required, metavar="TPU", help=f"{chips}, with a size: v5e-8")
    parser.add_argument("--slices", type=int, default=1, metavar="N", help="how many of those (default: 1)")


def leave_tpus_alone() -> None:
    """With libtpu installed, JAX would look for a real one."""
    import jax

    jax.config.update("jax_platforms", "cpu")


def run(args: Namespace) -> None:
    tpu = tpus.find(args.on, args.slices)
    require(0 < args.utilisation <= 1, f"--utilisation must be above 0 and at most 1, not {args.utilisation}")
    require(args.price is None or args.price >= 0, "--price must not be negative")
    leave_tpus_alone()
    from bertgpt.cloud import plan

    job = common.job(args)
    job = job if job.existing else job.without_bucket()
    found = plan.fit(job, tpu, args.overrides) if args.fit else plan.make(job, tpu)
    report = plan.report(found, args.utilisation, args.price)
    shown = list(lines(report))
    if not found.fits:
        shown.append("Nothing that --fit may change makes it fit: use more chips." if args.fit else "Try --fit.")
    common.emit(args, report, shown)


def lines(report: dict[str, Any]) -> Iterator[str]:
    from bertgpt.devices import memory, sharding

    def size(name: str) -> str:
        return "unknown" if report[f"{name}_bytes"] is None else f"{report[f'{name}_bytes'] / 1e9:,.2f} GB"

    verdict = "Fits" if report["fits"] else "Does not fit"
    source = "estimated" if report["estimated"] else "compiled"
    yield f"{verdict} on {report['tpu']}: {size('peak')} of {size('memory')} per device ({source})."
    step = f"{report['precision']}, remat {report['remat']}, accumulate {report['accumulate']}"
    if report["gather_once"]:
        step += ", gathering once"
    attention = report["attention_kernel"]
    if report["cross_attention_kernel"]:
        attention += f", {report['cross_attention_kernel']} across"
    time = "{hours:,.1f} hours for {steps:,} steps at {utilisation:.0%} of peak".format(**report)
    if report["step_seconds"] * report["steps"] / 3600 >= report["hours"]:
        time = "{hours:,.1f} hours for {steps:,} steps at the roofline, below {utilisation:.0%} of peak".format(
            **report
        )
    if report["cost"] is not None:
        time += f", costing {report['cost']:,.2f}"
    rows = {
        "parameters": size("parameter"),
        "optimizer": size("optimizer"),
        "activations": f"{size('activation')}, with gradients and working space",
        "mesh": "; ".join([sharding.describe(report["mesh"]), *report["uneven"]]),
        "step": step,
        "attention": attention,
        "vocabulary": f"{report['vocab_size']:,}",
        "exchanges": f"{size('exchange')} per device and step",
        "roofline": f"{report['step_seconds']:.3g} s a step at best, limited by {report['limited_by']}",
        "time": time,
    }
    yield from (f"  {name:13}{value}" for name, value in rows.items())
    if report["estimated"] and 1 / memory.MARGIN < report["peak_bytes"] / report["memory_bytes"] < memory.MARGIN:
        yield "That is close to the limit, and the estimate may be off by a quarter."
    if report["fits"] and report["overrides"]:
        yield common.as_flags(report["overrides"])
