"""Masked language modelling (Devlin et al. 2019), with or without next-sentence prediction."""

from dataclasses import dataclass

import numpy as np

from bertgpt.batch import Batch, Target, Tokens
from bertgpt.data.keyed import mix, uniform
from bertgpt.data.tokenizers import Tokenizer
from bertgpt.data.tokenizers.template import TokenTemplate
from bertgpt.data.windows import Windows
from bertgpt.model.arch import NEXT_SENTENCE, Head
from bertgpt.tasks.pretraining.pairs import sentence_pairs
from bertgpt.tasks.pretraining.wrapping import wrap, wrapped_window
from bertgpt.tasks.task import Layout, Task
from bertgpt.utils.errors import require


@dataclass(frozen=True)
class Masked(Task):
    mask_rate: float = 0.15  # The share of a row's tokens to predict, rounded down, and at least one.
    mix: tuple[float, ...] = (0.8, 0.1, 0.1)  # Of those: masked, replaced at random, kept. Any scale.
    dynamic: bool = True  # New masks each time a window comes round.
    whole_word: bool = False  # Choose all of a word's tokens or none.
    nsp: bool = False  # Each row is a pair of spans, and the model also says whether they are adjacent.

    stacks = ("encoder",)
    needs = ("mask",)

    def __post_init__(self) -> None:
        require(0 < self.mask_rate <= 1, f"task.mask_rate must be above 0 and at most 1, not {self.mask_rate}")
        is_mix = len(self.mix) == 3 and min(self.mix) >= 0 < sum(self.mix)
        require(is_mix, "task.mix must be three shares (mask, random, keep), as in 0.8,0.1,0.1")

    def window(self, layout: Layout, document_length: float) -> int:
        return layout.seq_len - 3 if self.nsp else wrapped_window(layout.seq_len, document_length)

    def framing(self, tokenizer: Tokenizer) -> TokenTemplate:
        return TokenTemplate((tokenizer.special.start,), (tokenizer.special.separator,))

    def heads(self) -> tuple[Head, ...]:
        return (NEXT_SENTENCE,) if self.nsp else ()

    def token_types(self) -> int:
        return 2 if self.nsp else 1

    def predicted(self, seq_len: int) -> float:
        return int(self._count(np.array(seq_len))) / seq_len

    def for_validation(self) -> Task:
        return Masked()

    def batch(self, windows: Windows, layout: Layout) -> Batch:
        keys = windows.keys_B if self.dynamic else windows.static_keys_B
        targets = {}
        if self.nsp:
            tokens, targets["next_sentence"] = sentence_pairs(windows, layout, mix(keys, 0))
        else:
            tokens = wrap(windows, layout, layout.tokenizer.special.separator)
        ids, targets["tokens"] = self._corrupt(tokens, layout.tokenizer, keys)
        return Batch(encoder=tokens._replace(ids=ids), targets=targets)

    def _count(self, lengths: np.ndarray) -> np.ndarray:
        return np.maximum(1, (self.mask_rate * lengths + 1e-9).astype(np.int64))

    def _corrupt(self, tokens: Tokens, tokenizer: Tokenizer, keys_B: np.ndarray) -> tuple[np.ndarray, Target]:
        ids, L = tokens.ids.copy(), tokens.ids.shape[1]
        P, is_text = int(self._count(np.array(L))), tokenizer.byte_lengths[ids] > 0
        starts = tokenizer.word_starts(ids) if self.whole_word else np.ones_like(is_text)
        chosen = _choose(is_text, starts, self._count((tokens.segments > 0).sum(1)), uniform(keys_B, 1, L))

        at = np.argsort(~chosen, axis=1, kind="stable")[:, :P]
        used, labels = np.take_along_axis(chosen, at, 1), np.take_along_axis(ids, at, 1)
        ordinary = np.flatnonzero(tokenizer.byte_lengths)
        random = ordinary[(uniform(keys_B, 2, P) * len(ordinary)).astype(np.int64)]
        draw = uniform(keys_B, 3, P) * sum(self.mix)
        shown = np.select([draw < self.mix[0], draw < sum(self.mix[:2])], [tokenizer.special.mask, random], labels)
        np.put_along_axis(ids, at, np.where(used, shown, labels), 1)
        return ids, Target(at.astype(np.int32), labels, used.astype(np.float32))


def _choose(is_text: np.ndarray, starts: np.ndarray, counts_B: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """`[B, L]`: whole words in random order, passing over any that would exceed the row's count."""
    places = np.arange(is_text.shape[1])
    firsts = np.maximum.accumulate(np.where(starts, places, 0), axis=1)
    lasts = np.minimum.accumulate(np.where(np.roll(starts, -1, 1), places, places[-1])[:, ::-1], axis=1)[:, ::-1]
    order = np.argsort(np.where(is_text, np.take_along_axis(draws, firsts, 1), 2), axis=1, kind="stable")
    free, sizes, to_come = (np.take_along_axis(x, order, 1) for x in (is_text, lasts - firsts + 1, lasts - places))

    picked, left = np.zeros_like(is_text), counts_B[:, None]
    while (fits := free & ~picked & (sizes <= left)).any():
        taken = fits & (np.cumsum(fits, axis=1) + to_come <= left)
        picked, left = picked | taken, left - taken.sum(1, keepdims=True)
    # Where every word is longer than the count, take the start of one.
    picked |= ~picked.any(1, keepdims=True) & free & (places < left)
    chosen = np.empty_like(picked)
    np.put_along_axis(chosen, order, picked, 1)
    return chosen
