"""The membership game: the candidates, and which of them each model is trained on.

Models come in pairs that share as few candidates as they can, and each pair is drawn on its own.
Whatever pairs serve as references therefore say nothing about the members of another pair. Every
model has the same shard sizes, as those are public and must not carry a label.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal

import numpy as np
from scipy import sparse

from privrec.core.errors import InputError
from privrec.core.seeds import public_rng
from privrec.datasets.types import Histories

Question = Literal["user", "interaction"]

_FEWEST_CANDIDATES = 20
#: Few enough that a model without half of them is still the model that the run trained.
_CANDIDATES_PER_USER = 3
_MOST_CANDIDATE_INTERACTIONS = 20_000


@dataclass(frozen=True)
class TrainingData:
    """What one model is trained on."""

    #: A row for every user, without the candidates who are not members.
    histories: Histories
    shards: list[np.ndarray]


class Game(ABC):
    """Candidates are numbered from 0, in the order of their users."""

    question: ClassVar[Question]
    #: The training history of every user.
    histories: Histories
    #: For each client, the users that it may be given.
    pools: Sequence[np.ndarray]
    #: Each candidate's user.
    users: np.ndarray

    def __len__(self) -> int:
        return len(self.users)

    @cached_property
    def popularity(self) -> np.ndarray:
        """Each item's share of all users, members or not, smoothed to stay above 0."""
        matrix = self.histories.matrix
        return (np.bincount(matrix.indices, minlength=matrix.shape[1]) + 1) / (matrix.shape[0] + 2)

    @abstractmethod
    def members(self, model: int) -> np.ndarray:
        """Whether each candidate is in this model. Models 2i and 2i + 1 are a pair."""

    @abstractmethod
    def training_data(self, model: int) -> TrainingData: ...

    @abstractmethod
    def traits(self) -> np.ndarray:
        """Candidates × 2: what makes candidates alike, the more telling trait first."""

    def _check_size(self) -> None:
        if len(self) < _FEWEST_CANDIDATES:
            raise InputError(
                f"this data leaves {len(self)} {self.question}s to attack, and {_FEWEST_CANDIDATES}"
                " are the fewest that say anything: train on more data"
            )


class UserGame(Game):
    """Was this user's history in the training data?

    Each model takes `sizes` users from the pools; by default, half of each.
    """

    question = "user"

    def __init__(
        self,
        histories: Histories,
        pools: Sequence[np.ndarray],
        seed: int,
        sizes: Sequence[int] | None = None,
    ) -> None:
        self.histories, self.pools, self._seed, self._sizes = histories, pools, seed, sizes
        pooled = np.sort(np.concatenate(pools))
        self.users = pooled[histories.counts[pooled] > 0]
        self._check_size()

    @classmethod
    def with_shard_sizes(cls, histories: Histories, sizes: Sequence[int], seed: int) -> "UserGame":
        """The game of a run that held users out. Its own shards are not used: only its members
        have a client there, so references that kept them would know the labels."""
        order = public_rng(seed, "attack pools").permutation(len(histories))
        spare = (len(order) - sum(sizes)) * np.cumsum(sizes) // sum(sizes)
        return cls(histories, np.split(order, (np.cumsum(sizes) + spare)[:-1]), seed, sizes)

    def members(self, model: int) -> np.ndarray:
        return self._draw(model)[0][self.users]

    def training_data(self, model: int) -> TrainingData:
        is_member, shards = self._draw(model)
        kept = np.repeat(is_member, self.histories.counts)
        return TrainingData(_keep_entries(self.histories, kept), shards)

    def traits(self) -> np.ndarray:
        counts = self.histories.counts[self.users]
        mainstream = (self.histories.matrix @ np.log(self.popularity))[self.users] / counts
        return np.column_stack([np.log(counts), mainstream])

    def _draw(self, model: int) -> tuple[np.ndarray, list[np.ndarray]]:
        pair, is_second = divmod(model, 2)
        rng = public_rng(self._seed, "attack members", pair)
        is_member, shards = np.zeros(len(self.histories), dtype=bool), []
        for client, pool in enumerate(self.pools):
            order, takes_odd_one = rng.permutation(pool), rng.integers(2) == is_second
            if is_second:
                order = order[::-1]
            if self._sizes is None:  # the model without the odd user has an empty history instead
                size, present = (len(pool) + 1) // 2, (len(pool) + takes_odd_one) // 2
            else:
                size = present = self._sizes[client]
            is_member[order[:present]] = True
            shards.append(np.sort(order[:size]))
        return is_member, shards


class InteractionGame(Game):
    """Was this interaction in the training data?

    The candidates are real interactions, each kept or removed by a coin. Unseen items would not
    do as non-members: they are less popular, which any model can tell without a leak.
    """

    question = "interaction"

    def __init__(self, histories: Histories, shards: Sequence[np.ndarray], seed: int) -> None:
        self.histories, self.pools, self._seed = histories, shards, seed
        rng, counts = public_rng(seed, "attack candidates"), histories.counts
        owners = np.repeat(np.arange(len(histories)), counts)
        allowed = np.zeros(len(histories), dtype=int)
        trained = np.concatenate(shards)
        allowed[trained] = np.minimum(counts[trained] // 2, _CANDIDATES_PER_USER)
        shuffled = np.argsort(owners + rng.random(len(owners)) / 2)
        place = np.arange(len(owners)) - histories.matrix.indptr[owners]
        chosen = rng.permutation(shuffled[place < allowed[owners]])
        self._entries = np.sort(chosen[:_MOST_CANDIDATE_INTERACTIONS])
        self.users, self.items = owners[self._entries], histories.matrix.indices[self._entries]
        self._check_size()

    @cached_property
    def known(self) -> Histories:
        """What the attacker knows to be in every model: each history without its candidates."""
        return self._without(self._entries)

    def known_with(self, candidates: np.ndarray) -> Histories:
        """A row for each of these candidates: its user's known history, plus that candidate."""
        rows, ratings = self.known.take(self.users[candidates]), self.histories.ratings
        numbers = np.arange(len(candidates))
        if ratings is not None and rows.ratings is not None:
            ratings = np.concatenate([rows.ratings, ratings[self._entries[candidates]]])
        return Histories.from_pairs(
            np.concatenate([np.repeat(numbers, rows.counts), numbers]),
            np.concatenate([rows.matrix.indices, self.items[candidates]]),
            rows.matrix.shape,
            ratings,
        )

    def members(self, model: int) -> np.ndarray:
        pair, is_second = divmod(model, 2)
        coins = public_rng(self._seed, "attack members", pair).integers(2, size=len(self))
        return coins == is_second

    def training_data(self, model: int) -> TrainingData:
        return TrainingData(self._without(self._entries[~self.members(model)]), list(self.pools))

    def traits(self) -> np.ndarray:
        counts = self.histories.counts[self.users]
        return np.log(np.column_stack([self.popularity[self.items], counts]))

    def _without(self, entries: np.ndarray) -> Histories:
        kept = np.ones(self.histories.matrix.nnz, dtype=bool)
        kept[entries] = False
        return _keep_entries(self.histories, kept)


def _keep_entries(histories: Histories, kept: np.ndarray) -> Histories:
    matrix, ratings = histories.matrix, histories.ratings
    starts = np.concatenate([[0], np.cumsum(kept)])[matrix.indptr].astype(matrix.indptr.dtype)
    return Histories(
        sparse.csr_array((matrix.data[kept], matrix.indices[kept], starts), shape=matrix.shape),
        None if ratings is None else ratings[kept],
    )
