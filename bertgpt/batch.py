"""All that crosses from data to model. Arrays are NumPy's on the host and JAX's on the devices.

Letters in names are shapes: B rows, L positions in a row, P predictions in a row, D model width,
H heads, K head size, V vocabulary.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

Array = Any


class Tokens(NamedTuple):
    """Rows of packed documents. Each field is `[B, L]`, of integers."""

    ids: Array
    positions: Array
    """Restart at 0 in each segment."""
    segments: Array = None
    """A token sees only its own segment; 0 is padding. None makes each row one segment."""
    types: Array | None = None
    """BERT's sentence A (0) and sentence B (1). None is all 0."""


class Target(NamedTuple):
    """What to predict. Each field is `[B, P]`."""

    at: Array | None
    """The positions that predict. None is every position, in order."""
    labels: Array
    weights: Array
    """A loss term is a weighted sum, divided by the total weight in the global batch."""


class Batch(NamedTuple):
    encoder: Tokens | None = None
    decoder: Tokens | None = None
    targets: Mapping[str, Target] = {}
    """`tokens` is scored by the language-model head; any other name by the head of that name."""

    @property
    def last(self) -> Tokens:
        """The rows that targets point into."""
        tokens = self.encoder if self.decoder is None else self.decoder
        assert tokens is not None, "a batch needs encoder or decoder rows"
        return tokens
