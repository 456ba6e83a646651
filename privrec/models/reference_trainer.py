"""The shortest trainer that honours the model contract, for testing and tuning a model.

Its noise comes from a seeded generator and nothing is accounted, so what it trains is not private.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from privrec.datasets.types import Histories
from privrec.models.contract import Model
from privrec.privacy.clipping import clip_whole, sum_users
from privrec.privacy.queries import Aggregate, Query, Tensors


@dataclass(frozen=True)
class Round:
    """One round of training: the state before it, what `update` was given, and the state after."""

    query: Query
    before: Tensors
    aggregate: Aggregate
    after: Tensors


def train_centrally(
    model: Model,
    histories: Histories,
    *,
    seed: int = 0,
    shards: int = 1,
    skip: Collection[str] = (),
    device: str = "cpu",
) -> Tensors:
    """The finished state. The queries named in `skip` release nothing."""
    state = model.initial_state(np.random.default_rng(seed))
    for done in training_rounds(
        model, histories, seed=seed, shards=shards, skip=skip, device=device
    ):
        state = done.after
    return model.finish(state)


def training_rounds(
    model: Model,
    histories: Histories,
    *,
    seed: int = 0,
    shards: int = 1,
    skip: Collection[str] = (),
    device: str = "cpu",
) -> Iterator[Round]:
    """Run the schedule with the noise that `model.context.noise` stands for."""
    public_rng, noise_rng = np.random.default_rng(seed), np.random.default_rng([seed, 1])
    context, schedule = model.context, model.schedule()
    all_shares = sum(query.share for query in schedule)
    parts = [histories.take(users) for users in np.array_split(np.arange(len(histories)), shards)]
    optimiser = _ServerOptimiser(model)
    state = model.initial_state(public_rng)
    for query in schedule:
        if query.name in skip:
            continue
        sent = model.broadcast(query, state)
        exact = np.zeros(query.size)
        for part in parts:
            exact += _shard_sum(model, query, sent, part, device, public_rng)
        noise_std = 0.0
        if context.noise > 0:
            multiplier = context.noise / math.sqrt(query.share / all_shares)
            noise_std = query.sensitivity(context.unit) * multiplier
        total = query.unflatten(_release(query, exact, noise_std, noise_rng))
        aggregate = Aggregate(total, noise_std, len(histories))
        if query.step:
            aggregate = optimiser.step(query, aggregate)
        before, state = state, model.update(query, state, aggregate)
        yield Round(query, before, aggregate, state)


def _shard_sum(
    model: Model,
    query: Query,
    sent: Tensors,
    histories: Histories,
    device: str,
    rng: np.random.Generator,
) -> np.ndarray:
    """One shard's flat sum over its users, clipped if the model is trained with noise."""
    clip = model.context.noise > 0
    if model.context.unit == "client":
        update = query.flatten(model.client_update(query, sent, histories, device, rng))
        return len(histories) * (clip_whole(query, update) if clip else update)
    contributions = model.contributions(query, sent, histories, device)
    return sum_users(query, contributions, histories.counts > 0, clip=clip)


def _release(
    query: Query, exact: np.ndarray, noise_std: float, rng: np.random.Generator
) -> np.ndarray:
    if query.noise == "gaussian":
        return exact + rng.normal(0, noise_std, query.size) if noise_std else exact
    if query.noise == "laplace":
        return exact + rng.laplace(0, noise_std / math.sqrt(2), query.size)
    # At this scale the picks together cost the concentrated DP of the Gaussian release.
    perturbed = exact + rng.gumbel(0, noise_std * math.sqrt(query.picks) / 2, query.size)
    chosen = np.zeros(query.size)
    chosen[np.argsort(-perturbed, kind="stable")[: query.picks]] = 1
    return chosen


class _ServerOptimiser:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._buffers: Tensors = {}
        self._steps: Counter[str] = Counter()

    def step(self, query: Query, aggregate: Aggregate) -> Aggregate:
        server = self._model.server_rate(query)
        moves = {}
        for name, total in aggregate.total.items():
            self._buffers[name] = server.momentum * self._buffers.get(name, 0.0) + total
            moves[name] = server.rate * server.decay ** self._steps[name] * self._buffers[name]
            self._steps[name] += 1
        return Aggregate(moves, aggregate.noise_std, aggregate.users)
