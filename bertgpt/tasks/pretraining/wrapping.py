"""Rows in which each document stands between two special tokens, as in `BOS a b SEP BOS c d SEP`."""

import numpy as np

from bertgpt.batch import Tokens
from bertgpt.data.packing import pack
from bertgpt.data.windows import Windows
from bertgpt.tasks.pretraining.spans import previous
from bertgpt.tasks.task import Layout


def wrapped_window(length: int, document_length: float) -> int:
    """How many corpus tokens fill a wrapped row of `length`.

    Each document after the first adds a BOS, so this leaves room for the expected number of them.
    """
    room = length - 2  # Without the first BOS and the last closing token.
    expected_bos = round(room / (document_length + 1))
    return room - expected_bos


def wrap(windows: Windows, layout: Layout, closer: int) -> Tokens:
    """`BOS text closer` for each document, or part of one, in the window. What does not fit the row is trimmed."""
    special = layout.tokenizer.special
    ids_BW = windows.ids_BW
    B = len(ids_BW)
    L = layout.seq_len

    is_text_BW = windows.real_BW & (ids_BW != special.end)
    opens_document_BW = is_text_BW & ~previous(is_text_BW, False)
    # Where each token lands in its row. A document takes two positions more than its text.
    position_BW = np.cumsum(is_text_BW + 2 * opens_document_BW, axis=1) - 2
    kept_BW = is_text_BW & (position_BW < L - 1)
    row_BW = np.broadcast_to(np.arange(B)[:, None], ids_BW.shape)

    # Every position that gets neither text nor BOS is left holding the closer.
    wrapped_BL = np.full((B, L), closer)
    wrapped_BL[row_BW[kept_BW], position_BW[kept_BW]] = ids_BW[kept_BW]
    follows_bos_BW = opens_document_BW & kept_BW
    is_bos_BL = np.zeros((B, L), bool)
    is_bos_BL[row_BW[follows_bos_BW], position_BW[follows_bos_BW] - 1] = True
    wrapped_BL[is_bos_BL] = special.start

    lengths_B = np.where(kept_BW, position_BW + 2, 0).max(1)  # Through the closer after the last token.
    real_BL = np.arange(L) < lengths_B[:, None]
    return pack(wrapped_BL, is_bos_BL, real_BL, special.pad, layout.isolate)
