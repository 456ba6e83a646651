"""Public randomness. Secret randomness is in `privrec.privacy.noise`."""

import zlib

import numpy as np


def public_rng(seed: int, purpose: str, *keys: int) -> np.random.Generator:
    """A stream of its own for each purpose, so that no draw depends on the order of others."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), *keys])
