"""The privacy statement: the guarantee that the charges add up to, and what lies outside it.

Outside a private choice of items, a δ of 1/n or more for n units is only a warning. The warning
gives the exact n, so it is in the summary and `result.json`, and not in `privacy.json`.
"""

import math
from collections.abc import Sequence
from typing import Any

from privrec.core.mechanism import CLIENT, UNITS
from privrec.core.settings import Settings
from privrec.core.text import counted, round_up
from privrec.datasets.types import Dataset
from privrec.privacy.accounting.events import Event, accountant_of, epsilon_spent, is_pure
from privrec.privacy.neighbours import describe_neighbours, group_epsilon, public_facts
from privrec.privacy.plan import PrivacyPlan, RoundPlan

_PUBLIC_ITEMS = {
    "listed": "the item file's list and features, which are taken as public",
    "rated": "which items were rated, declared public with --public-items rated, and any features",
}
#: Marks the warning that gives the exact number of users or interactions.
LARGE_DELTA = "a bound that publishing one of them outright would meet"
OUTSIDE = (
    "whether a file is refused or a release is written at all",
    "a detected format that several users together decide, or only some of one user's rows; and "
    "a layout or columns that were detected, beyond a check of the first text file's first "
    "lines, or a row that another user's unclosed quote takes in",
    "whether and how quickly a client answers",
    "under secure: a client that subtracts its own noise, unless counted among the colluders",
    "tuning: settings that were chosen by their results on the same data",
    "evaluation metrics, result.json and private/",
    "other releases from the same data: the lifetime total adds up those in its ledger",
    "a user's own recommendations, which are computed from the raw history",
)


def privacy_statement(
    settings: Settings,
    dataset: Dataset,
    plan: PrivacyPlan,
    events: Sequence[Sequence[Event]],
    uncovered: Sequence[str] = (),
) -> dict[str, Any]:
    """The `privacy` part of a result, which is `published` as the model's `privacy.json`.

    Args:
        uncovered: What in the model the guarantee does not cover, which rules out a release.
    """
    scope = {
        "simulated": bool(dataset.user_ids),  # a deployment's server has no users
        "for_release": not uncovered,
        "uncovered": list(uncovered),
    }
    if not plan.mechanism.is_private:
        return {
            "mechanism": plan.mechanism.name,
            "unit": None,
            "epsilon": None,
            "delta": None,
            "events": [],
            "guarantee": "No privacy: updates were sent without clipping or noise.",
            **scope,
            "warnings": [],
        }
    spent = [epsilon_spent(charges, plan.delta) for charges in events]
    epsilon, worst = max(spent), events[spent.index(max(spent))]
    delta = 0.0 if all(map(is_pure, events)) else plan.delta
    against = _holds_against(settings, plan)
    guarantee = (
        f"ε = {round_up(epsilon)}, δ = {delta:g} for each {UNITS[plan.unit]}, over the whole "
        f"run, against {against}."
    )
    statement: dict[str, Any] = {
        "mechanism": plan.mechanism.name,
        "unit": plan.unit,
        "epsilon": epsilon,
        "delta": delta,
        "events": [event.to_json() for event in worst],
        "accountant": accountant_of(worst, plan.delta),
        "holds_against": against,
    }
    if plan.unit == "client":
        # One user can turn a client's clipped update right round: twice the sensitivity.
        statement["user_epsilon"] = group_epsilon(events, plan.delta, 2)
        guarantee += (
            f" For one user within a client, ε = {round_up(statement['user_epsilon'])} at that δ."
        )
    if plan.mechanism.uses_secure_sum:
        statement["masks"] = settings.masks and not settings.pooled
        statement["dropouts"] = min((r.allowance.dropouts for r in plan.paid_rounds), default=0)
        statement["colluders"] = min((_colluders(plan, r) for r in plan.paid_rounds), default=0)
    outside = [*public_facts(settings, dataset, plan), *OUTSIDE]
    if plan.mechanism.noises_gradients and dataset.user_ids:  # a real server has no users
        outside.append(
            "the rounding of floating-point noise, which simulated dp-sgd uses for the embedding "
            "models in place of a real node's exact noise"
        )
    # A private choice does not say whether the item file lists every rated item.
    public_items = None
    if dataset.public_catalogue and not settings.private_items:
        public_items = dataset.public_items or "listed"
        outside.append(_PUBLIC_ITEMS[public_items])
    if public_items == "rated":
        guarantee += " Which items were rated is declared public."
    return statement | {
        "guarantee": guarantee,
        **describe_neighbours(settings, dataset, plan, events),
        **scope,
        "public_items": public_items,
        "warnings": list(uncovered),
        "outside_the_guarantee": outside,
        "clients": [
            {
                "users": client.users,
                "budget": None if client.epsilon == math.inf else client.epsilon,
                "epsilon": used,
                "releases": sum(event.count for event in charges),
            }
            for client, used, charges in zip(plan.clients, spent, events, strict=True)
        ],
    }


def published(statement: dict[str, Any]) -> dict[str, Any]:
    """The statement that goes with the model: a result's, without the warning that has a count."""
    return statement | {"warnings": [w for w in statement["warnings"] if LARGE_DELTA not in w]}


def _colluders(plan: PrivacyPlan, round_: RoundPlan) -> int:
    """A client that adds the whole noise itself needs no allowance to be safe from another."""
    is_whole = round_.allowance.shares(len(round_.weights)) == 1 and len(plan.clients) > 1
    return max(round_.allowance.colluders, int(is_whole))


def _holds_against(settings: Settings, plan: PrivacyPlan) -> str:
    if settings.pooled:
        return "an outsider who sees only the sums or the model (the users were pooled)"
    who = plan.mechanism.adversary
    if not plan.mechanism.uses_secure_sum:
        return who
    if not plan.paid_rounds:  # nothing was sent, so there is no protocol to trust
        return CLIENT.adversary
    smallest = min(plan.paid_rounds, key=lambda round_: len(round_.weights))
    colluders = min(_colluders(plan, round_) for round_ in plan.paid_rounds)
    if not settings.masks:
        who = "an outsider who sees only the sums or the model (masks were skipped)"
    clients = counted(len(smallest.weights), "client")
    return (
        f"{who}, with up to {smallest.allowance.dropouts} of a round's {clients} dropping out and "
        f"{colluders} colluding"
    )
