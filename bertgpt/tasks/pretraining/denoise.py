"""BART's denoising (Lewis et al. 2020): the encoder reads a corrupted text, and the decoder writes the original."""

import math
from dataclasses import dataclass

import numpy as np

from bertgpt.batch import Batch, Tokens
from bertgpt.data.keyed import uniform
from bertgpt.data.tokenizers import Tokenizer
from bertgpt.data.tokenizers.template import TokenTemplate
from bertgpt.data.windows import Windows
from bertgpt.tasks.pretraining import spans
from bertgpt.tasks.pretraining.wrapping import wrap, wrapped_window
from bertgpt.tasks.task import Layout, Task
from bertgpt.utils.errors import require


@dataclass(frozen=True)
class Denoise(Task):
    """The corruptions combine. The defaults are those of the published models."""

    mask_rate: float = 0.3  # Text infilling: the share of tokens in spans that each become one mask.
    mean_span: float = 3.0  # Span lengths are Poisson. A span of no tokens inserts a mask.
    permute_sentences: bool = True
    delete_rate: float = 0.0  # Token deletion: the chance that a token goes, leaving no mask.
    token_mask_rate: float = 0.0  # Token masking: the chance that a token becomes a mask.
    rotate_rate: float = 0.0  # Rotation: the chance that a document starts from a random token.

    stacks = ("encoder", "decoder")
    needs = ("start", "mask")

    def __post_init__(self) -> None:
        for name in ("mask_rate", "delete_rate", "token_mask_rate", "rotate_rate"):
            require(0 <= getattr(self, name) <= 1, f"task.{name} must be from 0 to 1, not {getattr(self, name)}")
        require(1 <= self.mean_span <= 100, f"task.mean_span must be from 1 to 100, not {self.mean_span}")

    def window(self, layout: Layout, document_length: float) -> int:
        return wrapped_window(min(layout.seq_len, layout.target_len), document_length)

    def for_validation(self) -> Task:
        return Denoise()

    def framing(self, tokenizer: Tokenizer) -> TokenTemplate:
        special = tokenizer.special
        return TokenTemplate((special.start,), (special.end,), special.end, (special.end,))

    def batch(self, windows: Windows, layout: Layout) -> Batch:
        special, keys, L = layout.tokenizer.special, windows.keys_B, layout.target_len
        clean = wrap(windows, layout._replace(seq_len=L, isolate=True), special.end)
        real = clean.segments > 0
        is_text = real & (clean.positions > 0) & (clean.ids != special.end)
        ids = np.take_along_axis(clean.ids, self._reorder(clean, is_text, layout.tokenizer, keys), 1)

        covered, opens = spans.place(is_text, *self._span_lengths(is_text, keys), keys)
        deleted = is_text & (uniform(keys, 4, L) < self.delete_rate)
        ids = np.where(is_text & (uniform(keys, 5, L) < self.token_mask_rate), special.mask, ids)
        inputs = spans.rebuild(layout.seq_len, (special.mask, opens), (ids, real & ~covered & ~deleted))
        return spans.pair_batch(inputs, np.where(real, clean.ids, -1), special.end, layout)

    def _reorder(self, clean: Tokens, is_text: np.ndarray, tokenizer: Tokenizer, keys_B: np.ndarray) -> np.ndarray:
        """Where each position takes its token from. Only text moves, and only inside its document."""
        L = is_text.shape[1]
        places = np.broadcast_to(np.arange(L), is_text.shape)
        begins = places - clean.positions + 1
        order = places
        if self.permute_sentences:
            sentence = np.cumsum(spans.previous(tokenizer.ends_sentence[clean.ids] | ~is_text, False), 1)
            draws = np.take_along_axis(uniform(keys_B, 1, L), sentence, 1)
            order = np.argsort(np.where(is_text, begins + draws, places), axis=1, kind="stable")
        if self.rotate_rate:
            stops = np.minimum.accumulate(np.where(is_text, L, places)[:, ::-1], axis=1)[:, ::-1]
            sizes = np.maximum(1, stops - begins)
            chance, turn = (np.take_along_axis(uniform(keys_B, n, L), clean.segments, 1) for n in (2, 3))
            shift = (turn * sizes).astype(np.int64) * (chance < self.rotate_rate)
            order = np.take_along_axis(order, np.where(is_text, begins + (places - begins + shift) % sizes, places), 1)
        return order

    def _span_lengths(self, is_text: np.ndarray, keys_B: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Poisson lengths, the last cut short so that they add up to the rate; and how many there are."""
        budget = np.round(self.mask_rate * is_text.sum(1, keepdims=True)).astype(np.int64)
        ratios = self.mean_span / np.arange(1, 10 * self.mean_span + 10)
        cumulative = np.cumsum(math.exp(-self.mean_span) * np.cumprod([1, *ratios]))
        drawn = cumulative.searchsorted(uniform(keys_B, 6, is_text.shape[1]))
        left = budget - (np.cumsum(drawn, 1) - drawn)
        return np.clip(left, 0, drawn), (left > 0).sum(1)
