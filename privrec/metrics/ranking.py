"""Turning scores into top-k lists."""

import numpy as np
from scipy import sparse

#: Pads a list when fewer than k items are left to recommend.
NO_ITEM = -1


def top_k(scores: np.ndarray, seen: sparse.csr_array, k: int) -> np.ndarray:
    """Each row's k best unseen items, best first. Of equal scores, the lower index wins."""
    users, items = scores.shape
    losses = np.negative(scores, dtype=np.result_type(scores, np.float32))
    losses[np.repeat(np.arange(users), np.diff(seen.indptr)), seen.indices] = np.inf
    width = min(k, items)
    cutoff = np.partition(losses, width - 1, axis=1)[:, width - 1 : width]
    chosen = losses <= cutoff
    tied = np.flatnonzero(np.count_nonzero(chosen, axis=1) > width)
    if len(tied):
        at_cutoff = losses[tied] == cutoff[tied]
        room = width - np.count_nonzero(losses[tied] < cutoff[tied], axis=1)
        chosen[tied] &= ~at_cutoff | (np.cumsum(at_cutoff, axis=1) <= room[:, None])
    best = (np.flatnonzero(chosen) % items).reshape(users, width)
    best_losses = np.take_along_axis(losses, best, axis=1)
    best[best_losses == np.inf] = NO_ITEM
    lists = np.full((users, k), NO_ITEM)
    lists[:, :width] = np.take_along_axis(best, np.argsort(best_losses, kind="stable"), axis=1)
    return lists
