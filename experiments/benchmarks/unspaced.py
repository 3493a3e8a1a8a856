"""The peak memory of `prepare` on 50 MB of text without spaces, for every kind of tokenizer.

    python experiments/benchmarks/unspaced.py FILE...

Each file is plain text in a script such as Chinese or Thai. Its lines lose their spaces, and are shuffled and repeated.
"""

import random
import sys
import tempfile
from pathlib import Path

from data import command

KINDS = ("unigram", "sp-bpe", "byte-bpe", "bpe", "wordpiece")
BYTES = 50_000_000


def write_long(lines: list[str], path: Path) -> None:
    draw = random.Random(0)
    with path.open("wb") as file:
        while file.tell() < BYTES:
            file.write(draw.choice(lines).encode() + b"\n")


def main(names: list[str]) -> None:
    print("| File | Kind | Seconds | Peak MB |\n|---|---|---|---|")
    for name in names:
        lines = Path(name).read_text(encoding="utf-8").replace(" ", "").splitlines()
        with tempfile.TemporaryDirectory() as folder:
            root = Path(folder)
            write_long(lines, root / "long.txt")
            for kind in KINDS:
                command("tokenizer", "train", name, f"--kind={kind}", "--vocab-size=4000", f"--out={root / kind}")
                out = root / f"{kind}-corpus"
                seconds, peak = command("prepare", root / "long.txt", f"--tokenizer={root / kind}", f"--out={out}")
                print(f"| {Path(name).name} | `{kind}` | {seconds:.0f} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
