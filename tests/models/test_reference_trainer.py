import numpy as np
import pytest

from privrec.datasets import synthetic
from privrec.models import Model, Options, PublicContext, Query, ServerRate, Vectors
from privrec.models.reference_trainer import training_rounds

DATASET = synthetic(users=4, items=10, mean_history=3)
SIZE = 20_000


class Constant(Model):
    """Every user contributes 1 to the first entry, in each of the given queries."""

    def __init__(self, queries, noise):
        super().__init__(Options(), PublicContext(DATASET.catalogue, 4, noise))
        self.queries = queries

    def schedule(self):
        return self.queries

    def initial_state(self, rng):
        return {"x": np.zeros(SIZE)}

    def contributions(self, query, state, histories, device):
        return {"x": Vectors(coefficients=np.eye(1, SIZE).repeat(len(histories), axis=0))}

    def server_rate(self, query):
        return ServerRate(rate=2, decay=0.5, momentum=0.5)

    def scorer(self, state):
        raise AssertionError("not scored")


@pytest.mark.parametrize("kind", ["gaussian", "laplace"])
def test_noise_follows_the_share_and_the_clip_norm(kind):
    queries = [
        Query("a", {"x": (SIZE,)}, share=1, clip_norm=3, noise=kind),
        Query("b", {"x": (SIZE,)}, share=3, noise=kind),
    ]
    rounds = training_rounds(Constant(queries, noise=2.0), DATASET.histories())
    for done, expected in zip(rounds, [12, 4 / 3**0.5], strict=True):
        assert done.aggregate.noise_std == pytest.approx(expected)
        assert done.after["x"].std() == pytest.approx(expected, rel=0.03)


def test_steps_pass_through_momentum_and_decay():
    queries = [Query(name, {"x": (SIZE,)}, step=True) for name in "abc"]
    rounds = training_rounds(Constant(queries, noise=0.0), DATASET.histories(), shards=2)
    assert [done.after["x"][0] for done in rounds] == [2, 2 + 1.5, 2 + 1.5 + 0.875]
