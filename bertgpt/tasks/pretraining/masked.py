"""Masked language modelling (MLM; Devlin et al. 2019), with or without next-sentence prediction (NSP)."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from bertgpt.batch import Batch, Target, Tokens
from bertgpt.data import keyed
from bertgpt.data.tokenizers import Tokenizer
from bertgpt.data.tokenizers.template import TokenTemplate
from bertgpt.data.windows import Windows
from bertgpt.model.arch import NEXT_SENTENCE, Head
from bertgpt.tasks.pretraining import formats
from bertgpt.tasks.pretraining.pairs import sentence_pairs
from bertgpt.tasks.pretraining.wrapping import wrap, wrapped_window
from bertgpt.tasks.task import Layout, Task, added
from bertgpt.utils import editions
from bertgpt.utils.errors import require

# Each use of a row's key gets independent random numbers. These values are part of the run format.
_DRAW_PAIRS = 0
_DRAW_POSITIONS = 1
_DRAW_RANDOM_TOKENS = 2
_DRAW_CORRUPTIONS = 3
_DRAW_SPAN_LENGTHS = 4

_SPECIAL_TOKENS_IN_PAIR = 3  # BOS and two separators.


@dataclass(frozen=True)
class Masked(Task):
    """Chooses some of a row's tokens, corrupts them in the input, and predicts what they were."""

    mask_rate: float = 0.15  # The share of a row's tokens to predict. The count is rounded down, but is at least one.
    mix: tuple[float, ...] = (0.8, 0.1, 0.1)
    """The relative shares of the predicted tokens that are masked, replaced by a random token, and left unchanged."""
    dynamic: bool = True  # Draw new masks in every epoch, as RoBERTa does. If false, a text always has the same masks.
    whole_word: bool = False  # Whole-word masking: predict either all of a word's tokens or none of them.
    nsp: bool = False  # Add next-sentence prediction: a row holds two texts, and the model says if they are adjacent.
    max_span: int = added(1)
    """Mask spans of up to this many tokens, or words with `task.whole_word`. `task.mix` then applies to each span."""
    span_p: float = added(0.2)
    """Span lengths are geometric with this p, as in SpanBERT. At 0, all are equally likely."""
    static_masks: int = added(1)
    """Without `task.dynamic`, how many fixed masks each text has. BERT's data had 10."""
    inputs: Literal["packed", "segment_pair", "sentence_pair", "full_sentences", "doc_sentences"] = added("packed")
    """What fills a row. `packed` is a stretch of the corpus. The others are RoBERTa's four formats, which take only
    whole sentences: the two pairs need `task.nsp`, and only `full_sentences` attends across documents.
    """

    stacks = ("encoder",)
    needs = ("mask",)

    def __post_init__(self) -> None:
        require(0 < self.mask_rate <= 1, f"task.mask_rate must be above 0 and at most 1, not {self.mask_rate}")
        is_valid_mix = len(self.mix) == 3 and min(self.mix) >= 0 and sum(self.mix) > 0
        require(is_valid_mix, "task.mix must be three shares (mask, random, keep), as in 0.8,0.1,0.1")
        require(1 <= self.max_span <= 1000, f"task.max_span must be from 1 to 1,000, not {self.max_span}")
        require(0 <= self.span_p < 1, f"task.span_p must be at least 0 and below 1, not {self.span_p}")
        require(self.static_masks >= 1, f"task.static_masks must be at least 1, not {self.static_masks}")
        if self.inputs != "packed":
            is_pair = self.inputs.endswith("pair")
            require(self.nsp == is_pair, f"task.inputs={self.inputs} needs task.nsp={str(is_pair).lower()}")

    def window(self, layout: Layout, document_length: float) -> int:
        # RoBERTa's four formats all read the same text. The partial sentences that they drop make room.
        if self.nsp or self.inputs != "packed":
            return layout.seq_len - _SPECIAL_TOKENS_IN_PAIR
        return wrapped_window(layout.seq_len, document_length)

    def framing(self, tokenizer: Tokenizer) -> TokenTemplate:
        return TokenTemplate(prefix=(tokenizer.special.start,), suffix=(tokenizer.special.separator,))

    def heads(self) -> tuple[Head, ...]:
        return (NEXT_SENTENCE,) if self.nsp else ()

    def token_types(self) -> int:
        return 2 if self.nsp else 1

    def predicted(self, seq_len: int) -> float:
        return self._max_predictions(seq_len) / seq_len

    def for_validation(self) -> Task:
        return Masked()

    def batch(self, windows: Windows, layout: Layout) -> Batch:
        keys_B = self._keys(windows)
        targets = {}
        if self.inputs != "packed":
            tokens, next_sentence = formats.rows(self.inputs, windows, layout, keyed.mix(keys_B, _DRAW_PAIRS))
            if self.nsp:
                targets["next_sentence"] = next_sentence
        elif self.nsp:
            tokens, targets["next_sentence"] = sentence_pairs(windows, layout, keyed.mix(keys_B, _DRAW_PAIRS))
        else:
            tokens = wrap(windows, layout, layout.tokenizer.special.separator)
        corrupted_BL, targets["tokens"] = self.corrupt(tokens, layout.tokenizer, keys_B, layout.edition)
        return Batch(encoder=tokens._replace(ids=corrupted_BL), targets=targets)

    def _keys(self, windows: Windows) -> np.ndarray:
        if self.dynamic:
            return windows.keys_B
        if self.static_masks == 1:
            return windows.static_keys_B
        return keyed.mix(windows.static_keys_B, windows.keys_B % np.uint64(self.static_masks))

    def _count(self, lengths: np.ndarray) -> np.ndarray:
        """How many tokens to predict in rows of these lengths."""
        # Without the 1e-9, 0.29 * 100 would round down to 28.
        return np.maximum(1, (self.mask_rate * lengths + 1e-9).astype(np.int64))

    def _max_predictions(self, seq_len: int) -> int:
        return int(self._count(np.array(seq_len)))

    def corrupt(
        self, tokens: Tokens, tokenizer: Tokenizer, keys_B: np.ndarray, edition: int = editions.CURRENT
    ) -> tuple[np.ndarray, Target]:
        """The ids with the chosen tokens corrupted, and the target that holds the originals."""
        ids_BL = tokens.ids.copy()
        L = ids_BL.shape[1]
        P = self._max_predictions(L)

        is_text_BL = tokenizer.byte_lengths[ids_BL] > 0  # Special tokens have no bytes.
        starts_word_BL = tokenizer.word_starts(ids_BL, edition) if self.whole_word else np.ones_like(is_text_BL)
        counts_B = self._count((tokens.segments > 0).sum(1))
        draws_BL = keyed.uniform(keys_B, _DRAW_POSITIONS, L)
        if self.max_span > 1:  # A span's words share a draw, and so are taken one after another.
            span_first_BL = self._span_firsts(starts_word_BL, is_text_BL, keys_B)
            draws_BL = np.take_along_axis(draws_BL, span_first_BL, 1)
        chosen_BL = _choose_words(is_text_BL, starts_word_BL, counts_B, draws_BL)

        # The chosen positions sort first. A row with fewer than P is filled up with others, which get no weight.
        at_BP = np.argsort(~chosen_BL, axis=1, kind="stable")[:, :P]
        chosen_BP = np.take_along_axis(chosen_BL, at_BP, 1)
        labels_BP = np.take_along_axis(ids_BL, at_BP, 1)

        if self.max_span > 1:
            spans_BP = np.take_along_axis(span_first_BL, at_BP, 1)
            mix_draws_BP = np.take_along_axis(keyed.uniform(keys_B, _DRAW_CORRUPTIONS, L), spans_BP, 1)
        else:
            mix_draws_BP = keyed.uniform(keys_B, _DRAW_CORRUPTIONS, P)
        random_BP = random_tokens(tokenizer, keyed.uniform(keys_B, _DRAW_RANDOM_TOKENS, P))
        corrupted_BP = self._mask_replace_or_keep(labels_BP, tokenizer.special.mask, random_BP, mix_draws_BP)
        np.put_along_axis(ids_BL, at_BP, np.where(chosen_BP, corrupted_BP, labels_BP), 1)
        return ids_BL, Target(at=at_BP.astype(np.int32), labels=labels_BP, weights=chosen_BP.astype(np.float32))

    def _span_firsts(self, starts_word_BL: np.ndarray, is_text_BL: np.ndarray, keys_B: np.ndarray) -> np.ndarray:
        """Cuts the rows into spans of random lengths, and gives each token the position of its span's first."""
        B, L = starts_word_BL.shape
        weights = (1 - self.span_p) ** np.arange(self.max_span)
        lengths_BN = 1 + np.cumsum(weights / weights.sum()).searchsorted(keyed.uniform(keys_B, _DRAW_SPAN_LENGTHS, L))
        opens_at_word_BN = np.zeros((B, L + 1), bool)
        np.put_along_axis(opens_at_word_BN, np.minimum(np.cumsum(lengths_BN, 1), L), True, 1)

        word_number_BL = np.maximum(np.cumsum(starts_word_BL, 1) - 1, 0)
        opens_span_BL = starts_word_BL & np.take_along_axis(opens_at_word_BN, word_number_BL, 1)
        follows_text_BL = np.roll(is_text_BL, 1, axis=1)
        first_BL, _ = _word_bounds(opens_span_BL | ~follows_text_BL)  # No span crosses a special token.
        return first_BL

    def _mask_replace_or_keep(
        self, ids_BP: np.ndarray, mask: int, random_BP: np.ndarray, draws_BP: np.ndarray
    ) -> np.ndarray:
        """BERT's 80-10-10 rule: each token becomes the mask token, becomes a random token, or stays."""
        mask_share, random_share, _ = self.mix
        draws_BP = draws_BP * sum(self.mix)
        return np.select(
            [draws_BP < mask_share, draws_BP < mask_share + random_share], [mask, random_BP], default=ids_BP
        )


def random_tokens(tokenizer: Tokenizer, draws: np.ndarray) -> np.ndarray:
    """A token of text for each uniform draw. None is a special token."""
    text_ids = np.flatnonzero(tokenizer.byte_lengths)
    return text_ids[(draws * len(text_ids)).astype(np.int64)]


def _choose_words(
    is_text_BL: np.ndarray, starts_word_BL: np.ndarray, counts_B: np.ndarray, draws_BL: np.ndarray
) -> np.ndarray:
    """`[B, L]`: which tokens to predict. Without whole-word masking, each token counts as a word.

    Words are taken in random order, skipping any that would bring the row above its count.
    """
    positions_L = np.arange(is_text_BL.shape[1])
    word_first_BL, word_last_BL = _word_bounds(starts_word_BL)

    # A word's tokens share one draw, so they stay together in the shuffle. Draws are below 1, so the rest sort last.
    word_draws_BL = np.take_along_axis(draws_BL, word_first_BL, 1)
    order_BL = np.argsort(np.where(is_text_BL, word_draws_BL, 2), axis=1, kind="stable")

    # From here until the last step, arrays are in the shuffled order.
    eligible_BL = np.take_along_axis(is_text_BL, order_BL, 1)
    word_length_BL = np.take_along_axis(word_last_BL - word_first_BL + 1, order_BL, 1)
    rest_of_word_BL = np.take_along_axis(word_last_BL - positions_L, order_BL, 1)

    picked_BL = np.zeros_like(is_text_BL)
    budget_B1 = counts_B[:, None]
    while True:
        fits_BL = eligible_BL & ~picked_BL & (word_length_BL <= budget_B1)
        if not fits_BL.any():
            break
        taken_BL = fits_BL & (np.cumsum(fits_BL, axis=1) + rest_of_word_BL <= budget_B1)
        picked_BL |= taken_BL
        budget_B1 = budget_B1 - taken_BL.sum(1, keepdims=True)

    # Where every word is longer than the count, take the start of one.
    picked_nothing_B1 = ~picked_BL.any(1, keepdims=True)
    picked_BL |= picked_nothing_B1 & eligible_BL & (positions_L < budget_B1)

    chosen_BL = np.empty_like(picked_BL)
    np.put_along_axis(chosen_BL, order_BL, picked_BL, 1)
    return chosen_BL


def _word_bounds(starts_word_BL: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each token, the position of its word's first token, and that of its word's last."""
    positions_L = np.arange(starts_word_BL.shape[1])
    ends_word_BL = np.roll(starts_word_BL, -1, axis=1)
    starts_BL = np.where(starts_word_BL, positions_L, 0)
    ends_BL = np.where(ends_word_BL, positions_L, positions_L[-1])
    first_BL = np.maximum.accumulate(starts_BL, axis=1)
    last_BL = np.minimum.accumulate(ends_BL[:, ::-1], axis=1)[:, ::-1]
    return first_BL, last_BL
