"""Runs one check, and reports its error against a tolerance."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from bertgpt.devices import hosts, sharding
from bertgpt.utils import console
from bertgpt.utils.errors import as_text, one_line

# The largest relative errors that pass. Rounding to bfloat16 anywhere in a float32 path would exceed the first.
TOLERANCES = {"float32": 1e-3, "bfloat16": 5e-2}
_MAX_MESSAGE_LENGTH = 300


class Outcome(NamedTuple):
    name: str
    ok: bool
    error: float | None
    """The relative error. None if the check could not finish, and `message` then says why."""
    tolerance: float
    message: str | None = None

    def __str__(self) -> str:
        status = "ok" if self.ok else "FAILED"
        detail = self.message or f"error {self.error:.1e}, allowed {self.tolerance:.0e}"
        return f"{status:7}{self.name}: {detail}"


def attempt(name: str, tolerance: float, measure_error: Callable[[], float]) -> Outcome:
    """Runs a check and prints its outcome. It fails if it fails on any host."""
    try:
        error = measure_error()
        on_this_host = Outcome(name, error <= tolerance, error, tolerance)
    except Exception as exception:  # On untried hardware anything may be raised, and the other checks should still run.
        if jax.process_count() > 1:  # The other hosts may be waiting inside a collective.
            raise
        message = one_line(as_text(exception), _MAX_MESSAGE_LENGTH)
        on_this_host = Outcome(name, False, None, tolerance, message)
    on_all_hosts = [Outcome(*fields) for fields in hosts.gather(on_this_host)]
    worst = min(on_all_hosts, key=lambda outcome: outcome.ok)
    console.say(str(worst))
    return worst


def relative_error(actual: Any, expected: Any) -> float:
    """The relative L2 error between two trees, each taken as one long vector. It is infinite if `actual` has a NaN."""
    actual_leaves = jax.tree.leaves(on_host(actual))
    expected_leaves = jax.tree.leaves(on_host(expected))
    squared_error = 0.0
    squared_norm = 0.0
    for actual_leaf, expected_leaf in zip(actual_leaves, expected_leaves, strict=True):
        squared_error += np.square(actual_leaf - expected_leaf).sum()
        squared_norm += np.square(expected_leaf).sum()
    error = math.sqrt(squared_error / squared_norm)
    return math.inf if math.isnan(error) else error


def on_host(tree: Any) -> Any:
    """The tree as float64 NumPy arrays. An array is gathered only if other hosts hold parts of it."""

    def fetch(leaf: Any) -> np.ndarray:
        if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
            leaf = sharding.to_host(leaf)
        return np.asarray(leaf, np.float64)

    return jax.tree.map(fetch, tree)
