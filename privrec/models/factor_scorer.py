"""The device-side scorer that the factor models share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import Field

from privrec.core.options import Options
from privrec.datasets.types import Histories
from privrec.models.contract import PublicContext, Scorer
from privrec.models.item_features import ItemFeatures


class FactorScorerOptions(Options):
    """The options of the shared scorer. A factor model's options inherit them."""

    #: `linear` leaves out the kernel among popular items; `plain` is the model's textbook scorer.
    scorer: Literal["kernel", "linear", "plain"] = "kernel"
    #: Gradient steps that each device takes on its user's own history.
    fine_tune_steps: int = Field(0, ge=0)
    #: Each score gains this many of the standard errors that the noise leaves in it.
    noise_adjustment: float = 0.0


@dataclass(frozen=True)
class Factors:
    """What a factor model has learned, all of it released."""

    #: From `denoised_popularity`.
    popularity: np.ndarray
    #: Items × k: a 0/1 history is roughly a combination of these columns. They need not be
    #: orthogonal, and their overall scale does not matter.
    vectors: np.ndarray
    #: How much users vary along each column, as a standard deviation up to a common factor.
    strengths: np.ndarray
    #: The standard error of an entry of `vectors`: one number, or one for each item.
    noise_std: np.ndarray | float = 0.0
    #: From 0, where the vectors are all noise, to 1.
    confidence: float = 1.0


def factor_scorer(
    options: FactorScorerOptions,
    context: PublicContext,
    factors: Factors,
    plain: Callable[[], Scorer],
) -> Scorer:
    """The scorer that the options ask for. `plain` builds the model's own."""
    if options.scorer == "plain":
        return plain()
    return _SharedScorer(options, context, factors)


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / max(float(np.linalg.norm(vector)), 1e-300)


class _SharedScorer(Scorer):
    def __init__(
        self, options: FactorScorerOptions, context: PublicContext, factors: Factors
    ) -> None:
        popularity = factors.popularity.astype(np.float64)
        clarity = context.users / max(context.noise, 1e-9)
        exponent = float(np.interp(np.log(clarity), np.log([1600, 10000]), [0.23, 0.57]))
        weights = (popularity + 0.02) ** -exponent * popularity / (popularity + 0.13)
        weights /= weights.max()
        mean = _unit(weights * popularity)
        tastes = weights[:, None] * factors.vectors * factors.strengths
        tastes -= np.outer(mean, mean @ tastes)
        tastes, strengths, _ = np.linalg.svd(tastes, full_matrices=False)
        strengths = strengths / max(strengths.max(initial=0), 1e-300)
        columns = [ItemFeatures(context.catalogue).dense, 0.3 * np.log(popularity + 0.02)]
        features = np.column_stack([*columns, np.ones(len(mean))])
        features *= (weights * popularity**0.6)[:, None]
        features = _unit(features - np.outer(mean, mean @ features))
        loadings = np.column_stack([8 * mean, tastes * strengths**1.25, 2 * features])
        loadings /= weights[:, None]
        precision = (popularity + 0.07) ** -0.85
        precision /= 0.15 * precision @ (mean / weights) ** 2
        size = 1500 if options.scorer == "kernel" else 0
        self._head = head = np.argsort(-popularity, kind="stable")[:size]
        places = np.column_stack([tastes * strengths, 0.3 * features])[head]
        places /= np.maximum(np.linalg.norm(places, axis=1, keepdims=True), 1e-300)
        heights = _unit(popularity[head] ** 0.65) * np.linalg.norm(loadings[head, 1:])
        kernel = 0.8 * np.outer(heights, heights) * np.exp(3 * (places @ places.T - 1))
        head_precision = np.linalg.inv(kernel + np.diag(1 / precision[head]))
        solved = loadings * precision[:, None]
        solved[head] = head_precision @ loadings[head]
        root = np.linalg.cholesky(np.eye(loadings.shape[1]) + loadings.T @ solved)
        solved = np.linalg.solve(root, solved.T).T
        precision[head] = head_precision.diagonal()
        gain = popularity**-0.08 / (precision - (solved**2).sum(axis=1))
        np.fill_diagonal(head_precision, 0)
        self._inward = solved.astype(np.float32)
        self._outward = (solved.T * gain).astype(np.float32)
        self._among_head = (-head_precision * gain[head]).astype(np.float32)

    def scores(self, histories: Histories) -> np.ndarray:
        matrix = histories.matrix.astype(np.float32)
        scores = (matrix @ self._inward) @ self._outward
        scores[:, self._head] += matrix[:, self._head] @ self._among_head
        return scores
