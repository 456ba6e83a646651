"""One client. Whatever leaves it has been clipped, charged and noised here."""

import hashlib
import json
from dataclasses import replace

import numpy as np

from privrec.client.host import Host
from privrec.client.summing import Summer
from privrec.core.engine_settings import EngineSettings
from privrec.core.errors import BudgetExceededError
from privrec.core.evaluation_settings import ONLY_FOR_JUDGING
from privrec.core.messages import RoundConfig
from privrec.core.settings import Settings
from privrec.datasets.types import Histories
from privrec.privacy.item_selection import select_items
from privrec.privacy.ledger import Ledger, ledger_path
from privrec.privacy.mechanism import Terms, release
from privrec.privacy.noise import SecretStreams, pick_top
from privrec.privacy.plan import Allowance, ClientProfile, selection_event
from privrec.privacy.queries import Query, Tensors
from privrec.privacy.secure_sum import FixedPoint, Topology

# These change where or how a run happens, not what it computes. The shard stands for its files.
_NOT_IN_SEEDED_KEY = {
    *EngineSettings.model_fields,
    *ONLY_FOR_JUDGING,
    "masks",
    "data",
    "items",
    "budgets",
}


class Client:
    """The mechanism, the unit and the budget are the client's own: no request changes them."""

    def __init__(self, index: int, host: Host) -> None:
        self.index, self.host, self.settings = index, host, host.settings
        shard, folder = host.shards[index], host.ledger_folder
        self.histories = shard.histories
        self.profile = ClientProfile(len(shard.histories), shard.epsilon)
        path = None if folder is None else ledger_path(folder, index)
        self.ledger = Ledger(path, shard.epsilon, self.settings.delta, self.settings.unit)
        self.streams = SecretStreams(
            _seeded_key(self.settings, index, shard.histories, shard.epsilon)
        )

    def choose_items(self) -> list[str]:
        if not self.settings.private_items:
            raise ValueError("this client was not set up to choose items")
        event = selection_event(self.settings, self.profile)
        chosen = select_items(self.histories, event, self.ledger, self.streams)
        return sorted(self.host.catalogue.item_ids[index] for index in chosen)

    def topology(self, config: RoundConfig) -> Topology:
        """A secure round's shape, from this client's own allowance for dropouts and colluders."""
        allowance = Allowance.for_round(self.settings, len(config.clients))
        return Topology(config.clients, allowance.dropouts, allowance.colluders)

    def update(
        self, config: RoundConfig, state: Tensors, terms: Terms | None, device: str
    ) -> np.ndarray:
        """The flat update: float32, or in fixed point for a secure sum."""
        settings, job = self.settings, self.host.job(config)
        query = job.queries[config.query]
        histories = self.histories
        if job.item_index is not None:
            histories = histories.take_items(job.item_index)
        seed = settings.seed_of_public_choices
        summer = Summer(job.model, query, state, device, (seed, self.index, config.server_round))
        if settings.privacy == "none":
            total = summer.sum(histories, clip=False)
            exact = pick_top(total, query.picks) if query.noise == "exponential" else total
            return exact.astype(np.float32)
        terms = self._accept(terms, query, config)
        if query.name not in job.rehearsed:
            summer.rehearse()
            job.rehearsed.add(query.name)
        total = summer.bounded_sum(histories)
        noised = release(query, total, terms, settings.unit, self.ledger, self.streams)
        if settings.privacy == "client":
            return noised.astype(np.float32)
        return FixedPoint(config.bound).encode(noised, terms.entry_limit(query, self.profile.users))

    def _accept(self, asked: Terms | None, query: Query, config: RoundConfig) -> Terms:
        """The terms with this client's own count of noise shares. The ledger checks the budget."""
        settings, count = self.settings, len(config.clients)
        if asked is None:
            raise ValueError("a private client sends nothing without noise")
        least = (settings.noise_multiplier or 0) * (1 - 1e-12)
        if asked.event(query, settings.unit).noise_multiplier < least:
            raise BudgetExceededError("the server asked for less noise than --noise-multiplier")
        if settings.privacy != "secure":
            return replace(asked, shares=1)
        return replace(asked, shares=Allowance.for_round(settings, count).shares(count))


def _seeded_key(
    settings: Settings, index: int, histories: Histories, epsilon: float
) -> bytes | None:
    """For `--seed`: other settings, or another shard or budget of this client, give other noise."""
    if settings.seed is None:
        return None
    # Without defaults, so that a setting which a later version adds changes no seeded result.
    stated = settings.model_dump(exclude=_NOT_IN_SEEDED_KEY, exclude_defaults=True)
    described = [stated, index, epsilon]
    digest = hashlib.sha256(json.dumps(described, sort_keys=True, default=str).encode())
    for part in (histories.matrix.indptr, histories.matrix.indices):
        digest.update(part.astype("<i8").tobytes())
    if histories.ratings is not None:
        digest.update(histories.ratings.astype("<f8").tobytes())
    return digest.digest()
