"""Rows for next-sentence prediction (NSP): `BOS A SEP B SEP`."""

import itertools

import numpy as np

from bertgpt.batch import Target, Tokens
from bertgpt.data.keyed import uniform
from bertgpt.data.packing import pack
from bertgpt.data.tokenizers import Tokenizer
from bertgpt.data.windows import Windows
from bertgpt.tasks.task import Layout
from bertgpt.utils import editions

_DRAW_REPLACEMENT_AND_CUT = 0  # Which random numbers to take from a row's key. It is part of the run format.


def sentence_pairs(windows: Windows, layout: Layout, keys_B: np.ndarray) -> tuple[Tokens, Target]:
    """Cuts the longest document in each window into A and B.

    Half of the time, B is replaced by text from elsewhere in the corpus. The label is then 1, as in BERT.
    The window's other documents follow the pair, each as a segment of its own, with a BOS in place of its EOS.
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
    starts_BL, real_BL = np.zeros((2, *ids_BL.shape), bool)  # A and B are one segment, and attend to each other.
    has_second_B = np.zeros(batch_size, np.float32)
    for row in range(batch_size):
        document, *others = _documents(windows.ids_BW[row], special.end)
        cuts = _cut_points(document, tokenizer)
        cut = cuts[int(cut_draws_B[row] * len(cuts))]
        first, second = np.split(document, [cut])
        if replaced_B[row]:
            other_document, *_ = _documents(other_windows.ids_BW[row], special.end)
            start = _cut_points(other_document, tokenizer)[0]
            second = other_document[start : start + len(second)]

        pair = np.concatenate([[special.start], first, [special.separator], second, [special.separator]])
        second_start = len(first) + 2  # After BOS, A and a separator.
        ids_BL[row, : len(pair)] = pair
        types_BL[row, second_start : len(pair)] = 1
        real_BL[row, : len(pair)] = len(first) > 0
        has_second_B[row] = len(second) > 0

        if others and editions.keeps_fault(layout.edition, "left short documents out of next-sentence prediction"):
            continue
        column = len(pair)
        for other in others:
            stop = column + 1 + len(other)
            ids_BL[row, column:stop] = [special.start, *other]
            starts_BL[row, column] = True
            real_BL[row, column:stop] = True
            column = stop

    tokens = pack(ids_BL, starts_BL, real_BL, special.pad, layout.isolate)
    at_bos_B1 = np.zeros((batch_size, 1), np.int32)
    target = Target(at=at_bos_B1, labels=replaced_B[:, None].astype(np.int32), weights=has_second_B[:, None])
    return tokens._replace(types=types_BL), target


def _documents(ids: np.ndarray, eos: int) -> list[np.ndarray]:
    """The runs of tokens with no EOS in them: the longest, and then the others that are not empty."""
    edges = [-1, *np.flatnonzero(ids == eos).tolist(), len(ids)]
    documents = [ids[start + 1 : stop] for start, stop in itertools.pairwise(edges)]
    longest = documents.pop(int(np.diff(edges).argmax()))
    return [longest, *filter(len, documents)]


def _cut_points(document: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    """Where the document can be cut in two: between sentences, or anywhere if it has only one."""
    sentence_starts = np.flatnonzero(tokenizer.ends_sentence[document[:-1]]) + 1
    if len(sentence_starts):
        return sentence_starts
    return np.arange(1, max(2, len(document)))
