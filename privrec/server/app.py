"""The ServerApp. It is given public values only, and learns the rest from its clients."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid, ServerApp

from privrec.core.errors import RunError
from privrec.core.messages import CHOOSE_ITEMS, from_record, to_record
from privrec.core.seeds import public_rng
from privrec.core.settings import Settings
from privrec.datasets.types import Catalogue
from privrec.models.contract import Model
from privrec.privacy.plan import PrivacyPlan
from privrec.privacy.queries import Tensors
from privrec.strategies.nodes import Node, exchange, find_nodes
from privrec.strategies.planning import plan_run
from privrec.strategies.recommender import RoundRecord, load_strategy
from privrec.strategies.watching import Judge, Watch

#: Told the rounds done and the rounds planned.
Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Trained:
    """A finished training, as the server saw it."""

    model: Model
    state: Tensors
    plan: PrivacyPlan
    history: list[RoundRecord]
    #: Validation accuracy after each round in which it was measured.
    curve: dict[int, float] = field(default_factory=dict)
    #: The round whose state early stopping kept.
    best_round: int | None = None


def coordinate(
    grid: Grid,
    settings: Settings,
    catalogue: Catalogue,
    rating_scale: tuple[float, float] | None,
    progress: Progress | None = None,
    judge: Judge | None = None,
) -> Trained:
    """Train a model with the grid's clients. Only a simulation has a `judge`."""
    strategy = load_strategy(settings)
    nodes = find_nodes(grid, settings.clients or 1, settings.timeout)
    if settings.private_items:
        catalogue = _choose_catalogue(grid, settings, catalogue, nodes)
    model, plan = plan_run(
        settings, catalogue, rating_scale, nodes, strategy.sampler, strategy.weighting
    )
    strategy.prepare(nodes, model, plan)
    watch = strategy.watch = Watch.if_wanted(model, judge, settings.curve)
    initial = model.initial_state(public_rng(settings.seed_of_public_choices, "initial state"))
    result = strategy.start(
        grid,
        to_record(initial),
        num_rounds=len(plan.rounds),
        timeout=settings.timeout,
        evaluate_fn=lambda done, _: progress(done, len(plan.rounds)) if progress else None,
    )
    _check_something_was_learned(plan, strategy.history)
    state = from_record(result.arrays)
    if watch is None:
        return Trained(model, model.finish(state), plan, strategy.history)
    state = model.finish(watch.best_state or state)
    return Trained(model, state, plan, strategy.history, watch.curve, watch.best_round)


def server_app(main: Callable[[Grid, Context], None]) -> ServerApp:
    """A ServerApp around a function that calls `coordinate`."""
    app = ServerApp()
    app.main()(main)
    return app


def _choose_catalogue(
    grid: Grid, settings: Settings, known: Catalogue, nodes: list[Node]
) -> Catalogue:
    """The items that some client named. `known` serves only to look up their features."""
    named: set[str] = set()
    requests = (Message(RecordDict(), node.node_id, CHOOSE_ITEMS) for node in nodes)
    for reply in exchange(grid, requests, 0, settings.timeout):
        if reply.has_content():
            named.update(json.loads(str(reply.content["config"]["item-ids"])))
    if len(named) < 2:
        raise RunError(
            f"the private choice of items found {len(named)}, too few to recommend from. Use fewer "
            "--clients, a larger --private-items or --epsilon, or a public catalogue (--items)"
        )
    position = {item_id: index for index, item_id in enumerate(known.item_ids)}
    return known.take(np.array([position[item_id] for item_id in sorted(named)]))


def _check_something_was_learned(plan: PrivacyPlan, history: list[RoundRecord]) -> None:
    skippable = [r for r in history if plan.rounds[r.server_round - 1].query.may_be_skipped]
    if skippable and not any(record.included for record in skippable):
        why = next(iter(skippable[0].faults.values()), "no reason given")
        raise RunError(f"none of the model's {len(skippable)} iterations released anything: {why}")
