"""List a tokenizer's merges, in the order in which they were learnt.

example:
  bertgpt tokenizer merges tokenizers/mine | head
"""

from argparse import ArgumentParser, Namespace

from bertgpt.cli import common
from bertgpt.utils import console
from bertgpt.utils.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("tokenizer", metavar="TOKENIZER", help=common.TOKENIZER_HELP)
    common.add_json(parser)


def run(args: Namespace) -> None:
    tokenizer = common.tokenizer(args.tokenizer)
    merges = tokenizer.merges()
    if merges is None:
        is_unigram = tokenizer.kind == "unigram"
        reason = "it is pruned from a large vocabulary" if is_unigram else "its file does not record them"
        raise UserError(f"{args.tokenizer} is a {tokenizer.kind} tokenizer with no merges: {reason}")
    lines = (console.visible(f"{left} + {right}") for left, right in merges)
    common.emit(args, {"results": [{"left": left, "right": right} for left, right in merges]}, lines)
