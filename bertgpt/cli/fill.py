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
    parser.add_argument(
        "--top", type=int, default=5, metavar="K", help="show the K likeliest tokens for each mask (default: 5)"
    )


def run(args: Namespace) -> None:
    model, texts = common.model_and_texts(args)
    results = model.fill(texts, args.top)
    common.emit(args, {"results": results}, lines(texts, results))


def lines(texts: list[str], results: list[dict[str, Any]]) -> Iterator[str]:
    for text, result in zip(texts, results, strict=True):
        yield text
        for candidates in result["masks"]:
            yield "    " + "   ".join(_format_candidate(candidate) for candidate in candidates)


def _format_candidate(candidate: dict[str, Any]) -> str:
    token = candidate["token"].strip(" ") or " "
    escaped = repr(token)[1:-1]  # Without the quotes.
    return f"{escaped} {candidate['probability']:.0%}"
