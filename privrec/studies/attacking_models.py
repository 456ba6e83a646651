"""The models of a membership game, trained through the real clients and server."""

import hashlib
import inspect
import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Literal

import numpy as np
from flwr.app import Message

import privrec
from privrec.attacks.game import Game
from privrec.attacks.references import Observation
from privrec.attacks.score_statistics import score_statistics
from privrec.attacks.update_statistics import CuriousServer
from privrec.core.seeds import public_rng
from privrec.engines.base import FIRST_NODE_ID, DirectGrid
from privrec.engines.local import LocalGrid
from privrec.models.registry import model_class
from privrec.privacy.accounting import Event, epsilon_spent
from privrec.runs.evaluation import evaluate
from privrec.runs.federation import Federation
from privrec.server.app import Trained
from privrec.strategies.planning import plan_run
from privrec.strategies.recommender import load_strategy
from privrec.studies.training import host_of, train_on, train_unsaved

View = Literal["model", "server"]


@dataclass(frozen=True)
class GameModels:
    """Calling this trains the game's model of that number, and observes it."""

    run: Federation
    game: Game
    view: View

    def __call__(self, model: int) -> Observation:
        federation = self.federation(model)
        if self.view == "server":
            trained, of_updates = _train_overheard(federation, self.game)
        else:
            trained, of_updates = train_unsaved(federation), np.empty((len(self.game), 0))
        scorer = trained.model.scorer(trained.state)
        statistics = np.hstack([score_statistics(self.game, scorer), of_updates])
        if model:
            return Observation(statistics)
        judged = replace(self.run, settings=self.run.settings.replace(top_k=10))
        ndcg = evaluate(judged, scorer, trained.model.context.catalogue).metrics["ndcg@10"]
        return Observation(statistics, np.nan if ndcg is None else ndcg)

    def federation(self, model: int) -> Federation:
        """All models share the run's public choices, and none shares its noise with another."""
        settings, data = self.run.settings, self.game.training_data(model)
        seed = settings.seed
        if seed is not None:
            seed = int(public_rng(seed, "attack noise", model).integers(2**62))
        settings = settings.replace(
            engine="local",
            ray_address=None,
            masks=False,
            private_items=0,
            seed=seed,
            public_seed=settings.seed_of_public_choices,
            gpus="auto" if settings.gpus != "none" else "none",
        )
        split = replace(self.run.split, train=data.histories)
        return replace(self.run, settings=settings, split=split, shards=data.shards)

    def planned_events(self) -> list[Event]:
        """What the worst-off client of any of these models is charged, if every round is run."""
        federation = self.federation(0)
        settings, dataset = federation.settings, federation.dataset
        strategy = load_strategy(settings)
        plan = plan_run(
            settings,
            dataset.catalogue,
            dataset.rating_scale,
            federation.profiles,
            strategy.sampler,
            strategy.weighting,
        )[1]
        charges = (
            [r.terms[client].event(r.query, plan.unit) for r in plan.rounds if client in r.terms]
            for client in range(len(plan.clients))
        )
        return max(charges, key=lambda events: epsilon_spent(events, plan.delta))

    def fingerprint(self) -> str:
        """A hash of all that the observations depend on: settings, data, code and libraries."""
        run, game, catalogue = self.run, self.game, self.run.dataset.catalogue
        described = [
            run.settings.model_dump(mode="json"),
            [game.question, self.view, run.budgets, run.dataset.rating_scale, catalogue.item_ids],
            [[len(shard) for shard in run.shards], version("numpy"), version("scipy")],
        ]
        digest = hashlib.sha256(json.dumps(described).encode())
        matrices = (game.histories.matrix, catalogue.categories, catalogue.tags)
        arrays = [part for m in matrices for part in (m.indptr, m.indices)]
        arrays += [game.histories.ratings, catalogue.numbers, run.split.part, *game.pools]
        for array in arrays:
            digest.update(b"" if array is None else np.asarray(array, np.float64).tobytes())
        for path in self._source_files():
            digest.update(path.read_bytes())
        return digest.hexdigest()

    def _source_files(self) -> list[Path]:
        strategy = load_strategy(self.run.settings)
        plugged = map(type, (strategy, strategy.sampler, strategy.weighting))
        classes = (model_class(self.run.settings.model), *plugged)
        modules = {inspect.getmodule(base) for each in classes for base in each.__mro__}
        files = {Path(name) for module in modules if (name := getattr(module, "__file__", None))}
        return sorted(files | set(Path(privrec.__file__).parent.rglob("*.py")))


class _OverheardGrid(DirectGrid):
    """Shows every request and its reply to a curious server."""

    wave_bytes = 0

    def __init__(self, grid: LocalGrid, clients: int, server: CuriousServer) -> None:
        super().__init__(clients)
        self._grid, self._server = grid, server

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        requests = list(messages)
        replies = self._grid.send_and_receive(requests, timeout=timeout)
        for request, reply in zip(requests, replies, strict=True):
            self._server.hear(request.metadata.dst_node_id - FIRST_NODE_ID, request, reply)
        return replies


def _train_overheard(federation: Federation, game: Game) -> tuple[Trained, np.ndarray]:
    host = host_of(federation, None)
    server = CuriousServer(game, replace(host, shards={}))
    trained = train_on(_OverheardGrid(LocalGrid.of(host), len(host.shards), server), federation)
    return trained, server.statistics(len(trained.plan.rounds))
