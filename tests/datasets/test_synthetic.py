import subprocess
import sys

import numpy as np
import pytest

from privrec.core.data_settings import DataSettings
from privrec.core.errors import InputError
from privrec.datasets import load_dataset, split_dataset, synthetic


def test_the_default_set_is_fixed_labelled_and_public():
    dataset = load_dataset(DataSettings())
    assert (len(dataset.user_ids), len(dataset.catalogue)) == (2000, 600)
    assert dataset.summary()["synthetic"] and dataset.public_catalogue and dataset.public_scale
    assert set(dataset.ratings) == {1, 2, 3, 4, 5}
    np.testing.assert_array_equal(dataset.item_index, synthetic().item_index)


def test_it_has_signal_beyond_popularity_and_categories():
    dataset = synthetic()
    split = split_dataset(dataset, DataSettings(), seed=0)
    train, test = split.train.matrix.toarray(), split.test.matrix.toarray()

    def hits(scores):
        top = np.argsort(np.where(train > 0, -np.inf, scores))[:, -10:]
        return np.take_along_axis(test, top, axis=1).sum()

    def regressed_on(features):
        features = np.column_stack([features, np.ones(len(features))])
        return features @ np.linalg.lstsq(features, train, rcond=None)[0]

    by_category = hits(regressed_on(train @ dataset.catalogue.categories))
    by_history = hits(regressed_on(train @ np.linalg.eigh(train.T @ train)[1][:, -13:]))
    assert hits(train.sum(axis=0)) * 1.2 < by_category < by_history / 1.1


def test_flags_about_files_are_refused():
    with pytest.raises(InputError, match=r"--client-column.*--data"):
        load_dataset(DataSettings(client_column="shop"))


def test_workers_import_no_reader():
    code = "import sys, privrec.datasets, privrec.cli.data; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"pandas", "pyarrow", "openpyxl", "pooch"}.isdisjoint(modules)
