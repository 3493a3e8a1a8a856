"""The validation split. A hash of a document's own text decides its side, so duplicates land together."""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

from bertgpt.data.token_files import Tokenized

LONG = 2**16  # A document of this many characters gives a passage to validation, and is never held out whole.
_RANK_BYTES = 6


class HoldOut(NamedTuple):
    """The rule that splits one source."""

    share: float
    threshold: float | None
    """Documents that rank up to this are held out. With None, every document gives a passage."""

    def split(self, document: str) -> Iterable[tuple[str, str]]:
        """The document's parts, each after its side: "train" or "valid"."""
        if not self.share:
            return [("train", document)]
        if len(document) >= LONG or self.threshold is None:
            return _hold_out_passage(document, self.share)
        side = "valid" if rank(document) <= self.threshold else "train"
        return [(side, document)]


def choose(documents: Iterable[str], share: float) -> HoldOut:
    """The rule whose threshold is `share`, moved just enough to leave a document on each side.

    It stops reading as soon as it knows that the threshold need not move.
    """
    lowest = 1.0
    highest = 0.0
    for document in documents:
        document_rank = rank(document)
        lowest = min(lowest, document_rank)
        highest = max(highest, document_rank)
        if not share or len(document) >= LONG or lowest <= share < highest:
            return HoldOut(share, threshold=share)
    return HoldOut(share, threshold=lowest if lowest < highest else None)


def rank(document: str) -> float:
    """A hash of the text, uniform in [0, 1)."""
    digest = hashlib.sha256(document.encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest[:_RANK_BYTES]) / 256**_RANK_BYTES


def _hold_out_passage(document: str, share: float) -> list[tuple[str, str]]:
    """Holds out a passage from a random place, since the ends of books and dumps are seldom typical."""
    size = max(1, int(share * len(document)))
    random_place = int(rank(document) * (len(document) - size))
    start = _next_break(document, random_place, within=size // 2)
    end = _next_break(document, start + size, within=size // 2)
    spans = [("train", 0, start), ("valid", start, end), ("train", end, len(document))]
    parts = [(side, _part(document, first, last)) for side, first, last in spans]
    return [(side, text) for side, text in parts if text]


def _part(document: str, start: int, end: int) -> str:
    return document.part(start, end) if isinstance(document, Tokenized) else document[start:end]


def _next_break(document: str, place: int, within: int) -> int:
    """The start of the next line if that is near, or else of the next word, or else `place` itself."""
    for separator in "\n ":
        index = document.find(separator, place, place + within)
        if index >= 0:
            return index + 1
    return place
