"""The clients that one process serves, and what they share."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Self

import numpy as np

from privrec.client.state_check import StateCheck
from privrec.core.devices import CPU, count_gpus
from privrec.core.messages import RoundConfig
from privrec.core.options import Options, Tag
from privrec.core.settings import Settings, TrainingSettings
from privrec.datasets import stored_catalogue
from privrec.datasets.types import Catalogue, Histories, Holdout, LikeRule
from privrec.models.contract import Model, PublicContext
from privrec.models.registry import build_model, model_options, wants_gpu
from privrec.models.user_count import COUNT_QUERIES, UserCount
from privrec.privacy.ledger.ledger import Ledger, ledger_path
from privrec.privacy.queries import Query
from privrec.privacy.randomised_response import Flipped
from privrec.privacy.secure_sum.simulation import SharedWork


class ClientSettings(TrainingSettings):
    """What a client needs of a run's settings."""

    seed: int | None
    public_seed: int
    #: All that defines the run's model, as JSON. It is hashed into seeded noise and charges' tags.
    description: str

    @classmethod
    def of(cls, settings: Settings) -> Self:
        # Without format 1's defaults, so that no setting added later changes a stored run's noise.
        defaults = {name: field.default for name, field in Settings.model_fields.items()}
        defaults |= Settings.former_defaults()
        values = settings.comparable(Tag.EVALUATION)
        del values["masks"]  # they cancel in the sum
        del values["min_colluders"]  # it acts through each round's terms, which a tag covers
        del values["likes"]  # it acts through the histories alone, which are hashed too
        if values["weighting"] == Settings.model_fields["weighting"].default:
            del values["weighting"]  # it acts through the terms too
        stated = {name: value for name, value in values.items() if value != defaults[name]}
        return cls(
            **dict(settings.only(TrainingSettings)),
            seed=settings.seed,
            public_seed=settings.seed_of_public_choices,
            description=json.dumps(stated, sort_keys=True, default=str),
        )

    def reseeded(self, settings: Settings) -> Self:
        """As `of`, but much quicker, for settings that differ from these in their seed alone."""
        stated = json.loads(self.description) | {"seed": settings.seed}
        seeds = {"seed": settings.seed, "public_seed": settings.seed_of_public_choices}
        return self.model_copy(update={**seeds, "description": json.dumps(stated, sort_keys=True)})


@dataclass(frozen=True)
class Shard:
    """One client's users, and its owner's budget."""

    histories: Histories
    epsilon: float


@dataclass(frozen=True)
class ClientModel:
    """The model that the server asked for, built from the client's own settings."""

    model: Model
    queries: Mapping[str, Query]
    #: The columns of a privately chosen catalogue, or None for all.
    item_index: np.ndarray | None
    #: The queries that the model has answered for made-up users.
    tried: set[str] = field(default_factory=set)
    #: The same on GPUs: for each query and device, whether the model computed there.
    tried_on: dict[tuple[str, str], bool] = field(default_factory=dict)

    @cached_property
    def states(self) -> StateCheck:
        return StateCheck(self.model)


@dataclass
class Host:
    settings: ClientSettings
    catalogue: Catalogue
    rating_scale: tuple[float, float] | None
    shards: Mapping[int, Shard]
    #: None keeps ledgers in memory, for a model that is thrown away.
    ledger_folder: Path | None
    #: Tells this run's releases from those of other runs that share the ledgers.
    run_id: str = ""
    like_rule: LikeRule = field(default_factory=LikeRule)
    dated: bool = False
    holdout: Holdout = "unknown"
    #: In a simulation, whoever runs the server holds the data too.
    is_simulated: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self._built: tuple[object, ClientModel] | None = None
        #: The GPUs on which the whole model has been tried.
        self.tried_on: set[str] = set()
        self.shared_work = SharedWork()

    def open_ledger(self, client: int) -> Ledger:
        path = self.ledger_folder and ledger_path(self.ledger_folder, client)
        epsilon, settings = self.shards[client].epsilon, self.settings
        return Ledger(path, epsilon, settings.delta, settings.unit, run_id=self.run_id)

    def flips(self, epsilon: float, flip: Callable[[], Flipped]) -> Flipped:
        """A client's cells under `ldp`. `flip` is free where the run has paid for the same data."""
        return flip()

    def model_for(self, config: RoundConfig) -> ClientModel:
        key = (
            config.query in COUNT_QUERIES,
            config.users,
            config.noise,
            config.catalogue,
            config.records,
            config.shards,
        )
        if self._built is None or self._built[0] != key:
            self._built = key, self._build(config)
        return self._built[1]

    def _build(self, config: RoundConfig) -> ClientModel:
        settings, catalogue, item_index = self.settings, self.catalogue, None
        is_count = config.query in COUNT_QUERIES
        if bool(config.catalogue) != bool(settings.private_items and not is_count):
            raise ValueError("the server names the catalogue under --private-items, and only then")
        if config.catalogue:
            # The client's own list of items is private, so nothing but columns may come from it.
            catalogue = stored_catalogue.from_bytes(config.catalogue)
            item_index = self.catalogue.positions(catalogue.item_ids)
        context = self.context(config, catalogue)
        if is_count:
            return ClientModel(UserCount(Options(), context), COUNT_QUERIES, None)
        model = build_model(settings.model, model_options(settings), context)
        return ClientModel(model, {query.name: query for query in model.schedule()}, item_index)

    def context(self, config: RoundConfig, catalogue: Catalogue) -> PublicContext:
        return PublicContext(
            catalogue,
            config.users,
            config.noise,
            self.settings.unit,
            self.rating_scale,
            self.settings.mechanism,
            config.records,
            config.shards,
            self.like_rule,
            self.dated,
            self.holdout,
        )


@dataclass(frozen=True)
class Placement:
    """The GPU that a client was given, if any."""

    #: Its id on the machine, or "" for none.
    gpu: str = ""
    #: Its position among the GPUs that this process can see.
    visible_index: int = 0

    def device(self, host: Host) -> str:
        """The torch device for the host's model. A GPU that only Ray knows of gives the CPU."""
        # A real node would compute users one at a time there, which only a heavy model repays.
        if self.gpu and wants_gpu(host.settings, is_named=host.is_simulated):
            return f"cuda:{self.visible_index}" if self.visible_index < count_gpus() else CPU
        return CPU
