"""`svd` by gradient steps on single ratings, which is how it trains under `dp-sgd`."""

from typing import Any

import numpy as np
from pydantic import Field

from privrec.models.contract import PublicContext, Scorer
from privrec.models.pairs.layout import ITEMS, SQUARED, Layout
from privrec.models.pairs.model import PairModel
from privrec.models.pairs.tuning import Tuning
from privrec.models.records import RecordOptions
from privrec.models.svd import BIASES, FACTORS, MEAN, RatingScale, RatingScorer
from privrec.privacy.queries import Tensors


class SvdStepsOptions(RecordOptions):
    dim: int | None = Field(None, ge=1)


class SvdBySteps(PairModel):
    """It ranks by predicted rating alone, as it never learns how popular an item is."""

    options_type = SvdStepsOptions
    tuning = Tuning(
        factors=16,
        negatives=0,
        rate=0.02,
        ridge=6,
        private_rate=0.02,
        private_ridge=3,
        clip_norm=0.7,
    )

    def __init__(self, options: Any, context: PublicContext) -> None:
        super().__init__(options, context)
        self.scale = RatingScale.of(context)

    def describe(self) -> str:
        return f"biased SVD on ratings by SGD, {self.layout.factors} factors"

    def choose_layout(self, factors: int) -> Layout:
        return Layout(SQUARED, factors, scale=(self.scale.middle, self.scale.radius))

    def scorer(self, state: Tensors) -> Scorer:
        items = state[ITEMS].astype(np.float64)
        parts = {MEAN: state["offset.weight"][0], BIASES: items[:, -1], FACTORS: items[:, :-1]}
        return RatingScorer(parts, self.scale, popularity_weight=0)
