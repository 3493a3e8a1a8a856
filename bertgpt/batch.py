"""The batch, which is all that passes from the data to the model.

Arrays are NumPy's on the host and JAX's on the devices.

The letters at the end of a name are its shape: B rows, L positions in a row, P predictions in a row, D model width,
H heads, K head size, V vocabulary.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

Array = Any


class Tokens(NamedTuple):
    """Rows of packed documents. Each field is `[B, L]`, of integers."""

    ids: Array
    positions: Array
    """Each token's position, which restarts at 0 in each segment."""
    segments: Array = None
    """Segment ids. A token attends only within its segment, and 0 is padding. None makes each row one segment."""
    types: Array | None = None
    """Token type ids: BERT's sentence A (0) and sentence B (1). None is all 0.

    For a decoder with `model.bidirectional`, 1 marks the prefix: the tokens that all of their segment may see.
    """

    def with_prefix(self, is_prefix_BL: Array) -> "Tokens":
        return self._replace(types=is_prefix_BL.astype("int32"))


class Target(NamedTuple):
    """What to predict. Each field is `[B, P]`."""

    at: Array | None
    """The positions whose hidden states make the predictions. None is every position, in order."""
    labels: Array
    weights: Array
    """The loss is the weighted sum over predictions, divided by the total weight in the global batch."""


class Batch(NamedTuple):
    """The input of each stack that the model has, and the targets by name."""

    encoder: Tokens | None = None
    decoder: Tokens | None = None
    targets: Mapping[str, Target] = {}
    """The LM head predicts the target called `tokens`. Any other is predicted by the head of the same name."""

    @property
    def first(self) -> Tokens:
        """The first stack's input. Its positions are the tokens of "FLOPs per token"."""
        return self.last if self.encoder is None else self.encoder

    @property
    def last(self) -> Tokens:
        """The last stack's input, which the targets' positions refer to."""
        tokens = self.encoder if self.decoder is None else self.decoder
        assert tokens is not None, "a batch needs encoder or decoder rows"
        return tokens
