"""The seeded order of a table's rows (Definition 11), as a function: no worker holds the whole permutation."""

import numpy as np

from dshift.arrays import Array
from dshift.kernels import kernel


def ranks_of(start: int, stop: int, rows: int, seed: int) -> Array:
    """The places of rows [start, stop) in a seeded shuffle of all `rows`."""
    keys = np.random.SeedSequence([seed, rows]).generate_state(6, np.uint64)
    return _permute(start, stop, rows, max(2, (rows - 1).bit_length()), keys)


@kernel
def _permute(start: int, stop: int, rows: int, bits: int, keys: Array) -> Array:
    """A Feistel network on `bits` bits, applied again to any value that lands past the last row."""
    low_bits = np.uint64(bits // 2)
    low_mask, high_mask = np.uint64((1 << bits // 2) - 1), np.uint64((1 << bits - bits // 2) - 1)
    ranks = np.empty(stop - start, np.uint32)
    for i in range(stop - start):
        value = np.uint64(start + i)
        while True:
            high, low = value >> low_bits, value & low_mask
            for j in range(0, len(keys), 2):
                high ^= _hash(low + keys[j]) & high_mask
                low ^= _hash(high + keys[j + 1]) & low_mask
            value = high << low_bits | low
            if value < rows:
                break
        ranks[i] = value
    return ranks


@kernel
def _hash(value: np.uint64) -> np.uint64:
    value *= np.uint64(0x9E3779B97F4A7C15)
    return ((value ^ value >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)) >> np.uint64(32)
