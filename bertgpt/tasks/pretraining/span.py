"""T5's span corruption (Raffel et al. 2020): sentinels replace spans, and the decoder writes the spans out."""

from dataclasses import dataclass

import numpy as np

from bertgpt.batch import Batch
from bertgpt.data.keyed import uniform
from bertgpt.data.tokenizers import Tokenizer
from bertgpt.data.tokenizers.template import TokenTemplate
from bertgpt.data.tokenizers.tokenizer import SENTINELS
from bertgpt.data.windows import Windows
from bertgpt.tasks.pretraining import spans
from bertgpt.tasks.task import Layout, Task
from bertgpt.utils.errors import require


@dataclass(frozen=True)
class Span(Task):
    """For each document in a row: `a <0> d end` in, and `<0> b c end` out."""

    mask_rate: float = 0.15  # The share of a window's tokens that spans cover.
    mean_span: float = 3.0  # In tokens. Spans grow longer where the 100 sentinels would not be enough.

    stacks = ("encoder", "decoder")
    needs = ("sentinels",)

    def __post_init__(self) -> None:
        require(0 < self.mask_rate < 1, f"task.mask_rate must be above 0 and below 1, not {self.mask_rate}")
        require(self.mean_span >= 1, f"task.mean_span must be at least 1, not {self.mean_span}")

    def _counts(self, window: int | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens to cover, and the spans to cover them with."""
        noise = np.maximum(1, np.round(self.mask_rate * window)).astype(np.int64)
        most = np.clip(window - noise + 1, 1, len(SENTINELS))
        return noise, np.clip(np.round(noise / self.mean_span), 1, most).astype(np.int64)

    def _longest_window(self, seq_len: int) -> int:
        windows = np.arange(1, int(seq_len / (1 - self.mask_rate)) + 2)
        noise, count = self._counts(windows)
        return int(windows[windows - noise + count + 1 <= seq_len].max())

    def target_len(self, seq_len: int) -> int:
        """One document's target, with room for a few more end tokens."""
        noise, count = self._counts(self._longest_window(seq_len))
        return -(-(int(noise + count) + 3 + seq_len // 64) // 8) * 8

    def window(self, layout: Layout, document_length: float) -> int:
        # A span that crosses a document's end takes a second sentinel.
        window = self._longest_window(layout.seq_len - round(self.mask_rate * layout.seq_len / document_length))
        least = int(sum(self._counts(window))) + 1
        require(least <= layout.target_len, f"target_len={layout.target_len} is too short: these spans need {least}")
        return window

    def for_validation(self) -> Task:
        return Span()

    def framing(self, tokenizer: Tokenizer) -> TokenTemplate:
        special = tokenizer.special
        return TokenTemplate((), (special.end,), special.pad, (special.end,), sentinels=True)

    def batch(self, windows: Windows, layout: Layout) -> Batch:
        special, keys = layout.tokenizer.special, windows.keys_B
        # An end token closes the window's last piece too.
        ids = np.pad(windows.ids_BW, [(0, 0), (0, 1)], constant_values=special.end)
        is_text = ids != special.end
        closes = ~is_text & spans.previous(is_text, False)

        noise, count = self._counts(windows.lengths_B)
        noise = np.minimum(noise, is_text.sum(1))
        count = np.minimum(count, np.minimum(noise, is_text.sum(1) - noise + 1))
        # Cutting the noise at random gaps makes every split into `count` spans equally likely.
        cuts = spans.choose(uniform(keys, 1, ids.shape[1]), noise - 1, count - 1)
        row, token = np.nonzero(np.arange(ids.shape[1]) < noise[:, None])
        lengths = np.zeros((len(ids), len(SENTINELS)), np.int64)
        np.add.at(lengths, (row, np.cumsum(spans.previous(cuts, False), 1)[row, token]), 1)
        covered, opens = spans.place(is_text, lengths, count, keys)

        opened = np.cumsum(opens, 1)  # Sentinels count from 0 in each document.
        number = opened - 1 - np.maximum.accumulate(np.where(closes, opened, 0), axis=1)
        sentinel = np.array(special.sentinels)[np.maximum(number, 0)]
        inputs = spans.rebuild(layout.seq_len, (sentinel, opens), (ids, (is_text & ~covered) | closes))
        labels = spans.rebuild(layout.target_len, (sentinel, opens), (ids, covered | closes))
        return spans.pair_batch(inputs, labels, special.pad, layout)
