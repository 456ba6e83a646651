"""Bayesian personalised ranking (Rendle et al., UAI 2009)."""

from pydantic import Field

from privrec.models.pairs.layout import PAIRWISE, Layout
from privrec.models.pairs.model import PairModel
from privrec.models.pairs.tuning import Tuning
from privrec.models.records import RecordOptions


class BprOptions(RecordOptions):
    dim: int | None = Field(None, ge=1)
    negatives: int | None = Field(None, ge=1)


class Bpr(PairModel):
    """A user's item should score above an item drawn at random."""

    options_type = BprOptions
    tuning = Tuning(
        factors=64,
        negatives=4,
        rate=0.15,
        ridge=2,
        private_rate=0.11,
        private_ridge=1,
        clip_norm=0.3,
    )
    fit_ridge = 0.6

    def describe(self) -> str:
        return f"BPR, {self.layout.factors} factors"

    def choose_layout(self, factors: int) -> Layout:
        return Layout(PAIRWISE, factors)
