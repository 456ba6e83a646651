"""Top-k accuracy with binary relevance, and the diversity of a list. One value for each user."""

import numpy as np
from scipy import sparse

from privrec.metrics.ranking import NO_ITEM


def accuracy_by_user(lists: np.ndarray, relevant: sparse.csr_array) -> dict[str, np.ndarray]:
    """Precision, recall, F1, average precision, hit rate, reciprocal rank and NDCG.

    `lists` is users × k. Each user needs at least one relevant item. Average precision and the
    ideal DCG count min(k, relevant items), so that a perfect list scores 1.
    """
    users, k = lists.shape
    wanted = np.diff(relevant.indptr)
    if not wanted.all():
        raise ValueError("accuracy is not defined for a user with no relevant item")
    rows, items = np.arange(users, dtype=np.int64), relevant.shape[1]
    relevant_cells = np.repeat(rows, wanted) * items + relevant.indices
    hits = np.isin(rows[:, None] * items + lists, relevant_cells) & (lists != NO_ITEM)
    found, reachable = hits.sum(axis=1), np.minimum(wanted, k)
    ranks = np.arange(1, k + 1)
    discounts = 1 / np.log2(ranks + 1)
    return {
        "precision": found / k,
        "recall": found / wanted,
        "f1": 2 * found / (k + wanted),
        "map": (hits * hits.cumsum(axis=1) / ranks).sum(axis=1) / reachable,
        "hr": (found > 0).astype(np.float64),
        "rr": (hits / ranks).max(axis=1),
        "ndcg": hits @ discounts / discounts.cumsum()[reachable - 1],
    }


def diversity_by_user(lists: np.ndarray, features: sparse.csr_array) -> np.ndarray:
    """DS: the mean cosine distance between the features of each pair of listed items.

    Items without features are left out. A list with fewer than two others gives NaN.
    """
    lengths = np.sqrt(features.multiply(features).sum(axis=1))
    described = (lists != NO_ITEM) & (lengths[lists] > 0)
    user_index, item_index = np.nonzero(described)[0], lists[described]
    shape = (len(lists), features.shape[0])
    summed = sparse.csr_array((1 / lengths[item_index], (user_index, item_index)), shape) @ features
    count = described.sum(axis=1)
    # For unit vectors, |Σv|² is their number plus the cosines of all ordered pairs.
    cosines = summed.multiply(summed).sum(axis=1) - count
    return 1 - cosines / np.where(count > 1, count * (count - 1), np.nan)
