"""The catalogue's public features, as vectors that can be compared."""

from functools import cached_property

import numpy as np
from scipy import sparse

from privrec.datasets.types import Catalogue

_TAG_WEIGHT = 0.5
_NUMBER_WEIGHT = 0.7
_NUMBER_BINS = 8
_DENSE_RANK = 48


class ItemFeatures:
    """Categories, tags and numbers in one sparse matrix, and a dense summary of it."""

    def __init__(self, catalogue: Catalogue) -> None:
        groups = [
            _by_rarity(catalogue.categories),
            _TAG_WEIGHT * _by_rarity(catalogue.tags),
            *(_NUMBER_WEIGHT * _soft_bins(column) for column in catalogue.numbers.T),
        ]
        #: Items × features. A row has length 1, or 0 if nothing is known about the item.
        self.matrix = _unit_rows(sparse.hstack(groups, format="csr"))

    def __bool__(self) -> bool:
        return bool(self.matrix.nnz)

    @cached_property
    def dense(self) -> np.ndarray:
        """Items × a few dozen columns, whose rows have about the dot products of `matrix`'s."""
        if self.matrix.shape[1] <= _DENSE_RANK:
            return self.matrix.toarray()
        sketch = np.random.default_rng(0).standard_normal((self.matrix.shape[0], 2 * _DENSE_RANK))
        for _ in range(3):
            sketch = np.linalg.qr(self.matrix @ (self.matrix.T @ sketch))[0]
        power, rotation = np.linalg.eigh(sketch.T @ (self.matrix @ (self.matrix.T @ sketch)))
        return (sketch @ (rotation * np.sqrt(np.maximum(power, 0))))[:, ::-1][:, :_DENSE_RANK]


def _unit_rows(matrix: sparse.csr_array) -> sparse.csr_array:
    lengths = np.sqrt(matrix.multiply(matrix).sum(axis=1))
    return sparse.csr_array(sparse.diags_array(1 / np.where(lengths > 0, lengths, 1)) @ matrix)


def _by_rarity(indicators: sparse.csr_array) -> sparse.csr_array:
    """Inverse document frequency. A feature of one item, or of all, tells no two items apart."""
    items = indicators.shape[0]
    holders = indicators.sum(axis=0)
    useful = np.flatnonzero((holders > 1) & (holders < items))
    return _unit_rows(sparse.csr_array(indicators[:, useful] * np.log(items / holders[useful])))


def _soft_bins(values: np.ndarray) -> sparse.csr_array:
    """Overlapping bins of a number's rank, so that near values are alike on any scale."""
    known = np.isfinite(values)
    ordered = np.sort(values[known])
    if len(ordered) == 0 or ordered[0] == ordered[-1]:
        return sparse.csr_array((len(values), 0))
    ranks = np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")
    position = ranks / (2 * len(ordered)) * (_NUMBER_BINS - 1)
    closeness = np.maximum(1 - np.abs(position[:, None] - np.arange(_NUMBER_BINS)) / 1.5, 0)
    return _unit_rows(sparse.csr_array(closeness * known[:, None]))
