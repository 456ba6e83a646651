"""The scorers that only `subspace` uses: its textbook one, and two guards on the shared one."""

import numpy as np

from privrec.datasets.types import Histories
from privrec.models.contract import Scorer
from privrec.models.standard_scores import deviations, standardised
from privrec.models.taste_prior import respread, unit


class HedgedScorer(Scorer):
    """Adds the fallback's scores, brought to the spread of the main ones for each user."""

    def __init__(self, main: Scorer, fallback: Scorer, weight: float) -> None:
        self._main, self._fallback, self._weight = main, fallback, weight

    def scores(self, histories: Histories) -> np.ndarray:
        main = self._main.scores(histories)
        scores = standardised(self._fallback.scores(histories), self._weight * deviations(main))
        scores += main
        return scores


class PulledScorer(Scorer):
    """Adds the square of how often a history this long would hold each item by popularity alone.

    Squared, it holds in place the items that a user is likely to take whatever their taste, where
    a false taste costs most. It hardly moves sparse data, whose tastes are faint yet useful.
    """

    def __init__(self, main: Scorer, popularity: np.ndarray, pull: float) -> None:
        self._main = main
        self._gains = (pull * (popularity / popularity.sum()) ** 2).astype(np.float32)

    def scores(self, histories: Histories) -> np.ndarray:
        lengths = histories.counts.astype(np.float32)
        scores = self._main.scores(histories)
        scores += np.outer(lengths**2, self._gains)
        return scores


class ProjectionScorer(Scorer):
    """The textbook scorer: the weighted history, projected onto the mean and the tastes."""

    def __init__(self, popularity: np.ndarray, weights: np.ndarray, tastes: np.ndarray) -> None:
        basis = np.column_stack(
            [unit(weights * popularity), respread(weights[:, None] * tastes, 0)]
        )
        self._inward = (basis * weights[:, None]).astype(np.float32)
        self._outward = (basis.T / weights).astype(np.float32)

    def scores(self, histories: Histories) -> np.ndarray:
        coordinates = histories.matrix.astype(np.float32) @ self._inward
        coordinates[:, 0] += 1e-3  # so that popularity orders an empty history's list
        return coordinates @ self._outward
