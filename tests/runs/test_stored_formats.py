"""Files in format 1, written from synthetic data, must open in every later version.

Never regenerate `format-1/`: migrate what it holds, and add a folder for the new format.
"""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import privrec
from privrec.privacy.accounting import epsilon_spent
from privrec.privacy.ledger import Ledger

STORED = Path(__file__).parent / "format-1"
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED, tmp_path / "stored")


@pytest.mark.parametrize("model", EXPECTED["releases"])
def test_a_release_recommends_what_it_did(model):
    release = privrec.load_release(STORED / "releases" / model)
    items = release.recommend(release.catalogue.item_ids[:2], k=3)
    assert [item.item_id for item in items] == EXPECTED["releases"][model]


def test_a_run_recommends_and_can_be_attacked(stored):
    run = privrec.load_run(stored / "run")
    items = run.recommend(EXPECTED["run"]["user"], k=3)
    assert [item.item_id for item in items] == EXPECTED["run"]["items"]
    assert (run.settings.epsilon, run.settings.clients) == (300, 2)
    assert privrec.attack(run.folder, models=6)["candidates"] == 60


def test_a_ledger_still_counts_its_charges(stored):
    ledger = Ledger(stored / "run" / "private" / "ledger" / "client-1.jsonl", 300, 1e-5, "user")
    assert epsilon_spent(ledger.events(), 1e-5) == pytest.approx(300)


def test_a_study_goes_on_in_its_folder_and_keeps_its_runs(stored, tmp_path):
    [earlier] = (stored / "study" / "runs").iterdir()
    (tmp_path / "study.toml").write_text('[settings]\nmodel = "popularity"\nclients = 1\n')
    done = privrec.study(tmp_path / "study.toml", out=stored / "study")
    assert earlier.read_bytes() == (STORED / "study" / "runs" / earlier.name).read_bytes()
    assert len(pd.read_csv(done.folder / "results.csv")) == 1
