"""Sorting by several keys."""

from collections.abc import Sequence

import numpy as np

#: Fewer entries are sorted sooner by `np.lexsort` itself.
_FEW = 600
#: Whole floats below this size are exact as integers, and so are their differences.
_EXACT = 2.0**53
_SIGN = np.uint64(1 << 63)


def lexsort(keys: Sequence[np.ndarray]) -> np.ndarray:
    """`np.lexsort`, several times faster: the stable order by the last key, then the one before.

    NumPy vectorises only its plain sort. So it sorts words that hold as many of the keys' leading
    bits as fit, above each entry's place. Entries that those bits leave tied are sorted again.
    """
    count = len(keys[0])
    if count < _FEW or any(key.dtype.kind not in "biuf" or np.isnan(key.max()) for key in keys):
        return np.lexsort(keys)
    place_bits = np.uint64(count.bit_length())
    words, rest = _leading_bits(keys, 64 - int(place_bits))
    words <<= place_bits
    words |= np.arange(count, dtype=np.uint64)
    words.sort()
    order = (words & ((np.uint64(1) << place_bits) - np.uint64(1))).view(np.int64)
    if rest:
        words >>= place_bits
        follows = np.append(False, words[1:] == words[:-1])
        if len(tied := np.flatnonzero(follows | np.roll(follows, -1))):
            entries = order[tied]
            runs = np.cumsum(~follows[tied])
            order[tied] = entries[lexsort([*(key[entries] for key in rest), runs])]
    return order


def _leading_bits(keys: Sequence[np.ndarray], room: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """The first `room` bits of the keys as one long number, and keys for all the bits after."""
    words, rest = np.zeros(len(keys[0]), np.uint64), list(keys)
    while rest and room:
        key = _unsigned(rest.pop())
        bits = int(key.max()).bit_length()
        if (over := bits - room) > 0:
            rest.append(key & np.uint64((1 << over) - 1))
            key, bits = key >> np.uint64(over), room
        words <<= np.uint64(bits)
        words |= key
        room -= bits
    return words, rest


def _unsigned(key: np.ndarray) -> np.ndarray:
    """New integers from 0, in the same order."""
    if key.dtype.kind == "f":
        if max(-float(key.min()), float(key.max())) < _EXACT and (np.rint(key) == key).all():
            key = key.astype(np.int64)
        else:  # floats order as their bits do, but the negative ones backwards. 0.0 is added for -0
            bits = np.add(key, 0.0, dtype=np.float64).view(np.uint64)
            key = np.where(bits < _SIGN, bits | _SIGN, ~bits)
    unsigned = key.astype(np.uint64)
    unsigned -= key.min(keepdims=True).astype(np.uint64)
    return unsigned
