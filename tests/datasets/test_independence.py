"""One user's rows must not change what is made of anyone else's."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from privrec import Settings, from_frame
from privrec.datasets import split_dataset


def training_pairs(frame, split, seed=0):
    dataset = from_frame(frame)
    users, items = split_dataset(dataset, Settings(split=split), seed).train.matrix.nonzero()
    pairs = zip(users, items, strict=True)
    return {(dataset.user_ids[u], dataset.catalogue.item_ids[i]) for u, i in pairs}


def ratings(users, items):
    rows = [(f"u{u}", f"i{i}", 10**9 + i // 7) for u in range(users) for i in range(items)]
    return pd.DataFrame(rows, columns=["user", "item", "time"])


@pytest.mark.parametrize("split", ["random", "time", "last"])
def test_a_new_user_changes_no_other_users_split(split):
    frame = ratings(30, 20)
    newcomer = pd.DataFrame({"user": "a", "item": ["a", "b", "i3"], "time": 10**9})
    after = training_pairs(pd.concat([newcomer, frame]), split)
    assert {pair for pair in after if pair[0] != "a"} == training_pairs(frame, split)


def test_every_item_is_as_likely_to_be_held_out_and_seeds_are_independent():
    first, second = (training_pairs(ratings(2000, 10), "random", seed) for seed in (0, 1))
    _, kept = np.unique([item for _, item in first], return_counts=True)
    assert stats.chisquare(2000 - kept).pvalue > 1e-3
    assert len(first & second) / 20_000 == pytest.approx(0.8**2, abs=0.01)


def test_an_items_features_do_not_show_which_other_items_were_rated():
    items = pd.DataFrame(
        {"item": ["a", "rare"], "title": ["red hat", "red car"], "year": [None, 9]}
    )

    def features(rated):
        frame = pd.DataFrame({"user": "u", "item": ["a", "unlisted", *rated]})
        alone = from_frame(frame, items).catalogue.take(np.array([0]))
        return alone.item_ids, alone.tag_names, alone.number_names

    assert features([]) == features(["rare"]) == (("a",), ("word=red",), ("year",))
