import os
from pathlib import Path

import pytest
from hypothesis import settings

import privrec  # noqa: F401  (turns Flower's and Ray's reporting off before a test imports them)

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def data_dir():
    """The folder of real rating data, which is not part of the repository."""
    folder = os.environ.get("PRIVREC_DATA_DIR")
    if not folder:
        pytest.skip("set PRIVREC_DATA_DIR to run the tests on real data")
    return Path(folder).resolve()
