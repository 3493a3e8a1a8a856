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
from bertgpt.tasks.pretraining.masked import random_tokens
from bertgpt.tasks.pretraining.seq2seq import Seq2Seq
from bertgpt.tasks.pretraining.wrapping import wrap, wrapped_window
from bertgpt.tasks.task import Layout, Task, added
from bertgpt.utils.errors import require

# Each use of a row's key gets independent random numbers. These values are part of the run format.
_DRAW_SENTENCE_ORDER = 1
_DRAW_WHETHER_TO_ROTATE = 2
_DRAW_ROTATION = 3
_DRAW_DELETIONS = 4
_DRAW_TOKEN_MASKS = 5
_DRAW_SPAN_LENGTHS = 6
_DRAW_RANDOM_TOKENS = 7


@dataclass(frozen=True)
class Denoise(Seq2Seq):
    """The paper's five corruptions, in any combination. The defaults are those of the published models."""

    mask_rate: float = 0.3  # Text infilling: the share of tokens that lie in spans, each replaced by one mask token.
    mean_span: float = 3.0  # Text infilling: the mean of the Poisson span lengths. A span of length 0 inserts a mask.
    permute_sentences: bool = True  # Sentence permutation: shuffle the sentences of each document in the input.
    delete_rate: float = 0.0  # Token deletion: the probability that a token is dropped, with no mask in its place.
    token_mask_rate: float = 0.0  # Token masking: the probability that a token is replaced by the mask token.
    rotate_rate: float = 0.0  # Document rotation: the probability that a document is made to start at a random token.
    random_share: float = added(0.0)
    """The share of `task.token_mask_rate`'s tokens that become a random token, as in BERT."""
    shuffle_tokens: bool = added(False)
    """T5's deshuffling: put the tokens of each document's input in a random order."""

    needs = ("start", "mask")

    def __post_init__(self) -> None:
        for name in ("mask_rate", "delete_rate", "token_mask_rate", "rotate_rate", "random_share"):
            rate = getattr(self, name)
            require(0 <= rate <= 1, f"task.{name} must be from 0 to 1, not {rate}")
        require(1 <= self.mean_span <= 100, f"task.mean_span must be from 1 to 100, not {self.mean_span}")

    def paired_window(self, layout: Layout, document_length: float) -> int:
        return wrapped_window(min(layout.seq_len, layout.target_len), document_length)

    def for_validation(self) -> Task:
        return Denoise(decoder_only=self.decoder_only)

    def expansion(self) -> float:
        return 2.0

    def paired_framing(self, tokenizer: Tokenizer) -> TokenTemplate:
        special = tokenizer.special
        return TokenTemplate(
            prefix=(special.start,), suffix=(special.end,), decoder_start=special.end, ends=(special.end,)
        )

    def paired_batch(self, windows: Windows, layout: Layout) -> Batch:
        special = layout.tokenizer.special
        keys_B = windows.keys_B
        L = layout.target_len

        # `isolate` makes positions and segments tell the documents apart, which the corruptions rely on.
        original = wrap(windows, layout._replace(seq_len=L, isolate=True), special.end)
        real_BL = original.segments > 0
        is_text_BL = real_BL & (original.positions > 0) & (original.ids != special.end)

        ids_BL = original.ids
        if self.shuffle_tokens:
            ids_BL = _permute(original, is_text_BL, np.ones_like(is_text_BL), keys_B)
        elif self.permute_sentences:
            ids_BL = _permute(original, is_text_BL, layout.tokenizer.ends_sentence[ids_BL], keys_B)
        if self.rotate_rate:
            ids_BL = _rotate_documents(original._replace(ids=ids_BL), is_text_BL, self.rotate_rate, keys_B)

        mask_draws_BL = uniform(keys_B, _DRAW_TOKEN_MASKS, L)
        ids_BL = np.where(is_text_BL & (mask_draws_BL < self.token_mask_rate), special.mask, ids_BL)
        if self.random_share:
            is_random_BL = is_text_BL & (mask_draws_BL < self.token_mask_rate * self.random_share)
            random_BL = random_tokens(layout.tokenizer, uniform(keys_B, _DRAW_RANDOM_TOKENS, L))
            ids_BL = np.where(is_random_BL, random_BL, ids_BL)
        deleted_BL = is_text_BL & (uniform(keys_B, _DRAW_DELETIONS, L) < self.delete_rate)

        # Text infilling: one mask token goes where a span opens, and the span's own tokens are left out.
        lengths_BL, span_count_B = self._span_lengths(is_text_BL, keys_B)
        in_span_BL, opens_span_BL = spans.place(is_text_BL, lengths_BL, span_count_B, keys_B)
        kept_BL = real_BL & ~in_span_BL & ~deleted_BL

        inputs = spans.rebuild(layout.seq_len, (special.mask, opens_span_BL), (ids_BL, kept_BL))
        labels = np.where(real_BL, original.ids, spans.NO_TOKEN)
        return spans.pair_batch(inputs, labels, special.end, layout)

    def _span_lengths(self, is_text_BL: np.ndarray, keys_B: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Poisson span lengths, and how many spans each row has. The last is cut so that they add up to `mask_rate`."""
        budget_B1 = np.round(self.mask_rate * is_text_BL.sum(1, keepdims=True)).astype(np.int64)
        draws_BL = uniform(keys_B, _DRAW_SPAN_LENGTHS, is_text_BL.shape[1])
        lengths_BL = _poisson_cdf(self.mean_span).searchsorted(draws_BL)
        spent_before_BL = np.cumsum(lengths_BL, 1) - lengths_BL
        budget_left_BL = budget_B1 - spent_before_BL
        return np.clip(budget_left_BL, 0, lengths_BL), (budget_left_BL > 0).sum(1)


def _poisson_cdf(mean: float) -> np.ndarray:
    """P(X <= k) for k = 0, 1, 2 and on, far into the tail."""
    ratios = mean / np.arange(1, 10 * mean + 10)  # P(k) / P(k - 1).
    return np.cumsum(math.exp(-mean) * np.cumprod([1, *ratios]))


def _text_starts(tokens: Tokens) -> np.ndarray:
    """`[B, L]`: where the text of each token's document starts in the row, which is just after its BOS."""
    return np.arange(tokens.ids.shape[1]) - tokens.positions + 1


def _permute(tokens: Tokens, is_text_BL: np.ndarray, ends_piece_BL: np.ndarray, keys_B: np.ndarray) -> np.ndarray:
    """The ids, with the pieces of each document, such as its sentences, shuffled. Special tokens stay."""
    L = is_text_BL.shape[1]
    piece_number_BL = np.cumsum(spans.previous(ends_piece_BL | ~is_text_BL, False), 1)
    piece_draws_BL = np.take_along_axis(uniform(keys_B, _DRAW_SENTENCE_ORDER, L), piece_number_BL, 1)
    # Draws are below 1, so no piece is sorted out of its document.
    sort_keys_BL = np.where(is_text_BL, _text_starts(tokens) + piece_draws_BL, np.arange(L))
    order_BL = np.argsort(sort_keys_BL, axis=1, kind="stable")
    return np.take_along_axis(tokens.ids, order_BL, 1)


def _rotate_documents(tokens: Tokens, is_text_BL: np.ndarray, rate: float, keys_B: np.ndarray) -> np.ndarray:
    """The ids, with each document's text rotated with probability `rate`. Special tokens stay where they are."""
    L = is_text_BL.shape[1]
    positions_L = np.arange(L)
    text_starts_BL = _text_starts(tokens)
    special_positions_BL = np.where(is_text_BL, L, positions_L)
    text_stops_BL = np.minimum.accumulate(special_positions_BL[:, ::-1], axis=1)[:, ::-1]
    text_lengths_BL = np.maximum(1, text_stops_BL - text_starts_BL)

    # Draws are looked up by segment, so the tokens of a document share them.
    rotates_BL = np.take_along_axis(uniform(keys_B, _DRAW_WHETHER_TO_ROTATE, L), tokens.segments, 1) < rate
    turn_BL = np.take_along_axis(uniform(keys_B, _DRAW_ROTATION, L), tokens.segments, 1)
    shift_BL = np.where(rotates_BL, (turn_BL * text_lengths_BL).astype(np.int64), 0)

    rotated_BL = text_starts_BL + (positions_L - text_starts_BL + shift_BL) % text_lengths_BL
    return np.take_along_axis(tokens.ids, np.where(is_text_BL, rotated_BL, positions_L), 1)
