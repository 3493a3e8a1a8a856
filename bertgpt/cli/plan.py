"""Say whether a config fits a TPU, and how long it would take. It needs no TPU, data or cloud account.

It compiles the step that `train` runs, with the TPU's own compiler (the `tpu` extra).

examples:
  bertgpt plan --config gpt:small --on v5e-8 --price 1.20
  bertgpt plan --config gpt:gpt3-6.7b --on v6e-32 --fit
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any

from bertgpt import tpus
from bertgpt.cli import common
from bertgpt.errors import require

UTILISATION = 0.4


def add_arguments(parser: ArgumentParser) -> None:
    common.add_config(parser)
    add_tpu(parser, required=True)
    parser.add_argument("--fit", action="store_true", help="search for the cheapest mesh, remat and accumulation")
    parser.add_argument("--price", type=float, metavar="PER_CHIP_HOUR", help="also give the cost")
    parser.add_argument(
        "--utilisation", type=float, default=UTILISATION, metavar="SHARE", help="of the peak FLOP/s (default: 0.4)"
    )


def add_tpu(parser: ArgumentParser, required: bool) -> None:
    parser.add_argument("--on", required=required, metavar="TPU", help="v4, v5e, v5p, v6e or tpu7x, with a size: v5e-8")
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
    advice = "Nothing that --fit may change makes it fit: use a larger TPU." if args.fit else "Try --fit."
    common.emit(args, report, [*lines(report), *[advice] * (not found.fits)])


def lines(report: dict[str, Any]) -> Iterator[str]:
    def size(name: str) -> str:
        return "unknown" if report[f"{name}_bytes"] is None else f"{report[f'{name}_bytes'] / 1e9:,.2f} GB"

    across = f", {report['cross_attention_kernel']} across" * bool(report["cross_attention_kernel"])
    cost = "" if report["cost"] is None else f", costing {report['cost']:,.2f}"
    verdict = "Fits" if report["fits"] else "Does not fit"
    yield f"{verdict} on {report['tpu']}: {size('peak')} of {size('memory')} per device."
    rows = {
        "parameters": size("parameter"),
        "optimizer": size("optimizer"),
        "activations": f"{size('activation')}, with gradients and working space",
        "mesh": "; ".join([" x ".join(f"{name} {size}" for name, size in report["mesh"].items()), *report["uneven"]]),
        "step": f"{report['precision']}, remat {report['remat']}, accumulate {report['accumulate']}",
        "attention": report["attention_kernel"] + across,
        "vocabulary": f"{report['vocab_size']:,}",
        "time": "{hours:,.1f} hours for {steps:,} steps if it reaches {utilisation:.0%} of peak".format(**report)
        + cost,
    }
    yield from (f"  {name:13}{value}" for name, value in rows.items())
    if report["fits"] and report["overrides"]:
        yield " ".join(f"--config.{key}={value}" for key, value in report["overrides"].items())
