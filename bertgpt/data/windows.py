"""Reads the windows of tokens that a task turns into rows."""

import dataclasses
import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bertgpt.data.corpus import Stream
from bertgpt.data.keyed import mix


@dataclass(frozen=True)
class Windows:
    """One stretch of a token stream for each row. Past its length, a window holds the end token (EOS)."""

    ids_BW: np.ndarray
    lengths_B: np.ndarray
    """The number of real tokens. It is 0 for the rows that fill out the last validation batch."""
    before_B: np.ndarray
    """The token before each window."""
    keys_B: np.ndarray
    """Random keys for `keyed.uniform`, new at every step."""
    static_keys_B: np.ndarray
    """Random keys that are the same in every epoch for one window, as static masking needs."""
    reader: "Reader"
    sources_B: np.ndarray
    """The index of each row's source."""
    block_keys_B: np.ndarray | None = None
    """In a large corpus, random keys that stay the same for as many steps as a row stays in one block."""
    step: int = 0
    """The training step, for an objective that changes during a run."""

    def take(self, rows: np.ndarray) -> "Windows":
        """Some of the rows."""
        by_row = {name: value[rows] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return dataclasses.replace(self, **by_row)

    @property
    def real_BW(self) -> np.ndarray:
        """Whether each token is within its window's length."""
        return np.arange(self.ids_BW.shape[1]) < self.lengths_B[:, None]

    def elsewhere(self, keys_B: np.ndarray, length: int) -> "Windows":
        """For each row, `length` tokens from a random place in the same source."""
        source_tokens_B = np.array([stream.tokens for stream in self.reader.streams])[self.sources_B]
        if self.block_keys_B is None:
            starts_B = _random_below(keys_B, source_tokens_B - length)
        else:  # A row keeps to one other block, which costs one request.
            spans_B = np.array(self.reader.spans)[self.sources_B]
            blocks_B = _random_below(self.block_keys_B, source_tokens_B // spans_B)
            block_tokens_B = np.minimum(source_tokens_B, spans_B)
            starts_B = blocks_B * spans_B + _random_below(keys_B, block_tokens_B - length)
        sizes = [length] * len(self.reader.streams)
        return self.reader.read(self.sources_B, starts_B, sizes, keys_B, static_keys_B=keys_B)


def _random_below(keys_B: np.ndarray, limits_B: np.ndarray) -> np.ndarray:
    """A random integer in [0, limit) for each key, or 0 where that range is empty."""
    limits_B = np.maximum(1, limits_B).astype(np.uint64)
    return (mix(keys_B) % limits_B).astype(np.int64)


@dataclass
class Reader:
    """Reads windows from the token streams of a run's sources."""

    streams: Sequence[Stream]
    end: int  # The id that closes a document.
    spans: Sequence[int] = ()
    """For a large corpus, the tokens in each source's blocks. A block is read whole, and kept as long as the reader."""

    def __post_init__(self) -> None:
        self._blocks: dict[tuple[int, int], np.ndarray] = {}  # By source and block number.
        self._blocks_lock = threading.Lock()  # Threads that build successive batches want the same blocks.

    def read(
        self,
        sources_B: np.ndarray,
        starts_B: np.ndarray,
        sizes: Sequence[int],
        keys_B: np.ndarray,
        static_keys_B: np.ndarray,
    ) -> Windows:
        """The window at each start. `sizes` has each source's window length."""
        fetch = self._from_blocks if self.spans else self._with_previous
        ids = np.full((len(sources_B), 1 + max(sizes)), self.end, np.int32)  # Column 0 is the token before.
        lengths_B = np.zeros(len(sources_B), np.int64)
        for source in np.unique(sources_B).tolist():
            rows = np.flatnonzero(sources_B == source)
            fetched = fetch(source, starts_B[rows].tolist(), sizes[source])
            for row, tokens in zip(rows, fetched, strict=True):
                ids[row, : len(tokens)] = tokens
                lengths_B[row] = max(0, len(tokens) - 1)
        return Windows(
            ids_BW=ids[:, 1:],
            lengths_B=lengths_B,
            before_B=ids[:, 0],
            keys_B=keys_B,
            static_keys_B=static_keys_B,
            reader=self,
            sources_B=sources_B,
        )

    def _with_previous(self, source: int, starts: list[int], size: int) -> list[np.ndarray]:
        """The token before each start, and `size` more. The end token stands for what precedes a stream."""
        stretches = self.streams[source].read([max(0, start - 1) for start in starts], size + 1)
        for index, start in enumerate(starts):
            if start == 0:
                stretches[index] = np.append(self.end, stretches[index][:size])
        return stretches

    def _from_blocks(self, source: int, starts: list[int], size: int) -> list[np.ndarray]:
        """The same tokens as `_with_previous` gives, cut from whole blocks that are each read once."""
        span = self.spans[source]
        if any(start % span + size > span for start in starts):  # A task of the user's asks for more than a block.
            return self._with_previous(source, starts, size)
        with self._blocks_lock:
            wanted = dict.fromkeys(start // span for start in starts)
            missing = [block for block in wanted if (source, block) not in self._blocks]
            fetched = self._with_previous(source, [block * span for block in missing], span)
            for block, tokens in zip(missing, fetched, strict=True):
                self._blocks[source, block] = tokens
        stretches = []
        for start in starts:
            block, offset = divmod(start, span)
            stretches.append(self._blocks[source, block][offset : offset + size + 1])
        return stretches
