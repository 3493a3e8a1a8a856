"""Kills `train`, `prepare`, `finetune` and `sweep` at seeded random moments, and compares each result with an unbroken
one. `train` also runs with a user's layer, and with experts in stages. Then it watches the memory of a long run.
It needs Linux.

    python tests/faults/soak.py [--kills 50] [--steps 20000] [--seed 0]
"""

import argparse
import hashlib
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import helpers

from bertgpt.checkpoints import runs
from bertgpt.training import metrics


def commands(root):
    """Each lacks only its folder."""
    text, parent = helpers.write_stories(root / "stories.txt"), root / "parent"
    finish(helpers.start("train", *helpers.flags("modern_bert", text), "--workdir", parent))
    lines = "".join(json.dumps({"text": story}) + "\n" for story in helpers.stories(2000))
    (root / "large.jsonl").write_text(lines * (40_000_000 // len(lines)))  # Three shards.
    rows = helpers.write_jsonl(
        root / "a.jsonl", ({"text": x["text"], "label": x["animal"]} for x in helpers.labelled(200))
    )
    every = {"log__every": 7, "eval__every": 30, "checkpoint__every": 10}
    (root / "question.py").write_text(
        f"from bertgpt import *\nIT = Experiment(base='gpt', config={helpers.settings(text, steps=20)}, seeds=2, "
        f"variants={{'a': {{}}, 'b': {{'optim.lr': 1e-3}}}}, metric='accuracy', "
        f"then=Finetune('classify', {str(rows)!r}, config={{'steps': 8, 'eval.every': 4}}))"
    )
    tuning = "--lora=2", "--config.steps=120", "--config.eval.every=10", "--config.checkpoint.every=15"
    own_layer = {"model__attention__name": helpers.DIFFERENTIAL, "model__attention__layers": "1,0"}
    stages = [{"from": 60, "batch_size": 16}, {"from": 0.7, "seq_len": 48}]
    experts = {"model__mlp__name": "experts", "model__mlp__experts": 4, "data__stages": json.dumps(stages)}
    return {
        "train": ["train", *helpers.flags("bert", text, steps=200, model__dropout=0.1, **every), "--workdir"],
        "own-layer": ["train", *helpers.flags("modern_gpt", text, steps=200, **own_layer, **every), "--workdir"],
        "experts": ["train", *helpers.flags("modern_gpt", text, steps=200, **experts, **every), "--workdir"],
        "prepare": ["prepare", root / "large.jsonl", "--tokenizer", parent, "--out"],
        "finetune": ["finetune", parent, "--task=classify", "--train", rows, *tuning, "--workdir"],
        "sweep": ["sweep", f"{root}/question.py:IT", "--workdir"],
    }


def finish(process):
    out, said = process.communicate()
    assert process.returncode == 0, said
    return json.loads(out) if out.startswith("{") else out


def outcome(folder, printed):
    """All that the clock does not decide: what was printed, the metrics, the checkpoints' checksums, the corpus."""
    found = {"printed": {key: value for key, value in printed.items() if key not in helpers.TIMINGS}}
    for record in folder.rglob("run.json"):
        run = runs.Run(record.parent)
        steps = runs.saved_steps(run.checkpoints)[-1], runs.best_step(run.checkpoints)
        notes = (run.checkpoints / str(step) / "progress/metadata" for step in steps if step)
        found[run.path.relative_to(folder)] = (
            helpers.results(run.path),
            [json.loads(n.read_text())["checksums"] for n in notes],
        )
    for path in filter(Path.is_file, folder.rglob("*")) if (folder / "corpus.json").exists() else ():
        found[path.relative_to(folder)] = hashlib.sha256(path.read_bytes()).digest()
    return found


def activity(folder):
    return {(top, os.stat(top).st_mtime_ns) for top, *_ in os.walk(folder)} if folder.exists() else set()


def attempt(command, folder, delay):
    """Its outcome and the seconds since it first wrote; or None, if it was still running `delay` after that."""
    before = activity(folder)
    with helpers.start(*command, folder, "--json") as process:
        try:
            while process.poll() is None and unchanged(folder, before):
                time.sleep(0.02)
            began = time.monotonic()
            process.communicate(timeout=delay)
            return outcome(folder, finish(process)), time.monotonic() - began
        except subprocess.TimeoutExpired:
            return None
        finally:
            process.kill()


def unchanged(folder, before):
    try:
        return activity(folder) == before
    except FileNotFoundError:
        return False


def soak(root, name, command, kills, seed):
    (expected, seconds), draw, done, results = (
        attempt(command, root / name, None),
        random.Random(f"{seed} {name}"),
        0,
        0,
    )
    while done < kills:
        folder, results = root / f"{name}-{results}", results + 1
        while not (ended := attempt(command, folder, draw.uniform(0, seconds / 2) if done < kills else None)):
            done += 1
        differing = [key for key in expected | ended[0] if expected.get(key) != ended[0].get(key)]
        assert not differing, f"{name}, seed {seed}: {differing} differ from the unbroken result"
        seconds = max(ended[1], seconds / 1.5)  # With compiled code in the cache, it is quicker.
    print(f"{name}: {done} kills, {results} results, all equal to the unbroken one", flush=True)


def memory(root, steps):
    """Resident megabytes in the second and the last tenth of a run that logs, validates and saves as it goes."""
    options = {"steps": steps, "log__every": 20, "eval__every": 500, "checkpoint__every": 500}
    tenths, run = {}, root / "long"
    command = [sys.executable, "-m", "bertgpt", "train", *helpers.flags("modern_gpt", root / "stories.txt", **options)]
    with subprocess.Popen(
        [*command, f"--workdir={run}"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as child:
        while child.poll() is None:
            if (lines := metrics.read(run)) and lines[-1]["step"] < steps:
                pages = int(Path(f"/proc/{child.pid}/statm").read_text().split()[1])
                tenths.setdefault(10 * lines[-1]["step"] // steps, []).append(pages * os.sysconf("SC_PAGESIZE") / 1e6)
            time.sleep(0.2)
    assert child.returncode == 0
    sizes = [statistics.median(tenths[tenth]) for tenth in range(1, 10)]
    print(f"memory over {steps:,} steps, in MB, from the second tenth on: {' '.join(f'{size:.0f}' for size in sizes)}")
    assert sizes[-1] < 1.05 * sizes[0], "memory grows"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in (("kills", 50), ("steps", 20_000), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        root = Path(folder)
        os.environ.update(BERTGPT_CACHE=str(root / "cache"), JAX_PLATFORMS="cpu")
        jobs = commands(root)
        shares = [(*each, len(range(n, args.kills, len(jobs)))) for n, each in enumerate(jobs.items())]
        for job in [pool.submit(soak, root, *share, args.seed) for share in reversed(shares) if share[2]]:
            job.result()
        if args.steps:
            memory(root, args.steps)


if __name__ == "__main__":
    main()
