"""Splits of each user's history into training, validation and test parts."""

import numpy as np

from privrec.core.data_settings import DataSettings
from privrec.datasets.types import TEST, TRAIN, VALID, Dataset, Split

_STREAM = 1  # keeps these draws apart from others that use the same public seed


def split_dataset(dataset: Dataset, settings: DataSettings, seed: int) -> Split:
    """Split every user's history. A user with too little of it is trained on, not evaluated."""
    counts = np.bincount(dataset.user_index, minlength=len(dataset.user_ids))
    held = np.maximum(1, np.rint(0.1 * counts)).astype(int)
    held[counts < 3] = 0
    order = np.random.default_rng([seed, _STREAM]).permutation(len(dataset.user_index))
    order = order[np.argsort(dataset.user_index[order], kind="stable")]
    sizes = np.column_stack([counts - 2 * held, held, held]).ravel()
    part = np.empty(len(order), dtype=np.int8)
    part[order] = np.repeat(np.tile([TRAIN, VALID, TEST], len(counts)), sizes)
    return Split(part, *(dataset.histories(part == code) for code in (TRAIN, VALID, TEST)))
