"""Tokenize text ahead of time, into a corpus for `train`. Run the same command again to resume.

examples:
  bertgpt prepare books/ 'web/*.jsonl.zst' --tokenizer tokenizers/mine --out gs://bucket/corpora/mix
  bertgpt prepare hf:HuggingFaceFW/fineweb-edu --max-tokens 1e9 --tokenizer hf:openai-community/gpt2 --out corpora/edu
"""

import contextlib
from argparse import ArgumentParser, Namespace

from bertgpt.cli import common
from bertgpt.utils import allocator, locks, storage


def add_arguments(parser: ArgumentParser) -> None:
    common.add_sources(parser, held_out=0.02)
    parser.add_argument("--tokenizer", required=True, help=common.TOKENIZER_HELP)
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder for the corpus")
    parser.add_argument(
        "--apache-beam",
        metavar="OPTIONS",
        help="run on Apache Beam with these options, as in '--runner=DataflowRunner ...'",
    )
    parser.add_argument(
        "--verify", action="store_true", help="check the existing shards, and rewrite any that have changed"
    )


def run(args: Namespace) -> None:
    from bertgpt.data import writing

    if not args.from_python:  # It would slow any later training in the same process.
        allocator.return_memory()
    out = storage.to_path(args.out)
    sources = common.sources(args, writing.hub_commits(out))
    tokenizer = common.tokenizer(args.tokenizer)
    is_local = not storage.is_remote(out)
    with contextlib.ExitStack() as stack:
        if is_local:
            stack.enter_context(locks.lock(out, f"another process is preparing {args.out}: wait for it, or stop it"))
        manifest = writing.write(out, sources, tokenizer, args.apache_beam, args.verify).manifest
        if is_local:  # Under the lock, any partial file was left by a process that was killed.
            for partial_file in out.rglob(f".*{storage.PARTIAL}"):
                partial_file.unlink()

    counts = {name: manifest[name] for name in ("documents", "tokens", "bytes", "skipped")}
    counts["valid_tokens"] = sum(shard["tokens"] for shard in manifest["valid"])
    summary = (
        "{documents:,} documents ({skipped:,} empty ones skipped), {bytes:,} bytes, "
        "{tokens:,} tokens ({valid_tokens:,} held out)"
    )
    common.emit(args, counts, [f"{args.out}: {summary.format(**counts)}"])
