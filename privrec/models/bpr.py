"""Bayesian personalised ranking (Rendle et al., UAI 2009)."""

from pydantic import Field

from privrec.models.pairs.layout import PAIRWISE, Layout
from privrec.models.pairs.model import PairModel
from privrec.models.records import Recipe, RecordOptions


class BprOptions(RecordOptions):
    dim: int | None = Field(None, ge=1)
    negatives: int | None = Field(None, ge=1)


class Bpr(PairModel):
    """A user's item should score above an item drawn at random."""

    options_type = BprOptions

    def describe(self) -> str:
        return f"BPR, {self.layout.factors} factors"

    def choose_layout(self) -> Layout:
        return Layout(PAIRWISE, self.options.dim or 64)

    def default_recipe(self) -> Recipe:
        return Recipe(optimiser="sgd", negatives=1)
