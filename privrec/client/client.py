"""One client. Whatever leaves it has been clipped, charged and noised here."""

import hashlib
import json
from dataclasses import replace
from functools import cached_property, lru_cache, partial, reduce

import numpy as np

from privrec.client.host import ClientModel, ClientSettings, Host
from privrec.client.sgd import Steps, take_steps
from privrec.client.summing import ShardSum
from privrec.core.devices import CPU
from privrec.core.errors import BudgetExceededError
from privrec.core.messages import RoundConfig
from privrec.core.seeds import public_rng
from privrec.datasets.types import Histories
from privrec.models.per_example.contract import RecordModel
from privrec.models.user_count import COUNT_QUERIES
from privrec.privacy.accounting.events import Event, fits_budget
from privrec.privacy.mechanisms import Terms, charged_outcome, charged_stream, release, select_items
from privrec.privacy.noise import SecretStreams, pick_top
from privrec.privacy.plan import Allowance, ClientProfile, flip_event, selection_event
from privrec.privacy.queries import Query, Tensors
from privrec.privacy.randomised_response import RELEASE_NAME as FLIPS
from privrec.privacy.randomised_response import Flipped
from privrec.privacy.samplers import GAUSSIAN_VALUES
from privrec.privacy.secure_sum.protocol import Topology

#: A process serves many clients in the same round.
_topology = lru_cache(maxsize=1)(Topology)


class Client:
    """The mechanism, the unit and the budget are the client's own: no request changes them.

    It has two procedures: `update` clips and noises a sum over its users, and `train_locally` takes
    gradient steps.
    """

    def __init__(self, index: int, host: Host) -> None:
        self.index, self.host, self.settings = index, host, host.settings
        shard = host.shards[index]
        self.histories = shard.histories
        self.profile = ClientProfile.of(self.settings, shard.histories.counts, shard.epsilon)
        self.ledger = host.open_ledger(index)
        self.streams = SecretStreams(
            seeded_key(self.settings, index, shard.histories, shard.epsilon)
        )

    def choose_items(self, asked: Event | None = None) -> list[str]:
        """The ids that may be named. A server may ask for more noise and a smaller δ, not less."""
        if not self.settings.private_items:
            raise ValueError("this client was not set up to choose items")
        own = selection_event(self.settings, self.profile)
        event = asked or own
        if event.noise_multiplier < own.noise_multiplier or event.delta > own.delta:
            raise BudgetExceededError("the server asked for a less private choice of items")
        item_ids = self.host.catalogue.item_ids
        names = (self.host.run_id, json.dumps(item_ids))
        chosen = select_items(self.histories, event, self.ledger, self.streams, names)
        return sorted(item_ids[index] for index in chosen)

    def topology(self, config: RoundConfig) -> Topology:
        """A secure round's shape, from this client's own allowance for dropouts and colluders."""
        allowance = Allowance.for_round(self.settings, len(config.clients))
        return _topology(config.clients, allowance.dropouts, allowance.colluders)

    def update(
        self, config: RoundConfig, state: Tensors, terms: Terms | None, device: str
    ) -> np.ndarray:
        """The flat update: float32, or for a secure sum its steps on the grid, modulo 2^64."""
        settings, built = self.settings, self.host.model_for(config)
        query = built.queries[config.query]
        histories = self.histories
        if built.item_index is not None:
            histories = histories.take_items(built.item_index)
        seed = settings.public_seed
        shard_sum = ShardSum(
            built.model, query, state, device, (seed, self.index, config.server_round)
        )
        is_count = query.name in COUNT_QUERIES
        if query.local_steps or (settings.mechanism.noises_gradients and not is_count):
            raise ValueError("local steps are taken by `train_locally`")
        built.states.check(query, state)
        if not settings.mechanism.noises_updates:
            parts = self.flipped.histories() if settings.mechanism.noises_data else [histories]
            total = reduce(np.add, (shard_sum.sum(part, clip=False) for part in parts))
            exact = pick_top(total, query.picks) if query.noise == "exponential" else total
            return exact.astype(np.float32)
        terms = self._accept(terms, query, config)
        is_invariant = built.model.is_batch_invariant and device == CPU  # where it is tested
        rounds_safely = self.host.is_simulated or is_invariant or not state
        may_batch = rounds_safely and built.states.may_batch(query, state)
        shard_sum = replace(shard_sum, may_batch=may_batch)
        if query.name not in built.tried:
            shard_sum.dry_run()
            built.tried.add(query.name)
            to_come = (each for name, each in built.queries.items() if name not in built.tried)
            entries = sum(each.size for each in (query, *to_come) if each.noise == "gaussian")
            GAUSSIAN_VALUES.expect(entries * len(self.host.shards))
        total = shard_sum.bounded_sum(histories)
        noised = self.noised(query, total, terms, self._request(config, state))
        if settings.mechanism.uses_secure_sum:
            return noised.view(np.uint64)
        return terms.grid(query).decode(noised).astype(np.float32)

    def noised(self, query: Query, total: np.ndarray, terms: Terms, request: object) -> np.ndarray:
        """Charge for a clipped sum, and add its noise. The audit reads the sum here."""
        return release(query, total, terms, self.settings.unit, self.ledger, self.streams, request)

    def train_locally(
        self, config: RoundConfig, state: Tensors, terms: Terms | None, device: str, kept: Tensors
    ) -> tuple[np.ndarray, Tensors]:
        """The flat change to the shared parameters, and what to keep for the next round."""
        settings, built = self.settings, self.host.model_for(config)
        query, model = built.queries[config.query], built.model
        if not isinstance(model, RecordModel) or not settings.mechanism.allows_local_steps:
            raise ValueError("local steps need a RecordModel, and are protected only by dp-sgd")
        built.states.check(query, state)
        seed = settings.public_seed
        data = self.flipped if settings.mechanism.noises_data else self.histories
        # Public draws go by position, so with them one more user would change the others' rows.
        draws_secretly = not kept and self.profile.users is None
        if not kept and not draws_secretly:
            kept = model.initial_users(len(data), public_rng(seed, "users", self.index))
        rate_factor = config.rate_factor * model.recipe.rate_decay ** (query.stage - 1)
        steps = Steps(query.local_steps, query.sample_rate, rate_factor)
        trusts_server = self.host.is_simulated or not settings.mechanism.noises_gradients

        def train(steps: Steps, rng: np.random.Generator) -> tuple[np.ndarray, Tensors]:
            start = model.initial_users(len(data), rng) if draws_secretly else kept
            moved, own = take_steps(model, data, state, start, steps, rng, device, trusts_server)
            change = query.flatten({name: moved[name] - state[name] for name in query.shapes})
            return change.astype(np.float32), own

        if not settings.mechanism.noises_gradients:
            return train(steps, public_rng(seed, "batches", self.index, config.server_round))
        model.check_module()
        # No weight applies to local steps, so none may lower their price.
        terms = self._accept(terms and Terms(terms.noise_scale), query, config)
        event = terms.event(query, settings.unit)
        self._price_whole_schedule(event, built)
        when = self.histories.order(), self.histories.times
        inputs = (self._request(config, state), steps, kept, self._raw_data(), when)
        charged = partial(train, Steps.charged(event, query.clip_norm, rate_factor))
        return charged_outcome(query.name, event, self.ledger, self.streams, inputs, charged)

    @cached_property
    def flipped(self) -> Flipped:
        """The shard after randomised response. Under `ldp`, training reads nothing else."""
        return self.host.flips(self.profile.epsilon, self._flip)

    def _flip(self) -> Flipped:
        event = flip_event(self.profile)
        inputs = (self.host.run_id, self._raw_data())
        rng = charged_stream(FLIPS, event, self.ledger, self.streams, inputs)
        return Flipped.of(self.histories, 1 / event.noise_multiplier, rng)

    def _request(self, config: RoundConfig, state: Tensors) -> tuple[object, ...]:
        """All that is public about a release. Only the very same may be repeated for free."""
        return self.host.run_id, self.settings.description, config, state

    def _raw_data(self) -> tuple[object, ...]:
        matrix = self.histories.matrix
        return matrix.shape, matrix.indptr, matrix.indices, self.histories.ratings

    def _price_whole_schedule(self, event: Event, built: ClientModel) -> None:
        """One slow look at the accountant, which then vouches for every round of the run."""
        steps = sum(query.local_steps for query in built.queries.values())
        counts = [earlier for earlier in self.ledger.events() if earlier.sample_rate == 1]
        whole = [*counts, replace(event, count=steps)]
        fits_budget(whole, self.profile.epsilon, self.settings.delta)

    def _accept(self, asked: Terms | None, query: Query, config: RoundConfig) -> Terms:
        """The terms with this client's own count of noise shares. The ledger checks the budget."""
        settings, count = self.settings, len(config.clients)
        if asked is None:
            raise ValueError("a private client sends nothing without noise")
        least = (settings.noise_multiplier or 0) * (1 - 1e-12)
        if asked.event(query, settings.unit).noise_multiplier < least:
            raise BudgetExceededError("the server asked for less noise than --noise-multiplier")
        if not settings.mechanism.uses_secure_sum:
            return replace(asked, shares=1)
        return replace(asked, shares=Allowance.for_round(settings, count).shares(count))


def seeded_key(
    settings: ClientSettings, index: int, histories: Histories, epsilon: float
) -> bytes | None:
    """For `--seed`: other settings, or another shard or budget of this client, give other noise."""
    if settings.seed is None:
        return None
    digest = hashlib.sha256(f"[{settings.description}, {index}, {json.dumps(epsilon)}]".encode())
    for part in (histories.matrix.indptr, histories.matrix.indices):
        digest.update(part.astype("<i8").tobytes())
    if histories.ratings is not None:
        digest.update(histories.ratings.astype("<f8").tobytes())
    return digest.digest()
