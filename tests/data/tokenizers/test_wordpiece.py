import collections
import itertools
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bertgpt.data.tokenizers import wordpiece


def gains(words):
    """Recounted from nothing."""
    singles, pairs = collections.Counter(), collections.Counter()
    for pieces, count in words:
        for piece in pieces:
            singles[piece] += count
        for pair in itertools.pairwise(pieces):
            pairs[pair] += count
    return {(a, b): c * math.log(singles.total() * c / singles[a] / singles[b]) for (a, b), c in pairs.items()}


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.dictionaries(st.text("abc", min_size=1, max_size=9), st.integers(1, 500), min_size=1, max_size=25))
def test_each_merge_has_the_greatest_gain_in_likelihood(counts):
    words = [([word[0], *("##" + c for c in word[1:])], count) for word, count in counts.items()]
    for pair in wordpiece.merges(counts, ["a", "b", "c", "##a", "##b", "##c"]):
        found = gains(words)
        assert found[pair] == pytest.approx(max(found.values()), abs=1e-6)
        for pieces, _ in words:
            for place in range(len(pieces)):
                if tuple(pieces[place : place + 2]) == pair:
                    pieces[place : place + 2] = [pair[0] + pair[1][2:]]
    assert not gains(words)
