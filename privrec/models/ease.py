"""EASE (Steck, WWW 2019), the reference: each item regressed on all the others."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pydantic import Field

from privrec.core.options import Options
from privrec.datasets.types import Histories
from privrec.models.contract import Model, PublicContext, Scorer
from privrec.models.item_regression import (
    check_gram_fits,
    default_ridge,
    noise_edge,
    regression_weights,
    signal_spectrum,
)
from privrec.models.taste_space import unit_rows
from privrec.privacy.blocks import Contributions, Gram
from privrec.privacy.queries import Aggregate, Query, Tensors

_GRAM = "gram"
_WEIGHTS = "item_weights"
#: The most eigenvectors that are kept of a noised Gram matrix.
_MAX_RANK = 256
#: Under noise, the ridge is this share of the largest eigenvalue of the noise, plus this many
#: times the mean eigenvalue of the signal.
_RIDGE_PER_EDGE = 0.5
_RIDGE_PER_MEAN = 10.0
#: Keeps the leading eigenvector, which is popularity, however large the noise.
_LEAST_LEADING_STRENGTH = 0.1


class EaseOptions(Options):
    #: λ. By default it follows the released Gram matrix and the noise.
    ridge: float | None = Field(None, gt=0)
    #: A catalogue whose Gram matrix would need more memory than this is refused.
    max_memory_gb: float = Field(8.0, gt=0)


class Ease(Model):
    """One release: the Gram matrix of all items. Under noise, each history has length 1."""

    options_type = EaseOptions

    def __init__(self, options: Any, context: PublicContext) -> None:
        super().__init__(options, context)
        check_gram_fits(len(context.catalogue), options, "use --model item-cf")

    def describe(self) -> str:
        return "EASE" if self.context.noise == 0 else "EASE on a denoised Gram matrix"

    def schedule(self) -> Sequence[Query]:
        items = len(self.context.catalogue)
        clip_norm = items if self.context.noise == 0 else 1.0
        return [Query(_GRAM, {_GRAM: Gram.packed_shape(items)}, clip_norm=clip_norm)]

    def contributions(
        self, query: Query, state: Tensors, histories: Histories, device: str
    ) -> Contributions:
        matrix = histories.matrix
        if self.context.noise > 0:
            matrix = unit_rows(matrix, np.ones(matrix.shape[1]))
        return {_GRAM: Gram(matrix)}

    def update(self, query: Query, state: Tensors, aggregate: Aggregate) -> Tensors:
        gram = Gram.unpack(aggregate.total[_GRAM].astype(np.float64, copy=False))
        if self.context.noise == 0:
            ridge = default_ridge(gram)
        else:
            edge = noise_edge(len(gram), aggregate.noise_std)
            ridge = _RIDGE_PER_EDGE * edge + _RIDGE_PER_MEAN * aggregate.users / len(gram)
            strengths, vectors = signal_spectrum(gram, aggregate.noise_std, _MAX_RANK)
            strengths[0] = max(strengths[0], _LEAST_LEADING_STRENGTH * edge)
            gram = (vectors * strengths) @ vectors.T
        weights = regression_weights(gram, self.options.ridge or ridge)
        return {_WEIGHTS: np.ascontiguousarray(weights, dtype=np.float32)}

    def scorer(self, state: Tensors) -> Scorer:
        return _WeightScorer(state[_WEIGHTS])


class _WeightScorer(Scorer):
    def __init__(self, weights: np.ndarray) -> None:
        self._weights = weights

    def scores(self, histories: Histories) -> np.ndarray:
        return histories.matrix.astype(self._weights.dtype) @ self._weights
