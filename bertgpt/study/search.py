"""Finds the best value of one setting, on a grid of factors of 2 that widens until the best is inside it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

MOST_DOUBLINGS = 6  # How far the grid may reach to each side of its start.

Cost = tuple[float, ...]
"""Lower is better. Later entries break ties."""


class Found(NamedTuple):
    best: Any
    at_edge: bool
    tried: list[Any]


def are_numbers(values: Sequence[Any]) -> bool:
    return all(isinstance(value, int | float) and not isinstance(value, bool) for value in values)


def among(values: Sequence[Any], cost_of: Callable[[Any], Cost | None]) -> Found:
    """Tries every value. `cost_of` gives None for a value whose run diverged."""
    is_ordered = are_numbers(values)
    tried = sorted(values) if is_ordered else list(values)
    best = _best(tried, cost_of)
    return Found(best, is_ordered and best in (tried[0], tried[-1]), tried)


def widening(start: float, cost_of: Callable[[Any], Cost | None], is_allowed: Callable[[Any], bool]) -> Found:
    """Tries `start` and its two neighbours, then steps outwards while an end of the grid is best."""

    def value_at(doublings: int) -> float | None:
        value = start * 2.0**doublings
        if isinstance(start, int) and value.is_integer():
            value = int(value)
        return value if abs(doublings) <= MOST_DOUBLINGS and is_allowed(value) else None

    grid = {0: start}
    best_position = 0
    while True:
        neighbours = {position: value_at(position) for position in (best_position - 1, best_position + 1)}
        untried = {position: value for position, value in neighbours.items() if value and position not in grid}
        if not untried:
            return Found(grid[best_position], None in neighbours.values(), sorted(grid.values()))
        grid |= untried
        best = _best(list(grid.values()), cost_of)
        best_position = next(position for position, value in grid.items() if value == best)


def _best(values: list[Any], cost_of: Callable[[Any], Cost | None]) -> Any:
    """The first of the best. If all diverged, the lowest, since it is a high rate that diverges."""
    costs = [cost_of(value) for value in values]
    scored = [(cost, index) for index, cost in enumerate(costs) if cost is not None]
    if not scored:
        return min(values) if all(isinstance(value, int | float) for value in values) else values[0]
    _cost, index = min(scored)
    return values[index]
