"""Places noise spans in rows, and rebuilds the rows around them. Span corruption and denoising share this."""

import numpy as np

from bertgpt.batch import Batch, Target
from bertgpt.data.keyed import uniform
from bertgpt.data.packing import pack
from bertgpt.data.windows import Windows
from bertgpt.tasks.task import Layout

NO_TOKEN = -1  # Pads the rows that `rebuild` returns.
_DRAW_GAPS = 10  # Differs from the callers' own uses of a row's key. It is part of the run format.


def choose(draws_BN: np.ndarray, among_B: np.ndarray, count_B: np.ndarray) -> np.ndarray:
    """`[B, N]`: true at a random `count` of each row's first `among` positions."""
    allowed_BN = np.arange(draws_BN.shape[1]) < among_B[:, None]
    # Draws are below 1, so the positions that are not allowed rank last.
    rank_BN = np.where(allowed_BN, draws_BN, 2).argsort(1).argsort(1)
    return allowed_BN & (rank_BN < count_B[:, None])


def place(
    is_text_BL: np.ndarray, lengths_BN: np.ndarray, count_B: np.ndarray, keys_B: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Lays each row's first `count` spans at random over its text. They keep their order and never touch.

    Returns two `[B, L]` masks: the tokens that a span covers, and the tokens before which a span opens. A span of no
    tokens opens but covers nothing. A span that crosses into the next document opens again there.
    """
    B, L = is_text_BL.shape
    span_numbers_N = np.arange(lengths_BN.shape[1])
    used_BN = span_numbers_N < count_B[:, None]
    uncovered_B = is_text_BL.sum(1) - (lengths_BN * used_BN).sum(1)

    # Each span goes into a gap of its own: between two uncovered tokens, or at either end of the text.
    chosen_gaps = choose(uniform(keys_B, _DRAW_GAPS, L + 1), uncovered_B + 1, count_B)
    used_BN &= span_numbers_N < chosen_gaps.sum(1, keepdims=True)

    # One entry for each span in the batch. Offsets count only the row's text tokens.
    span_rows, _ = np.nonzero(used_BN)
    _, uncovered_before = np.nonzero(chosen_gaps)
    span_stops = uncovered_before + np.cumsum(lengths_BN, 1)[used_BN]
    span_starts = span_stops - lengths_BN[used_BN]

    opens_at_offset = np.zeros((B, L + 1), bool)
    closes_at_offset = np.zeros((B, L + 1), bool)
    opens_at_offset[span_rows, span_starts] = True
    closes_at_offset[span_rows, span_stops] = True
    covered_at_offset = np.cumsum(opens_at_offset, 1) > np.cumsum(closes_at_offset, 1)

    # From offsets in the text back to positions in the row.
    offset_BL = np.maximum(np.cumsum(is_text_BL, 1) - 1, 0)
    covered_BL = np.take_along_axis(covered_at_offset, offset_BL, 1) & is_text_BL
    opens_BL = np.take_along_axis(opens_at_offset, offset_BL, 1) & is_text_BL
    reopens_BL = covered_BL & ~previous(covered_BL, False)
    return covered_BL, opens_BL | reopens_BL


def with_ends(windows: Windows, eos: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The ids, with one more EOS to close the last document; where they are text; and where a document ends."""
    ids_BW = np.pad(windows.ids_BW, [(0, 0), (0, 1)], constant_values=eos)
    is_text_BW = ids_BW != eos
    return ids_BW, is_text_BW, ~is_text_BW & previous(is_text_BW, False)


def previous(x_BL: np.ndarray, first: int) -> np.ndarray:
    """Each row shifted right by one position, with `first` at its start."""
    return np.pad(x_BL[:, :-1], [(0, 0), (1, 0)], constant_values=first)


def rebuild(length: int, *slots: tuple[np.ndarray | int, np.ndarray]) -> np.ndarray:
    """New rows of `length`, padded with `NO_TOKEN`.

    A slot is a pair `(ids, mask)`. At each position of the old row, each slot in turn adds its id if its mask is set.
    """
    candidates = np.stack([np.where(mask_BL, ids, NO_TOKEN) for ids, mask_BL in slots], axis=2)
    candidates_BN = candidates.reshape(len(candidates), -1)
    is_token_BN = candidates_BN >= 0
    position_BN = np.cumsum(is_token_BN, 1) - 1
    kept_BN = is_token_BN & (position_BN < length)

    rebuilt = np.full((len(candidates), length), NO_TOKEN, np.int32)
    rows, _ = np.nonzero(kept_BN)
    rebuilt[rows, position_BN[kept_BN]] = candidates_BN[kept_BN]
    return rebuilt


def pair_batch(inputs: np.ndarray, labels: np.ndarray, first: int, layout: Layout) -> Batch:
    """An encoder-decoder batch from rows like those of `rebuild`, in which EOS closes each example.

    The decoder reads the labels shifted right (teacher forcing), and starts each example with the token `first`.
    """
    special = layout.tokenizer.special
    encoder_starts = previous(inputs, NO_TOKEN) == special.end
    encoder = pack(inputs, encoder_starts, inputs >= 0, special.pad, layout.isolate)

    has_label = labels >= 0
    shifted_labels = previous(labels, special.end)
    decoder_starts = shifted_labels == special.end
    decoder_inputs = np.where(decoder_starts, first, shifted_labels)
    decoder = pack(decoder_inputs, decoder_starts, has_label, special.pad, layout.isolate)

    # An example whose encoder input was trimmed away has nothing to attend to, so it becomes padding.
    has_encoder_input = decoder.segments <= encoder.segments.max(1, keepdims=True)
    scored = has_label & has_encoder_input
    decoder = decoder._replace(segments=decoder.segments * scored)
    target = Target(at=None, labels=np.maximum(labels, 0), weights=scored.astype(np.float32))
    return Batch(encoder, decoder, {"tokens": target})
