"""Whether a released product holds more than independent items would put into it."""

import math

import numpy as np
from scipy import linalg

#: Directions of the probe weaker than this share of all together are rounding error.
_NEGLIGIBLE = 1e-6


def contrast(
    product: np.ndarray, probe: np.ndarray, variances: np.ndarray, users: int, noise_std: float
) -> float:
    """The largest variance of histories along the probe, over the most that chance would give.

    It is about 1 without tastes. Independent items would make `product` about
    `diag(variances) @ probe`. A finite sample of users exceeds that in its luckiest direction by
    the Marchenko–Pastur edge. What the privacy noise could have added is taken off.
    """
    effective_items = variances.sum() ** 2 / (variances @ variances)
    edge = (1 + math.sqrt(effective_items / max(users, 1))) ** 2
    chance = edge * probe.T @ (variances[:, None] * probe)
    found = probe.T @ product
    # The noise's own largest eigenvalue keeps the search away from directions that it drowns.
    floor = math.sqrt(2) * noise_std * np.linalg.norm(probe) + _NEGLIGIBLE * np.trace(chance)
    best = linalg.eigh((found + found.T) / 2, chance + floor * np.eye(len(chance)))[1][:, -1]
    error = noise_std * np.linalg.norm(probe @ best) * np.linalg.norm(best)
    # The best of many directions is also the one in which the noise was luckiest.
    squared = max(best @ found @ best, 0) ** 2 - 2 * len(best) * error**2
    return float(math.sqrt(max(squared, 0)) / (best @ chance @ best + _NEGLIGIBLE))
