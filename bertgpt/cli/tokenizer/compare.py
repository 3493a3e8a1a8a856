"""Count the tokens that the same text costs in several languages and tokenizers.

example:
  bertgpt tokenizer compare tokenizers/mine hf:openai-community/gpt2 --data eng.txt deu.txt hin.txt --plot cost.png
"""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from typing import Any

from bertgpt.cli import common
from bertgpt.utils import console, figures


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("tokenizers", metavar="TOKENIZER", nargs="+", help=common.TOKENIZER_HELP)
    parser.add_argument(
        "--data",
        required=True,
        metavar="FILE",
        nargs="+",
        help="the same text in each language; ratios are to the first file",
    )
    parser.add_argument("--plot", metavar="FILE", help="write a plot, as .png, .pdf or .svg")
    common.add_reading(parser)
    common.add_json(parser)


def run(args: Namespace) -> None:
    from bertgpt.data import costs
    from bertgpt.data.sources import Source

    plot_path = figures.check(args.plot) if args.plot else None
    sources = [Source(name, args.text, args.encoding, tfds_dir=args.tfds_dir).checked() for name in args.data]
    table = [costs.measure(common.tokenizer(name), sources) for name in args.tokenizers]
    tokenizer_labels = _short_names(args.tokenizers)
    file_labels = _short_names(args.data)
    if plot_path:
        costs.plot(table, tokenizer_labels, file_labels, plot_path)
    results = []
    for name, row in zip(args.tokenizers, table, strict=True):
        for file, cost in zip(args.data, row, strict=True):
            results.append({"tokenizer": name, "file": file, **cost._asdict()})
    common.emit(args, {"results": results}, _lines(table, tokenizer_labels, file_labels))


def _short_names(names: Sequence[str]) -> list[str]:
    """The base names if those are all distinct, or else the full names."""
    base_names = [os.path.basename(name.rstrip("/")) for name in names]
    are_distinct = len(set(base_names)) == len(base_names)
    return [console.visible(name) for name in (base_names if are_distinct else names)]


def _lines(table: list[list[Any]], tokenizers: list[str], files: list[str]) -> Iterator[str]:
    width = max(map(len, tokenizers + files)) + 2
    for name, row in zip(tokenizers, table, strict=True):
        yield f"{name:{width + 2}}{'tokens':>12}{'ratio':>8}{'bytes/token':>13}{'unknown':>10}"
        for file, cost in zip(files, row, strict=True):
            unknown = "n/a" if cost.unknown is None else f"{cost.unknown:,}"
            yield f"  {file:{width}}{cost.tokens:12,}{cost.ratio:8.2f}{cost.bytes_per_token:13.2f}{unknown:>10}"
