"""Rows for next-sentence prediction: `start, A, separator, B, separator`."""

import numpy as np

from bertgpt.batch import Target, Tokens
from bertgpt.data.keyed import uniform
from bertgpt.data.packing import pack
from bertgpt.data.tokenizers import Tokenizer
from bertgpt.data.windows import Windows
from bertgpt.tasks.task import Layout


def sentence_pairs(windows: Windows, layout: Layout, keys_B: np.ndarray) -> tuple[Tokens, Target]:
    """Cuts each window's longest piece in two. Half of the time B is replaced, and the label is 1, as in BERT."""
    tokenizer, special = layout.tokenizer, layout.tokenizer.special
    # Twice as long, so that a replacement can start a sentence and match B's length: neither gives it away.
    others = windows.elsewhere(keys_B, 2 * layout.seq_len)
    draws = uniform(keys_B, 0, 2)
    replaced = draws[:, 0] < 0.5
    ids, types = np.zeros((2, len(draws), layout.seq_len), np.int32)
    real, paired = np.zeros(ids.shape, bool), np.zeros(len(ids), np.float32)
    for row in range(len(ids)):
        piece = _longest_piece(windows.ids_BW[row], special.end)
        cuts = _cuts(piece, tokenizer)
        a, b = np.split(piece, [cuts[int(draws[row, 1] * len(cuts))]])
        if replaced[row]:
            other = _longest_piece(others.ids_BW[row], special.end)
            b = other[_cuts(other, tokenizer)[0] :][: len(b)]
        pair = np.concatenate([[special.start], a, [special.separator], b, [special.separator]])
        ids[row, : len(pair)], types[row, len(a) + 2 : len(pair)] = pair, 1
        real[row, : len(pair)], paired[row] = len(a) > 0, len(b) > 0
    tokens = pack(ids, np.zeros_like(real), real, special.pad, layout.isolate)._replace(types=types)
    return tokens, Target(np.zeros((len(ids), 1), np.int32), replaced[:, None].astype(np.int32), paired[:, None])


def _longest_piece(ids: np.ndarray, end: int) -> np.ndarray:
    edges = np.concatenate([[-1], np.flatnonzero(ids == end), [len(ids)]])
    longest = np.diff(edges).argmax()
    return ids[edges[longest] + 1 : edges[longest + 1]]


def _cuts(piece: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    """Where the piece can be cut in two: between sentences, or failing that anywhere."""
    between = np.flatnonzero(tokenizer.ends_sentence[piece[:-1]]) + 1
    return between if len(between) else np.arange(1, max(2, len(piece)))
