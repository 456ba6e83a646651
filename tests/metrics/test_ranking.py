import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from privrec.metrics.ranking import NO_ITEM, top_k


@given(
    seed=st.integers(0, 2**32),
    items=st.integers(30, 700),
    k=st.integers(1, 12),
    levels=st.sampled_from([1, 3, 50, 400, 10**6]),
    is_sorted=st.booleans(),
)
def test_the_shortlist_of_a_wide_row_loses_nothing(seed, items, k, levels, is_sorted):
    rng = np.random.default_rng(seed)
    scores = rng.integers(0, levels, (8, items)).astype(np.float32)
    if is_sorted:  # the best items are then the last, which belong to no group
        scores.sort()
    seen = rng.random((8, items)) < np.array([0, 0, 0.1, 0.1, 0.5, 0.9, 0.99, 1])[:, None]
    expected = [
        (sorted(np.flatnonzero(~mask), key=lambda item: -row[item]) + [NO_ITEM] * k)[:k]
        for row, mask in zip(scores, seen, strict=True)
    ]
    assert top_k(np.asfortranarray(scores), sparse.csr_array(seen), k).tolist() == expected
