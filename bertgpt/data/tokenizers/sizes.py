"""How large a vocabulary to learn."""

from typing import NamedTuple

from bertgpt.utils import console
from bertgpt.utils.errors import require


class Size(NamedTuple):
    vocab_size: int
    merges: int | None = None
    """If given, it counts instead."""

    def pieces(self, unmerged: int) -> int:
        return self.vocab_size if self.merges is None else unmerged + self.merges

    def require_room(self, least: int, what: str) -> None:
        advice = f"is too small: {what} need at least {least}"
        require(self.merges is not None or self.vocab_size >= least, f"vocab_size={self.vocab_size} {advice}")

    def require_reached(self, pieces: int, merges: int) -> None:
        """Given what the text allowed."""
        advice = f"is too large for this text: set it to at most {pieces}, or add text"
        require(self.merges is not None or pieces >= self.vocab_size, f"vocab_size={self.vocab_size} {advice}")
        if self.merges is not None and merges < self.merges:
            console.warn(f"this text allows only {merges:,} merges")
