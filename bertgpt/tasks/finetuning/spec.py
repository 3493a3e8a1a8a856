"""Labelled examples, and how their texts become rows for one model."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from bertgpt.data.tokenizers import Tokenizer
from bertgpt.data.tokenizers.template import TokenTemplate
from bertgpt.model.arch import Filled, Head
from bertgpt.utils import console
from bertgpt.utils.errors import require


class Example(NamedTuple):
    texts: tuple[str, ...]
    label: Any = None
    where: str = ""


class Row(NamedTuple):
    example: int
    """A long one may make several rows."""
    ids: list[int]
    labels: Sequence[float] = ()
    """One for each of `at`. With no `at`, for each token of the last stack, or for the row. NaN is not scored."""
    second: int = 0
    """Where a pair's second text starts."""
    at: Sequence[int] | None = None
    decoder: list[int] | None = None
    """An encoder-decoder's. With none it reads `ids`, one step late."""
    notes: Any = None
    """For the task, when it reads the model's output."""


@dataclass(frozen=True)
class TaskSpec:
    tokenizer: Tokenizer
    framing: TokenTemplate
    arch: Filled
    heads: tuple[Head, ...] = ()

    @property
    def head(self) -> Head:
        return self.heads[0]

    @property
    def window(self) -> int:
        return self.framing.window or self.arch.context

    @functools.cached_property
    def between(self) -> tuple[int, ...]:
        framing = self.framing
        return self.tokenizer.between(framing.prefix, framing.suffix) if framing.between is None else framing.between

    def room(self, texts: int = 1) -> int:
        """The tokens in a row that are left for that many texts."""
        room = self.window - len(self.framing.prefix + self.framing.suffix) - len(self.between) * (texts - 1)
        require(room >= 2 * texts, f"rows of {self.window} tokens have no room for text: raise seq_len")
        return room

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [ids.tolist() for ids in self.tokenizer.encode_all(texts)]

    def row(self, example: int, first: list[int], second: list[int] | None = None, **fields: Any) -> Row:
        ids = [*self.framing.prefix, *first, *(() if second is None else self.between)]
        whole = [*ids, *(second or ()), *self.framing.suffix] or [self.tokenizer.special.start]
        return Row(example, whole, second=0 if second is None else len(ids), **fields)

    def cut_rows(self, examples: Sequence[Example]) -> list[Row]:
        """One row for each text or pair. The longer text of a pair is cut first."""
        encoded, rows, cut = iter(self.encode([text for example in examples for text in example.texts])), [], []
        for index, example in enumerate(examples):
            parts, room = [next(encoded) for _ in example.texts], self.room(len(example.texts))
            cut += [example] * (sum(map(len, parts)) > room)
            first = parts[0][: max(room // 2, room - sum(map(len, parts[1:])))]
            rows.append(self.row(index, first, parts[1][: room - len(first)] if parts[1:] else None))
        self.report_cuts(cut, len(examples))
        return rows

    def report_cuts(self, cut: Sequence[Example], total: int) -> None:
        if cut:
            first = f" (the first: {cut[0].where})" * bool(cut[0].where)
            console.say_once(f"warning: cut {len(cut):,} of {total:,} examples to fit {self.window} tokens{first}")


def windows(length: int, room: int, overlap: int) -> list[range]:
    """Stretches of at most `room` that cover a text. Each shares `overlap` with the one before."""
    starts = range(0, max(1, length - overlap), room - overlap)
    return [range(start, min(length, start + room)) for start in starts]
