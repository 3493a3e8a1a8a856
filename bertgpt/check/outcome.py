"""What one check found."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from bertgpt.devices import hosts, sharding
from bertgpt.utils import console
from bertgpt.utils.errors import as_text

# Of a relative error. Rounding to bfloat16 anywhere in a float32 path would exceed the first.
TOLERANCES = {"float32": 1e-3, "bfloat16": 5e-2}


class Outcome(NamedTuple):
    name: str
    ok: bool
    error: float | None
    """The relative error. None if the check could not finish, and `message` then says why."""
    tolerance: float
    message: str | None = None

    def __str__(self) -> str:
        found = self.message or f"error {self.error:.1e}, allowed {self.tolerance:.0e}"
        return f"{'ok' if self.ok else 'FAILED':7}{self.name}: {found}"


def attempt(name: str, tolerance: float, measure: Callable[[], float]) -> Outcome:
    """On untried hardware anything may be raised, and the other checks should still run."""
    try:
        error = measure()
        own = Outcome(name, error <= tolerance, error, tolerance)
    except Exception as fault:
        if jax.process_count() > 1:  # The other hosts may be waiting inside a collective.
            raise
        own = Outcome(name, False, None, tolerance, " ".join(as_text(fault).split())[:300])
    everywhere = [Outcome(*fields) for fields in hosts.gather(own)]
    worst = min(everywhere, key=lambda outcome: outcome.ok)
    console.say(str(worst))
    return worst


def relative_error(found: Any, expected: Any) -> float:
    """Between two trees, each taken as one long vector. It is infinite if `found` has a NaN."""
    pairs = zip(*(jax.tree.leaves(on_host(tree)) for tree in (found, expected)), strict=True)
    difference = size = 0.0
    for one, other in pairs:
        difference += np.square(one - other).sum()
        size += np.square(other).sum()
    error = math.sqrt(difference / size)
    return math.inf if math.isnan(error) else error


def on_host(tree: Any) -> Any:
    """In float64. An array is gathered only if other hosts hold parts of it."""

    def fetch(leaf: Any) -> np.ndarray:
        is_own = not isinstance(leaf, jax.Array) or leaf.is_fully_addressable
        return np.asarray(leaf if is_own else sharding.to_host(leaf), np.float64)

    return jax.tree.map(fetch, tree)
