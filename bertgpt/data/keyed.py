"""Random numbers and permutations as pure functions of integer keys.

They are part of the run format: NumPy's generators may change between versions, and these may not.
"""

import numpy as np

Key = int | np.ndarray


def mix(*keys: Key) -> np.ndarray:
    """A 64-bit hash of the keys, which broadcast. Each round is SplitMix64's finaliser."""
    state = np.zeros(1, np.uint64)
    for key in keys:
        state = (state ^ np.asarray(key).astype(np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ state >> 30) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ state >> 27) * np.uint64(0x94D049BB133111EB)
        state ^= state >> 31
    return state


def uniform(keys_B: np.ndarray, purpose: int, count: int) -> np.ndarray:
    """`[B, count]` numbers in [0, 1). Each `purpose` gives independent ones."""
    return (mix(keys_B[:, None], purpose, np.arange(count)) >> 11) * 2.0**-53


def permute(indices: np.ndarray, size: int, keys: Key) -> np.ndarray:
    """Where a keyed permutation of range(size) sends each index, in constant memory.

    A Feistel network permutes the next power of four, and results out of range go through again.
    """
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    low_bits = 2**half - 1
    result: np.ndarray = indices.astype(np.uint64)
    keys = np.broadcast_to(keys, result.shape)
    walking = np.arange(len(result))
    while len(walking):
        left, right = result[walking] >> half, result[walking] & low_bits
        for round_key in mix(keys[walking], np.arange(6)[:, None]):
            left, right = right, left ^ (mix(round_key ^ right) & low_bits)
        result[walking] = left << half | right
        walking = walking[result[walking] >= size]
    return result.astype(np.int64)
