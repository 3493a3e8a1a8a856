"""Us against `transformers` and torch on this machine's CPU.

    python experiments/benchmarks/compare.py [JOB...] --sst2 train.tsv --sentences FILE [--python OTHER_PYTHON]

Each side, in each setting, is a process that waits for its turn. After a warm-up and a trial round, the fastest setting
of each side goes on, and the sides take turns.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import jobs

UNITS = {
    **dict.fromkeys(("gpt", "bert", "t5"), "tokens"),
    "finetune": "examples",
    **dict.fromkeys(("generate-1", "generate-8"), "tokens"),
    "embed": "sentences",
}


class Worker(contextlib.AbstractContextManager["Worker"]):
    def __init__(self, python: str, script: str, job: str, setting: list[str], data: list[str]) -> None:
        self.setting, self._log = setting, tempfile.TemporaryFile("w+")  # noqa: SIM115
        command = [python, str(Path(__file__).with_name(script)), job, *setting, *data]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log)
        self.facts = json.loads(self._reply())
        self.trial = self.round()
        print(f"{job}, {self.facts['name']}, {' '.join(setting)}: {self.trial:,.1f}", file=sys.stderr, flush=True)

    def round(self) -> float:
        assert self._process.stdin
        self._process.stdin.write(b"\n")
        self._process.stdin.flush()
        return float(self._reply())

    def _reply(self) -> bytes:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            self._log.seek(0)
            sys.exit(self._log.read())
        return line

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()
        self._log.close()


def fastest(workers: list[Worker]) -> Worker:
    """The others end."""
    *slower, best = sorted(workers, key=lambda worker: worker.trial)
    for worker in slower:
        worker.__exit__()
    return best


def compare(job: str, pythons: list[str], data: list[str], rounds: int) -> None:
    dtypes = jobs.dtypes()
    with contextlib.ExitStack() as stack:

        def start(python: str, script: str, *setting: str) -> Worker:
            return stack.enter_context(Worker(python, script, job, list(setting), data))

        eager = fastest([start(sys.executable, "peer.py", dtype) for dtype in dtypes])
        sides = [fastest([eager, start(sys.executable, "peer.py", *eager.setting, "--compile")])]
        sides += [fastest([start(python, "ours.py", dtype) for dtype in dtypes]) for python in pythons]
        rates = list(zip(*([side.round() for side in sides] for _ in range(rounds)), strict=True))
    for side, own in zip(sides, rates, strict=True):
        rate, peak, flops = statistics.median(own), side.facts["peak"], side.facts.get("flops")
        cells = [
            f"`{job}`",
            f"{side.facts['name']}, {', '.join(side.setting).replace('--compile', 'compiled')}",
            f"{rate:,.0f} ({min(own):,.0f} to {max(own):,.0f}) {UNITS[job]}",
            f"{statistics.median(a / b for a, b in zip(own, rates[0], strict=True)):.2f}",
            f"{peak / 1e9:.0f}" + (f" ({rate * flops / peak:.0%})" if flops else ""),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", metavar="JOB", nargs="*", help=f"of {', '.join(UNITS)} (default: all)")
    parser.add_argument("--python", action="append", default=[], help="with bertgpt on another JAX")
    parser.add_argument("--rounds", type=int, default=5)
    jobs.add_data(parser)
    args = parser.parse_args()
    if unknown := set(args.jobs) - set(UNITS):
        parser.error(f"there is no job {min(unknown)}")
    data = [f"--{name}={value}" for name in ("text", "sst2", "sentences") if (value := getattr(args, name))]
    print("| Job | Side | Each second: median (range) | Ratio | Peak GFLOP/s (share used) |\n|---|---|---|---|---|")
    for job in args.jobs or UNITS:
        if (needs := {"finetune": "sst2", "embed": "sentences"}.get(job)) and not getattr(args, needs):
            print(f"{job} is left out: it needs --{needs}", file=sys.stderr)
        else:
            compare(job, [sys.executable, *args.python], data, args.rounds)


if __name__ == "__main__":
    main()
