"""Choosing ε from a verdict's runs: the answer, its range, and both in plain sentences."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from privrec.core.text import counted
from privrec.core.verdict_settings import VerdictSettings
from privrec.studies.checks import Check, attack_check, quality_checks
from privrec.studies.grid import StudyRun
from privrec.studies.labels import remarked, remarks
from privrec.studies.results import Estimate, Metrics
from privrec.studies.uncertainty import Uncertain

#: The one axis of a verdict's study, and the labels of its baselines.
AXIS, NON_PRIVATE, POPULARITY = "run", "no privacy", "popularity, no privacy"


def label_of(epsilon: float) -> str:
    return f"ε = {epsilon!r}".removesuffix(".0")


@dataclass(frozen=True)
class Candidate:
    """One ε against every bound."""

    epsilon: float
    #: Empty if a run failed.
    valid: list[Check]
    attack: Check

    @property
    def checks(self) -> list[Check]:
        return [*self.valid, self.attack]

    @property
    def is_useful(self) -> bool:
        return bool(self.valid) and not _missed(self.valid)

    @property
    def meets_bounds(self) -> bool:
        return self.is_useful and not self.attack.is_missed

    @property
    def is_ruled_out(self) -> bool:
        return not self.valid or any(each.is_clearly_missed for each in self.checks)

    @property
    def is_close(self) -> bool:
        return not self.is_ruled_out and any(each.is_close for each in self.checks)

    @property
    def attack_is_in_doubt(self) -> bool:
        """The top of the interval decides, so one that passes narrowly is in doubt too."""
        low, top = self.attack.interval or (0, 0)
        return low <= self.attack.bound < min(top + (top - low) / 2, 1)


def candidates_of(
    validated: Sequence[StudyRun], tested: Sequence[StudyRun], bounds: VerdictSettings, k: int
) -> list[Candidate]:
    """Of `tested`, only the attacks have a say, and they read training data alone."""
    return [
        Candidate(
            epsilon,
            _checked(validated, epsilon, bounds, k),
            attack_check(labelled(_attacked(validated, tested), label_of(epsilon)), bounds),
        )
        for epsilon in bounds.sweep
    ]


def possible(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Those that may be the smallest to meet the bounds: up to the first that clearly does."""
    found = []
    for each in (each for each in candidates if not each.is_ruled_out):
        found.append(each)
        if not each.is_close:
            break
    return found


def possible_answers(candidates: Sequence[Candidate]) -> list[float | None]:
    """Their values of ε, and then None if it may be that none will do."""
    rivals = possible(candidates)
    return [*(each.epsilon for each in rivals), *[None] * (not rivals or rivals[-1].is_close)]


def in_doubt(candidates: Sequence[Candidate]) -> list[Candidate]:
    """The close calls that decide the answer: the chosen ε and the one before, or the last two."""
    rivals = possible(candidates)
    end = next((i + 1 for i, each in enumerate(rivals) if each.meets_bounds), len(rivals))
    return [each for each in rivals[:end][-2:] if each.is_close or each.attack_is_in_doubt]


def _attacked(validated: Sequence[StudyRun], tested: Sequence[StudyRun]) -> list[StudyRun]:
    """The study's own runs, and the trials that a close call added an attack to."""
    return [*tested, *(each for each in validated if each.attack)]


def _checked(
    runs: Sequence[StudyRun], epsilon: float, bounds: VerdictSettings, k: int
) -> list[Check]:
    private, base = (labelled(runs, label) for label in (label_of(epsilon), NON_PRIVATE))
    has_failed = any(each.error for each in (*private, *base))
    return [] if has_failed else quality_checks(private, base, bounds, k)


def _mean_metrics(runs: Sequence[StudyRun]) -> Metrics:
    names = dict.fromkeys(name for each in runs for name in each.metrics)
    return {name: Estimate.of(each.metrics.get(name) for each in runs).mean for name in names}


def choose_epsilon(
    validated: Sequence[StudyRun],
    tested: Sequence[StudyRun],
    bounds: VerdictSettings,
    k: int,
    synthetic: bool,
) -> dict[str, Any]:
    """The verdict as it is stored."""
    tried = candidates_of(validated, tested, bounds, k)
    test = {each.epsilon: _checked(tested, each.epsilon, bounds, k) for each in tried}
    chosen, rivals = next((each for each in tried if each.meets_bounds), None), possible(tried)
    answers = possible_answers(tried)
    data = "validation data" + " (SYNTHETIC data)" * synthetic
    if chosen is None:
        # The nearest miss on each side: the most useful safe ε, and the safest useful one.
        safe = [each for each in tried if not each.attack.is_missed]
        useful = [each for each in tried if each.is_useful]
        nearest = [*safe[-1:], *useful[:1]] or [tried[0], tried[-1]]
        explained = [each for each in tried if each in (*nearest, *rivals[:1])]
        shown = max(nearest, key=lambda each: each.epsilon)
        lines = [
            f"No ε that was tried meets both the bounds on {data} and the bound on the attack: "
            "do not release."
        ]
    else:
        shown, explained = chosen, tried[: tried.index(chosen)][-1:] + [chosen] * chosen.is_close
        lines = [
            f"{label_of(chosen.epsilon)} is the smallest tried to meet the bounds on {data}, and "
            f"to keep the attack's AUC within {bounds.max_attack_auc:g}."
        ]
        if chosen is tried[0]:
            lines.append("A smaller ε may do as well: try some with --epsilons.")
    lines += map(_explain, explained)
    if len(answers) > 1:
        lines.insert(1 if chosen else len(lines), _describe_range(answers))
    lines += _on_test(shown.epsilon, test[shown.epsilon], tested, k, chosen is not None)
    lines += _on_attack(shown.epsilon, _attacked(validated, tested))
    if chosen is not None:
        lines.append(_how_to_release(chosen.epsilon, validated))
    for check in (check for check in shown.valid if check.is_too_small):
        lines.append(
            f"A group of {counted(check.users or 0, 'user')} is too small to tell, and decides "
            f"nothing: at {label_of(shown.epsilon)}, {check}."
        )
    if skipped := [check.name for check in shown.valid if check.value is None]:
        lines.append(f"Not defined for this data, and so not applied: {'; '.join(skipped)}.")
    return {
        "epsilon": chosen and chosen.epsilon,
        "range": [answers[0], answers[-1]],
        "possible": answers,
        "lines": lines,
        "criteria": bounds.model_dump(),
        "candidates": [
            {
                "epsilon": each.epsilon,
                "meets_bounds": each.meets_bounds,
                "is_close": each.is_close,
                "valid": [asdict(check) for check in each.valid],
                "test": [asdict(check) for check in test[each.epsilon]],
                "attack": asdict(each.attack),
            }
            for each in tried
        ],
    }


def _explain(candidate: Candidate) -> str:
    """The bounds that it misses. For a close call, how to settle the one most in doubt."""
    named, advice = [each for each in candidate.checks if each.is_missed], ""
    if candidate.is_close:
        worst = max(named or candidate.checks, key=lambda each: each.shortfall)
        named = [*(each for each in named if each is not worst), worst]
        advice = f" {worst.what_would_settle()}"
    reasons = "; ".join([*["a run failed"] * (not candidate.valid), *map(str, named)])
    return f"At {label_of(candidate.epsilon)}, {reasons}.{advice}"


def _describe_range(answers: Sequence[float | None]) -> str:
    low, *others = (label_of(each) for each in answers if each is not None)
    span = f"anything from {low} to {others[-1]}" if others else low
    nothing = ", or that no ε will do" * (answers[-1] is None)
    return f"It is a close call: the answer may be {span}{nothing}."


def labelled(runs: Sequence[StudyRun], label: str) -> list[StudyRun]:
    return [each for each in runs if each.labels[AXIS] == label]


def _missed(found: Sequence[Check]) -> str:
    return "; ".join(str(check) for check in found if check.is_missed)


def _on_test(
    epsilon: float, found: Sequence[Check], tested: Sequence[StudyRun], k: int, is_chosen: bool
) -> list[str]:
    label = label_of(epsilon)
    if not found or found[0].value is None:
        return [f"At {label} there is nothing to compare on test data: see the tables."]
    private, base, popular = (
        _mean_metrics(labelled(tested, x)) for x in (label, NON_PRIVATE, POPULARITY)
    )
    ndcg = f"ndcg@{k}"
    value = remarked(f"{private[ndcg]:.3f}", remarks(labelled(tested, label)))
    baseline = "failed" if popular.get(ndcg) is None else f"scores {popular[ndcg]:.3f}"
    lines = [
        f"On test data, NDCG@{k} at {label} is {value}: {found[0].value:.1%} of the "
        f"{base[ndcg]:.3f} without privacy. Popularity without privacy {baseline}."
    ]
    own, theirs = (Uncertain.of(labelled(tested, x), ndcg) for x in (label, POPULARITY))
    if own and theirs and (gain := own.minus(theirs)).value <= gain.margin:
        how = "does no better" if gain.value <= 0 else "is not clearly better"
        lines.append(f"So this model {how} than showing everyone the most popular items.")
    if is_chosen and (missed := _missed(found)):
        is_clear = any(each.is_clearly_missed for each in found)
        lines.append(f"There it misses{', within its margin of error' * (not is_clear)}: {missed}.")
    elif is_chosen:
        lines.append("It meets the bounds there too.")
    return lines


def _on_attack(epsilon: float, tested: Sequence[StudyRun]) -> list[str]:
    runs = labelled(tested, label_of(epsilon))
    auc, base = (_mean_metrics(x).get("attack_auc") for x in (runs, labelled(tested, NON_PRIVATE)))
    if auc is None:
        return []
    against = "" if base is None else f"{base:.3f} without privacy and "
    lines = [
        f"A membership attack reaches an AUC of {auc:.3f} there, against {against}0.5 by chance."
    ]
    if runs[0].settings.unit == "interaction":
        lines.append("It looked for single interactions. A whole user is far easier to find.")
    return lines


def _how_to_release(epsilon: float, validated: Sequence[StudyRun]) -> str:
    # A study skips the masks, which change no sum. A real run's guarantee is the one with them.
    label = label_of(epsilon)
    privacy = labelled(validated, label)[0].record["result"]["privacy"]
    return (
        f"Here {label} is for each {privacy['unit']}, with δ = {privacy['delta']:g}, under "
        f"--privacy {privacy['mechanism']}. For a model to release, and its full statement, give "
        f"privrec run the same settings and --epsilon {label.rpartition(' ')[2]}."
    )
