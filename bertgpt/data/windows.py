"""Reads the windows of tokens that a task turns into rows."""

import threading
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
    block_keys_B: np.ndarray | None = None
    """In a large corpus, these stay the same for as many steps as a row stays in one block."""

    @property
    def real_BW(self) -> np.ndarray:
        return np.arange(self.ids_BW.shape[1]) < self.lengths_B[:, None]

    def elsewhere(self, keys_B: np.ndarray, length: int) -> "Windows":
        """For each row, `length` tokens from a random place in the same source."""
        tokens_B = np.array([stream.tokens for stream in self.reader.streams])[self.sources_B]
        first_B: np.ndarray | int = 0
        if self.block_keys_B is not None:  # Then in one other block, which costs one request.
            spans_B = np.array(self.reader.spans)[self.sources_B]
            first_B, tokens_B = _below(self.block_keys_B, tokens_B // spans_B) * spans_B, np.minimum(tokens_B, spans_B)
        starts_B = first_B + _below(keys_B, tokens_B - length)
        return self.reader.read(self.sources_B, starts_B, [length] * len(self.reader.streams), keys_B, keys_B)


def _below(keys_B: np.ndarray, limits_B: np.ndarray) -> np.ndarray:
    return (mix(keys_B) % np.maximum(1, limits_B).astype(np.uint64)).astype(np.int64)


@dataclass
class Reader:
    streams: Sequence[Stream]
    end: int  # The id that closes a document.
    spans: Sequence[int] = ()
    """For a large corpus, the tokens in each source's blocks. A block is read whole, and kept as long as the reader."""

    def __post_init__(self) -> None:
        self._blocks: dict[tuple[int, int], np.ndarray] = {}
        self._fetching = threading.Lock()  # Threads that build successive batches want the same blocks.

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
        for source in np.unique(sources_B).tolist():
            rows = np.flatnonzero(sources_B == source)
            fetch = self._from_blocks if self.spans else self._with_previous
            for row, tokens in zip(rows, fetch(source, starts_B[rows].tolist(), sizes[source]), strict=True):
                ids[row, : len(tokens)], lengths_B[row] = tokens, max(0, len(tokens) - 1)
        return Windows(ids[:, 1:], lengths_B, ids[:, 0], keys_B, static_keys_B, self, sources_B)

    def _with_previous(self, source: int, starts: list[int], size: int) -> list[np.ndarray]:
        """The token before each start, and `size` more. The end token stands for what precedes a stream."""
        found = self.streams[source].read([max(0, start - 1) for start in starts], size + 1)
        return [ids if start else np.append(self.end, ids[:size]) for start, ids in zip(starts, found, strict=True)]

    def _from_blocks(self, source: int, starts: list[int], size: int) -> list[np.ndarray]:
        span = self.spans[source]
        if any(start % span + size > span for start in starts):  # A task of the user's asks for more than a block.
            return self._with_previous(source, starts, size)
        keys = [(source, start // span) for start in starts]
        with self._fetching:
            new = [key for key in dict.fromkeys(keys) if key not in self._blocks]
            self._blocks |= zip(new, self._with_previous(source, [block * span for _, block in new], span), strict=True)
        return [self._blocks[key][start % span :][: size + 1] for key, start in zip(keys, starts, strict=True)]
