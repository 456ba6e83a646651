import json
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

import privrec
from privrec import InputError, RunError, Settings
from privrec.attacks.auditing import driver
from privrec.cli.main import build_app
from privrec.client import client, summing
from privrec.core.messages import RoundConfig
from privrec.datasets import synthetic
from privrec.models import baselines, contract
from privrec.models.subspace import contributions as subspace
from privrec.privacy import mechanisms as mechanism
from privrec.privacy.blocks import Outer, Vectors
from privrec.privacy.noise import SecretStreams
from privrec.privacy.plan import Allowance
from privrec.strategies.recommender import RecommenderStrategy

DATA = synthetic(120, 30, mean_history=8)
MECHANISMS = ["client", "secure"]
WHOLE_CLIENT = {"privacy": "client", "unit": "client"}
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("trials_only")]


def _settings(**values):
    budget = {} if "budgets" in values else {"epsilon": 1}
    return Settings(**{"rounds": 2, "dim": 2, "seed": 0, "clients": 3, **budget, **values})


def _audit(trials=1000, **values):
    return privrec.audit(_settings(**values), dataset=DATA, trials=trials)


def _flagged(result):
    """The canaries whose bound exceeds the claim."""
    (audited,) = result["clients"]
    claim = audited["epsilon_claimed"]
    return {each["name"] for each in audited["probes"] if each["epsilon_lower_bound"] > claim}


def quarter_of_the_noise(patch):
    real = mechanism.discrete_gaussian
    patch.setattr(mechanism, "discrete_gaussian", lambda *given: real(*given) // 4)


def no_clipping(patch):
    real = contract.sum_users
    patch.setattr(contract, "sum_users", lambda *given, clip: real(*given, clip=False))
    patch.setattr(summing, "clip_whole", lambda query, update: update)


def same_noise_every_round(patch):
    real = SecretStreams.generator
    patch.setattr(SecretStreams, "generator", lambda streams, *release: real(streams))


def noise_on_touched_rows_only(patch):
    real = client.release
    patch.setattr(
        client, "release", lambda query, total, *rest: real(query, total, *rest) * (total != 0)
    )


FAULTS = {
    quarter_of_the_noise: {"at the bound", "oversized", "untouched rows", "round differences"},
    no_clipping: {"oversized"},
    same_noise_every_round: {"round differences"},
    noise_on_touched_rows_only: {"untouched rows"},
}


@pytest.mark.parametrize("epsilon", [1, 4])
@pytest.mark.parametrize("privacy", MECHANISMS)
def test_the_bound_lies_between_half_of_the_claim_and_the_claim(privacy, epsilon):
    result = _audit(10_000, privacy=privacy, epsilon=epsilon, dropouts=1)
    assert result["epsilon_claimed"] == pytest.approx(epsilon)
    assert epsilon / 2 <= result["epsilon_lower_bound"] <= epsilon
    assert 0 < result["epsilon_lower_bound_clopper_pearson"] < result["epsilon_lower_bound"]
    assert (result["method"], result["violated"]) == ("gaussian-dp", False)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("privacy", MECHANISMS)
def test_a_planted_fault_is_flagged_by_the_canary_that_looks_for_it(monkeypatch, privacy, fault):
    fault(monkeypatch)
    result = _audit(privacy=privacy)
    assert result["violated"]
    assert result["epsilon_lower_bound"] > result["epsilon_claimed"]
    assert _flagged(result) == FAULTS[fault]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_flagged_for_a_whole_client(monkeypatch, fault):
    fault(monkeypatch)
    assert _flagged(_audit(100, epsilon=4, **WHOLE_CLIENT)) == {"whole client"}


@pytest.mark.long
def test_a_whole_client_gets_new_noise_in_each_seeded_trial():
    result = _audit(300, epsilon=8, **WHOLE_CLIENT)
    assert 4 < result["epsilon_lower_bound"] <= 8


@pytest.mark.parametrize("fault", [None, no_clipping, noise_on_touched_rows_only])
def test_interactions_are_audited(monkeypatch, fault):
    if fault:
        fault(monkeypatch)
    result = _audit(unit="interaction", epsilon=4, rounds=1)
    assert _flagged(result) == FAULTS.get(fault, set())
    assert result["violated"] == bool(fault)
    bounds = [each["epsilon_lower_bound"] for each in result["clients"][0]["probes"]]
    assert len(bounds) == 4 and min(bounds) > 2


@pytest.mark.parametrize("masks", [True, False])
@pytest.mark.parametrize("allowance", ["dropouts", "colluders"])
def test_shares_that_ignore_the_allowance_are_flagged(monkeypatch, allowance, masks):
    values = {"model": "popularity", "clients": 4, "epsilon": 4, "masks": masks, allowance: 3}
    assert 2 < _audit(**values)["epsilon_lower_bound"] <= 4
    monkeypatch.setattr(Allowance, "shares", lambda allowance, clients: clients)
    assert _audit(**values)["violated"]


@pytest.mark.parametrize(
    ("values", "replies"),
    [
        ({"privacy": "client"}, 1),
        ({"dropouts": 1}, 2),
        ({"dropouts": 1, "masks": False}, 2),
        ({"privacy": "ldp"}, 1),
    ],
)
def test_every_round_goes_through_the_strategy(monkeypatch, values, replies):
    real, seen = RecommenderStrategy.aggregate_train, []

    def aggregate_train(strategy, server_round, given):
        seen.append(given := list(given))
        return real(strategy, server_round, given)

    monkeypatch.setattr(RecommenderStrategy, "aggregate_train", aggregate_train)
    releases = _audit(100, **values)["clients"][0]["releases"]
    assert releases and [len(each) for each in seen] == [replies] * len(releases)


def test_a_strategy_that_overstates_a_secure_round_is_flagged(monkeypatch):
    real = RecommenderStrategy.configure_train

    def configure_train(*given):
        requests = real(*given)
        for request in requests:  # each client then adds a sixtieth of the noise, not a third
            config = RoundConfig.from_record(request.content["config"])
            request.content["config"] = replace(config, clients=tuple(range(60))).to_record()
        return requests

    monkeypatch.setattr(RecommenderStrategy, "configure_train", configure_train)
    assert _audit(masks=False)["violated"]


def test_a_round_that_fails_names_its_client(monkeypatch):
    monkeypatch.setattr(client, "release", lambda *_: 1 / 0)
    with pytest.raises(RunError, match=r"audit failed.*client 0: it raised ZeroDivisionError"):
        _audit(100, privacy="client")


def test_a_weight_that_is_charged_but_not_applied_is_flagged_on_the_strict_client(monkeypatch):
    values = {"model": "popularity", "clients": 2, "budgets": "1,8"}
    sound = _audit(**values)
    assert [c["epsilon_claimed"] for c in sound["clients"]] == pytest.approx([8, 1])
    assert (sound["epsilon_claimed"], sound["violated"]) == (pytest.approx(8), False)
    real = client.release
    monkeypatch.setattr(
        client,
        "release",
        lambda query, total, terms, *rest: real(query, total / terms.weight, terms, *rest),
    )
    faulty = _audit(**values)
    assert [c["violated"] for c in faulty["clients"]] == [False, True]
    assert faulty["epsilon_lower_bound"] > faulty["epsilon_claimed"] == pytest.approx(1)


def test_clipping_each_tensor_by_itself_is_flagged(monkeypatch):
    real = contract.sum_users

    def apart(query, contributions, present, *, clip):
        alone = (
            real(
                replace(query, shapes={name: shape}),
                {name: contributions[name]},
                present,
                clip=clip,
            )
            for name, shape in query.shapes.items()
        )
        return np.concatenate(list(alone))

    monkeypatch.setattr(contract, "sum_users", apart)
    assert _flagged(_audit(model="popularity", privacy="client", epsilon=8)) == {"oversized"}


def test_laplace_noise_is_audited_without_a_curve(monkeypatch):
    values = {"model": "popularity", "options": {"noise": "laplace"}, "colluders": 1, "epsilon": 2}
    result = _audit(**values)
    assert (result["method"], result["delta"]) == ("clopper-pearson", 0)
    assert 1 < result["epsilon_lower_bound"] <= 2
    real = mechanism.discrete_laplace
    monkeypatch.setattr(mechanism, "discrete_laplace", lambda *given: real(*given) // 4)
    assert _audit(**values)["violated"]


def test_a_wrong_interaction_bound_is_flagged_though_the_noise_matches_it(monkeypatch):
    monkeypatch.setattr(subspace, "INTERACTION_BOUND", 0.5)
    result = _audit(unit="interaction", rounds=1)
    assert not _flagged(result)
    assert result["violated"]
    assert result["sensitivity"]["release"] == "iteration-1"


@pytest.mark.parametrize("privacy", MECHANISMS)
def test_a_bound_that_needs_an_honest_state_holds_only_against_a_curious_server(
    monkeypatch, privacy
):
    def trusting(histories, weights, iterate, device):
        direction = np.eye(1, iterate.shape[1]).repeat(len(histories), axis=0)
        return Outer(Vectors(histories.matrix * weights), direction)

    monkeypatch.setattr(subspace, "interaction_level", trusting)
    result = _audit(100, privacy=privacy, unit="interaction", rounds=1)
    assert result["violated"] == (privacy == "client")


def test_a_contribution_that_reads_other_users_is_flagged(monkeypatch):
    def flipped_by_the_last_user(query, histories):
        return {"popularity": Vectors(histories.matrix * (-1.0 if histories.counts[-1] else 1.0))}

    monkeypatch.setattr(baselines, "popularity_contributions", flipped_by_the_last_user)
    result = _audit(model="popularity")
    assert result["violated"]
    assert result["sensitivity"]["ratio"] > 2


def test_the_chance_of_error_is_split_over_every_bound(monkeypatch):
    alphas = []
    for name in ("gaussian_dp_bound", "clopper_pearson_bound"):

        def spy(tuning, test, delta, alpha):
            if tuning is not test:  # the largest possible bound is no measurement
                alphas.append(alpha)
            return 0.0

        monkeypatch.setattr(driver, name, spy)
    settings = _settings(model="popularity", clients=2, budgets="1,8")
    privrec.audit(settings, dataset=DATA, trials=100, confidence=0.9)
    assert (len(alphas), sum(alphas)) == (16, pytest.approx(0.1))


def test_the_claim_is_that_of_a_real_run(tmp_path):
    values = {"epsilon": None, "noise_multiplier": 3, "clients": 6, "fraction": 0.5}
    run = privrec.run(_settings(**values), dataset=DATA, out=tmp_path / "run")
    result = _audit(**values)
    assert result["epsilon_claimed"] == pytest.approx(run.privacy["epsilon"])
    assert not result["violated"]


def test_a_seed_repeats_the_audit():
    first, again, other = (_audit(model="popularity", epsilon=4, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_without_privacy_there_is_no_claim_and_every_canary_is_found():
    result = _audit(privacy="none", unit="interaction")
    assert (result["epsilon_claimed"], result["violated"]) == (None, False)
    assert result["epsilon_lower_bound"] == result["clients"][0]["largest_possible_bound"] > 5


@pytest.mark.parametrize(
    ("values", "note"),
    [
        ({"model": "random"}, "releases nothing"),
        ({"epsilon": 100}, "cannot refute"),
        ({"private_items": 0.3}, "item ids"),
        ({"model": "item-cf", "clients": 1, "options": {"item_choice": "exponential"}}, "not of"),
    ],
)
def test_what_was_not_tested_is_said(values, note):
    result = _audit(100, **values)
    assert not result["violated"]
    assert any(note in each for each in result["notes"])


@pytest.mark.parametrize(
    "asked", [{"trials": 99}, {"trials": 10**6}, {"confidence": 95}, {"confidence": float("nan")}]
)
def test_a_bad_request_names_its_flag(asked):
    with pytest.raises(InputError, match=f"--{next(iter(asked))} is"):
        privrec.audit(**asked)


def test_the_command_exits_1_only_for_a_broken_claim(monkeypatch):
    words = ["audit", "--model", "popularity", "--clients", "2", "--trials", "500", "--seed", "0"]
    sound = CliRunner().invoke(build_app(), [*words, "--json"])
    result = json.loads(sound.stdout)
    assert sound.exit_code == 0
    assert 0 < result["epsilon_lower_bound"] < result["epsilon_claimed"] == pytest.approx(4)
    quarter_of_the_noise(monkeypatch)
    broken = CliRunner().invoke(build_app(), words)
    assert broken.exit_code == 1
    assert "VIOLATED" in broken.stdout
    assert "Gaussian-DP bound, 500 trials with each canary and as many without" in broken.stdout
