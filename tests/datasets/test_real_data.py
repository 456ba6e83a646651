"""The real sets, where PRIVREC_DATA_DIR holds them."""

import pytest

from privrec.core.data_settings import DataSettings
from privrec.datasets import load_dataset, split_dataset


@pytest.fixture
def load(data_dir):
    def load(path, **settings):
        if not (data_dir / path).exists():
            pytest.skip(f"{path} is not in PRIVREC_DATA_DIR")
        return load_dataset(DataSettings(data=data_dir / path, **settings))

    return load


@pytest.mark.parametrize(
    ("path", "rows", "users", "items", "catalogue"),
    [
        ("movielens/ml-100k.zip", 100_000, 943, 1682, 1682),
        ("movielens/ml-1m.zip", 1_000_209, 6040, 3706, 3883),
        ("movielens/ml-latest-small.zip", 100_836, 610, 9724, 9742),
        ("amazon/2014/reviews_Digital_Music_5.json.gz", 64_706, 5541, 3568, 3568),
        ("amazon/2014/reviews_Musical_Instruments_5.json.gz", 10_261, 1429, 900, 900),
        ("amazon/2018/Magazine_Subscriptions_5.json.gz", 2375, 348, 157, 157),
        ("amazon/samples/2014/ratings_Electronics.csv", 500, 500, 39, 39),
        ("amazon/samples/2018/Magazine_Subscriptions.csv", 500, 493, 15, 15),
        ("amazon/samples/2023/Gift_Cards.jsonl.gz", 10, 8, 6, 1137),
        ("yelp/phoenix-2013", 213_943, 42_801, 11_537, 11_537),
        ("yelp/samples/2022", 77, 77, 63, 337),
    ],
)
def test_counts(load, path, rows, users, items, catalogue):
    summary = load(path).summary()
    assert summary["interactions"] + sum(summary["dropped"].values()) == rows
    assert (summary["users"], summary["items"]) == (users, items)
    assert summary["catalogue_items"] == catalogue


def test_filtered_movielens(load):
    dataset = load("movielens/ml-1m.zip", min_rating=3, min_count=5)
    summary = dataset.summary()
    assert (summary["interactions"], summary["users"], summary["items"]) == (835_789, 6038, 3307)
    assert split_dataset(dataset, DataSettings(), seed=0).train.matrix.nnz == 668_627


def test_yelp_in_one_state(load):
    assert (
        len(load("yelp/phoenix-2013/review_dated_subset.json.gz", state="AZ").catalogue) == 11_534
    )
