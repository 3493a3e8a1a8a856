"""How long our modern recipes take to reach the validation loss that `transformers` reaches in 10 minutes.

    python experiments/benchmarks/learning.py gpt --text wikipedia/ [--compile] [--python PYTHON]...

Both have the shape of compare.py, and the same tokenizer, rows and validation text. The peer is GPT-2 or BERT with
AdamW, at the best of a few rates in short trials, and its compilation is not counted. Our time is that of a whole
`train` process with no compiled code to start from. Its runs get longer until one reaches the loss.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jobs

from bertgpt.devices import process
from bertgpt.training import metrics
from bertgpt.training.job import Job

RATES = (3e-4, 1e-3, 3e-3)


def ours(python: str, flat: dict[str, object], recipe: str, steps: int) -> tuple[float, float]:
    """The validation loss and the seconds."""
    with tempfile.TemporaryDirectory() as folder:
        values = flat | {"steps": steps, "eval.every": steps, "checkpoint.every": steps}
        flags = [f"--config.{key}={','.join(v) if isinstance(v, list) else v}" for key, v in values.items()]
        command = [python, "-m", "bertgpt", "train", f"--config={recipe}", *flags, f"--workdir={folder}/run"]
        start = time.perf_counter()
        subprocess.run(command, env=os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "0"}, check=True, stdout=sys.stderr)
        return metrics.read(Path(folder, "run"))[-1]["valid/loss"], time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", choices=("gpt", "bert"))
    parser.add_argument("--text", required=True, metavar="SOURCE[,SOURCE]", help="20 MB or more")
    parser.add_argument("--python", action="append", default=[], help="to run ours with (default: this one)")
    parser.add_argument("--seconds", type=float, default=600, help="the peer's")
    parser.add_argument("--trial", type=float, default=60, help="seconds for each of the peer's rates")
    parser.add_argument("--steps", type=int, default=200, help="of our first try")
    parser.add_argument("--compile", action="store_true", help="the peer, if compare.py finds that faster")
    args = parser.parse_args()

    import peer

    process.prepare()
    dtype, shared = jobs.dtypes()[-1], {"eval.tokens": 40_000}
    job = Job(jobs.pretraining(args.recipe, args.text, **shared))
    trials = {lr: peer.learn(job, args.recipe, dtype, args.compile, lr, args.trial)[0] for lr in RATES}
    lr = min(trials, key=trials.__getitem__)
    goal, steps = peer.learn(job, args.recipe, dtype, args.compile, lr, args.seconds)
    print(
        f"The peer's trials: {json.dumps(trials)}\n\n| Side | Steps | Loss | Seconds | Ratio |\n|---|---|---|---|---|"
    )
    print(f"| `transformers`, {dtype}, rate {lr} | {steps} | {goal:.3f} | {args.seconds:.0f} | |", flush=True)

    recipe = f"modern_{args.recipe}"
    flat = jobs.overrides(recipe, args.text) | shared
    for python in args.python or [sys.executable]:
        steps = args.steps
        while True:
            loss, seconds = ours(python, flat, recipe, steps)
            ratio = f"{args.seconds / seconds:.2f}" if loss <= goal else "not reached"
            print(f"| `{recipe}`, {python} | {steps} | {loss:.3f} | {seconds:.0f} | {ratio} |", flush=True)
            if loss <= goal or seconds > args.seconds:
                break
            steps = round(steps * 1.3)


if __name__ == "__main__":
    main()
