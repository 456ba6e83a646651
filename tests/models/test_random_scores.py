import numpy as np

from privrec.datasets import synthetic
from privrec.models import PublicContext
from privrec.models.reference_trainer import train_centrally
from privrec.models.registry import build_model

DATASET = synthetic(users=50, items=200, mean_history=10)
HISTORIES = DATASET.histories()
MODEL = build_model("random", {}, PublicContext(DATASET.catalogue, len(HISTORIES)))


def scores(training=HISTORIES, seed=0):
    return MODEL.scorer(train_centrally(MODEL, training, seed=seed)).scores(HISTORIES)


def test_training_data_makes_no_difference():
    np.testing.assert_array_equal(scores(HISTORIES.take(slice(3))), scores())


def test_users_and_salts_give_unrelated_scores():
    rows = np.vstack([scores(), scores(seed=1)])
    assert np.abs(np.corrcoef(rows) - np.eye(len(rows))).max() < 0.35
