"""Show how texts split into pieces. No special token is added.

example:
  bertgpt tokenizer encode hf:openai-community/gpt2 "Unbelievably, 1234567 tokens."
"""

import itertools
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any

from bertgpt.cli import common
from bertgpt.utils import console

_COLOURS = (153, 223, 157, 218, 189)  # Pale backgrounds, of a terminal's 256.


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("tokenizer", metavar="TOKENIZER", help=common.TOKENIZER_HELP)
    common.add_texts(parser)


def run(args: Namespace) -> None:
    texts, tokenizer, results = common.texts(args), common.tokenizer(args.tokenizer), []
    for text in texts:
        ids, offsets = tokenizer.encode_with_offsets(text)
        pieces, decoded = [tokenizer.spelling(token) for token in ids], tokenizer.decode(ids, specials=True)
        results.append({"ids": ids, "pieces": pieces, "offsets": offsets, "decoded": decoded})
    common.emit(
        args, {"results": results}, (line for pair in zip(texts, results, strict=True) for line in _lines(*pair))
    )


def _lines(text: str, result: dict[str, Any]) -> Iterator[str]:
    if sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        shown, done = "", 0
        for (start, end), colour in zip(result["offsets"], itertools.cycle(_COLOURS)):
            start, end = max(start, done), max(end, done)  # The bytes of one character share it.
            shown += (
                f"{console.visible(text[done:start])}\x1b[30;48;5;{colour}m{console.visible(text[start:end])}\x1b[0m"
            )
            done = end
        yield shown + console.visible(text[done:])
    else:
        yield console.visible(text)
    yield f"  {len(result['ids'])} tokens: " + " | ".join(map(console.visible, result["pieces"]))
    yield "  ids: " + " ".join(map(str, result["ids"]))
    if result["decoded"] != text:
        yield f"  decodes to: {console.visible(result['decoded'])}"
