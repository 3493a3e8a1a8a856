"""Fill each [MASK] in a text with an encoder.

example:
  bertgpt fill runs/bert "Return the [MASK] of items in the list." --top 3
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any

from bertgpt.cli import common


def add_arguments(parser: ArgumentParser) -> None:
    common.add_model_and_texts(parser)
    parser.add_argument("--top", type=int, default=5, metavar="K", help="tokens for each mask (default: 5)")


def run(args: Namespace) -> None:
    model, texts = common.model_and_texts(args)
    results = model.fill(texts, args.top)
    common.emit(args, {"results": results}, lines(texts, results))


def lines(texts: list[str], results: list[dict[str, Any]]) -> Iterator[str]:
    for text, result in zip(texts, results, strict=True):
        yield text
        for mask in result["masks"]:
            tokens = [repr(choice["token"].strip(" ") or " ")[1:-1] for choice in mask]
            yield "    " + "   ".join(f"{token} {c['probability']:.0%}" for token, c in zip(tokens, mask, strict=True))
