"""Give one vector for each text.

example:
  bertgpt embed hf:sentence-transformers/all-MiniLM-L6-v2 --input sentences.txt --out vectors.npy
"""

import io
from argparse import ArgumentParser, Namespace

from bertgpt.cli import common
from bertgpt.utils import console, storage
from bertgpt.utils.errors import require


def add_arguments(parser: ArgumentParser) -> None:
    common.add_model_and_texts(parser)
    add_pooling(parser)
    parser.add_argument("--out", metavar="FILE.npy", help="save them as one float32 array")


def add_pooling(parser: ArgumentParser) -> None:
    parser.add_argument("--pool", choices=("mean", "cls", "last"), help="(default: as fine-tuned, or else mean)")
    parser.add_argument("--layer", type=int, default=-1, metavar="N", help="0 is the embeddings (default: the last)")


def run(args: Namespace) -> None:
    import numpy as np

    if out := args.out and storage.to_path(args.out):
        require(out.suffix == ".npy" and not out.is_dir(), f"--out must name a .npy file, not {args.out}")
        storage.make_directory(out.parent, "choose another --out")
    model, texts = common.model_and_texts(args)
    results = model.embed(texts, args.pool, args.layer)
    lines = (" ".join(f"{value:.6g}" for value in result["vector"]) for result in results)
    if out and not console.muted:  # Process 0 writes.
        np.save(content := io.BytesIO(), np.array([result["vector"] for result in results], np.float32))
        storage.write_whole(out, content.getvalue())
    common.emit(args, {"results": results}, [f"{args.out}: {len(results)} x {model.arch.width}"] if out else lines)
