"""What a text costs in tokens."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bertgpt.data import passages, shards, writing
from bertgpt.data.sources import Source
from bertgpt.data.tokenizers import Tokenizer
from bertgpt.utils import figures

_BATCH_DOCUMENTS = 16
_MARKERS = "osD^vP"


class Cost(NamedTuple):
    """What one source costs under one tokenizer."""

    tokens: int
    bytes_per_token: float
    ratio: float
    """`tokens`, over the first source's."""
    unknown: int | None
    """The number of unknown tokens. None for a lossy tokenizer that has no such token, and may drop text instead."""


def measure(tokenizer: Tokenizer, sources: Sequence[Source]) -> list[Cost]:
    """The cost of each source. No special token is counted, not even the one at a document's end."""
    shows_its_losses = tokenizer.lossless or tokenizer.special.unknown >= 0
    costs: list[Cost] = []
    for source in sources:
        tokens, text_bytes, unknown = _count(tokenizer, source)
        first_source_tokens = costs[0].tokens if costs else tokens
        cost = Cost(
            tokens=tokens,
            bytes_per_token=text_bytes / (tokens or math.nan),
            ratio=tokens / (first_source_tokens or math.nan),
            unknown=unknown if shows_its_losses else None,
        )
        costs.append(cost)
    return costs


def _count(tokenizer: Tokenizer, source: Source) -> tuple[int, int, int]:
    """A source's tokens, UTF-8 bytes and unknown tokens."""
    tokens = text_bytes = unknown = 0
    documents = source.documents()
    while batch := list(itertools.islice(documents, _BATCH_DOCUMENTS)):
        for text, ids in zip(batch, shards.encode(tokenizer, batch), strict=True):
            without_end = ids[:-1]
            tokens += len(without_end)
            text_bytes += passages.utf8_size(text)
            unknown += int((without_end == tokenizer.special.unknown).sum())
    return tokens, text_bytes, unknown


def plot(table: list[list[Cost]], tokenizers: list[str], files: list[str], path: Path) -> None:
    """Draws a row for each file, with a mark for each tokenizer. A hollow mark is cheap only because it loses text."""
    from matplotlib import ticker
    from matplotlib.figure import Figure

    with figures.styled():
        figure = Figure(figsize=(8, 1.8 + 0.3 * len(files)), layout="constrained")
        panel = figure.subplots()
        legend_handles = []
        for number, (costs, marker) in enumerate(zip(table, itertools.cycle(_MARKERS))):
            colour = f"C{number % 10}"
            shift = 0.5 * ((number + 0.5) / len(table) - 0.5)  # So that equal counts do not hide each other.
            _draw_marks(panel, costs, marker, colour, shift)
            legend_handles += panel.plot([], [], marker, color=colour)
        panel.set(xscale="log", xlabel="tokens (a hollow mark: over 1% unknown)", ylim=(len(files) - 0.5, -0.5))
        panel.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 3, 5)))
        panel.xaxis.set_major_formatter("{x:,.0f}")
        panel.xaxis.set_minor_formatter(ticker.NullFormatter())
        panel.set_yticks(range(len(files)), files)
        panel.grid(alpha=0.3)
        figure.legend(legend_handles, tokenizers, loc="outside upper center", ncols=min(3, len(table)), frameon=False)
    figures.save(figure, path)


def _draw_marks(panel: Any, costs: list[Cost], marker: str, colour: str, shift: float) -> None:
    tokens = [cost.tokens for cost in costs]
    rows = [row + shift for row in range(len(costs))]
    faces = ["white" if _loses_text(cost) else colour for cost in costs]
    panel.scatter(tokens, rows, s=28, marker=marker, facecolors=faces, edgecolors=colour, zorder=3)


def _loses_text(cost: Cost) -> bool:
    return cost.unknown is not None and cost.unknown > writing.TOLERATED_UNKNOWN * cost.tokens
