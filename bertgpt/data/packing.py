"""Lays out rows: packed for training, and padded to a few fixed shapes for inference."""

import bisect
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from bertgpt.batch import Tokens

_SMALLEST_BUCKET = 16
_FINER_BUCKETS_ABOVE = 64  # From here on, there is also a bucket halfway between two powers of two.


def ceil_div(numerator: int, denominator: int) -> int:
    """The quotient, rounded up. It is exact for integers of any size."""
    return (numerator + denominator - 1) // denominator


def pack(ids_BL: np.ndarray, starts_BL: np.ndarray, real_BL: np.ndarray, pad: int, isolate: bool) -> Tokens:
    """Rows in which a segment begins wherever `starts_BL` is set. Without `isolate`, each row is one segment."""
    columns_L = np.arange(ids_BL.shape[1])
    starts_BL = (starts_BL & isolate) | (columns_L == 0)
    segment_start_BL = np.maximum.accumulate(np.where(starts_BL, columns_L, 0), axis=1)
    positions_BL = columns_L - segment_start_BL
    segments_BL = np.where(real_BL, np.cumsum(starts_BL, axis=1), 0)
    return _as_tokens(np.where(real_BL, ids_BL, pad), positions_BL, segments_BL)


def _as_tokens(ids_BL: np.ndarray, positions_BL: np.ndarray, segments_BL: np.ndarray) -> Tokens:
    """Padding is segment 0, and gets position 0."""
    positions_BL = np.where(segments_BL > 0, positions_BL, 0)
    return Tokens(ids_BL.astype(np.int32), positions_BL.astype(np.int32), segments_BL.astype(np.int32))


def bucket(size: int) -> int:
    """The next of 16, 32, 64, 96, 128, 192, 256, ..., so that a new size seldom means a new compilation."""
    power = max(_SMALLEST_BUCKET, _next_power_of_two(int(size)))
    three_quarters = power * 3 // 4
    if power > _FINER_BUCKETS_ABOVE and size <= three_quarters:
        return three_quarters
    return power


def _next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def pad_rows(rows: Sequence[Sequence[int]], pad: int, left: bool = False, multiple: int = 1) -> Tokens:
    """One text in each row, padded to a bucket's length and then to a `multiple`."""
    lengths_B1 = np.array([[len(row)] for row in rows])
    width = ceil_div(bucket(lengths_B1.max()), multiple) * multiple
    first_column_B1 = width - lengths_B1 if left else np.zeros_like(lengths_B1)
    positions_BL = np.arange(width) - first_column_B1
    real_BL = (positions_BL >= 0) & (positions_BL < lengths_B1)
    ids_BL = np.full(real_BL.shape, pad)
    ids_BL[real_BL] = np.concatenate(rows)
    return _as_tokens(ids_BL, positions_BL, segments_BL=real_BL)


def with_prompts(tokens: Tokens, last_positions: Sequence[int]) -> Tokens:
    """For a prefix LM: each row is read both ways up to this position, which is the first that predicts a token."""
    return tokens.with_prefix(tokens.positions <= np.array(last_positions)[:, None])


def share_rows(lengths: Sequence[int], most: int, size: int = 64) -> list[list[int]]:
    """For each row, the indices of up to `most` texts that fill it: the longest left, then the longest that fit."""
    length_of = lengths.__getitem__
    unplaced = sorted(range(len(lengths)), key=length_of)
    rows = []
    while unplaced:
        row: list[int] = []
        room = max(size, bucket(lengths[unplaced[-1]]))
        while len(row) < most:
            fitting = bisect.bisect_right(unplaced, room, key=length_of)
            if not fitting:
                break
            longest_that_fits = unplaced.pop(fitting - 1)
            row.append(longest_that_fits)
            room -= lengths[longest_that_fits]
        rows.append(row)
    return rows


def pack_rows(rows: Sequence[Sequence[Sequence[int]]]) -> Tokens:
    """Several texts in each row, each a segment of its own."""
    padded = pad_rows([list(itertools.chain.from_iterable(texts)) for texts in rows], 0)
    starts_BL = np.zeros(padded.ids.shape, bool)
    for row, texts in enumerate(rows):
        column = 0
        for text in filter(len, texts):
            starts_BL[row, column] = True
            column += len(text)
    return pack(padded.ids, starts_BL, padded.segments > 0, 0, isolate=True)


def in_batches(lengths: Sequence[int], tokens: int = 8192, rows: int = 64, shards: int = 1) -> Iterator[list[int]]:
    """Batches of the indices of texts of like length, longest first. Repeats fill out the last batch.

    Each of the `shards` gets a power of two of rows: at most `rows`, and about `tokens` tokens.
    """
    remaining = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    while remaining:
        rows_that_fit = max(1, tokens // bucket(lengths[remaining[0]]))
        power_that_fits = 1 << (rows_that_fit.bit_length() - 1)
        power_for_the_rest = _next_power_of_two(ceil_div(len(remaining), shards))
        size = shards * min(rows, power_that_fits, power_for_the_rest)
        batch = remaining[:size]
        remaining = remaining[size:]
        yield batch + [batch[-1]] * (size - len(batch))
