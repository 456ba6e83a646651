"""The answer in plain sentences."""

from collections.abc import Sequence
from typing import Any

from privrec.core.text import counted, round_up
from privrec.studies.report.metric_names import NDCG, USER_GROUPS
from privrec.studies.report.points import Bench, Point, grouped

UNPROTECTED = (
    "This report holds evaluation figures that were computed from the raw data. No privacy "
    "guarantee covers them."
)
_FEW_USERS = 30


def kept(point: Point, baseline: Point | None, group: str = "") -> float | None:
    """A point's NDCG as a share of a baseline's, over the seeds that both have."""
    name = f"ndcg@{point.k}" + (f"/{group}" if group else "")
    theirs = {run.cell.seed: run.figures.get(name) for run in (baseline.runs if baseline else ())}
    pairs = [(run.figures.get(name), theirs.get(run.cell.seed)) for run in point.runs]
    both = [(own, base) for own, base in pairs if own is not None and base is not None]
    total = sum(base for _, base in both)
    return sum(own for own, _ in both) / total if total else None


def accuracy_words(bench: Bench, point: Point) -> str:
    """As in “NDCG@10 is 0.1: 80% of the 0.125 without privacy”."""
    baselines = {"without privacy": bench.plain(point), "of popularity": bench.popularity}
    compared = [
        f"{share:.0%} of the {baseline.mean(NDCG.key):.3f} {name}"
        for name, baseline in baselines.items()
        if baseline and baseline is not point and (share := kept(point, baseline)) is not None
    ]
    text = f"{NDCG.label(point.k)} is {point.estimate(NDCG.key).text()}"
    text += f": {', and '.join(compared)}." if compared else "."
    share = kept(point, bench.popularity) if point is not bench.popularity else None
    if share is not None and share <= 1:
        text += " That is no better than showing everyone the most popular items."
    return text


def group_shares(point: Point, plain: Point | None) -> dict[str, float]:
    """The share of NDCG that each group of users kept, from the smallest."""
    shares = {g: share for g in USER_GROUPS if (share := kept(point, plain, g)) is not None}
    return dict(sorted(shares.items(), key=lambda each: each[1]))


def group_words(point: Point, plain: Point | None) -> str:
    """Empty unless there are groups to compare."""
    shares = group_shares(point, plain)
    if len(shares) < 2:
        return ""
    (worst, share), *others = shares.items()
    users = point.result["groups"][worst]["users"]
    if round(share, 2) >= 1:
        text = f"no group of users lost accuracy: {worst} users kept least, at {share:.0%} of"
    else:
        text = f"{worst} users lost most: they keep {share:.0%} of"
    rest = " and ".join(f"{value:.0%} for {group}" for group, value in others)
    text += f" their NDCG without privacy, against {rest} users."
    if users < _FEW_USERS:
        text += f" That group has only {counted(users, 'user')}, so its figure is rough."
    if (tail := kept(point, plain, "tail")) is not None:
        text += f" Tail items keep {tail:.0%}."
    return text


def auc_words(attack: dict[str, Any]) -> str:
    low, high = attack["intervals"]["auc"]
    interval = f"{attack['confidence']:.0%} interval {low:.3f} to {high:.3f}"
    return f"an AUC of {attack['auc']:.3f} ({interval})"


def leaks(attack: dict[str, Any]) -> bool:
    return attack["intervals"]["auc"][0] > 0.5


def beats_ceiling(attack: dict[str, Any]) -> bool:
    return bool(attack["ceiling"]) and attack["intervals"]["auc"][0] > attack["ceiling"]["auc"]


def ceiling_words(attack: dict[str, Any]) -> str:
    if beats_ceiling(attack):
        return " That beats the ceiling that ε sets: check the mechanism with privrec audit."
    if attack["ceiling"]:
        return f" The guarantee allows at most {attack['ceiling']['auc']:.3f}."
    is_private = attack["privacy"]["unit"] is not None
    return " A guarantee for one interaction does not cover a whole user." * is_private


def guarantee_sentences(points: Sequence[Point]) -> list[str]:
    sentences = []
    private = [point for point in points if point.guarantee]
    for kind, members in grouped(private, lambda point: point.guarantee).items():
        assert kind
        statements = [run.record["result"]["privacy"] for p in members for run in p.runs]
        low, high = (pick(point.epsilon for point in members) for pick in (min, max))
        span = f"ε = {low:g}" if low == high else f"ε from {low:g} to {high:g}"
        text = (
            f"Under --privacy {kind.mechanism}, {span} with δ = {kind.delta:g}, for each "
            f"{kind.unit} over one whole run, against {_adversaries(statements)}."
        )
        if of_users := [each["user_epsilon"] for each in statements if "user_epsilon" in each]:
            text += f" For one user within a client, ε is up to {round_up(max(of_users))}."
        if any(len({c["budget"] for c in each["clients"]}) > 1 for each in statements):
            text += " Where clients' budgets differ, ε is the largest."
        sentences.append(text)
    return sentences or ["None: every run was trained without privacy."]


def _adversaries(statements: Sequence[dict[str, Any]]) -> str:
    stated = list(dict.fromkeys(each["holds_against"] for each in statements))
    who = list(dict.fromkeys(each.partition(", with up to")[0] for each in stated))
    if len(who) == len(stated):
        return ", or ".join(stated)
    return f"{', or '.join(who)}, with each run's own allowance for dropouts and colluders"
