"""What a text costs in tokens."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from bertgpt.data import writing
from bertgpt.data.sources import Source
from bertgpt.data.tokenizers import Tokenizer
from bertgpt.utils import figures


class Cost(NamedTuple):
    tokens: int
    bytes_per_token: float
    ratio: float
    """Of `tokens` to the first source's."""
    unknown: int | None
    """None for a lossy tokenizer that has no such token, and may drop text instead."""


def measure(tokenizer: Tokenizer, sources: Sequence[Source]) -> list[Cost]:
    """With no special token, not even at a document's end."""
    costs, counted = list[Cost](), tokenizer.lossless or tokenizer.special.unknown >= 0
    for source in sources:
        tokens, size, unknown, documents = 0, 0, 0, source.documents()
        while batch := list(itertools.islice(documents, 16)):
            for text, ids in zip(batch, writing.encode(tokenizer, batch), strict=True):
                tokens, size = tokens + len(ids) - 1, size + len(text.encode(errors="surrogatepass"))
                unknown += int((ids[:-1] == tokenizer.special.unknown).sum())
        first = costs[0].tokens if costs else tokens
        costs.append(
            Cost(tokens, size / (tokens or math.nan), tokens / (first or math.nan), unknown if counted else None)
        )
    return costs


def plot(table: list[list[Cost]], tokenizers: list[str], files: list[str], path: Path) -> None:
    """A row for each file and a mark for each tokenizer. A hollow mark is cheap only because it loses text."""
    from matplotlib import ticker
    from matplotlib.figure import Figure

    with figures.styled():
        figure = Figure(figsize=(8, 1.8 + 0.3 * len(files)), layout="constrained")
        panel, marks = figure.subplots(), []
        for number, (row, shape) in enumerate(zip(table, itertools.cycle("osD^vP"))):
            colour, shift = f"C{number % 10}", 0.5 * ((number + 0.5) / len(table) - 0.5)
            faces = ["white" if (cost.unknown or 0) > 0.01 * cost.tokens else colour for cost in row]
            places = [place + shift for place in range(len(row))]
            panel.scatter(
                [cost.tokens for cost in row], places, 28, marker=shape, facecolors=faces, edgecolors=colour, zorder=3
            )
            marks += panel.plot([], [], shape, color=colour)
        panel.set(xscale="log", xlabel="tokens (a hollow mark: over 1% unknown)", ylim=(len(files) - 0.5, -0.5))
        panel.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 3, 5)))
        panel.xaxis.set_major_formatter("{x:,.0f}")
        panel.xaxis.set_minor_formatter(ticker.NullFormatter())
        panel.set_yticks(range(len(files)), files)
        panel.grid(alpha=0.3)
        figure.legend(marks, tokenizers, loc="outside upper center", ncols=min(3, len(table)), frameon=False)
    figures.save(figure, path)
