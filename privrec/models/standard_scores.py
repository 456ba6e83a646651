"""Putting the scores of different scorers on one scale."""

import numpy as np


def standardised(scores: np.ndarray) -> np.ndarray:
    """Each row with mean 0 and deviation 1; a constant row becomes zeros."""
    centred = scores - scores[:, :1]  # exact for a constant row, which its mean would not be
    centred = centred - centred.mean(axis=1, keepdims=True)
    deviation = centred.std(axis=1, keepdims=True)
    return centred / np.where(deviation > 0, deviation, 1)
