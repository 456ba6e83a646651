import pytest

from privrec.studies import runner


@pytest.fixture
def no_report(monkeypatch):
    """Drawing a report takes longer than a small study's runs."""
    monkeypatch.setattr(runner, "write_report", lambda folder: None)
