"""The Gaussian sampler's inner loop, compiled. It gives the very values that `samplers` would.

It settles a proposal only where the gap is one further from the open range than `_bernoulli` asks,
so the two cannot disagree. Every other proposal, and any in the last block, goes back to NumPy's
code, and only that code takes further words from the stream.
"""

import math

import numpy as np

from privrec.core.compiling import compiled


@compiled
def settle_gaussian(
    cells: np.ndarray,
    drawn: np.ndarray,
    tables: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray],
    bits: int,
    uniform_bits: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The signed values that it accepts, the proposals that it leaves open, and their places there.

    Args:
        cells: Each proposal's place in the table of blocks.
        drawn: Its word, as int64.
        tables: That table, and each block's start, mask, envelope and limit of sure acceptance.
        bits: The scale's logarithm.
        uniform_bits: How many of a word's top bits are those of a uniform real.
    """
    blocks, starts, masks, envelopes, sure = tables
    unit, factor, top = 2.0**uniform_bits, -0.5 * 4.0**-bits, (1 << uniform_bits) - 1
    values, left = np.empty(len(drawn), np.int64), np.empty((2, len(drawn)), np.intp)
    count, opened = np.uint64(0), 0
    for at in range(len(drawn)):
        block, word = np.uint16(blocks[cells[at]]), drawn[at]
        value, uniform = starts[block] + (word & masks[block]), word >> (64 - uniform_bits) & top
        values[count] = value * (word << uniform_bits >> 63 | 1)
        if uniform < sure[block]:  # for nine in ten
            count += np.uint64(1)
            continue
        gap = math.exp(float(value) * value * factor) / envelopes[block] * unit - uniform
        if (block == len(starts) - 1) | ((gap >= -2) & ((gap <= 3) | (value == 0))):
            left[0, opened], left[1, opened] = at, count
            opened += 1
        else:
            count += np.uint64(gap > 0)
    return values[:count], left[0, :opened], left[1, :opened]


@compiled
def add_rounded(steps: np.ndarray, values: np.ndarray, factor: float, most: float) -> None:
    """The loop of `NoiseGrid.add_rounded`, in one pass and to the same integers."""
    for at in range(len(values)):
        scaled = values[at] * factor
        if not math.isnan(scaled):
            steps[at] += np.int64(np.rint(min(max(scaled, -most), most)))
