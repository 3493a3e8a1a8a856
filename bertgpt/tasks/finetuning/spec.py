"""Labelled examples, and how their texts become rows of token ids for one model."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from bertgpt.data.tokenizers import Tokenizer, marked
from bertgpt.data.tokenizers.template import TokenTemplate
from bertgpt.model.arch import Filled, Head
from bertgpt.utils import console, editions
from bertgpt.utils.errors import require


class Example(NamedTuple):
    texts: tuple[str, ...]
    label: Any = None
    where: str = ""
    """Its file and line, for messages."""


class Row(NamedTuple):
    """One tokenized row of a batch, before padding."""

    example: int
    """The index of its example. A long example may make several rows."""
    ids: list[int]
    labels: Sequence[float] = ()
    """One for each of `at`. With no `at`, for each token of the last stack, or for the row. NaN is not scored."""
    second: int = 0
    """Where a pair's second text starts. 0 for a single text."""
    at: Sequence[int] | None = None
    """The positions that predict the labels."""
    decoder: list[int] | None = None
    """An encoder-decoder's decoder input. None stands for `ids` shifted right."""
    notes: Any = None
    """Whatever the task needs to interpret the model's output for this row."""


@dataclass(frozen=True)
class TaskSpec:
    """What a task needs to know about a model to build its rows. Arguments named `form` hold one."""

    tokenizer: Tokenizer
    framing: TokenTemplate
    arch: Filled
    heads: tuple[Head, ...] = ()
    edition: int = editions.CURRENT

    @property
    def head(self) -> Head:
        return self.heads[0]

    @property
    def window(self) -> int:
        """The longest row, in tokens."""
        return self.framing.window or self.arch.context

    @functools.cached_property
    def between(self) -> tuple[int, ...]:
        """The special tokens between the two texts of a pair."""
        if self.framing.between is not None:
            return self.framing.between
        return self.tokenizer.between(self.framing.prefix, self.framing.suffix)

    def room(self, texts: int = 1) -> int:
        """How many tokens are left for text, after the special tokens, in a row with that many texts."""
        special_tokens = len(self.framing.prefix) + len(self.framing.suffix) + len(self.between) * (texts - 1)
        room = self.window - special_tokens
        require(room >= 2 * texts, f"rows of {self.window} tokens have no room for text: raise seq_len")
        return room

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """A special token's spelling stays text, unless `marked.mark` has marked it."""
        return marked.encode_all(texts, self.tokenizer)

    def row(self, example: int, first: list[int], second: list[int] | None = None, **fields: Any) -> Row:
        """A text, or a pair of texts, with the model's special tokens. An empty row gets a BOS."""
        ids = [*self.framing.prefix, *first]
        second_start = 0
        if second is not None:
            ids += self.between
            second_start = len(ids)
            ids += second
        ids += self.framing.suffix
        return Row(example, ids or [self.tokenizer.special.start], second=second_start, **fields)

    def cut_rows(self, examples: Sequence[Example]) -> list[Row]:
        """One row for each text or pair, truncated to fit. The longer text of a pair is truncated first."""
        encoded = iter(self.encode([text for example in examples for text in example.texts]))
        rows = []
        truncated = []
        for index, example in enumerate(examples):
            first, *others = [next(encoded) for _ in example.texts]
            room = self.room(len(example.texts))
            other_tokens = sum(map(len, others))
            if len(first) + other_tokens > room:
                truncated.append(example)
            first = first[: max(self._half_for_first(room, len(first), other_tokens), room - other_tokens)]
            second = others[0][: room - len(first)] if others else None
            rows.append(self.row(index, first, second))
        self.report_cuts(truncated, len(examples))
        return rows

    def _half_for_first(self, room: int, first: int, second: int) -> int:
        """Of an odd room, the longer text gets the spare token, as in `transformers`."""
        half = room // 2
        gets_spare = room % 2 and first > second > half
        if gets_spare and not editions.keeps_fault(self.edition, "gave a cut pair's spare token to the shorter text"):
            return half + 1
        return half

    def report_cuts(self, cut: Sequence[Example], total: int) -> None:
        """Warns that these examples were truncated."""
        if not cut:
            return
        message = f"warning: cut {len(cut):,} of {total:,} examples to fit {self.window} tokens"
        if cut[0].where:
            message += f" (the first: {cut[0].where})"
        console.say_once(message)


def windows(length: int, room: int, overlap: int) -> list[range]:
    """Sliding windows of at most `room` tokens that cover a text. Each shares `overlap` tokens with the one before."""
    stride = room - overlap
    starts = range(0, max(1, length - overlap), stride)
    return [range(start, min(length, start + room)) for start in starts]
