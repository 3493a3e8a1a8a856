"""Learns WordPiece's merges: each is the one that most raises the likelihood of a unigram model.

That gain is about c(ab) log(N c(ab) / (c(a) c(b))), for counts c of N tokens (Schuster and Nakajima 2012).
"""

import collections
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from bertgpt.data.tokenizers.huggingface import INSIDE

Pair = tuple[int, int]


def merges(words: Mapping[str, int], alphabet: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Best first, until no pair is left. `alphabet` has each character of the counted words, with and without `##`."""
    text = _Text(words, alphabet)
    contenders = _Contenders(text)
    while (best := contenders.best()) is not None:
        yield text.pieces[best[0]], text.pieces[best[1]]
        contenders.update(text.merge(best))


class _Text:
    """Distinct words as lists of piece ids, with the counts that a merge changes."""

    def __init__(self, words: Mapping[str, int], alphabet: Sequence[str]) -> None:
        self.pieces, self.ids = list(alphabet), {piece: index for index, piece in enumerate(alphabet)}
        self.words = [[self.ids[word[0]], *(self.ids[INSIDE + c] for c in word[1:])] for word in words]
        self.weights, self.counts = list(words.values()), [0] * len(alphabet)
        self.pairs: dict[Pair, int] = collections.defaultdict(int)
        self.homes: dict[Pair, list[int]] = collections.defaultdict(list)  # Words that hold the pair, or once did.
        for index, (word, weight) in enumerate(zip(self.words, self.weights, strict=True)):
            for piece in word:
                self.counts[piece] += weight
            for pair in itertools.pairwise(word):
                self.pairs[pair] += weight
                self.homes[pair].append(index)
        self.total = sum(self.counts)
        self.logs = np.array([math.log(count or 1) for count in self.counts])

    def merge(self, pair: Pair) -> Iterator[Pair]:
        """Yields the pairs whose counts have changed."""
        (a, b), name = pair, self.pieces[pair[0]] + self.pieces[pair[1]].removeprefix(INSIDE)
        if (new := self.ids.setdefault(name, len(self.pieces))) == len(self.pieces):
            self.pieces.append(name)
            self.counts.append(0)
            if new == len(self.logs):
                self.logs = np.resize(self.logs, 2 * new)
        changes, merged = collections.defaultdict[Pair, int](int), 0
        for index in self.homes.pop(pair):
            word, weight, place = self.words[index], self.weights[index], 0
            while place < len(word) - 1:
                if word[place] == a and word[place + 1] == b:
                    word[place : place + 2], merged = [new], merged + weight
                    if place:
                        changes[word[place - 1], a] -= weight
                        changes[word[place - 1], new] += weight
                        self.homes[word[place - 1], new].append(index)
                    if place + 1 < len(word):
                        changes[b, word[place + 1]] -= weight
                        changes[new, word[place + 1]] += weight
                        self.homes[new, word[place + 1]].append(index)
                place += 1
        changes[pair] -= merged
        self.total -= merged
        for piece, change in ((a, -merged), (b, -merged), (new, merged)):
            self.counts[piece] += change
            self.logs[piece] = math.log(self.counts[piece] or 1)
        for other, change in changes.items():
            self.pairs[other] += change
            if not self.pairs[other]:
                del self.pairs[other]
                self.homes.pop(other, None)
        return iter(changes)


class _Contenders:
    """The pairs seen at least `least` times, in arrays.

    Since c(a) and c(b) are at least c(ab), a pair seen c times gains at most c log(N / c). So the rare pairs, which
    are most, need no score until the best of the others falls that low.
    """

    def __init__(self, text: _Text) -> None:
        self._text = text
        self._fill(max(text.pairs.values(), default=0))

    def _fill(self, least: int) -> None:
        self._least, self._slots = max(1, least), dict[Pair, int]()
        self._sides, self._counts = np.zeros((2, 1024), np.intp), np.zeros((2, 1024))  # Each count and its log.
        self.update(pair for pair, count in self._text.pairs.items() if count >= least)

    def update(self, changed: Iterator[Pair]) -> None:
        for pair in changed:
            count = self._text.pairs.get(pair, 0)
            if count >= self._least or pair in self._slots:
                if (slot := self._slots.setdefault(pair, len(self._slots))) == self._counts.shape[1]:
                    self._sides, self._counts = np.tile(self._sides, 2), np.tile(self._counts, 2)
                self._sides[:, slot] = pair
                self._counts[:, slot] = (count, math.log(count)) if count else (1, -math.inf)

    def best(self) -> Pair | None:
        text = self._text
        while text.pairs:
            (left, right), (counts, logs) = self._sides[:, : len(self._slots)], self._counts[:, : len(self._slots)]
            gains = counts * (logs + math.log(text.total) - text.logs.take(left) - text.logs.take(right))
            rare = min(self._least - 1, text.total / math.e)  # c log(N / c) peaks at N / e.
            if len(gains) and gains[slot := gains.argmax()] >= (
                rare * math.log(text.total / rare) if rare else -math.inf
            ):
                return int(left[slot]), int(right[slot])
            self._fill(self._least * 4 // 5)
        return None
