"""Rows in which each document stands between two special tokens."""

import numpy as np

from bertgpt.batch import Tokens
from bertgpt.data.packing import pack
from bertgpt.data.windows import Windows
from bertgpt.tasks.task import Layout


def wrapped_window(length: int, document_length: float) -> int:
    """Each document after the first adds a start token, so this leaves room for the usual number of them."""
    return length - 2 - round((length - 2) / (document_length + 1))


def wrap(windows: Windows, layout: Layout, closer: int) -> Tokens:
    """`start, piece, closer` for each piece of a document in the window. What does not fit is trimmed."""
    special, ids, L = layout.tokenizer.special, windows.ids_BW, layout.seq_len
    is_text = windows.real_BW & (ids != special.end)
    opens = is_text & np.pad(~is_text[:, :-1], [(0, 0), (1, 0)], constant_values=True)
    places = np.cumsum(is_text + 2 * opens, axis=1) - 2
    is_text &= places < L - 1
    rows = np.broadcast_to(np.arange(len(ids))[:, None], ids.shape)

    wrapped = np.full((len(ids), L), closer)
    wrapped[rows[is_text], places[is_text]] = ids[is_text]
    starts = np.zeros(wrapped.shape, bool)
    starts[rows[opens & is_text], places[opens & is_text] - 1] = True
    real = np.arange(L) < np.where(is_text, places + 2, 0).max(1)[:, None]
    return pack(np.where(starts, special.start, wrapped), starts, real, special.pad, layout.isolate)
