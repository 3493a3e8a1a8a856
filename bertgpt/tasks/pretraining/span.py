"""T5's span corruption (Raffel et al. 2020): sentinels replace spans, and the decoder writes the spans out."""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from bertgpt.batch import Batch
from bertgpt.data.keyed import uniform
from bertgpt.data.tokenizers import Tokenizer
from bertgpt.data.tokenizers.template import TokenTemplate
from bertgpt.data.tokenizers.tokenizer import SENTINELS
from bertgpt.data.windows import Windows
from bertgpt.tasks.pretraining import spans
from bertgpt.tasks.pretraining.seq2seq import Seq2Seq
from bertgpt.tasks.task import Layout, Task, added
from bertgpt.utils.errors import require

# Each use of a row's key gets independent random numbers. These values are part of the run format.
_DRAW_SPAN_LENGTHS = 1
_DRAW_TOKENS = 2

_TARGET_LEN_MULTIPLE = 8


@dataclass(frozen=True)
class Span(Seq2Seq):
    """For each document `a b c d` in a row, the input is like `a <0> d EOS` and the target like `<0> b c EOS`.

    As in the paper, the tokens that spans cover are called noise.
    """

    mask_rate: float = 0.15  # The share of the text's tokens that corrupted spans cover (T5's noise density).
    mean_span: float = 3.0
    """The mean length of a corrupted span, in tokens. Spans grow longer where 100 sentinels would not be enough."""
    iid: bool = added(False)
    """Corrupt each token independently, with one sentinel for each run of them. `task.mean_span` is then unused."""
    drop: bool = added(False)
    """Use no sentinels: the input lacks the corrupted tokens, and the target is only those."""

    needs = ("sentinels",)

    def __post_init__(self) -> None:
        require(0 < self.mask_rate < 1, f"task.mask_rate must be above 0 and below 1, not {self.mask_rate}")
        require(self.mean_span >= 1, f"task.mean_span must be at least 1, not {self.mean_span}")

    def paired_target_len(self, seq_len: int) -> int:
        """The length of one document's target, with room for the EOS tokens of a few more."""
        noise_tokens, span_count = self._counts(self._longest_window(seq_len))
        spare = 3 + seq_len // 64
        length = int(noise_tokens + span_count) + spare + self._slack(seq_len)
        return _TARGET_LEN_MULTIPLE * math.ceil(length / _TARGET_LEN_MULTIPLE)

    def paired_window(self, layout: Layout, document_length: float) -> int:
        # A span that crosses a document's end takes a second sentinel.
        extra_sentinels = round(self.mask_rate * layout.seq_len / document_length)
        window = self._longest_window(layout.seq_len - extra_sentinels)
        noise_tokens, span_count = self._counts(window)
        needed = int(noise_tokens + span_count) + 1  # The noise, a sentinel for each span, and EOS.
        require(needed <= layout.target_len, f"target_len={layout.target_len} is too short: these spans need {needed}")
        return window

    def for_validation(self) -> Task:
        return Span(decoder_only=self.decoder_only)

    def expansion(self) -> float:
        return 1 + 2 * self._sentinels_per_token

    def paired_framing(self, tokenizer: Tokenizer) -> TokenTemplate:
        return dataclasses.replace(super().paired_framing(tokenizer), sentinels=True)

    def paired_batch(self, windows: Windows, layout: Layout) -> Batch:
        special = layout.tokenizer.special
        return spans.pair_batch(*self.inputs_and_labels(windows, layout), special.pad, layout)

    def inputs_and_labels(self, windows: Windows, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
        """Rows as `spans.rebuild` makes them."""
        special = layout.tokenizer.special
        ids_BW, is_text_BW, ends_document_BW = spans.with_ends(windows, special.end)
        if self.iid:
            is_noise_BW = is_text_BW & (uniform(windows.keys_B, _DRAW_TOKENS, ids_BW.shape[1]) < self.mask_rate)
            opens_span_BW = is_noise_BW & ~spans.previous(is_noise_BW, False)
        else:
            lengths_BN, span_count_B = self._span_lengths(is_text_BW, windows.lengths_B, windows.keys_B)
            is_noise_BW, opens_span_BW = spans.place(is_text_BW, lengths_BN, span_count_B, windows.keys_B)
        span_numbers_BW = _span_numbers(opens_span_BW, ends_document_BW)
        sentinels_BW = np.take(special.sentinels, span_numbers_BW, mode="wrap")  # `iid` can make more than 100 spans.

        # Both sides get a sentinel where a span opens, and every EOS. The input keeps the text that the target lacks.
        sentinels = (sentinels_BW, opens_span_BW & (not self.drop))
        in_input_BW = (is_text_BW & ~is_noise_BW) | ends_document_BW
        in_target_BW = is_noise_BW | ends_document_BW
        inputs = spans.rebuild(layout.seq_len, sentinels, (ids_BW, in_input_BW))
        labels = spans.rebuild(layout.target_len, sentinels, (ids_BW, in_target_BW))
        return inputs, labels

    @property
    def _sentinels_per_token(self) -> float:
        if self.drop:
            return 0.0
        return self.mask_rate * (1 - self.mask_rate) if self.iid else self.mask_rate / self.mean_span

    def _slack(self, seq_len: int) -> int:
        """With `iid`, a target's length varies. This is about three of its standard deviations, and half an input's."""
        if not self.iid:
            return 0
        return math.ceil(5 * math.sqrt(self.mask_rate * seq_len))

    def _counts(self, window: int | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How many noise tokens a window of this length has, and in how many spans."""
        noise_tokens = np.maximum(1, np.round(self.mask_rate * window)).astype(np.int64)
        if self.iid:
            return noise_tokens, np.ceil(self._sentinels_per_token * np.asarray(window)).astype(np.int64)
        gaps = window - noise_tokens + 1  # Spans never touch, so each needs its own gap between the other tokens.
        max_spans = np.clip(gaps, 1, len(SENTINELS))
        span_count = np.clip(np.round(noise_tokens / self.mean_span), 1, max_spans).astype(np.int64)
        return noise_tokens, span_count

    def _longest_window(self, seq_len: int) -> int:
        """The longest window that fits in `seq_len` once it is corrupted."""
        window_lengths = np.arange(1, int(seq_len / (1 - self.mask_rate)) + 2)
        noise_tokens, span_counts = self._counts(window_lengths)
        input_lengths = window_lengths - noise_tokens + span_counts + 1  # With the sentinels and EOS.
        room = max(seq_len - self._slack(seq_len) // 2, input_lengths.min())
        return int(window_lengths[input_lengths <= room].max())

    def _span_lengths(
        self, is_text_BW: np.ndarray, window_lengths_B: np.ndarray, keys_B: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The lengths of each row's spans, `[B, sentinels]`, and how many spans each row has."""
        B, W = is_text_BW.shape
        text_tokens_B = is_text_BW.sum(1)
        noise_tokens_B, span_count_B = self._counts(window_lengths_B)
        noise_tokens_B = np.minimum(noise_tokens_B, text_tokens_B)
        gaps_B = text_tokens_B - noise_tokens_B + 1
        span_count_B = np.minimum(span_count_B, np.minimum(noise_tokens_B, gaps_B))

        # Line up a row's noise tokens, and cut the line at random. Every split into spans is then equally likely.
        cut_after_BW = spans.choose(uniform(keys_B, _DRAW_SPAN_LENGTHS, W), noise_tokens_B - 1, span_count_B - 1)
        span_of_token_BW = np.cumsum(spans.previous(cut_after_BW, False), 1)
        rows, tokens = np.nonzero(np.arange(W) < noise_tokens_B[:, None])
        lengths_BN = np.zeros((B, len(SENTINELS)), np.int64)
        np.add.at(lengths_BN, (rows, span_of_token_BW[rows, tokens]), 1)
        return lengths_BN, span_count_B


def _span_numbers(opens_span_BW: np.ndarray, ends_document_BW: np.ndarray) -> np.ndarray:
    """At each position, the number of the latest span. Spans count from 0 in each document."""
    spans_so_far_BW = np.cumsum(opens_span_BW, 1)
    in_earlier_documents_BW = np.maximum.accumulate(np.where(ends_document_BW, spans_so_far_BW, 0), axis=1)
    return np.maximum(spans_so_far_BW - in_earlier_documents_BW - 1, 0)
