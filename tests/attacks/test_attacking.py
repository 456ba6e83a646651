"""Whole attacks, on models trained through the real clients and server."""

import json
import shutil
import stat
from dataclasses import replace

import numpy as np
import pytest
from helpers import federation
from typer.testing import CliRunner

import privrec
from privrec import InputError, RunError, Settings
from privrec.attacks.membership import driver, shadow_models
from privrec.attacks.membership.driver import attack, attack_federation
from privrec.attacks.membership.game import UserGame
from privrec.cli.main import build_app
from privrec.datasets import Catalogue, Dataset
from privrec.engines.ray.session import ray_session
from privrec.runs.federation import federate

pytestmark = pytest.mark.slow

USERS, ITEMS = 240, 120

PLUG_IN = """
from privrec import InputError
from privrec.models.neighbourhood.ease import Ease

class Mine(Ease):
    pass

class Refusing(Ease):
    def scorer(self, state):
        raise InputError("this model takes no such data")

class Crashing(Ease):
    def scorer(self, state):
        raise MemoryError
"""


@pytest.fixture(scope="module")
def dataset():
    rng = np.random.default_rng(0)
    preferences = rng.dirichlet(np.full(ITEMS, 0.7), size=4)[rng.integers(4, size=USERS)]
    users, items = np.nonzero(
        rng.random((USERS, ITEMS)) < preferences * rng.uniform(12, 40, (USERS, 1))
    )
    catalogue = Catalogue.without_features(tuple(map(str, range(ITEMS))))
    return Dataset("made up", tuple(map(str, range(USERS))), catalogue, users, items, None)


def settings(**changes):
    return Settings(**{"model": "ease", "privacy": "none", "clients": 2, "seed": 0, **changes})


@pytest.fixture(scope="module")
def attacked(dataset):
    def attacked(question="user", view="model", workers=1, **changes):
        simulated = federate(settings(**changes), dataset)
        return attack_federation(simulated, unit=question, view=view, models=6, workers=workers)

    return attacked


@pytest.fixture
def run_folder(dataset, tmp_path):
    def run_folder(name="run", **changes):
        return privrec.run(settings(**changes), dataset=dataset, out=tmp_path / name).folder

    return run_folder


@pytest.fixture
def trainings(monkeypatch):
    """The federations that were trained."""
    trained, train = [], shadow_models.train_unsaved
    monkeypatch.setattr(shadow_models, "train_unsaved", lambda f: trained.append(f) or train(f))
    return trained


@pytest.fixture
def no_plot(monkeypatch):
    """Drawing takes longer than these attacks do."""
    monkeypatch.setattr(driver, "roc_png", lambda *_: b"")


def at_chance(metrics):
    """Within three standard errors: a 95% interval would fail one change of a model in twenty."""
    low, high = metrics["intervals"]["auc"]
    return abs(metrics["auc"] - 0.5) <= 0.75 * (high - low) + 1e-9


@pytest.mark.parametrize("privacy", ["secure", pytest.param("client", marks=pytest.mark.long)])
def test_a_module_of_ones_own_gives_its_users_away_until_it_is_noised(attacked, privacy):
    own = {"model": "own_module:Autoencoder", "privacy": privacy, "rounds": 1, "masks": False}
    faint, strong = (attacked(view="server", epsilon=each, **own) for each in (1e4, 0.1))
    assert faint["auc"] > 0.9 and at_chance(strong)


@pytest.mark.parametrize("question", ["user", "interaction"])
def test_an_exact_model_is_broken_and_its_control_is_not(attacked, trainings, question):
    result = attacked(question)
    assert result["auc"] > 0.95 and result["accuracy"] > 0.9
    assert result["groups"]["heavy"]["auc"] > 0.9
    assert at_chance(result["control"])
    assert result["ceiling"] is None and result["ndcg"] > 0.05
    assert len(trainings) == 6
    assert len({each.settings.seed for each in trainings} | {0}) == 7
    assert {each.settings.seed_of_public_choices for each in trainings} == {0}


@pytest.mark.parametrize("view", ["model", "server"])
def test_a_model_that_reads_no_data_is_at_chance(attacked, view):
    result = attacked(model="random", view=view)
    assert result["auc"] == pytest.approx(0.5) and at_chance(result)


@pytest.mark.long
def test_with_one_user_a_client_the_server_gets_close_to_the_upper_bound_and_no_further(attacked):
    result = attacked(view="server", model="popularity", privacy="client", epsilon=8, clients=USERS)
    assert result["ceiling"]["auc"] == pytest.approx(0.881, abs=1e-3)
    assert 0.82 < result["auc"] < result["ceiling"]["auc"] + 0.03  # three standard errors


def test_a_secure_sum_hides_what_single_updates_show(attacked):
    alone, summed = (
        attacked(view="server", model="popularity", clients=24, **privacy)["auc"]
        for privacy in ({}, {"privacy": "secure", "epsilon": 1000})
    )
    assert alone > 0.97 and 0.7 < summed < alone - 0.05


@pytest.mark.parametrize(
    ("question", "changes"),
    [
        ("interaction", {"privacy": "secure", "unit": "interaction", "epsilon": 20}),
        ("user", {"privacy": "client", "unit": "client", "epsilon": 1e4, "fraction": 0.7}),
    ],
)
def test_the_server_sees_at_least_as_much_as_the_release(attacked, question, changes):
    model, server = (
        attacked(question, view, model="popularity", clients=6, **changes)
        for view in ("model", "server")
    )
    assert max(model["auc"], server["auc"]) < server["ceiling"]["auc"]
    # This model's release is its one secure sum, denoised.
    assert server["auc"] > model["auc"] - 0.03 * (changes["privacy"] == "secure")
    assert server["auc"] > 0.65


@pytest.mark.long
def test_workers_give_the_same_result_and_errors_as_one_process(attacked, tmp_path, monkeypatch):
    (tmp_path / "shadow_plug_in.py").write_text(PLUG_IN)
    with ray_session("local"):  # started first, so only the attack can show it the plug-in
        monkeypatch.syspath_prepend(tmp_path)
        for model, privacy in [("popularity", "secure"), ("shadow_plug_in:Mine", "none")]:
            one, two = (attacked(model=model, privacy=privacy, workers=n) for n in (1, 2))
            assert one | {"seconds": 0} == two | {"seconds": 0}
        with pytest.raises(InputError, match="takes no such data"):
            attacked(model="shadow_plug_in:Refusing", workers=2)
        with pytest.raises(RunError, match=r"MemoryError.*lower --workers"):
            attacked(model="shadow_plug_in:Crashing", workers=2)


@pytest.mark.parametrize("holdout", [0.15, 0.8])
@pytest.mark.usefixtures("no_plot")
def test_a_run_that_held_users_out_is_attacked_itself(run_folder, holdout):
    result = attack(run_folder(holdout=holdout), models=6)
    assert (result["target"], result["non_members"]) == ("release", round(holdout * USERS))
    assert result["auc"] > 0.95 and result["accuracy"] > 0.85


@pytest.mark.usefixtures("no_plot")
def test_a_release_that_never_saw_these_members_is_at_chance(run_folder):
    folder, other = run_folder(holdout=0.5), run_folder("other", holdout=0.5, seed=1)
    shutil.copytree(other / "private/model", folder / "private/model", dirs_exist_ok=True)
    assert at_chance(attack(folder, models=6))


def test_results_are_saved_privately_and_models_are_trained_once(run_folder, trainings):
    folder, steps = run_folder(model="popularity", privacy="secure", seed=None), []
    result = attack(folder, models=6, progress=lambda *step: steps.append(step))
    out = folder / "attack"
    assert result["target"] == "twins" and steps == [(done, 6) for done in range(7)]
    assert json.loads((out / "user-model.json").read_text()) == result
    assert (out / "user-model-roc.png").read_bytes().startswith(b"\x89PNG")
    cached = sorted((out / "user-model-references").iterdir())
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in [out, *cached]} == {0}
    assert len(cached) == 6
    cached[0].write_bytes(cached[0].read_bytes()[:100])
    attack(folder, models=8)
    assert len(trainings) == 6 + 3


@pytest.mark.usefixtures("no_plot")
def test_a_change_to_a_plug_in_model_makes_its_cache_stale(
    run_folder, trainings, tmp_path, monkeypatch
):
    source = tmp_path / "attacked_plug_in.py"
    source.write_text(PLUG_IN)
    monkeypatch.syspath_prepend(tmp_path)
    folder = run_folder(model="attacked_plug_in:Mine")
    assert attack(folder, models=6)["auc"] > 0.95
    source.write_text(PLUG_IN + "# changed\n")
    attack(folder, models=6)
    assert len(trainings) == 12


def test_the_cache_key_follows_the_settings_the_data_and_the_view(dataset):
    def key(view="model", data=dataset, **changes):
        simulated = federate(settings(**changes), data)
        game = UserGame(simulated.split.train, simulated.shards, 0)
        return shadow_models.ShadowTrainer(simulated, game, view).fingerprint()

    mirrored = replace(dataset, item_index=ITEMS - 1 - dataset.item_index)
    assert key() == key()
    assert len({key(), key("server"), key(data=mirrored), key(options={"ridge": 3})}) == 4


@pytest.mark.usefixtures("no_plot")
def test_the_command_prints_plain_words_or_only_json(run_folder):
    command = ["attack", str(run_folder(privacy="secure", unit="interaction", model="popularity"))]
    text = CliRunner().invoke(build_app(), [*command, "--models", "6"]).stdout
    result = json.loads(
        CliRunner().invoke(build_app(), [*command, "--models", "6", "--json"]).stdout
    )
    assert f"{result['auc']:.3f} (" in text
    assert "not the run's own release" in text and "does not cover a whole user" in text
    assert "TPR at 1% FPR" in text and "f-DP upper bound" in text and "LiRA" in text


@pytest.mark.parametrize(
    ("mistake", "fix"),
    [
        ({"unit": "client"}, "user or interaction"),
        ({"view": "client"}, "model or server"),
        ({"models": 4}, "6 or more"),
        ({"models": 7}, "even number"),
        ({"workers": 0}, "1 or more"),
        ({}, "a run that has finished"),
    ],
)
def test_a_mistake_names_its_fix_and_writes_nothing(tmp_path, mistake, fix):
    with pytest.raises(InputError, match=fix):
        attack(tmp_path, **mistake)
    assert not list(tmp_path.iterdir())


def test_too_few_held_out_users_are_refused(run_folder):
    folder = run_folder(holdout=0.01)
    with pytest.raises(InputError, match="--holdout nearer"):
        attack(folder)


@pytest.mark.parametrize("view", ["model", "server"])
@pytest.mark.long
def test_local_steps_leak_without_privacy(view):
    simulated = federation(
        model="vae", privacy="none", clients=2, rounds=8, options={"patience": 0}
    )
    assert attack_federation(simulated, view=view, models=6)["intervals"]["auc"][0] > 0.6


@pytest.mark.parametrize(
    ("model", "privacy", "view"),
    [
        ("bpr", "dp-sgd", "server"),
        ("svd", "ldp", "server"),
        ("ncf", "ldp", "model"),
    ],
)
@pytest.mark.long
def test_attacks_on_local_training_stay_under_the_upper_bound(model, privacy, view):
    simulated = federation(
        model=model, privacy=privacy, epsilon=1, clients=2, rounds=2, batch_size=600
    )
    result = attack_federation(simulated, unit="interaction", view=view, models=6)
    assert result["intervals"]["auc"][0] <= result["ceiling"]["auc"] < 0.75
