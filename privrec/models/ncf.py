"""Neural collaborative filtering (He et al., WWW 2017), with a factor branch and a tower."""

import numpy as np
from pydantic import Field, PositiveInt, field_validator

from privrec.models.pairs.layout import LOGISTIC, Layout
from privrec.models.pairs.model import PairModel
from privrec.models.pairs.tuning import Tuning
from privrec.models.records import RecordOptions, dropout_masks


class NcfOptions(RecordOptions):
    dim: int | None = Field(None, ge=1)
    negatives: int | None = Field(None, ge=1)
    #: The tower's input, half from the user and half from the item, and then each layer's output.
    layers: tuple[PositiveInt, ...] = Field((16, 8, 4), min_length=2)
    #: On the input of each of the tower's layers, during local steps.
    dropout: float = Field(0, ge=0, le=0.95)

    @field_validator("layers")
    @classmethod
    def _input_is_shared_evenly(cls, layers: tuple[int, ...]) -> tuple[int, ...]:
        if layers[0] % 2:
            raise ValueError("The first width must be even, as the user and the item share it")
        return layers


class Ncf(PairModel):
    """Cross-entropy tells a user's item from items drawn at random."""

    options_type = NcfOptions
    tuning = Tuning(
        factors=32,
        negatives=4,
        rate=0.05,
        ridge=10,
        private_rate=0.06,
        private_ridge=2,
        clip_norm=0.6,
    )
    fit_ridge = 4.0

    def describe(self) -> str:
        return f"NCF, {self.layout.factors} factors, tower {'-'.join(map(str, self.layout.widths))}"

    def choose_layout(self, factors: int) -> Layout:
        return Layout(LOGISTIC, factors, self.options.layers)

    def record_noise(self, records: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        if not self.options.dropout:
            return ()
        shape = (records, 1 + self.recipe.negatives, sum(self.layout.widths[:-1]))
        return (dropout_masks(shape, self.options.dropout, rng),)
