"""Holding each ε against the bounds of a verdict, and putting the answer into words."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from privrec.studies.outcomes import Figures, Outcome
from privrec.studies.tables import Estimate
from privrec.studies.verdict_settings import VerdictSettings

USER_GROUPS = ("niche", "diverse", "blockbuster")
#: The one axis of a verdict's study, and the labels of its baselines.
AXIS, PLAIN, POPULAR = "run", "no privacy", "popularity, no privacy"


def label_of(epsilon: float) -> str:
    return f"ε = {epsilon!r}".removesuffix(".0")


@dataclass(frozen=True)
class Check:
    name: str
    #: None where the data does not define it. Such a bound is not applied.
    value: float | None
    bound: float
    is_floor: bool
    is_share: bool = True

    @property
    def is_missed(self) -> bool:
        if self.value is None:
            return False
        return self.value < self.bound if self.is_floor else self.value > self.bound

    def __str__(self) -> str:
        style = ".1%" if self.is_share else ".3f"
        wanted = f"at {'least' if self.is_floor else 'most'} {self.bound:{style}}"
        return f"{self.name} is {self.value:z{style}} ({wanted} wanted)"


def mean_figures(outcomes: Sequence[Outcome]) -> Figures:
    names = dict.fromkeys(name for each in outcomes for name in each.figures)
    return {name: Estimate.of(each.figures.get(name) for each in outcomes).mean for name in names}


def checks(private: Figures, plain: Figures, bounds: VerdictSettings, k: int) -> list[Check]:
    """The first is that of accuracy."""

    def share(name: str) -> float | None:
        new, old = private.get(name), plain.get(name)
        return new / old if new is not None and old else None

    lift, plain_lift = (each.get(f"popularity_lift@{k}") for each in (private, plain))
    lift_rise = None if lift is None or plain_lift is None else lift - plain_lift
    worse = share(f"miscalibration@{k}")
    return [
        Check("the NDCG kept", share(f"ndcg@{k}"), bounds.keep, True),
        *(
            Check(
                f"the NDCG kept by {who} users", share(f"ndcg@{k}/{who}"), bounds.keep_group, True
            )
            for who in USER_GROUPS
        ),
        Check("the coverage kept", share(f"coverage@{k}"), bounds.keep_coverage, True),
        Check("the rise in popularity lift", lift_rise, bounds.max_lift_rise, False, False),
        Check(
            "the rise in miscalibration",
            None if worse is None else worse - 1,
            bounds.max_miscalibration_rise,
            False,
        ),
    ]


def judge(
    validated: Sequence[Outcome],
    tested: Sequence[Outcome],
    bounds: VerdictSettings,
    k: int,
    synthetic: bool,
) -> dict[str, Any]:
    """The verdict as it is stored. Only `validated` has a say in the choice."""

    def checked(outcomes: Sequence[Outcome], epsilon: float) -> list[Check]:
        private, plain = (_runs(outcomes, label) for label in (label_of(epsilon), PLAIN))
        if any(each.error for each in (*private, *plain)):
            return []
        return checks(mean_figures(private), mean_figures(plain), bounds, k)

    valid = {epsilon: checked(validated, epsilon) for epsilon in bounds.sweep}
    test = {epsilon: checked(tested, epsilon) for epsilon in bounds.sweep}
    meets = {e: bool(found) and not _missed(found) for e, found in valid.items()}
    chosen = next((epsilon for epsilon in bounds.sweep if meets[epsilon]), None)
    shown = chosen or bounds.sweep[-1]
    lines = [
        *_choice(chosen, valid, " (SYNTHETIC data)" * synthetic),
        *_on_test(shown, test[shown], tested, k, chosen is not None),
    ]
    if skipped := [check.name for check in valid[shown] if check.value is None]:
        lines.append(f"Not defined for this data, and so not applied: {'; '.join(skipped)}.")
    candidates = [
        {
            "epsilon": epsilon,
            "meets_bounds": meets[epsilon],
            "valid": [asdict(check) for check in valid[epsilon]],
            "test": [asdict(check) for check in test[epsilon]],
        }
        for epsilon in bounds.sweep
    ]
    criteria = bounds.model_dump()
    return {"epsilon": chosen, "lines": lines, "criteria": criteria, "candidates": candidates}


def _runs(outcomes: Sequence[Outcome], label: str) -> list[Outcome]:
    return [each for each in outcomes if each.cell.labels[AXIS] == label]


def _missed(found: Sequence[Check]) -> str:
    return "; ".join(str(check) for check in found if check.is_missed)


def _choice(chosen: float | None, valid: dict[float, list[Check]], label: str) -> list[str]:
    def why_not(epsilon: float) -> str:
        return f"At {label_of(epsilon)}, {_missed(valid[epsilon]) or 'a run failed'}."

    if chosen is None:
        return [
            f"No ε that was tried meets the bounds on validation data{label}.",
            why_not(max(valid)),
        ]
    lower = max((epsilon for epsilon in valid if epsilon < chosen), default=None)
    return [
        f"{label_of(chosen)} is the smallest tried to meet the bounds on validation data{label}.",
        why_not(lower) if lower else "A smaller ε may do as well: try some with --epsilons.",
    ]


def _on_test(
    epsilon: float, found: Sequence[Check], tested: Sequence[Outcome], k: int, is_chosen: bool
) -> list[str]:
    label = label_of(epsilon)
    if not found or found[0].value is None:
        return [f"At {label} there is nothing to compare on test data: see the tables."]
    private, plain, popular = (mean_figures(_runs(tested, x)) for x in (label, PLAIN, POPULAR))
    ndcg = f"ndcg@{k}"
    baseline = "failed" if popular.get(ndcg) is None else f"scores {popular[ndcg]:.3f}"
    lines = [
        f"On test data, NDCG@{k} at {label} is {private[ndcg]:.3f}: {found[0].value:.1%} of the "
        f"{plain[ndcg]:.3f} without privacy. Popularity without privacy {baseline}."
    ]
    if (private[ndcg] or 0) <= (popular.get(ndcg) or 0):
        lines.append("So this model does no better than showing everyone the most popular items.")
    if is_chosen:
        missed = _missed(found)
        lines.append(f"There it misses: {missed}." if missed else "It meets the bounds there too.")
    leak, plain_leak = private.get("attack_auc"), plain.get("attack_auc")
    if leak is not None and plain_leak is not None:
        lines.append(
            f"A membership attack reaches an AUC of {leak:.3f}, against {plain_leak:.3f} without "
            "privacy and 0.5 by chance."
        )
    # A study skips the masks, which change no sum. A real run's guarantee is the one with them.
    privacy = _runs(tested, label)[0].record["result"]["privacy"]
    lines.append(
        f"Here {label} is for each {privacy['unit']}, with δ = {privacy['delta']:g}, under "
        f"--privacy {privacy['mechanism']}. For a model to release, and its full statement, give "
        f"privrec run the same settings and --epsilon {label.rpartition(' ')[2]}."
    )
    return lines
