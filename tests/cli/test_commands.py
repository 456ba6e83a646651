import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from command_line import privrec_command
from helpers import COUNTS


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_first_run_needs_no_flag_and_says_that_it_is_synthetic():
    done = privrec_command("run")
    [folder] = Path("runs").iterdir()
    assert done.code == 0
    for text in (
        "SYNTHETIC",
        "ε = 4, δ = 1e-05 for each user",
        "against a curious server",
        folder.name,
    ):
        assert text in done.out


def test_flags_override_the_file_and_set_overrides_both():
    Path("run.toml").write_text(
        f'model = "{COUNTS}"\nepsilon = 1\nclients = 2\ntop-k = 3\n[options]\ngain = 2\n'
    )
    words = ["run.toml", "--epsilon", 2, "--clients", 3, "--set", "clients=4", "--no-masks"]
    done = privrec_command("run", *words, "--set", "options.clip_norm=5", "--json")
    config = json.loads(done.out)["config"]
    assert [config[key] for key in ("epsilon", "clients", "top_k", "masks")] == [2, 4, 3, False]
    assert config["options"] == {"gain": 2, "clip_norm": 5}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run --epsilon 0", "--epsilon is '0'"),
        ("run --epsilon nan", "--epsilon is 'nan'"),
        ("run --delta 1", "--delta is '1'"),
        ("run --clients two", "--clients is 'two'"),
        ("run --clients 2001", "--clients"),
        ("run --privacy some", "'secure', 'dp-sgd' or 'ldp'"),
        ("run --model nope", "choose from blend"),
        ("run --model nowhere:Model", "cannot import 'nowhere'"),
        ("run --model plug_ins:Squares", "subclasses privrec.models"),
        ("run --sampler nope", "choose from softmax"),
        ("run --unit client", "needs --privacy client"),
        ("run --model mf --unit interaction", "use --unit user"),
        ("run --model item-cf --set options.item_choice=exponential", "use --clients 1"),
        ("run --epsilon 1 --budgets 1,2", "keep one"),
        ("run --budgets 1,2,3 --clients 4", "3 values for 4 clients"),
        ("run --budgets missing.txt", "neither a list"),
        ("run --dropouts 10", "lower --dropouts"),
        ("run --noise-multiplier 0.1 --epsilon 1", "raise the multiplier or the budget"),
        ("run --noise-multiplier 2 --budgets 0.1,8 --private-items 0.2", "cannot pay for"),
        ("run --data a.csv --test-data b.csv --split random", "would train on --test-data"),
        ("run --valid-share 0.5 --test-share 0.5", "leave nothing to train on"),
        ("run --holdout 0.0001", "leaves one side empty"),
        ("run --gpus many --engine ray", "must be auto"),
        ("run --ray-address 127.0.0.1:1", "needs --engine ray"),
        ("run --data missing.csv", "missing.csv"),
        ("run missing.toml", "cannot read missing.toml"),
        ("run --set epsilonn=1", "did you mean 'epsilon'"),
        ("run --set options.nope=1", "there is no setting 'nope'"),
        ("run --set epsilon", "KEY=VALUE"),
        ("run --out /dev/null/run", "is a file"),
        ("recommend . --user 1", "has no result.json"),
        ("recommend . --liked 1", "holds no release"),
        ("recommend .", "either --user"),
        ("budget", "either --epsilon or --noise-multiplier"),
        ("budget --epsilon -1", "--epsilon is -1.0"),
        ("budget --epsilon 1 --rounds 0", "at least 1"),
        ("study missing.toml", "cannot read missing.toml"),
    ],
)
def test_a_mistake_exits_2_with_one_line_and_writes_nothing(words, message):
    done = privrec_command(*words.split())
    assert (done.code, done.out, len(done.err.splitlines())) == (2, "", 1)
    assert message in done.err
    assert not list(Path().iterdir())


def test_a_failed_run_exits_1_and_does_not_look_finished():
    done = privrec_command("run", "--model", COUNTS, "--set", "options.fail_on=0", "--out", "run")
    assert done.code == 1
    assert "released nothing" in done.err
    assert not Path("run/result.json").exists()


def test_budget_shows_the_exact_and_the_classical_figure():
    text = privrec_command("budget", "--epsilon", 1).out
    assert "noise multiplier 3.731" in text
    assert "4.845" in text
    found = json.loads(
        privrec_command("budget", "--noise-multiplier=10", "--rounds=4", "--json").out
    )
    assert found["epsilon"] == pytest.approx(0.7255, abs=1e-3)


def test_from_a_ratings_file_to_recommendations():
    ids = ["007", "7", "NA", "1234567890123456789", *(f"i{n}" for n in range(10))]
    rows = [f"u{user};{item}" for user in range(40) for item in ids[: 6 + user % 9]]
    Path("clicks.csv").write_text("\n".join(["User;Item", *rows]))
    Path("items.csv").write_text("item,title\n" + "".join(f"{i},[b]\x1b{i}\n" for i in ids))
    flags = ["--data=clicks.csv", "--items=items.csv", "--model=popularity", "--privacy=none"]
    assert privrec_command("run", *flags, "--out=run").code == 0
    known = json.loads(privrec_command("recommend", "run", "--user=u0", "-k", 3, "--json").out)
    assert [item["rank"] for item in known] == [1, 2, 3]
    assert "no user 'u99'" in privrec_command("recommend", "run", "--user=u99").err

    shutil.copytree("run/private/model", "shipped")
    shutil.rmtree("run")
    new = json.loads(privrec_command("recommend", "shipped", "--liked=7, i0", "-k99", "--json").out)
    assert sorted(item["item_id"] for item in new) == sorted(set(ids) - {"7", "i0"})
    text = privrec_command("recommend", "shipped", "--liked=7").out
    assert "[b]" in text
    assert "\x1b" not in text
    assert "no item '07'" in privrec_command("recommend", "shipped", "--liked=7,07").err


@pytest.mark.parametrize(
    ("command", "text"),
    [
        ("attack", "A finished run's"),
        ("run", "Settings; flags"),
        ("data inspect", "A ratings file"),
    ],
)
def test_help_describes_the_arguments(command, text):
    assert text in privrec_command(*command.split(), "--help").out


@pytest.mark.slow
def test_help_imports_nothing_heavy():
    code = (
        "import sys, contextlib; from privrec.cli.main import build_app\n"
        "for words in ([], ['run']):\n"
        "    with contextlib.suppress(SystemExit): build_app()([*words, '--help'])\n"
        "print('loaded:', *sorted({'torch', 'flwr', 'ray', 'pandas'} & set(sys.modules)))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "--epsilon" in output
    assert output.splitlines()[-1] == "loaded:"
