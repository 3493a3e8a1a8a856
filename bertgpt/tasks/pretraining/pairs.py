"""Rows for next-sentence prediction (NSP): `BOS A SEP B SEP`."""

import numpy as np

from bertgpt.batch import Target, Tokens
from bertgpt.data.keyed import uniform
from bertgpt.data.packing import pack
from bertgpt.data.tokenizers import Tokenizer
from bertgpt.data.windows import Windows
from bertgpt.tasks.task import Layout

_DRAW_REPLACEMENT_AND_CUT = 0  # Which random numbers to take from a row's key. It is part of the run format.


def sentence_pairs(windows: Windows, layout: Layout, keys_B: np.ndarray) -> tuple[Tokens, Target]:
    """Cuts the longest document in each window into A and B.

    Half of the time, B is replaced by text from elsewhere in the corpus. The label is then 1, as in BERT.
    """
    tokenizer = layout.tokenizer
    special = tokenizer.special
    # Twice as long, so that a replacement can start a sentence and match B's length: neither gives it away.
    other_windows = windows.elsewhere(keys_B, 2 * layout.seq_len)
    replace_draws_B, cut_draws_B = uniform(keys_B, _DRAW_REPLACEMENT_AND_CUT, 2).T
    replaced_B = replace_draws_B < 0.5

    batch_size = len(keys_B)
    ids_BL = np.zeros((batch_size, layout.seq_len), np.int32)
    types_BL = np.zeros_like(ids_BL)
    real_BL = np.zeros(ids_BL.shape, bool)
    has_second_B = np.zeros(batch_size, np.float32)
    for row in range(batch_size):
        document = _longest_document(windows.ids_BW[row], special.end)
        cuts = _cut_points(document, tokenizer)
        cut = cuts[int(cut_draws_B[row] * len(cuts))]
        first, second = np.split(document, [cut])
        if replaced_B[row]:
            other_document = _longest_document(other_windows.ids_BW[row], special.end)
            start = _cut_points(other_document, tokenizer)[0]
            second = other_document[start : start + len(second)]

        pair = np.concatenate([[special.start], first, [special.separator], second, [special.separator]])
        second_start = len(first) + 2  # After BOS, A and a separator.
        ids_BL[row, : len(pair)] = pair
        types_BL[row, second_start : len(pair)] = 1
        real_BL[row, : len(pair)] = len(first) > 0
        has_second_B[row] = len(second) > 0

    no_starts_BL = np.zeros_like(real_BL)  # A and B are one segment, so that they attend to each other.
    tokens = pack(ids_BL, no_starts_BL, real_BL, special.pad, layout.isolate)
    at_bos_B1 = np.zeros((batch_size, 1), np.int32)
    target = Target(at=at_bos_B1, labels=replaced_B[:, None].astype(np.int32), weights=has_second_B[:, None])
    return tokens._replace(types=types_BL), target


def _longest_document(ids: np.ndarray, eos: int) -> np.ndarray:
    """The longest run of tokens with no EOS in it."""
    edges = np.concatenate([[-1], np.flatnonzero(ids == eos), [len(ids)]])
    longest = np.diff(edges).argmax()
    return ids[edges[longest] + 1 : edges[longest + 1]]


def _cut_points(document: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    """Where the document can be cut in two: between sentences, or anywhere if it has only one."""
    sentence_starts = np.flatnonzero(tokenizer.ends_sentence[document[:-1]]) + 1
    if len(sentence_starts):
        return sentence_starts
    return np.arange(1, max(2, len(document)))
