"""Masked language modelling (MLM; Devlin et al. 2019), with or without next-sentence prediction (NSP)."""

from dataclasses import dataclass

import numpy as np

from bertgpt.batch import Batch, Target, Tokens
from bertgpt.data import keyed
from bertgpt.data.tokenizers import Tokenizer
from bertgpt.data.tokenizers.template import TokenTemplate
from bertgpt.data.windows import Windows
from bertgpt.model.arch import NEXT_SENTENCE, Head
from bertgpt.tasks.pretraining.pairs import sentence_pairs
from bertgpt.tasks.pretraining.wrapping import wrap, wrapped_window
from bertgpt.tasks.task import Layout, Task
from bertgpt.utils.errors import require

# Each use of a row's key gets independent random numbers. These values are part of the run format.
_DRAW_PAIRS = 0
_DRAW_POSITIONS = 1
_DRAW_RANDOM_TOKENS = 2
_DRAW_CORRUPTIONS = 3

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

    stacks = ("encoder",)
    needs = ("mask",)

    def __post_init__(self) -> None:
        require(0 < self.mask_rate <= 1, f"task.mask_rate must be above 0 and at most 1, not {self.mask_rate}")
        is_valid_mix = len(self.mix) == 3 and min(self.mix) >= 0 and sum(self.mix) > 0
        require(is_valid_mix, "task.mix must be three shares (mask, random, keep), as in 0.8,0.1,0.1")

    def window(self, layout: Layout, document_length: float) -> int:
        if self.nsp:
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
        keys_B = windows.keys_B if self.dynamic else windows.static_keys_B
        targets = {}
        if self.nsp:
            tokens, targets["next_sentence"] = sentence_pairs(windows, layout, keyed.mix(keys_B, _DRAW_PAIRS))
        else:
            tokens = wrap(windows, layout, layout.tokenizer.special.separator)
        corrupted_BL, targets["tokens"] = self._corrupt(tokens, layout.tokenizer, keys_B)
        return Batch(encoder=tokens._replace(ids=corrupted_BL), targets=targets)

    def _count(self, lengths: np.ndarray) -> np.ndarray:
        """How many tokens to predict in rows of these lengths."""
        # Without the 1e-9, 0.29 * 100 would round down to 28.
        return np.maximum(1, (self.mask_rate * lengths + 1e-9).astype(np.int64))

    def _max_predictions(self, seq_len: int) -> int:
        return int(self._count(np.array(seq_len)))

    def _corrupt(self, tokens: Tokens, tokenizer: Tokenizer, keys_B: np.ndarray) -> tuple[np.ndarray, Target]:
        """The ids with the chosen tokens corrupted, and the target that holds the originals."""
        ids_BL = tokens.ids.copy()
        L = ids_BL.shape[1]
        P = self._max_predictions(L)

        is_text_BL = tokenizer.byte_lengths[ids_BL] > 0  # Special tokens have no bytes.
        starts_word_BL = tokenizer.word_starts(ids_BL) if self.whole_word else np.ones_like(is_text_BL)
        counts_B = self._count((tokens.segments > 0).sum(1))
        chosen_BL = _choose_words(is_text_BL, starts_word_BL, counts_B, keyed.uniform(keys_B, _DRAW_POSITIONS, L))

        # The chosen positions sort first. A row with fewer than P is filled up with others, which get no weight.
        at_BP = np.argsort(~chosen_BL, axis=1, kind="stable")[:, :P]
        chosen_BP = np.take_along_axis(chosen_BL, at_BP, 1)
        labels_BP = np.take_along_axis(ids_BL, at_BP, 1)

        corrupted_BP = self._mask_replace_or_keep(labels_BP, tokenizer, keys_B)
        np.put_along_axis(ids_BL, at_BP, np.where(chosen_BP, corrupted_BP, labels_BP), 1)
        return ids_BL, Target(at=at_BP.astype(np.int32), labels=labels_BP, weights=chosen_BP.astype(np.float32))

    def _mask_replace_or_keep(self, ids_BP: np.ndarray, tokenizer: Tokenizer, keys_B: np.ndarray) -> np.ndarray:
        """BERT's 80-10-10 rule: each token becomes the mask token, becomes a random token, or stays."""
        P = ids_BP.shape[1]
        text_ids = np.flatnonzero(tokenizer.byte_lengths)
        random_index_BP = (keyed.uniform(keys_B, _DRAW_RANDOM_TOKENS, P) * len(text_ids)).astype(np.int64)

        mask_share, random_share, _ = self.mix
        draws_BP = keyed.uniform(keys_B, _DRAW_CORRUPTIONS, P) * sum(self.mix)
        return np.select(
            [draws_BP < mask_share, draws_BP < mask_share + random_share],
            [tokenizer.special.mask, text_ids[random_index_BP]],
            default=ids_BP,
        )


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
