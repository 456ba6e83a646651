"""Record models under `client` and `secure`: one clipped gradient from each user in each round."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from privrec.datasets.types import Histories
from privrec.models.records import RecordModel
from privrec.privacy.queries import Aggregate, Query, Tensors

_MOMENTUM, _MEMORY = 0.6, 0.9
#: A row's step is halved about where its gradient is this many times the noise.
_HALF_STEP_SIGNAL = 2.0
_MOMENT = "moment/"


class GradientRoundsModel(RecordModel):
    """Each user fits their own parameters on the device, and contributes the gradient of the rest.

    The server takes Adam's steps, which need no knowledge of a gradient's scale. So the clip norm
    can be small enough that every user reaches it, and none of the budget goes unused.
    """

    has_closed_form_norms = True
    #: An item's bias must travel as far as its log popularity, much further than its factors.
    bias_pace = 3.0

    @abstractmethod
    def gradient_shapes(self) -> dict[str, tuple[int, ...]]:
        """The tensors of `contributions`."""

    @abstractmethod
    def as_parameters(self, gradients: Tensors) -> Tensors:
        """Those tensors, in the names and shapes of the parameters."""

    def schedule(self) -> Sequence[Query]:
        if self.takes_local_steps:
            return super().schedule()
        recipe, shapes = self.recipe, self.gradient_shapes()
        return [
            Query(f"gradient-{t}", shapes, clip_norm=recipe.clip_norm, optional=True, stage=t)
            for t in range(1, recipe.rounds + 1)
        ]

    def broadcast(self, query: Query, state: Tensors) -> Tensors:
        return self.finish(state)

    def update(self, query: Query, state: Tensors, aggregate: Aggregate) -> Tensors:
        if query.local_steps:
            return super().update(query, state, aggregate)
        recipe, after = self.recipe, dict(state)
        rate = recipe.learning_rate * recipe.rate_decay ** (query.stage - 1)
        floor = (_HALF_STEP_SIGNAL * aggregate.noise_std) ** 2 + 1e-24
        seen = after[_MOMENT + "count"] = state.get(_MOMENT + "count", np.zeros(1)) + 1
        for name, gradient in self.as_parameters(aggregate.total).items():
            first, second = (f"{_MOMENT}{order}/{name}" for order in (1, 2))
            after[first] = _MOMENTUM * state.get(first, 0) + (1 - _MOMENTUM) * gradient
            after[second] = _MEMORY * state.get(second, 0) + (1 - _MEMORY) * gradient**2
            step = after[first] / np.sqrt(after[second] / (1 - _MEMORY**seen) + floor)
            moved = state[name] * (1 - rate * recipe.weight_decay) - rate * self.pace(name) * step
            after[name] = moved
        return after

    @abstractmethod
    def pace(self, parameter: str) -> float | np.ndarray:
        """The factor on the server's rate for a parameter, or for each of its columns."""

    def finish(self, state: Tensors) -> Tensors:
        return {n: each.astype(np.float32) for n, each in state.items() if _MOMENT not in n}


def history_hashes(histories: Histories) -> np.ndarray:
    """A number from each history alone, to seed its user's negatives or dropout."""
    keys = np.random.default_rng(0).integers(2**30, size=histories.matrix.shape[1])
    return (histories.matrix @ keys.astype(np.float64)).astype(np.int64)
