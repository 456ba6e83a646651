import gc
import tracemalloc

import numpy as np
import pytest
from helpers import COUNTS, clipped_counts, federation, small_dataset, train

from privrec import InputError, RunError
from privrec.datasets import synthetic
from privrec.engines.local import LocalGrid
from privrec.privacy.accounting.events import epsilon_spent
from privrec.runs.evaluation.evaluate import evaluate
from privrec.runs.evaluation.scoring import Ranker
from privrec.runs.training import train_unsaved


def spent(trained):
    return [epsilon_spent(events, 1e-5) for events in trained.plan.events()]


@pytest.mark.parametrize("noise", ["gaussian", "laplace"])
@pytest.mark.parametrize("fraction", [1, 0.5])
@pytest.mark.parametrize("budgets", [[1e-4, 0.05, 1, 8], [3, 100, 1e4, 1e6]])
def test_each_client_spends_its_whole_budget_and_no_more(budgets, fraction, noise):
    settings = {"privacy": "client", "sampler": "uniform", "rounds": 9, "options": {"noise": noise}}
    used = spent(train(federation(model=COUNTS, budgets=budgets, fraction=fraction, **settings))[0])
    assert used == pytest.approx(budgets, rel=1e-6)
    assert all(np.less_equal(used, budgets))


def test_with_fixed_noise_a_client_stops_at_its_budget():
    job = federation(model=COUNTS, privacy="client", budgets="1,2,4", noise_multiplier=6, rounds=12)
    trained, _ = train(job)
    # One release at ε = 1, 2 and 4 needs 3.73, 1.99 and 1.08, so they pay for (6 / that)² rounds.
    assert [
        [(e.noise_multiplier, e.count) for e in events] for events in trained.plan.events()
    ] == [
        [(6, 2)],
        [(6, 9)],
        [(6, 12)],
    ]


@pytest.mark.parametrize("sharding", ["even", "size", "taste"])
@pytest.mark.parametrize("clients", [1, 7, 240])
def test_without_noise_the_sum_is_the_central_one(clients, sharding):
    job = federation(model=COUNTS, privacy="none", clients=clients, sharding=sharding)
    np.testing.assert_allclose(train(job)[0].state["counts"], job.split.train.matrix.sum(axis=0))


def test_a_sample_of_clients_is_scaled_up_to_all_users():
    job = federation(
        model=COUNTS, epsilon=1e6, clients=4, fraction=0.5, sampler="plug_ins:FirstClients"
    )
    sampled = job.split.train.take(np.concatenate(job.shards[:2]))
    np.testing.assert_allclose(
        train(job)[0].state["counts"], 2 * clipped_counts(sampled), atol=0.01
    )


@pytest.mark.parametrize("privacy", ["client", "secure"])
@pytest.mark.parametrize("unit", ["user", "interaction"])
def test_the_model_is_told_the_noise_that_it_meets(privacy, unit):
    job = federation(
        small_dataset(60, 20_000), model=COUNTS, privacy=privacy, unit=unit, masks=False
    )
    trained, _ = train(job)
    measured = np.std(trained.state["counts"] - clipped_counts(job.split.train))
    assert trained.model.context.noise == pytest.approx(measured, rel=0.02)


@pytest.mark.parametrize("privacy", ["client", "secure"])
def test_with_unequal_budgets_inverse_variance_beats_plain_averaging(privacy):
    def ndcg(weighting):
        job = federation(
            synthetic(),
            model="popularity",
            privacy=privacy,
            budgets="0.01,8,8,8",
            weighting=weighting,
        )
        trained, _ = train(job)
        scorer = trained.model.scorer(trained.state)
        return evaluate(job, Ranker(scorer), job.dataset.catalogue).metrics["ndcg@10"]

    assert ndcg("inverse-variance") > 2 * ndcg("plain")


def test_convergence_ends_the_run_but_the_whole_plan_is_charged():
    settings = {"model": COUNTS, "rounds": 40, "epsilon": 1e6, "clients": 2, "server_rate": 0.5}
    trained, _ = train(
        federation(**settings, tolerance=0.01, options={"step": True, "clip_norm": 9})
    )
    assert len(trained.history) == 7
    assert spent(trained) == pytest.approx([1e6, 1e6])


def test_a_run_whose_every_step_failed_is_not_finished():
    with pytest.raises(RunError, match="none of the model's 2 iterations"):
        train(federation(model=COUNTS, rounds=2, options={"step": True, "fail_on": 0}))


def test_a_weighting_of_ones_own_is_used_and_checked():
    job = federation(model=COUNTS, privacy="client", sharding="size", weighting="plug_ins:Squares")
    sizes = np.array([len(users) for users in job.shards])
    assert list(train(job)[0].plan.rounds[0].weights.values()) == pytest.approx(sizes / sizes.max())
    with pytest.raises(InputError, match="Negative must return one positive"):
        train(federation(model=COUNTS, weighting="plug_ins:Negative"))


@pytest.mark.parametrize("privacy", ["client", "secure"])
def test_the_servers_memory_does_not_grow_with_the_clients(monkeypatch, privacy):
    items = 100_000
    one_reply = 4 * items
    monkeypatch.setattr(LocalGrid, "wave_bytes", 10 * one_reply)  # it may hold one wave

    def peak(clients):
        job = federation(small_dataset(60, items), model=COUNTS, privacy=privacy, clients=clients)
        gc.disable()  # replies must be freed at once, not whenever a collection comes
        tracemalloc.start()
        try:
            train_unsaved(job)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
            gc.enable()

    few = peak(16)
    assert peak(46) - few < 10 * one_reply
