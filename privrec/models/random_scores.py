"""Random scores: the floor for accuracy, and a model that cannot leak."""

import hashlib
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from privrec.datasets.types import Histories
from privrec.models.contract import Model, Scorer
from privrec.privacy.blocks import Contributions
from privrec.privacy.queries import Query, Tensors

_SALT_BYTES = 16


class RandomScores(Model):
    """Reads no training data. A public salt and the user's own history seed each row."""

    def describe(self) -> str:
        return "random scores, independent of the training data"

    def schedule(self) -> Sequence[Query]:
        return ()

    def initial_state(self, rng: np.random.Generator) -> Tensors:
        return {"salt": rng.integers(256, size=_SALT_BYTES, dtype=np.uint8)}

    def contributions(
        self, query: Query, state: Tensors, histories: Histories, device: str
    ) -> Contributions:
        raise ValueError(f"the random model has no query {query.name!r}")

    def scorer(self, state: Tensors) -> Scorer:
        return _SaltedScorer(state["salt"].tobytes())


class _SaltedScorer(Scorer):
    def __init__(self, salt: bytes) -> None:
        self._salt = salt

    def scores(self, histories: Histories) -> np.ndarray:
        matrix = histories.matrix
        items = matrix.indices.astype("<i8")  # SciPy's index type varies with the matrix
        scores = np.empty(matrix.shape)
        for row, (start, end) in zip(scores, pairwise(matrix.indptr), strict=True):
            digest = hashlib.sha256(self._salt + items[start:end].tobytes()).digest()
            np.random.default_rng(int.from_bytes(digest)).random(out=row)
        return scores
