"""The speed and memory of tokenizer training, `prepare` and the input pipeline.

    python experiments/benchmarks/data.py SOURCE...

The sources should hold about 45 MB of text. The large corpus is ten copies of it.
"""

import functools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers as library

from bertgpt.data import tokenizers
from bertgpt.data.sources import Source


def command(*arguments: object) -> tuple[float, float]:
    """The seconds and peak megabytes of a whole process, on Linux. `ru_maxrss` would count this one's memory too."""
    program = "from bertgpt import cli; assert cli.main() == 0; print(open('/proc/self/status').read())"
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", program, *map(str, arguments)], capture_output=True, check=True)
    return time.perf_counter() - start, int(done.stdout.partition(b"VmHWM:")[2].split()[0]) / 1000


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def train(root: Path) -> None:
    held_out = [text for side, text in Source(str(root / "1.jsonl"), held_out=0.02).split() if side == "valid"]
    print("| Kind, 30,000 pieces | Seconds | Tokens in the held-out text |\n|---|---|---|")
    for kind in ("unigram", "sp-bpe", "byte-bpe", "bpe", "wordpiece"):
        options = f"--kind={kind}", "--vocab-size=30000", "--held-out=0.02", f"--out={root / kind}"
        spent, _ = command("tokenizer", "train", root / "1.jsonl", *options)
        print(f"| `{kind}` | {spent:.0f} | {sum(map(len, tokenizers.load(root / kind).encode_all(held_out))):,} |")


def prepare(root: Path, documents: list[str]) -> None:
    """The bare library gets the documents in memory, in one batch or in batches of 1,000, whichever is faster.

    Both are timed over ten copies.
    """
    size = sum(len(text.encode()) for text in documents) / 1e6
    print("\n| Kind | Library, MB/s | `prepare`, MB/s | Peak MB, once | Peak MB, ten times |\n|---|---|---|---|---|")
    for kind in ("unigram", "byte-bpe"):
        if kind == "unigram":
            processor = sentencepiece.SentencePieceProcessor(str(root / kind / "sentencepiece.model"))
            encode: Any = functools.partial(processor.encode, return_type="numpy")
        else:
            encode = library.Tokenizer.from_file(str(root / kind / "tokenizer.json")).encode_batch_fast
        groups = [[documents], [documents[start : start + 1000] for start in range(0, len(documents), 1000)]]
        speeds = [seconds(functools.partial(list, map(len, map(encode, batches)))) for batches in groups]
        bare = seconds(functools.partial(list, map(len, map(encode, groups[speeds.index(min(speeds))] * 10)))) / 10
        (_, once), (spent, tenfold) = (
            command("prepare", root / f"{n}.jsonl", f"--tokenizer={root / kind}", f"--out={root / f'{kind}-{n}'}")
            for n in (1, 10)
        )
        print(f"| `{kind}` | {size / bare:.1f} | {10 * size / spent:.1f} | {once:.0f} | {tenfold:.0f} |")


def batches(root: Path) -> None:
    from bertgpt import config
    from bertgpt.training.job import Job

    def job(name: str, copies: int) -> Job:
        overrides = {"data.train": str(root / f"unigram-{copies}"), "batch_size": 64}
        return Job(config.resolve(config.override(config.to_flat(config.get_config(name)), overrides)))

    job("gpt:small", 1).data.loader.at(0)
    print("\n| Copies | Seconds to step 0's batch | To step 1,000,000's |\n|---|---|---|")
    for copies in (1, 10):
        times = [seconds(lambda n=copies, step=step: job("gpt:small", n).data.loader.at(step)) for step in (0, 10**6)]  # type: ignore[misc]
        print(f"| {copies} | {times[0]:.2f} | {times[1]:.2f} |")
    print("\n| Config, 64 rows | Million tokens/s, one thread | Two threads |\n|---|---|---|")
    for name in ("gpt:small", "roberta:base", "bert:base", "t5:base", "bart:base"):
        loader = job(name, 10).data.loader
        loader.at(0)
        rates = []
        for workers in (1, 2):
            with ThreadPoolExecutor(workers) as pool:
                start = time.perf_counter()
                tokens = sum(loaded.tokens for loaded in pool.map(loader.at, range(1, 129)))
                rates.append(tokens / (time.perf_counter() - start) / 1e6)
        print(f"| `{name}` | {rates[0]:.1f} | {rates[1]:.1f} |")


def main(names: list[str]) -> None:
    documents = [text for name in names for text in Source(name).documents()]
    content = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in documents).encode()
    with tempfile.TemporaryDirectory() as folder:
        for copies in (1, 10):
            with Path(folder, f"{copies}.jsonl").open("wb") as file:
                file.writelines([content] * copies)
        train(Path(folder))
        prepare(Path(folder), documents)
        batches(Path(folder))


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
