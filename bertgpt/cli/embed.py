"""Compute an embedding vector for each text.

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
    parser.add_argument("--out", metavar="FILE.npy", help="save the vectors as one float32 array")


def add_pooling(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--pool", choices=("mean", "cls", "last"), help="how to pool over tokens (default: as fine-tuned, or else mean)"
    )
    parser.add_argument(
        "--layer", type=int, default=-1, metavar="N", help="the layer to read; 0 is the embeddings (default: the last)"
    )


def run(args: Namespace) -> None:
    import numpy as np

    out = storage.to_path(args.out) if args.out else None
    if out:
        require(out.suffix == ".npy" and not out.is_dir(), f"--out must name a .npy file, not {args.out}")
        storage.make_directory(out.parent, "choose another --out")
    model, texts = common.model_and_texts(args)
    results = model.embed(texts, args.pool, args.layer)
    vectors = [result["vector"] for result in results]
    if not out:
        lines = (" ".join(f"{value:.6g}" for value in vector) for vector in vectors)
        common.emit(args, {"results": results}, lines)
        return
    if not console.muted:  # Only process 0 writes.
        buffer = io.BytesIO()
        np.save(buffer, np.array(vectors, np.float32))
        storage.write_whole(out, buffer.getvalue())
    common.emit(args, {"results": results}, [f"{args.out}: {len(results)} x {model.arch.width}"])
