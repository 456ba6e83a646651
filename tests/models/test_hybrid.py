from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from privrec.core.errors import InputError
from privrec.datasets import Catalogue, synthetic
from privrec.models.contract import PublicContext
from privrec.models.reference_trainer import train_centrally
from privrec.models.registry import build_model

DATASET = synthetic(users=200, items=50, mean_history=10)
HISTORIES = DATASET.histories()
CONTEXT = PublicContext(DATASET.catalogue, 200, rating_scale=DATASET.rating_scale)


def scorer(name, context=CONTEXT, **options):
    model = build_model(name, options, context)
    return model.scorer(train_centrally(model, HISTORIES, shards=2))


@pytest.mark.parametrize("unit", ["user", "client"])
@pytest.mark.parametrize("first", ["subspace", "svd"])
def test_scores_mix_the_two_models_trained_alone(first, unit):
    context = replace(CONTEXT, unit=unit)
    one, other = (
        stats.zscore(scorer(name, context).scores(HISTORIES), axis=1) for name in (first, "content")
    )
    found = scorer("hybrid", context, first=first, alpha=0.3).scores(HISTORIES)
    np.testing.assert_allclose(found, 0.3 * one + 0.7 * other, atol=1e-4)


def test_ratings_come_from_the_model_that_predicts_them():
    expected = scorer("svd").ratings(HISTORIES)
    np.testing.assert_allclose(scorer("hybrid", first="svd").ratings(HISTORIES), expected)
    assert scorer("hybrid").ratings(HISTORIES) is None


def test_each_model_plans_for_the_noise_of_its_share():
    options = {"first": "subspace", "second": "subspace", "share": 0.8}
    schedule = build_model("hybrid", options, replace(CONTEXT, noise=0.2)).schedule()
    for prefix, share in (("first.", 0.8), ("second.", 0.2)):
        own = [query for query in schedule if query.name.startswith(prefix)]
        alone = build_model("subspace", {}, replace(CONTEXT, noise=0.2 / share**0.5)).schedule()
        assert sum(query.share for query in own) == pytest.approx(share)
        assert [query.size for query in own] == [query.size for query in alone]


def test_a_model_that_releases_nothing_takes_no_budget():
    model = build_model("hybrid", {"first": "random", "second": "popularity"}, CONTEXT)
    assert [query.share for query in model.schedule()] == [1]


def test_flags_reach_the_models_and_their_own_options_win():
    options = {"second": "subspace", "dim": 3, "rounds": 1, "second_options": {"dim": 5}}
    sizes = [query.size for query in build_model("hybrid", options, CONTEXT).schedule()]
    assert sizes == [50, 150, 50, 250]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"first": "subspce"}, "^options.first 'subspce' is unknown"),
        ({"second": "no.such:Model"}, "^options.second .* cannot import"),
        ({"second_options": {"dim": 2}}, "dim"),
        ({"first": "popularity", "dim": 2}, "neither popularity nor content"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(InputError, match=message):
        build_model("hybrid", options, CONTEXT)


def test_without_features_the_message_names_the_option_that_chose_content():
    bare = replace(CONTEXT, catalogue=Catalogue.without_features(DATASET.catalogue.item_ids))
    with pytest.raises(InputError, match=r"--items.*--set options\.second="):
        build_model("hybrid", {}, bare)
    assert build_model("hybrid", {"second": "popularity"}, bare).schedule()
