"""The data order: which window of which source each row of each step reads. It is part of the run format.

The order is a pure function of the seed and the step, so a resumed run needs no state of a data loader.
A *window* is one row's worth of a source's consecutive tokens.

1. Each row of the batch takes a *turn* at one source, in which it reads `block` windows, one a step. `block` is 1, or
   `BLOCK` in a large corpus. All rows take their turns together, and that is a *round*.
2. Turns are numbered across the rows, and then through time. A repeating pattern gives each turn its source, in
   proportion to the mixture's weights.
3. A source's own turns count through its windows, epoch after epoch, and every epoch has its own permutation.

Each stage of a run has an order of its own, in which every source goes on from the turns that it has had.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bertgpt.data.keyed import mix, permute
from bertgpt.data.packing import ceil_div

BLOCK = 64  # In a large corpus, a row reads this many successive steps from one stretch of a file.
LARGE = 2**20  # A corpus is large from this many windows on, in all sources together.
PERIOD = 10_000  # Turns in a mixture's repeating pattern.


class Origin(NamedTuple):
    """The step and turn from which rows are counted. Only a branch that changes the batch size moves it."""

    step: int = 0
    turn: int = 0

    def after(self, step: int, block: int, batch_size: int) -> "Origin":
        """The origin for a run that goes on from `step` with another batch size, and repeats no row of this run."""
        rounds_begun = ceil_div(step - self.step, block)
        return Origin(step, self.turn + rounds_begun * batch_size)


@dataclass
class Order:
    """Maps a step and a row to a source and a window."""

    windows: Sequence[int]  # How many each source has.
    weights: Sequence[float]
    batch_size: int
    seed: int
    origin: Origin = Origin()
    earlier_turns: Sequence[int] = ()  # Each source's, in earlier stages.

    def __post_init__(self) -> None:
        self.block = BLOCK if sum(self.windows) >= LARGE else 1
        shares = np.array(self.weights) / sum(self.weights)
        # Each source's turns in one period. A source with any weight gets at least one.
        self.quotas = np.maximum(np.round(shares * PERIOD), shares > 0).astype(np.int64)
        self._pattern_sources, self._pattern_ranks = _interleave(self.quotas)
        self._first_turns = np.array(self.earlier_turns or [0] * len(self.windows))

    def at(self, step: int, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The source and the window of each row. Steps count from 0 here."""
        round_number, step_in_turn = divmod(step - self.origin.step, self.block)
        turns = self.origin.turn + round_number * self.batch_size + rows
        periods, slots = np.divmod(turns, len(self._pattern_sources))
        sources = self._pattern_sources[slots]
        turns_in_source = self._first_turns[sources] + periods * self.quotas[sources] + self._pattern_ranks[slots]
        positions = turns_in_source * self.block + step_in_turn

        windows = np.empty(len(rows), np.int64)
        for source in np.unique(sources):
            from_source = sources == source
            windows[from_source] = self._shuffle(source, positions[from_source])
        return sources, windows

    def round(self, step: int) -> int:
        """The number of the step's round. All rows start a new turn together, at the start of a round."""
        return (step - self.origin.step) // self.block

    def turns_before(self, step: int) -> np.ndarray:
        """How many turns each source has begun by then."""
        turns = self.origin.after(step, self.block, self.batch_size).turn
        periods, slots = divmod(turns, len(self._pattern_sources))
        in_last_period = np.bincount(self._pattern_sources[:slots], minlength=len(self.quotas))
        return self._first_turns + periods * self.quotas + in_last_period

    def _shuffle(self, source: int, positions: np.ndarray) -> np.ndarray:
        """The window at each position in a source's endless run of epochs.

        It permutes whole blocks, and the windows in each. The few past the last whole block stay in place.
        """
        epoch_size = self.windows[source]
        epochs, windows = np.divmod(positions, epoch_size)
        # An epoch seldom ends with a turn. Counting from its first whole turn keeps each turn inside one block.
        first_whole_turn = (-epochs * epoch_size) % self.block
        windows = (windows - first_whole_turn) % epoch_size

        blocks, offsets = np.divmod(windows, self.block)
        whole_blocks = epoch_size // self.block
        in_whole_block = blocks < whole_blocks
        epoch_keys = mix(self.seed, source, epochs[in_whole_block])
        shuffled_blocks = permute(blocks[in_whole_block], whole_blocks, epoch_keys)
        windows[in_whole_block] = shuffled_blocks * self.block
        if self.block > 1:
            block_keys = mix(epoch_keys, shuffled_blocks)
            windows[in_whole_block] += permute(offsets[in_whole_block], self.block, block_keys)
        return windows


def _interleave(quotas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One period of the mixture, with each source's turns spread evenly over it.

    It returns the source of each turn, and the turn's rank among that source's turns in the period.
    """
    sources = np.repeat(np.arange(len(quotas)), quotas)
    ranks = np.concatenate([np.arange(quota) for quota in quotas])
    share_of_period = (ranks + 0.5) / quotas[sources]
    pattern = np.argsort(share_of_period, kind="stable")
    return sources[pattern], ranks[pattern]
