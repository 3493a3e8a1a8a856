"""Which window of which source each row of each step reads. It is part of the run format."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bertgpt.data.keyed import mix, permute

BLOCK = 64  # In a large corpus, a row reads this many successive steps from one stretch of a file.
LARGE = 2**20  # Windows in all sources together.
PERIOD = 10_000  # Turns in a mixture's repeating pattern.


class Origin(NamedTuple):
    """The step and turn from which rows are counted. Only a branch that changes the batch size moves it."""

    step: int = 0
    turn: int = 0

    def after(self, step: int, block: int, batch_size: int) -> "Origin":
        """For a run that goes on from `step` with another batch size, and repeats no row of this one."""
        rounds = -(-(step - self.step) // block)
        return Origin(step, self.turn + rounds * batch_size)


@dataclass
class Order:
    """A *turn* is one row slot's visit to one source, and lasts `block` steps."""

    windows: Sequence[int]  # In each source.
    weights: Sequence[float]
    batch_size: int
    seed: int
    origin: Origin = Origin()

    def __post_init__(self) -> None:
        self.block = BLOCK if sum(self.windows) >= LARGE else 1
        shares = np.array(self.weights) / sum(self.weights)
        self.quotas = np.maximum(np.round(shares * PERIOD), shares > 0).astype(np.int64)
        # Each source's turns are spread evenly over the pattern.
        ranks = np.concatenate([np.arange(quota) for quota in self.quotas])
        sources = np.repeat(np.arange(len(self.quotas)), self.quotas)
        pattern = np.argsort((ranks + 0.5) / self.quotas[sources], kind="stable")
        self._sources, self._ranks = sources[pattern], ranks[pattern]

    def at(self, step: int, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The source and the window of each row. Steps count from 0 here."""
        round_, offset = divmod(step - self.origin.step, self.block)
        periods, places = np.divmod(self.origin.turn + round_ * self.batch_size + rows, len(self._sources))
        sources, windows = self._sources[places], np.empty(len(rows), np.int64)
        positions = (periods * self.quotas[sources] + self._ranks[places]) * self.block + offset
        for source in np.unique(sources):
            windows[sources == source] = self._shuffle(source, positions[sources == source])
        return sources, windows

    def round(self, step: int) -> int:
        """All rows change blocks together, when this does."""
        return (step - self.origin.step) // self.block

    def _shuffle(self, source: int, positions: np.ndarray) -> np.ndarray:
        """Permutes whole blocks, and the windows in each. The few past the last whole block stay in place."""
        epochs, windows = np.divmod(positions, self.windows[source])
        # An epoch seldom ends with a turn. Counting from its first whole turn keeps each turn inside one block.
        windows = (windows - (-epochs * self.windows[source]) % self.block) % self.windows[source]
        blocks, offsets = np.divmod(windows, self.block)
        count = self.windows[source] // self.block
        inside = blocks < count
        keys = mix(self.seed, source, epochs[inside])
        blocks = permute(blocks[inside], count, keys)
        windows[inside] = blocks * self.block
        if self.block > 1:
            windows[inside] += permute(offsets[inside], self.block, mix(keys, blocks))
        return windows
