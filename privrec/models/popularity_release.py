"""The round that releases how popular each item is. Most models start with it."""

import math
from typing import Literal

import numpy as np
from scipy import sparse

from privrec.datasets.types import Histories
from privrec.models.contract import PublicContext
from privrec.privacy.blocks import Contributions, Vectors
from privrec.privacy.queries import Aggregate, Query

#: The name of the query and of its one tensor.
POPULARITY = "popularity"

_PRIOR_POINTS = 60
_PRIOR_FIT_STEPS = 15
#: Each point of the prior stands for values within about this share of itself.
_PRIOR_POINT_WIDTH = 0.06
#: The least popularity, as a share of the greatest. Models divide by it and take its logarithm.
_FLOOR = 1e-4


def popularity_query(
    context: PublicContext, share: float = 1.0, noise: Literal["gaussian", "laplace"] = "gaussian"
) -> Query:
    """The query for one number for each item.

    Under the unit `interaction` a user sends the 0/1 history itself. One interaction then changes
    one entry by 1, which bounds both norms, and `clip_norm` is the norm of the whole catalogue.
    """
    items = len(context.catalogue)
    shapes = {POPULARITY: (items,)}
    if context.unit != "interaction":
        return Query(POPULARITY, shapes, share, noise=noise)
    largest = items if noise == "laplace" else math.sqrt(items)
    return Query(POPULARITY, shapes, share, largest, noise, interaction_bound=1.0)


def popularity_contributions(query: Query, histories: Histories) -> Contributions:
    """Each history scaled to norm 1, or as it is when one interaction is the unit."""
    matrix, counts = histories.matrix, histories.counts
    if query.interaction_bound is not None:
        return {POPULARITY: Vectors(matrix)}
    norms = counts if query.noise == "laplace" else np.sqrt(counts)
    values = 1 / np.repeat(norms, counts)
    scaled = sparse.csr_array((values, matrix.indices, matrix.indptr), shape=matrix.shape)
    return {POPULARITY: Vectors(scaled)}


def denoised_popularity(
    aggregate: Aggregate, noise: Literal["gaussian", "laplace"] = "gaussian"
) -> np.ndarray:
    """Each item's popularity, within (0, 1]; the most popular item has 1."""
    totals = np.asarray(aggregate.total[POPULARITY], dtype=np.float64)
    if totals.max() <= 0:
        return np.ones(len(totals))
    if aggregate.noise_std > 0:
        totals = _posterior_mean(totals, aggregate.noise_std, noise)
    return np.maximum(totals / totals.max(), _FLOOR)


def _posterior_mean(totals: np.ndarray, noise_std: float, noise: str) -> np.ndarray:
    """Empirical Bayes: fit a prior on a grid to all items by EM, then shrink each item to it."""
    points = np.geomspace(10 * _FLOOR, 1, _PRIOR_POINTS) * totals.max()
    spread = np.hypot(noise_std, _PRIOR_POINT_WIDTH * points)
    distance = np.abs(totals[:, None] - points) / spread
    surprise = math.sqrt(2) * distance if noise == "laplace" else distance**2 / 2
    likelihood = np.exp(surprise.min(axis=1, keepdims=True) - surprise) / spread
    prior = np.full(_PRIOR_POINTS, 1 / _PRIOR_POINTS)
    for _ in range(_PRIOR_FIT_STEPS):
        prior *= (1 / (likelihood @ prior)) @ likelihood / len(totals)
    return likelihood @ (prior * points) / (likelihood @ prior)
