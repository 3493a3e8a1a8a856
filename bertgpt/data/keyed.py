"""Random numbers and permutations as pure functions of integer keys.

They are part of the run format: NumPy's generators may change between versions, and these may not.
"""

import numpy as np

Key = int | np.ndarray

# SplitMix64's constants.
_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_FIRST_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)
_SECOND_MULTIPLIER = np.uint64(0x94D049BB133111EB)

_MANTISSA_BITS = 53  # Of a float64.
_FEISTEL_ROUNDS = 6


def mix(*keys: Key) -> np.ndarray:
    """A 64-bit hash of the keys, which broadcast against each other. Each round is SplitMix64's finaliser."""
    state = np.zeros(1, np.uint64)
    for key in keys:
        state = (state ^ np.asarray(key).astype(np.uint64)) + _GOLDEN_GAMMA
        state = (state ^ (state >> 30)) * _FIRST_MULTIPLIER
        state = (state ^ (state >> 27)) * _SECOND_MULTIPLIER
        state ^= state >> 31
    return state


def uniform(keys_B: np.ndarray, purpose: int, count: int) -> np.ndarray:
    """`[B, count]` uniform numbers in [0, 1). Different values of `purpose` give independent numbers."""
    hashes_BN = mix(keys_B[:, None], purpose, np.arange(count))
    return (hashes_BN >> (64 - _MANTISSA_BITS)) * 2.0**-_MANTISSA_BITS


def permute(indices: np.ndarray, size: int, keys: Key) -> np.ndarray:
    """Where a keyed permutation of `range(size)` sends each index. The permutation itself is never stored.

    A Feistel network permutes the next power of four. A result that is out of range goes through the network again
    until it is in range (cycle walking).
    """
    index_bits = (size - 1).bit_length()
    half_bits = max(2, (index_bits + 1) // 2)
    permuted: np.ndarray = indices.astype(np.uint64)
    keys = np.broadcast_to(keys, permuted.shape)
    walking = np.arange(len(permuted))
    while len(walking):
        permuted[walking] = _feistel(permuted[walking], half_bits, keys[walking])
        walking = walking[permuted[walking] >= size]
    return permuted.astype(np.int64)


def _feistel(values: np.ndarray, half_bits: int, keys: np.ndarray) -> np.ndarray:
    """A keyed permutation of the integers of `2 * half_bits` bits."""
    half_mask = 2**half_bits - 1
    left = values >> half_bits
    right = values & half_mask
    for round_keys in mix(keys, np.arange(_FEISTEL_ROUNDS)[:, None]):
        scrambled = left ^ (mix(round_keys ^ right) & half_mask)
        left = right
        right = scrambled
    return (left << half_bits) | right
