import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest
from command_line import privrec_command
from helpers import small_dataset
from made_up_studies import Html, attack, made_up_study

from privrec import Settings, report, study
from privrec.runs.federation import federate
from privrec.runs.run import run_unsaved
from privrec.studies.bounds import (
    AXIS,
    NON_PRIVATE,
    POPULARITY,
    candidates_of,
    choose_epsilon,
    in_doubt,
)
from privrec.studies.grid import StudyRun
from privrec.studies.stored import open_study
from privrec.studies.uncertainty import Uncertain, batches_of
from privrec.studies.verdict import VerdictSettings, verdict

USUAL = {
    "ndcg@10": 0.4,
    "ndcg@10/niche": 0.2,
    "coverage@10": 0.5,
    "popularity_lift@10": 1.0,
    "miscalibration@10": 2.0,
}


SAFE = attack(0.52)
LAX = {"keep_group": 0, "keep_coverage": 0, "max_attack_auc": 1}
LAX |= {"max_lift_rise": 100, "max_miscalibration_rise": 100}


def finished(label, changes=None, error="", attack=SAFE):
    privacy = {"epsilon": 1, "delta": 1e-5, "unit": "user", "mechanism": "secure"}
    result = {"metrics": USUAL | (changes or {}), "privacy": privacy, "timing": {"total_s": 1}}
    record = {} if error else {"result": result, "attack": attack}
    return StudyRun({AXIS: label}, 0, Settings(), record=record, error=error)


def verdict_of(at_1, at_1_on_test=None, at_2=None, error="", attacks=(SAFE, SAFE), **bounds):
    """An attack that is text is the error of the run that was attacked."""
    base = [finished(NON_PRIVATE), finished(POPULARITY, {"ndcg@10": 0.1})]
    valid = [*base, finished("ε = 1", at_1, error), finished("ε = 2", at_2)]
    tested = {"ε = 1": at_1_on_test, "ε = 2": at_2}
    test = base + [
        finished(label, metrics, found if isinstance(found, str) else "", found)
        for (label, metrics), found in zip(tested.items(), attacks, strict=True)
    ]
    bounds = VerdictSettings(epsilons=[2, 1], **bounds)
    return choose_epsilon(valid, test, bounds, 10, synthetic=False)


@pytest.mark.parametrize(
    ("name", "within", "beyond", "reason"),
    [
        ("ndcg@10", 0.361, 0.356, "the NDCG kept is 89.0% (at least 90.0% wanted)"),
        ("ndcg@10/niche", 0.161, 0.158, "niche users is 79.0%"),
        ("coverage@10", 0.251, 0.245, "coverage kept is 49.0%"),
        ("popularity_lift@10", 1.24, 1.26, "lift is 0.260 (at most 0.250 wanted)"),
        ("miscalibration@10", 2.19, 2.22, "miscalibration is 11.0%"),
    ],
)
def test_each_bound_decides(name, within, beyond, reason):
    assert verdict_of({name: within})["epsilon"] == 1
    found = verdict_of({name: beyond})
    assert found["epsilon"] == 2
    assert reason in found["lines"][1]
    none = verdict_of({name: beyond}, at_2={name: beyond})
    assert none["epsilon"] is None
    assert none["lines"][0].startswith("No ε")


def test_test_data_has_no_say_but_is_reported():
    found = verdict_of({}, at_1_on_test={"ndcg@10": 0.08})
    assert found["epsilon"] == 1
    text = " ".join(found["lines"])
    assert "0.080: 20.0% of the 0.400" in text
    assert "no better than showing everyone" in text
    assert "There it misses" in text
    assert "not applied: the NDCG kept by diverse users" in text


def test_an_epsilon_whose_run_failed_is_not_chosen():
    assert verdict_of({}, error="out of memory")["epsilon"] == 2


@pytest.mark.parametrize(
    ("found", "reason"),
    [
        (attack(0.81, 0.99), "the attack's AUC is 0.810 (at most 0.600 wanted)"),
        (attack(0.61, 0.55), "the attack's AUC is 0.610"),
        (attack(0.59, 0.99), "interval for the attack's AUC is 0.610"),
        (attack(None, 0.65), "too few users to measure, and its possible AUC is 0.650"),
        (attack(None), "too few users to measure"),
        (None, "the attack failed or did not run"),
        ("out of memory", "the attack failed or did not run"),
    ],
)
def test_no_epsilon_is_recommended_unless_the_attack_is_shown_to_fail(found, reason):
    none = verdict_of({"ndcg@10": 0.1}, attacks=(SAFE, found))
    first, too_noisy, leaky, *rest = none["lines"]
    assert none["epsilon"] is None
    assert first.endswith("do not release.")
    assert too_noisy.startswith("At ε = 1, the NDCG kept is 25.0%")
    assert leaky.startswith("At ε = 2") and reason in leaky
    assert "--epsilon" not in " ".join(rest)
    assert [each["meets_bounds"] for each in none["candidates"]] == [False, False]
    assert verdict_of({}, attacks=(found, SAFE))["epsilon"] == 2
    assert verdict_of({}, attacks=(found, SAFE), max_attack_auc=1)["epsilon"] == 1


@pytest.mark.parametrize("found", [attack(0.59, 0.595), attack(None, 0.575), attack(0.57, 0.99)])
def test_the_guarantee_or_a_narrow_interval_meets_the_bound_on_the_attack(found):
    assert verdict_of({}, attacks=(found, SAFE))["epsilon"] == 1


def drawn(label, by_user, niche=0):
    """A run whose users have this NDCG. The first `niche` of them make that group."""
    in_group = np.where(np.arange(len(by_user)) < niche, by_user, np.nan)
    of_group = float(np.nanmean(in_group)) if niche else None
    run = finished(label, {"ndcg@10": by_user.mean(), "ndcg@10/niche": of_group})
    run.record["batches"] = batches_of({"ndcg@10": by_user, "ndcg@10/niche": in_group}, 10)
    run.record["result"]["dataset"] = {"users_evaluated": len(by_user)}
    run.record["result"]["groups"] = {"niche": {"users": niche, "metrics": {}}}
    return run


def verdict_over_users(kept, users=500, niche=0, niche_keeps=1, **bounds):
    """`kept` is exactly the share of NDCG at each ε. At 500 users its margin is about 2.6%."""
    rng = np.random.default_rng(0)
    base, noise = rng.uniform(0.2, 0.6, users), rng.normal(0, 0.12, users)
    runs = [drawn(NON_PRIVATE, base, niche), drawn(POPULARITY, base / 4, niche)]
    for epsilon, share in kept.items():
        own = share * base + noise - noise.mean()
        own[:niche] *= niche_keeps
        runs.append(drawn(f"ε = {epsilon}", own, niche))
    return choose_epsilon(runs, runs, VerdictSettings(epsilons=[*kept], **bounds), 10, False)


@pytest.mark.parametrize(
    ("kept", "epsilon", "span"),
    [
        ({1: 0.8, 2: 0.96, 4: 0.99}, 2, [2, 2]),
        ({1: 0.89, 2: 0.96, 4: 0.99}, 2, [1, 2]),
        ({1: 0.8, 2: 0.91, 4: 0.99}, 2, [2, 4]),
        ({1: 0.89, 2: 0.91}, 2, [1, None]),
        ({1: 0.8, 2: 0.89}, None, [2, None]),
        ({1: 0.7, 2: 0.8}, None, [None, None]),
    ],
)
def test_a_close_call_gives_a_range_and_a_clear_one_does_not(kept, epsilon, span):
    found = verdict_over_users(kept)
    assert (found["epsilon"], found["range"]) == (epsilon, span)
    text = " ".join(found["lines"])
    assert ("close call" in text) == ("would settle" in text) == (span[0] != span[1])


def test_what_a_close_call_asks_for_does_settle_it():
    kept = {1: 0.89, 2: 0.96}
    text = " ".join(verdict_over_users(kept)["lines"])
    users = int(re.search(r"About ([\d,]+) evaluated users, against 500", text)[1].replace(",", ""))
    assert verdict_over_users(kept, users)["range"] == [2, 2]
    assert verdict_over_users(kept, users // 4)["range"] == [1, 2]
    keep = float(re.search(r"clearly meets --keep (0\.\d+)", text)[1])
    assert verdict_over_users(kept, keep=keep)["range"] == [1, 1]
    assert verdict_over_users(kept, keep=keep + 0.01)["range"] == [1, 2]


@pytest.mark.parametrize(("auc", "is_drawn_again"), [(0.53, 0), (0.57, 1), (0.61, 1), (0.63, 0)])
def test_an_attack_near_its_bound_on_either_side_is_repeated(auc, is_drawn_again):
    runs = [finished(NON_PRIVATE), finished("ε = 1", attack=attack(auc, 0.99))]
    tried = candidates_of(runs, runs, VerdictSettings(epsilons=[1]), 10)
    assert len(in_doubt(tried)) == is_drawn_again


def test_a_group_too_small_to_tell_is_reported_and_decides_nothing():
    small = verdict_over_users({1: 1}, 5000, niche=5, niche_keeps=0.1)
    assert small["range"] == [1, 1]
    assert "A group of 5 users is too small to tell" in " ".join(small["lines"])
    large = verdict_over_users({1: 1}, 5000, niche=100, niche_keeps=0.1)
    assert large["range"] == [None, None]
    assert "too small" not in " ".join(large["lines"])


@pytest.mark.slow
@pytest.mark.parametrize("shared_noise", [0, 0.02])
def test_the_interval_of_a_share_covers_both_the_users_and_the_noise(shared_noise):
    rng, trials, covered = np.random.default_rng(1), 250, 0
    for _ in range(trials):
        base = rng.exponential(0.3, 400)
        own = 0.9 * base + rng.normal(0, 0.05, 400)
        draws = own + rng.normal(0, 0.1, (3, 400)) + rng.normal(0, shared_noise, (3, 1))
        private = Uncertain.of([drawn("ε = 1", each) for each in draws], "ndcg@10")
        share = private.over(Uncertain.of([drawn(NON_PRIVATE, base)], "ndcg@10"))
        covered += abs(share.value - 0.9) <= share.margin
    assert 0.9 <= covered / trials <= 0.99


def test_a_stored_verdict_without_a_bound_on_the_attack_is_marked(tmp_path):
    stored = {"epsilon": 16, "lines": ["ε = 16 is the smallest."], "criteria": {"keep": 0.9}}
    made_up_study(tmp_path, lambda _: None, {"verdict": stored})
    assert "put no bound on the attack" in Html(report(tmp_path)).text


@pytest.mark.slow
@pytest.mark.long
def test_the_command_gives_a_verdict_that_it_can_repeat(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = "--data synthetic --model content --clients 2 --epsilons 0.001,8 --repeats 1"
    flags += " --max-attack-auc 0.8"
    done = privrec_command("study", *flags.split())
    assert done.code == 0
    assert "ε = 8 is the smallest" in done.out
    assert "A membership attack reaches" in done.out
    stored = open_study("studies/verdict-synthetic")
    assert [each["meets_bounds"] for each in stored.verdict["candidates"]] == [False, True]
    popular, plain, _, private = stored.runs
    assert popular.record["result"]["model"]["name"] == "popularity"
    assert (plain.metrics["epsilon_spent"], "attack" in popular.record) == (None, False)
    assert private.metrics["epsilon_spent"] == pytest.approx(8)
    assert len(private.record["attack"]["roc"]["tpr"]) == len(
        private.record["attack"]["roc"]["fpr"]
    )
    kept = {part: stored.verdict["candidates"][1][part][0]["value"] for part in ("valid", "test")}
    assert kept["valid"] != kept["test"] == private.metrics["ndcg@10"] / plain.metrics["ndcg@10"]
    assert "ε = 8 is the smallest" in (stored.folder / "report.html").read_text()
    assert list(stored.folder.glob("figures/*.svg"))
    assert privrec_command(*shlex.split(stored.command)[1:], "--no-report").out == done.out


@pytest.mark.slow
def test_the_python_call_takes_a_dataset_and_keeps_one_split(tmp_path):
    bounds = VerdictSettings(epsilons=[1], repeats=2, keep=5)
    settings = Settings(model="popularity", clients=1)
    found = verdict(settings, bounds, dataset=small_dataset(), out=tmp_path, report=False)
    assert (found.epsilon, found.study.failures) == (None, {})
    first, second = (each.metrics["ndcg@10"] for each in open_study(tmp_path).runs[1::3])
    assert first == second


@pytest.mark.slow
@pytest.mark.long
def test_a_close_call_gets_more_draws_and_a_seed_gives_others(tmp_path):
    def ran(keep, seed):
        bounds = VerdictSettings(epsilons=[1], repeats=1, keep=keep, **LAX)
        settings = Settings(model="popularity", clients=1, seed=seed, public_seed=0)
        found = verdict(settings, bounds, dataset=small_dataset(), out=tmp_path, report=False)
        return found, open_study(tmp_path).verdict["candidates"][0]["valid"][0]["value"]

    clear, share = ran(0, None)
    close, _ = ran(share, None)
    assert (clear.range, clear.study.runs) == ((1, 1), 5)
    assert close.study.runs == 5 + 2 * 3
    assert ran(0, 1)[1] != share


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "name a study's file"),
        ("--data synthetic --epsilon 1", "use --epsilons"),
        ("--data synthetic --epsilons 1,x", "give positive numbers"),
        ("--data synthetic --privacy none", "leave out --privacy none"),
        ("--data synthetic --clients 99999 --sharding even", "clients"),
        ("--data synthetic --valid-share 0", "valid part"),
        ("--data absent.csv", "absent.csv"),
        ("study.toml --keep 0.5", "--keep is for a verdict"),
    ],
)
def test_a_mistake_is_found_before_any_run(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    done = privrec_command("study", *flags.split())
    assert (done.code, list(tmp_path.iterdir())) == (2, [])
    assert message in done.err


@pytest.mark.slow
@pytest.mark.parametrize(("keep", "most_auc"), [(0.97, 0.75), (0.6, 0.62)])
def test_the_agreement_benchmark_gives_a_verdicts_answer_from_fewer_runs(tmp_path, keep, most_auc):
    path = Path(__file__).parents[2] / "benchmarks" / "verdict_agreement.py"
    settings, data = Settings(model="popularity", clients=2, cores=1), small_dataset()
    bounds = VerdictSettings(
        epsilons="0.05,1,8", **LAX | {"keep": keep, "max_attack_auc": most_auc}
    )
    found = runpy.run_path(str(path))["answer"](settings, bounds, data, tmp_path)
    needed = len([*tmp_path.glob("runs/*")])
    whole = verdict(settings, bounds, dataset=data, out=tmp_path, report=False)
    assert found == (whole.epsilon, whole.possible)
    assert needed < whole.study.runs


@pytest.mark.slow
@pytest.mark.parametrize("model", ["blend", "bpr"])
def test_draws_without_noise_are_trained_once_as_they_would_be_equal(tmp_path, model):
    settings = Settings(model=model, clients=2, rounds=2, privacy="none", public_seed=0)
    first, second = (
        run_unsaved(federate(settings.replace(seed=seed), small_dataset())) for seed in (1, 2)
    )
    assert first["metrics"] == second["metrics"]
    stated = {"model": model, "clients": 2, "rounds": 2, "privacy": "none"}
    grid = [{"split": [{"label": "fixed", "public_seed": 0}, {"label": "drawn"}]}]
    file = {"seeds": [1, 2], "settings": stated, "grid": grid}
    found = study(file, dataset=small_dataset(), out=tmp_path, report=False)
    assert (found.runs, len([*tmp_path.glob("runs/*")])) == (4, 3)
    assert list(found.results["seed"]) == [1, 1, 2, 2]
    assert list(found.results["ndcg@10"][::2]) == [first["metrics"]["ndcg@10"]] * 2
