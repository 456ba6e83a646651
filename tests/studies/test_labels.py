"""A label is what ran, and a cell says where it is not."""

import json
from pathlib import Path

import pandas as pd
import pytest
from command_line import privrec_command
from made_up_studies import Html, made_up_study

import privrec
from privrec.core.text import round_up
from privrec.studies.runner import plan_study
from privrec.studies.stored import open_study

EPSILONS = "grid.epsilon = [0.1, 1, 8]\n"


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Path("study.toml")


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (EPSILONS + 'grid.how = [{ label = "secure", epsilon = 4 }]', "", "both set epsilon"),
        ('grid.how = [{ label = "secure", epsilon = 4 }]\n' + EPSILONS, "", "both set epsilon"),
        ('grid = { dim = [2, 4], "options.dim" = [3] }', "", "both set dim"),
        ("grid = { top-k = [5, 9], more = [{ top_k = 5 }] }", "", "both set top_k"),
        (EPSILONS, "--epsilon 4", "command's epsilon would override the axis 'epsilon'"),
        (EPSILONS, "--set epsilon=1", "command's epsilon"),
        (EPSILONS, "--epsilon 1 --quick", "command's epsilon"),
        (EPSILONS, "--privacy none", "has no privacy"),
        (EPSILONS + 'settings.privacy = "none"', "", "has no privacy"),
        ("grid.size = [{ options.dim = 2 }]", "--dim 8", "command's dim"),
        ("grid.size = [{ options.dim = 2 }]\nsettings.dim = 8", "", "dim in [settings]"),
        ('grid.m = [{ label = "subspace" }, { model = "mf" }]', "--model mf", "command's model"),
        ("grid.dim = [2, 4]\ntune.candidates.dim = [8, 16]", "", "[tune] would override the dim"),
        ("grid.size = [{ options.dim = 2 }]\ntune.candidates.dim = [8]", "", "[tune] would"),
        ('grid.model = ["mf"]\ntune.candidates.model = ["mf", "als"]', "", "[tune] would"),
        ("grid.cores = [1, 2]", "", "for the whole study"),
    ],
)
def test_what_would_override_an_axis_is_refused(file, text, flags, message):
    file.write_text(text)
    done = privrec_command("study", file, *flags.split())
    assert (done.code, Path("studies").exists()) == (2, False)
    assert message in " ".join(done.err.split())


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        (EPSILONS + "settings.epsilon = 4", {"clients": 3}),
        (EPSILONS + "grid.clients = [3]", {"clients": "3"}),
        (EPSILONS + "grid.dim = [2]\nsettings.options.dim = 9", {}),
        (EPSILONS + "tune.candidates.dim = [2, 4]", {}),
    ],
)
def test_what_leaves_the_labels_true_is_allowed(file, text, flags):
    file.write_text(text)
    assert [run.settings.epsilon for run in plan_study(file, flags, False)[1]] == [0.1, 1, 8]


@pytest.mark.long
def test_every_output_says_what_ran(file):
    file.write_text("""
        settings.clients = 1
        baseline.run = "plain"
        grid.run = [
            { label = "plain", epsilon = 500, rounds = 1 },
            { label = "noisy", epsilon = 0.01 },
            { label = "mixed", model = "hybrid", epsilon = 0.01 },
            { label = "ε = 8", model = "popularity", noise_multiplier = 10 },
            { label = "sized", model = "popularity", dim = 3 },
            { label = "open", model = "popularity", privacy = "none", epsilon = 1 },
        ]
    """)
    done = privrec_command("study", file, "--quick", "--out", "out")
    assert done.code == 0, done.err
    spent = open_study("out").runs[3].record["result"]["privacy"]["epsilon"]
    assert spent < 1
    expected = {
        "plain": "",
        "noisy": "fell back to content",
        "mixed": "subspace fell back to content",
        "ε = 8": f"ε spent: {round_up(spent)}",
        "sized": "dim had no effect",
        "open": "no privacy",
    }
    for name in ("results.csv", "tables/results.csv"):
        rows = pd.read_csv(Path("out", name), keep_default_na=False)
        assert dict(zip(rows.run, rows.remarks, strict=True)) == expected
    page = Html(Path("out/report.html")).text
    tables = [Path(f"out/tables/results.{kind}").read_text() for kind in ("md", "tex")]
    for text in (done.out, page, *tables):
        text = text.replace(r"$\varepsilon$", "ε")
        assert all(text.count(f"({each})") >= 4 for each in filter(None, expected.values()))
        assert "Split: random" in text
    assert "In 2 of 6 runs the model fell back" in page
    assert "In 2 of 6 runs the model fell back" in done.out


@pytest.mark.usefixtures("no_report")
def test_the_quick_form_says_which_labels_it_overrode(file):
    file.write_text("""
        settings = { model = "popularity", clients = 1 }
        grid = { data = ["ml-1m"], epsilon = [1] }
        quick.settings.epsilon = 20
    """)
    [table] = privrec.study(file, quick=True).markdown.values()
    assert "(ran with data = synthetic, ran with epsilon = 20.0, ε spent: 20)" in table


def test_a_stored_study_whose_labels_are_false_opens_and_says_so(tmp_path):
    grid = {"epsilon": [1, 4], "how": [{"label": "secure", "epsilon": 4}]}
    made_up_study(tmp_path, lambda _: {"ndcg@10": 0.25}, grid=grid)
    [table] = open_study(tmp_path).tables()
    cells = [line[2] for line in table.lines()[1:]]
    assert cells == ["0.250 (ran with epsilon = 4.0, ε spent: 3.996)", "0.250"]


def test_a_remark_that_holds_for_a_whole_row_stands_once(tmp_path):
    grid = {"epsilon": [1, 4], "how": [{"label": "secure", "epsilon": 4}], "clients": [1, 2, 3]}
    tables = [{"name": "wide", "rows": ["epsilon"], "columns": "clients"}]
    made_up_study(tmp_path, lambda _: {"ndcg@10": 0.25}, grid=grid, tables=tables)
    [table] = open_study(tmp_path).tables()
    assert table.lines() == [
        ["epsilon", "1", "2", "3", "remarks"],
        ["1", *["0.250"] * 3, "ran with epsilon = 4.0, ε spent: 3.996"],
        ["4", *["0.250"] * 3, ""],
    ]
    assert table.csv().count("ε spent") == 3


def test_a_fallback_in_some_seeds_is_counted(tmp_path):
    made_up_study(tmp_path, lambda _: {"ndcg@10": 0.25}, seeds=[0, 1, 2])
    path = min(tmp_path.glob("runs/*.json"))
    record = json.loads(path.read_text())
    record["result"]["model"] = {"description": "blend, falling back to popularity"}
    path.write_text(json.dumps(record))
    assert "(fell back to popularity in 1 of 3)" in open_study(tmp_path).tables()[0].markdown()
