"""Lays out rows: packed for training, and padded in a few fixed shapes for reading a model."""

import bisect
from collections.abc import Iterator, Sequence

import numpy as np

from bertgpt.batch import Tokens


def pack(ids_BL: np.ndarray, starts_BL: np.ndarray, real_BL: np.ndarray, pad: int, isolate: bool) -> Tokens:
    """Rows in which a segment begins wherever `starts_BL` is set. Without `isolate`, each row is one segment."""
    places = np.arange(ids_BL.shape[1])
    starts_BL = (starts_BL & isolate) | (places == 0)
    positions = places - np.maximum.accumulate(np.where(starts_BL, places, 0), axis=1)
    fields = np.where(real_BL, ids_BL, pad), positions * real_BL, np.cumsum(starts_BL, axis=1) * real_BL
    return Tokens(*(field.astype(np.int32) for field in fields))


def bucket(size: int) -> int:
    """The next of 16, 32, 64, 96, 128, 192, 256, ..., so that a new size seldom means a new compilation."""
    power = max(16, 1 << (int(size) - 1).bit_length())
    return power * 3 // 4 if power > 64 and size <= power * 3 // 4 else power


def pad_rows(rows: Sequence[Sequence[int]], pad: int, left: bool = False, multiple: int = 1) -> Tokens:
    """One text to a row."""
    lengths = np.array([[len(row)] for row in rows])
    places = np.arange(-(-bucket(lengths.max()) // multiple) * multiple)
    positions = places - (len(places) - lengths) * left
    real = (positions >= 0) & (positions < lengths)
    ids = np.full(real.shape, pad)
    ids[real] = np.concatenate(rows)
    return Tokens(*(field.astype(np.int32) for field in (ids, positions * real, real)))


def share_rows(lengths: Sequence[int], most: int, size: int = 64) -> list[list[int]]:
    """Indices of up to `most` texts that fill a row together: the longest left, then the longest that still fit."""
    order, rows = sorted(range(len(lengths)), key=lengths.__getitem__), []
    while order:
        row, room = list[int](), max(size, bucket(lengths[order[-1]]))
        while len(row) < most and (fitting := bisect.bisect_right(order, room, key=lengths.__getitem__)):
            row.append(order.pop(fitting - 1))
            room -= lengths[row[-1]]
        rows.append(row)
    return rows


def pack_rows(rows: Sequence[Sequence[Sequence[int]]]) -> Tokens:
    """Several texts to a row, each a segment."""
    padded = pad_rows([[token for text in row for token in text] for row in rows], 0)
    starts = pad_rows([[place == 0 for text in row for place in range(len(text))] for row in rows], 0).ids
    return pack(padded.ids, starts > 0, padded.segments > 0, 0, isolate=True)


def in_batches(lengths: Sequence[int], tokens: int = 8192, rows: int = 64, shards: int = 1) -> Iterator[list[int]]:
    """Indices of texts of like length, a power of two for each of the `shards`. Repeats fill out the last batch."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    while order:
        fitting = 1 << max(0, (tokens // bucket(lengths[order[0]])).bit_length() - 1)
        left = -(-len(order) // shards)
        size = shards * min(rows, fitting, 1 << (left - 1).bit_length())
        yield (order[:size] + order[-1:] * size)[:size]
        order = order[size:]
