"""Tokenize text into a corpus that `train` reads at once. The same line again goes on where it stopped.

example:
  bertgpt prepare books/ 'web/*.jsonl.zst' --tokenizer tokenizers/mine --out gs://bucket/corpora/mix
"""

import contextlib
from argparse import ArgumentParser, Namespace

from bertgpt.cli import common
from bertgpt.utils import allocator, locks, storage


def add_arguments(parser: ArgumentParser) -> None:
    common.add_sources(parser, held_out=0.02)
    parser.add_argument("--tokenizer", required=True, help=common.TOKENIZER_HELP)
    parser.add_argument("--out", required=True, metavar="DIR")
    parser.add_argument("--apache-beam", metavar="OPTIONS", help="run on Beam, as in '--runner=DataflowRunner ...'")
    parser.add_argument("--verify", action="store_true", help="read the shards that are there, and mend changed ones")


def run(args: Namespace) -> None:
    from bertgpt.data import writing

    allocator.return_memory()
    sources, tokenizer, out = common.sources(args), common.tokenizer(args.tokenizer), storage.to_path(args.out)
    with contextlib.ExitStack() as stack:
        if not storage.is_remote(out):  # With the folder to itself, it can sweep up after a kill.
            stack.enter_context(locks.lock(out, f"another process is preparing {args.out}: wait for it, or stop it"))
        manifest = writing.write(out, sources, tokenizer, args.apache_beam, args.verify).manifest
        for draft in [] if storage.is_remote(out) else out.rglob(f".*{storage.PARTIAL}"):
            draft.unlink()
    counts = {name: manifest[name] for name in ("documents", "tokens", "bytes", "skipped")}
    counts["valid_tokens"] = sum(shard["tokens"] for shard in manifest["valid"])
    summary = "{documents:,} documents ({skipped:,} empty ones skipped), {bytes:,} bytes, "
    summary += "{tokens:,} tokens ({valid_tokens:,} held out)"
    common.emit(args, counts, [f"{args.out}: {summary.format(**counts)}"])
