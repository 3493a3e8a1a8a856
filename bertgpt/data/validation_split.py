"""Holds some text out for validation. A document's own text decides, so copies land together."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

LONG = 2**16  # A document of this many characters gives a passage to validation, and is never held out whole.


class HoldOut(NamedTuple):
    share: float
    threshold: float | None
    """Documents that rank up to this are held out. With None, each gives a passage."""

    def split(self, document: str) -> Iterable[tuple[str, str]]:
        """Its parts, each with "train" or "valid"."""
        if not self.share:
            return [("train", document)]
        if len(document) >= LONG or self.threshold is None:
            return _hold_out_passage(document, self.share)
        return [("valid" if rank(document) <= self.threshold else "train", document)]


def choose(documents: Iterable[str], share: float) -> HoldOut:
    """The threshold is `share`, moved just enough to leave a document on each side. It reads only until it knows."""
    low, high = 1.0, 0.0
    for document in documents:
        low, high = min(low, place := rank(document)), max(high, place)
        if not share or len(document) >= LONG or low <= share < high:
            return HoldOut(share, share)
    return HoldOut(share, low if low < high else None)


def rank(document: str) -> float:
    """Uniform in [0, 1)."""
    return int.from_bytes(hashlib.sha256(document.encode(errors="surrogatepass")).digest()[:6]) / 2**48


def _hold_out_passage(document: str, share: float) -> Iterator[tuple[str, str]]:
    """From a random place, since the ends of books and dumps are seldom typical."""
    size = max(1, int(share * len(document)))

    def cut(near: int) -> int:
        found = (document.find(space, near, near + size // 2) for space in "\n ")
        return next((place + 1 for place in found if place >= 0), near)

    start = cut(int(rank(document) * (len(document) - size)))
    end = cut(start + size)
    parts = ("train", document[:start]), ("valid", document[start:end]), ("train", document[end:])
    return ((side, text) for side, text in parts if text)
