"""Exact samplers of integer noise, whose scale is a power of two. `grid.py` has the proof of ε.

They draw by rejection, from AES in counter mode under the release's secret key.

1. **Propose.** A table of 2¹⁶ cells picks a block of integers whose width is a power of two, and
   random bits pick one of them. The last block goes on without end, each run of s integers half as
   likely as the one before, for the scale s. So every proposal's probability is a known binary
   fraction, and no tail is cut.
2. **Accept** if a uniform real U is below the value's weight over its envelope. The envelope is in
   exact proportion to the proposal's probability, and never below the weight. So an accepted value
   has exactly the wanted distribution.
3. **Compare lazily.** The first 27 bits of U and a float64 ratio settle the comparison if they are
   at least 2⁻²⁷ apart. Otherwise, 3 times in 2²⁷, more bits of U are drawn and mpmath computes more
   digits of the ratio, until they are. The idea is from the abstract of Ducas and Nguyen, *Faster
   Gaussian Lattice Sampling Using Lazy Floating-Point Arithmetic*.

No floating-point value reaches a result. The samplers need only that the float64 ratio is right to
2⁻²⁷, which the tests check against mpmath. They also check the draws against exact probabilities,
and against OpenDP's samplers.

The exponential mechanism proposes an item uniformly, and accepts it in the same way with the
probability exp((score − best score)/s).

Every loop over values is one of NumPy's, so a short run does not wait for numba. After 20 million
Gaussian values, a process goes on with `compiled_sampler`, which gives the same ones.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Protocol

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from privrec.core.compiling import Workload

#: The largest scale is 2 to this power.
MAX_BITS = 36
#: A word holds a proposal's place in its block, its sign, and this much of a uniform real.
_UNIFORM_BITS = 63 - MAX_BITS
#: A proposal's block is looked up in a table of this size.
_CELLS = 2**16
#: Values at a time, so that every pass after the first reads the cache.
CHUNK = 8192
#: From here on, a Pólya weight's asymptotic form is right to 1 in 10^10.
_ASYMPTOTIC = 2**15
GAUSSIAN_VALUES = Workload(worth_compiling=2e7)


def discrete_gaussian(rng: np.random.Generator, size: int, bits: int) -> np.ndarray:
    """Integers x with probabilities in proportion to exp(−x² / 2s²), for s = 2^bits."""
    return _sampler(_HalfGaussian(bits)).sample(_Words(rng), size, signed=True)


def discrete_laplace(rng: np.random.Generator, size: int, bits: int, shares: int = 1) -> np.ndarray:
    """Integers of which `shares` draws add up to x, in proportion to exp(−|x| / 2^bits).

    That sum is the difference of two geometric variables, and each is a sum of Pólya variables.
    """
    sampler, words = _sampler(_Polya(bits, shares)), _Words(rng)
    noise = sampler.sample(words, size)
    noise -= sampler.sample(words, size)
    return noise


def softmax_picks(
    rng: np.random.Generator, scores: np.ndarray, bits: int, picks: int
) -> np.ndarray:
    """Positions drawn in turn without replacement, in proportion to exp(score / 2^bits).

    Any two of the integer `scores` must differ by less than 2^63.
    """
    words, left, chosen = _Words(rng), np.arange(len(scores)), list[int]()
    while len(chosen) < picks:
        behind, accepted = scores[left].max() - scores[left], np.empty(0, int)
        while not len(accepted):
            tried = rng.integers(len(left), size=min(len(left), CHUNK))
            drawn, ones = words.take(len(tried)), np.ones(len(tried))
            accepted = tried[_bernoulli(words, drawn, _Polya(bits, 1), behind[tried], ones)]
        chosen.append(left[accepted[0]])
        left = np.delete(left, accepted[0])
    return np.array(chosen, int)


_zeros = lru_cache(maxsize=4)(bytes)  # nearly every call is for one of two sizes


class _Words:
    """Uniform words from AES in counter mode. A `Generator` takes several times as long."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._stream = Cipher(algorithms.AES(rng.bytes(16)), modes.CTR(bytes(16))).encryptor()

    def take(self, count: int, width: int = 8) -> np.ndarray:
        return np.frombuffer(self._stream.update(_zeros(count * width)), f"<u{width}")

    def heads_in_a_row(self) -> int:
        heads = 0
        while self.take(1, width=1)[0] & 1:
            heads += 1
        return heads


class _Weights(Protocol):
    """Weights on 0, 1, 2, … that never rise, and from 2^bits on at least halve in each 2^bits."""

    @property
    def bits(self) -> int: ...

    def approximate(self, values: np.ndarray) -> np.ndarray:
        """In floating point, to 1 in 10^9."""

    def precise(self, value: int, context: Any) -> Any:
        """To the precision of an mpmath context."""


@dataclass(frozen=True)
class _HalfGaussian:
    bits: int

    def approximate(self, values: np.ndarray) -> np.ndarray:
        exponents = np.square(values, dtype=np.float64)
        exponents *= -0.5 * 4.0**-self.bits
        return np.exp(exponents, out=exponents)

    def precise(self, value: int, context: Any) -> Any:
        return context.exp(context.ldexp(-value * value, -2 * self.bits - 1))


@dataclass(frozen=True)
class _Polya:
    """Γ(k + r) / (Γ(r) k!) × exp(−k / 2^bits), for r = 1/shares. One share is geometric."""

    bits: int
    shares: int

    def approximate(self, values: np.ndarray) -> np.ndarray:
        exponents, r = values * -(2.0**-self.bits), 1 / self.shares
        if self.shares > 1:
            far = (r - 1) * np.log(values + r / 2) - math.lgamma(r)
            near = np.flatnonzero(values < _ASYMPTOTIC)
            far[near] = self._first_logarithms.take(values.take(near))
            exponents += far
        return np.exp(exponents, out=exponents)

    def precise(self, value: int, context: Any) -> Any:
        rising = context.rf(context.one / self.shares, value)
        return rising / context.factorial(value) * context.exp(context.ldexp(-value, -self.bits))

    @cached_property
    def _first_logarithms(self) -> np.ndarray:
        k = np.arange(_ASYMPTOTIC - 1)
        return np.log(np.r_[1, np.cumprod((k + 1 / self.shares) / (k + 1))])


class _RejectionSampler:
    """Proposes a block of integers and one of them uniformly, and accepts by its weight.

    There are eight blocks from each power of two to the next, up to 8 × 2^bits. The last block
    stands for all later runs of 2^bits integers, each half as likely as the one before it.
    """

    def __init__(self, weights: _Weights) -> None:
        self._weights, bits = weights, weights.bits
        octaves = (np.arange(8, 16) << shift for shift in range(bits))
        self._starts = np.concatenate([np.arange(8), *octaves, [8 << bits]])
        widths = np.r_[np.diff(self._starts), 1 << bits]
        self._masks, spans = widths - 1, np.r_[widths[:-1], 2 << bits]
        bounds = weights.approximate(self._starts) * spans * (1 + 1e-6)
        cells_per_weight = (_CELLS - len(bounds)) / bounds.sum()
        cells = np.floor(cells_per_weight * bounds).astype(np.int64) + 1
        cells[0] += _CELLS - cells.sum()
        self._blocks = np.repeat(np.arange(len(cells), dtype=np.int16), cells)
        # In proportion to the probability of proposing each value, and never below its weight.
        # The factor has 24 bits and `cells` 17, and spans are powers of two, so these are exact.
        self._envelopes = cells / spans * float(np.float32(1 / cells_per_weight))
        # A uniform below this accepts the block's last and least likely value, with a gap above 3.
        # Zero and the last block have rules of their own.
        least = weights.approximate(self._starts + self._masks) / self._envelopes
        self._sure = (least * 2**_UNIFORM_BITS).astype(np.int64) - 3
        self._sure[[0, -1]] = 0

    def sample(self, words: _Words, size: int, signed: bool = False) -> np.ndarray:
        values, done = np.empty(size, np.int64), 0
        is_gaussian = signed and isinstance(self._weights, _HalfGaussian)
        is_compiled = is_gaussian and GAUSSIAN_VALUES.repays_compiling(size)
        while done < size:
            wanted = size - done
            proposals = min(wanted + wanted // 8 + 8, CHUNK)
            cells, drawn = words.take(proposals, width=2), words.take(proposals).view(np.int64)
            if is_compiled:
                accepted = self._accepted_when_compiled(words, cells, drawn)[:wanted]
            else:
                proposed, kept = self._judged(words, cells, drawn, signed)
                accepted = proposed[kept][:wanted]
            values[done : done + len(accepted)] = accepted
            done += len(accepted)
        return values

    def _accepted_when_compiled(
        self, words: _Words, cells: np.ndarray, drawn: np.ndarray
    ) -> np.ndarray:
        from privrec.privacy.compiled_sampler import settle_gaussian

        tables = self._blocks, self._starts, self._masks, self._envelopes, self._sure
        bits = self._weights.bits
        accepted, left, places = settle_gaussian(cells, drawn, tables, bits, _UNIFORM_BITS)
        if not len(left):
            return accepted
        values, kept = self._judged(words, cells[left], drawn[left], signed=True)
        if not kept.any():
            return accepted
        return np.insert(accepted, places[kept], values[kept])

    def _judged(
        self, words: _Words, cells: np.ndarray, drawn: np.ndarray, signed: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each proposal's value, and whether it is accepted."""
        blocks = self._blocks.take(cells).astype(np.intp)
        values = self._masks.take(blocks)
        values &= drawn
        values += self._starts.take(blocks)
        kept = _uniforms(drawn) < self._sure.take(blocks)
        rest = np.flatnonzero(~kept)
        blocks = blocks.take(rest)
        envelopes = self._envelopes.take(blocks)
        for at in np.flatnonzero(blocks == len(self._starts) - 1):
            runs = words.heads_in_a_row()
            values[rest[at]] += runs << self._weights.bits
            envelopes[at] /= 2**runs
        kept[rest] = _bernoulli(words, drawn[rest], self._weights, values[rest], envelopes)
        if signed:
            signs = drawn << _UNIFORM_BITS >> 63 | 1
            if not values.all():  # zero is proposed with either sign, and must count once
                kept &= (values > 0) | (signs > 0)
            values *= signs
        return values, kept


@lru_cache(maxsize=64)
def _sampler(weights: _Weights) -> _RejectionSampler:
    return _RejectionSampler(weights)


def _uniforms(drawn: np.ndarray) -> np.ndarray:
    return (drawn.view(np.uint64) >> (64 - _UNIFORM_BITS)).view(np.int64)


def _bernoulli(
    words: _Words, drawn: np.ndarray, weights: _Weights, values: np.ndarray, envelopes: np.ndarray
) -> np.ndarray:
    """For each value, true with the probability weight / envelope.

    That is compared with a uniform real, whose first bits are the top of a `drawn` word. In units
    of the last of those bits, the real is at most 1 above them, and the floating-point probability
    is off by less than 1. So only a gap from −1 to 2 leaves the answer open.
    """
    uniforms = _uniforms(drawn)
    gaps = weights.approximate(values)
    gaps /= envelopes
    gaps *= 2**_UNIFORM_BITS
    gaps -= uniforms
    below = gaps > 2
    for at in np.flatnonzero(below ^ (gaps >= -1)):
        below[at] = _is_below(words, int(uniforms[at]), weights, int(values[at]), envelopes[at])
    return below


def _is_below(words: _Words, uniform: int, weights: _Weights, value: int, envelope: float) -> bool:
    """An open comparison of `_bernoulli`, with ever more bits of both sides."""
    import mpmath  # needed for about one value in 40 million

    context, known = mpmath.mp.clone(), _UNIFORM_BITS
    while True:
        uniform, known = uniform << 64 | int(words.take(1)[0]), known + 64
        context.prec = 2 * known + 64
        gap = context.ldexp(weights.precise(value, context) / float(envelope), known) - uniform
        if not -1 <= gap <= 2:
            return bool(gap > 2)
