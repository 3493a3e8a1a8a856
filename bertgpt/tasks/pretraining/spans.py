"""Places spans in rows, and rebuilds rows around them. Span corruption and denoising share this."""

import numpy as np

from bertgpt.batch import Batch, Target
from bertgpt.data.keyed import uniform
from bertgpt.data.packing import pack
from bertgpt.tasks.task import Layout


def choose(draws_BN: np.ndarray, among_B: np.ndarray, count_B: np.ndarray) -> np.ndarray:
    """`[B, N]`: a random `count` of each row's first `among` places."""
    allowed = np.arange(draws_BN.shape[1]) < among_B[:, None]
    return allowed & (np.where(allowed, draws_BN, 2).argsort(1).argsort(1) < count_B[:, None])


def place(
    is_text_BL: np.ndarray, lengths_BN: np.ndarray, count_B: np.ndarray, keys_B: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Lays each row's first `count` spans over its text, in order, never touching, and anywhere from end to end.

    Returns which tokens are covered, and before which a span opens. A span of no tokens opens and covers none;
    one that crosses into the next document opens again there.
    """
    B, L = is_text_BL.shape
    used = np.arange(lengths_BN.shape[1]) < count_B[:, None]
    kept = is_text_BL.sum(1) - (lengths_BN * used).sum(1)
    gaps = choose(uniform(keys_B, 10, L + 1), kept + 1, count_B)  # Each span takes a gap between kept tokens.
    used &= np.arange(used.shape[1]) < gaps.sum(1, keepdims=True)
    rows, ends = np.nonzero(used)[0], np.nonzero(gaps)[1] + np.cumsum(lengths_BN, 1)[used]

    # Both are indexed by a token's rank among the row's text.
    opens, closes = np.zeros((2, B, L + 1), bool)
    opens[rows, ends - lengths_BN[used]] = closes[rows, ends] = True
    inside = np.cumsum(opens, 1) > np.cumsum(closes, 1)
    rank = np.maximum(np.cumsum(is_text_BL, 1) - 1, 0)
    covered, opens = (np.take_along_axis(x, rank, 1) & is_text_BL for x in (inside, opens))
    return covered, opens | (covered & ~previous(covered, False))


def previous(x_BL: np.ndarray, first: int) -> np.ndarray:
    return np.pad(x_BL[:, :-1], [(0, 0), (1, 0)], constant_values=first)


def rebuild(length: int, *slots: tuple[np.ndarray | int, np.ndarray]) -> np.ndarray:
    """Rows of `length`, padded with -1. At each position, each (ids, where) slot in turn may add a token."""
    ids = np.stack([np.where(where, ids, -1) for ids, where in slots], axis=2).reshape(len(slots[0][1]), -1)
    places = np.cumsum(ids >= 0, 1) - 1
    taken = (ids >= 0) & (places < length)
    rows = np.full((len(ids), length), -1, np.int32)
    rows[np.nonzero(taken)[0], places[taken]] = ids[taken]
    return rows


def pair_batch(inputs: np.ndarray, labels: np.ndarray, first: int, layout: Layout) -> Batch:
    """Packs rows like `rebuild`'s, in which the end token closes each example. The decoder reads `first` first."""
    special = layout.tokenizer.special
    encoder = pack(inputs, previous(inputs, -1) == special.end, inputs >= 0, special.pad, layout.isolate)
    shifted = previous(labels, special.end)
    starts = shifted == special.end
    decoder = pack(np.where(starts, first, shifted), starts, labels >= 0, special.pad, layout.isolate)
    # An example whose input was trimmed away has nothing to read.
    readable = (labels >= 0) & (decoder.segments <= encoder.segments.max(1, keepdims=True))
    target = Target(None, np.maximum(labels, 0), readable.astype(np.float32))
    return Batch(encoder, decoder._replace(segments=decoder.segments * readable), {"tokens": target})
