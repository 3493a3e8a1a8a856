"""Training speed through the real `train` loop, beside this machine's matrix-multiply peak.

    python experiments/benchmarks/throughput.py modern_gpt "gpt:small batch_size=32 data.isolate=false"

Each argument is a config, then any KEY=VALUE overrides. With none, it runs the tiny recipes.
"""

import statistics
import sys
import tempfile
from pathlib import Path

import jax

from bertgpt import config
from bertgpt.checkpoints import runs
from bertgpt.devices import hardware, process
from bertgpt.training import metrics
from bertgpt.training.loop import run_job

WARM_UP, REPEATS, STEPS = 1, 5, 10  # Intervals of STEPS steps each.


def measure(case: str) -> str:
    """One row of the table."""
    name, *pairs = case.split()
    values = config.to_flat(config.get_config(name))
    # `builtin` is too small for a published vocabulary, so only the model's table gets that size.
    text = {"data.train": "builtin", "tokenizer.vocab_size": 2048, "model.vocab_size": values["tokenizer.vocab_size"]}
    length = {"steps": (WARM_UP + REPEATS) * STEPS, "log.every": STEPS, "eval.tokens": 1}
    values = config.override(values, text | length | dict(pair.split("=", 1) for pair in pairs))
    with tempfile.TemporaryDirectory() as folder:
        run = runs.Run(Path(folder))
        run_job(config.resolve(values), run, None, allow_code_change=False)
        lines, record = metrics.read(run.path), run.record()
    speeds = [line["tokens_per_second"] for line in lines[WARM_UP:]]
    speed, mfu = statistics.median(speeds), statistics.median(line["mfu"] for line in lines[WARM_UP:])
    peak = hardware.measured_peak(record["precision"], 1024 if jax.default_backend() == "cpu" else 8192)
    share = speed * lines[-1]["flops"] / lines[-1]["tokens"] / peak / jax.device_count()
    return (
        f"| `{case}` | {speed:,.0f} ({min(speeds):,.0f} to {max(speeds):,.0f}) | {mfu:.1%} "
        f"| {share:.1%} of {peak / 1e9:,.0f} GFLOP/s |"
    )


def main(cases: list[str]) -> None:
    process.prepare()
    print(f"{jax.device_count()} x {jax.devices()[0].device_kind}, JAX {jax.__version__}\n")
    print("| Config | Tokens/s: median (range) | `mfu` | Share of measured peak |\n|---|---|---|---|")
    for case in cases:
        print(measure(case), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["gpt", "modern_gpt", "bert", "modern_bert"])
