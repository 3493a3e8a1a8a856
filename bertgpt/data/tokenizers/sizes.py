"""How large a vocabulary to learn."""

from typing import NamedTuple

from bertgpt.utils import console
from bertgpt.utils.errors import require


class Size(NamedTuple):
    """A number of pieces, or a number of merges."""

    vocab_size: int
    merges: int | None = None
    """If this is given, `vocab_size` is ignored."""

    def pieces(self, unmerged: int) -> int:
        """The size of the finished vocabulary, if it has `unmerged` pieces before the first merge."""
        return self.vocab_size if self.merges is None else unmerged + self.merges

    def is_reached(self, pieces: int, merges: int) -> bool:
        return pieces >= self.vocab_size if self.merges is None else merges >= self.merges

    def require_room(self, least: int, what: str) -> None:
        """Refuses a `vocab_size` below the `least` that `what` need."""
        if self.merges is None:
            require(
                self.vocab_size >= least, f"vocab_size={self.vocab_size} is too small: {what} need at least {least}"
            )

    def require_reached(self, pieces: int, merges: int) -> None:
        """Refuses a `vocab_size` above the `pieces` that the text gave. Too few `merges` only get a warning."""
        if self.merges is None:
            require(
                pieces >= self.vocab_size,
                f"vocab_size={self.vocab_size} is too large for this text: set it to at most {pieces}, or add text",
            )
        elif merges < self.merges:
            console.warn(f"this text allows only {merges:,} merges")
