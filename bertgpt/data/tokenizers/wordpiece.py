"""Learns WordPiece's merges: each is the one that most raises the likelihood of a unigram model.

That gain is about c(ab) log(N c(ab) / (c(a) c(b))), for counts c of N tokens (Schuster and Nakajima 2012).
"""

import collections
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from bertgpt.data.tokenizers.huggingface import INSIDE

Pair = tuple[int, int]  # The ids of two neighbouring pieces.
_FIRST_CAPACITY = 1024  # Of the candidates' arrays, which double when they are full.


def merges(words: Mapping[str, int], alphabet: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The merges, best first, until no pair is left.

    `words` has each word's count, and `alphabet` has each of their characters, with and without `##`.
    """
    text = _Text(words, alphabet)
    candidates = _Candidates(text)
    while best := candidates.best():
        left, right = best
        yield text.pieces[left], text.pieces[right]
        changed_pairs = text.merge(best)
        candidates.update(changed_pairs)


class _Text:
    """The distinct words as lists of piece ids, with the counts that a merge changes."""

    def __init__(self, words: Mapping[str, int], alphabet: Sequence[str]) -> None:
        self.pieces = list(alphabet)
        self._ids = {piece: index for index, piece in enumerate(alphabet)}
        self._words = [self._spell(word) for word in words]
        self._word_counts = list(words.values())
        self._piece_counts = [0] * len(alphabet)
        self.pair_counts: dict[Pair, int] = collections.defaultdict(int)
        self._words_with: dict[Pair, list[int]] = collections.defaultdict(list)  # That hold the pair, or once did.
        for index, (word, count) in enumerate(zip(self._words, self._word_counts, strict=True)):
            for piece in word:
                self._piece_counts[piece] += count
            for pair in itertools.pairwise(word):
                self.pair_counts[pair] += count
                self._words_with[pair].append(index)
        self.tokens = sum(self._piece_counts)
        self.log_piece_counts = np.array([math.log(count or 1) for count in self._piece_counts])

    def _spell(self, word: str) -> list[int]:
        return [self._ids[word[0]], *(self._ids[INSIDE + character] for character in word[1:])]

    def merge(self, pair: Pair) -> Iterable[Pair]:
        """Joins the pair wherever it occurs, and returns the pairs whose counts have changed."""
        left, right = pair
        joined = self._add_piece(self.pieces[left] + self.pieces[right].removeprefix(INSIDE))
        changes = collections.defaultdict[Pair, int](int)
        occurrences = 0
        for index in self._words_with.pop(pair):
            occurrences += self._merge_in_word(index, pair, joined, changes)
        changes[pair] -= occurrences

        self.tokens -= occurrences
        self._change_piece_count(left, -occurrences)
        self._change_piece_count(right, -occurrences)
        self._change_piece_count(joined, occurrences)
        for changed, change in changes.items():
            self.pair_counts[changed] += change
            if not self.pair_counts[changed]:
                del self.pair_counts[changed]
                self._words_with.pop(changed, None)
        return changes.keys()

    def _add_piece(self, piece: str) -> int:
        """The piece's id. Another merge may have made the same piece already."""
        if piece not in self._ids:
            self._ids[piece] = len(self.pieces)
            self.pieces.append(piece)
            self._piece_counts.append(0)
            capacity = len(self.log_piece_counts)
            if len(self.pieces) > capacity:
                self.log_piece_counts = np.resize(self.log_piece_counts, 2 * capacity)
        return self._ids[piece]

    def _merge_in_word(self, index: int, pair: Pair, joined: int, changes: dict[Pair, int]) -> int:
        """Joins the pair in one word, notes in `changes` what that does to its neighbours, and counts the joins."""
        left, right = pair
        word = self._words[index]
        count = self._word_counts[index]
        occurrences = 0
        place = 0
        while place < len(word) - 1:
            if word[place] == left and word[place + 1] == right:
                word[place : place + 2] = [joined]
                occurrences += count
                if place > 0:
                    before = word[place - 1]
                    changes[before, left] -= count
                    changes[before, joined] += count
                    self._words_with[before, joined].append(index)
                if place + 1 < len(word):
                    after = word[place + 1]
                    changes[right, after] -= count
                    changes[joined, after] += count
                    self._words_with[joined, after].append(index)
            place += 1
        return occurrences

    def _change_piece_count(self, piece: int, change: int) -> None:
        self._piece_counts[piece] += change
        self.log_piece_counts[piece] = math.log(self._piece_counts[piece] or 1)


class _Candidates:
    """The pairs whose count has reached a threshold, in arrays, so that NumPy can score them all at once.

    Since c(a) and c(b) are at least c(ab), a pair seen c times gains at most c log(N / c). So the rare pairs, which
    are most, need no score until the best of the others falls that low.
    """

    def __init__(self, text: _Text) -> None:
        self._text = text
        self._refill(max(text.pair_counts.values(), default=0))

    def _refill(self, threshold: int) -> None:
        self._threshold = max(1, threshold)
        self._slots: dict[Pair, int] = {}  # Each pair's column in the arrays.
        self._pairs = np.zeros((2, _FIRST_CAPACITY), np.intp)
        self._counts_and_logs = np.zeros((2, _FIRST_CAPACITY))
        self.update(pair for pair, count in self._text.pair_counts.items() if count >= threshold)

    def update(self, changed: Iterable[Pair]) -> None:
        """Takes the new counts of these pairs from the text."""
        for pair in changed:
            count = self._text.pair_counts.get(pair, 0)
            if count < self._threshold and pair not in self._slots:
                continue
            slot = self._slots.setdefault(pair, len(self._slots))
            if slot == self._pairs.shape[1]:
                self._pairs = np.tile(self._pairs, 2)
                self._counts_and_logs = np.tile(self._counts_and_logs, 2)
            self._pairs[:, slot] = pair
            # A pair that no longer occurs gets a gain of minus infinity.
            self._counts_and_logs[:, slot] = (count, math.log(count)) if count else (1, -math.inf)

    def best(self) -> Pair | None:
        """The pair with the greatest gain, or None if no pair is left."""
        text = self._text
        while text.pair_counts:
            used = len(self._slots)
            lefts, rights = self._pairs[:, :used]
            counts, log_counts = self._counts_and_logs[:, :used]
            log_lefts = text.log_piece_counts.take(lefts)
            log_rights = text.log_piece_counts.take(rights)
            gains = counts * (log_counts + math.log(text.tokens) - log_lefts - log_rights)
            if used:
                slot = gains.argmax()
                if gains[slot] >= self._most_gain_below_threshold():
                    return int(lefts[slot]), int(rights[slot])
            self._refill(self._threshold * 4 // 5)
        return None

    def _most_gain_below_threshold(self) -> float:
        tokens = self._text.tokens
        count = min(self._threshold - 1, tokens / math.e)  # c log(N / c) peaks at N / e.
        return count * math.log(tokens / count) if count else -math.inf
