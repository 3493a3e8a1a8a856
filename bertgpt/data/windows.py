"""Reads the windows of tokens that a task turns into rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bertgpt.data.corpus import Stream
from bertgpt.data.keyed import mix


@dataclass(frozen=True)
class Windows:
    """One stretch of a token stream per row. Past its length, a window holds the end token."""

    ids_BW: np.ndarray
    lengths_B: np.ndarray
    """0 for the rows that fill out the last validation batch."""
    before_B: np.ndarray
    """The token before each window."""
    keys_B: np.ndarray
    """For `keyed.uniform`: new at every step."""
    static_keys_B: np.ndarray
    """Likewise, but the same whenever this window comes round."""
    reader: "Reader"
    sources_B: np.ndarray

    @property
    def real_BW(self) -> np.ndarray:
        return np.arange(self.ids_BW.shape[1]) < self.lengths_B[:, None]

    def elsewhere(self, keys_B: np.ndarray, length: int) -> "Windows":
        """For each row, `length` tokens from a random place in the same source."""
        room = np.array([max(1, stream.tokens - length) for stream in self.reader.streams], np.uint64)
        starts = (mix(keys_B) % room[self.sources_B]).astype(np.int64)
        return self.reader.read(self.sources_B, starts, [length] * len(room), keys_B, keys_B)


@dataclass(frozen=True)
class Reader:
    streams: Sequence[Stream]
    end: int  # The id that closes a document.

    def read(
        self,
        sources_B: np.ndarray,
        starts_B: np.ndarray,
        sizes: Sequence[int],
        keys_B: np.ndarray,
        static_keys_B: np.ndarray,
    ) -> Windows:
        """`sizes` has each source's window length."""
        ids = np.full((len(sources_B), 1 + max(sizes)), self.end, np.int32)
        lengths_B = np.zeros(len(ids), np.int64)
        for source in np.unique(sources_B):
            rows, size = np.flatnonzero(sources_B == source), sizes[source]
            found = self.streams[source].read(np.maximum(starts_B[rows] - 1, 0), size + 1)
            for row, tokens in zip(rows, found, strict=True):
                first = int(starts_B[row] == 0)  # Nothing precedes a stream, and the end token stands for that.
                tokens = tokens[: size + 1 - first]
                ids[row, first : first + len(tokens)] = tokens
                lengths_B[row] = max(0, first + len(tokens) - 1)
        return Windows(ids[:, 1:], lengths_B, ids[:, 0], keys_B, static_keys_B, self, sources_B)
