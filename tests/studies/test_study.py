import sys
from pathlib import Path

import pandas as pd
import pytest
from command_line import privrec_command
from scipy import stats

import privrec
from privrec import InputError
from privrec.studies import measuring

STUDY = """
seeds = [0, 1, 2]
[settings]
model = "popularity"
[grid]
clients = [1, 3]
noise = [{ label = "none", privacy = "none" }, { label = "ε = 0.1", epsilon = 0.1 }]
[[tables]]
name = "ndcg"
rows = ["noise"]
columns = "clients"
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("study.toml").write_text(STUDY)
    return Path("study.toml")


@pytest.fixture
def measured(monkeypatch):
    """The settings of each run that is really trained."""
    seen, measure = [], measuring.measure
    monkeypatch.setattr(
        measuring, "measure", lambda *given: seen.append(given[0]) or measure(*given)
    )
    return seen


def test_tables_hold_the_mean_and_interval_of_the_runs(file):
    done = privrec_command("study", file)
    runs = pd.read_csv("studies/study/results.csv")
    assert (done.code, len(runs)) == (0, 12)
    values = runs.query("clients == 3 and noise != 'none'")["ndcg@10"]
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    saved = Path("studies/study/tables/ndcg.md").read_text()
    assert saved.splitlines()[-1].endswith(f"{values.mean():.3f} ± {(high - low) / 2:.3f} |")
    assert "SYNTHETIC" in saved
    assert saved in done.out
    alone = privrec.run(privrec.Settings(model="popularity", clients=3, epsilon=0.1, seed=0))
    assert values.iloc[0] == pytest.approx(alone.metrics["ndcg@10"])


def test_a_stopped_study_goes_on_and_repeats_nothing(file, measured):
    def interrupt(done, total):
        if done == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        privrec.study(file, progress=interrupt)
    privrec.study(file)
    assert len(measured) == 12


def test_other_data_or_plug_in_code_is_run_again(file, measured, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("data").mkdir()
    file.write_text('[settings]\nmodel = "own_model:Counts"\ndata = "clicks.csv"\n')
    for users, comment in [(20, ""), (20, ""), (21, ""), (21, "# edited")]:
        rows = "".join(f"u{user},i{item}\n" for user in range(users) for item in range(12))
        Path("data/clicks.csv").write_text(f"user,item\n{rows}")
        Path("own_model.py").write_text(f"from plug_ins import Counts\n{comment}")
        assert not privrec.study(file, data_dir="data").failures
    assert len(measured) == 3


def test_a_failed_run_is_shown_and_the_rest_go_on(file):
    file.write_text(STUDY.replace("[1, 3]", "[5000, 3]"))
    done = privrec_command("study", file)
    assert done.code == 1
    assert "6 of 12 runs failed" in done.err
    assert done.out.count("| failed") == done.out.count("±") == 2


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('rows = ["noise"]', 'rows = ["nosie"]', "no axis of the grid"),
        ('rows = ["noise"]', "rows = []", "would average"),
        ("epsilon = 0.1", "epsilon = -1", "the run with .* --epsilon is -1"),
        ("[0, 1, 2]", "[0, 0]", "repeats a seed"),
        ('"popularity"', '"popular"', "choose from"),
        ('model = "popularity"', 'data = "absent.csv"', "absent.csv"),
        ('name = "ndcg"', 'name = "../ndcg"', "should match pattern"),
        ("[settings]", 'baseline = { noise = "nnoe" }\n[settings]', "baseline .* matches no run"),
        ("[grid]", "[attack]\nwhere = { clients = [2] }\n[grid]", "clients = 2, which no run"),
        ("[grid]", "[attack]\nseeds = [3]\n[grid]", "must be among"),
        ("[grid]", '[[tables]]\nname = "NDCG"\n[grid]', "share a name"),
        ("[grid]", "[tune.candidates]\nepsilon = [1, 2]\n[grid]", "cannot be tuned"),
        ("[grid]", "[tune.candidates]\ndim = [0]\n[grid]", "candidate dim=0: --dim is 0"),
        ("[grid]", "[grids]", "did you mean 'grid'"),
    ],
)
def test_a_mistake_is_found_before_any_run(file, old, new, message):
    file.write_text(STUDY.replace(old, new))
    with pytest.raises(InputError, match=message):
        privrec.study(file)
    assert not Path("studies").exists()


def test_a_folder_of_other_files_is_left_alone(file):
    with pytest.raises(InputError, match="holds files but no study"):
        privrec.study(file, out=".")


def test_a_study_can_attack(file):
    file.write_text(
        '[settings]\nprivacy = "none"\nclients = 1\n[grid]\nmodel = ["random", "ease"]\n'
    )
    file.write_text(file.read_text() + "[attack]\nmodels = 6\n")
    chance, leaky = pd.read_csv(privrec.study(file).folder / "results.csv").attack_auc
    assert chance == pytest.approx(0.5, abs=0.03)
    assert leaky > 0.7
