"""Show how a tokenizer splits texts into tokens. No special tokens are added.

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

_COLOURS = (153, 223, 157, 218, 189)  # Pale backgrounds, from a terminal's 256-colour palette.


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("tokenizer", metavar="TOKENIZER", help=common.TOKENIZER_HELP)
    common.add_texts(parser)


def run(args: Namespace) -> None:
    texts = common.texts(args)
    tokenizer = common.tokenizer(args.tokenizer)
    results = []
    for text in texts:
        ids, offsets = tokenizer.encode_with_offsets(text)
        pieces = [tokenizer.spelling(token) for token in ids]
        decoded = tokenizer.decode(ids, specials=True)
        results.append({"ids": ids, "pieces": pieces, "offsets": offsets, "decoded": decoded})
    lines = itertools.chain.from_iterable(map(_lines, texts, results))
    common.emit(args, {"results": results}, lines)


def _highlight(text: str, offsets: list[tuple[int, int]]) -> str:
    """The text with a background colour behind each token."""
    highlighted = ""
    position = 0
    for (start, end), colour in zip(offsets, itertools.cycle(_COLOURS)):
        # The byte tokens of one character all have that character's offsets.
        start = max(start, position)
        end = max(end, position)
        highlighted += console.visible(text[position:start])
        highlighted += f"\x1b[30;48;5;{colour}m{console.visible(text[start:end])}\x1b[0m"
        position = end
    return highlighted + console.visible(text[position:])


def _lines(text: str, result: dict[str, Any]) -> Iterator[str]:
    use_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    yield _highlight(text, result["offsets"]) if use_colour else console.visible(text)
    yield f"  {len(result['ids'])} tokens: " + " | ".join(map(console.visible, result["pieces"]))
    yield "  ids: " + " ".join(map(str, result["ids"]))
    if result["decoded"] != text:
        yield f"  decodes to: {console.visible(result['decoded'])}"
