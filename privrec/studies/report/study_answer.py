"""What a study opens with."""

import math
from collections import Counter
from collections.abc import Sequence

from privrec.core.settings import DEFAULT_EPSILON
from privrec.core.text import counted
from privrec.studies.report import findings
from privrec.studies.report.attack_charts import question
from privrec.studies.report.metric_names import NDCG, number
from privrec.studies.report.page import Grid
from privrec.studies.report.plotting import clients_note
from privrec.studies.report.points import Bench, Point, grouped
from privrec.studies.stored import StoredStudy

_MOST_SENTENCES = 6
#: A guarantee with fewer points than this share of the commonest one's is a side study.
_MAIN_SHARE = 1 / 3


def study_answer(study: StoredStudy, benches: Sequence[Bench]) -> dict[str, list[str]]:
    answer = {"Verdict": list(study.verdict["lines"])} if study.verdict else {}
    if not benches:
        return answer | {"No figures": ["No run has finished, so there is nothing to show yet."]}
    leaders = [(b, point) for b in benches for point in _leaders(b, headline_epsilon(study))]
    shown = leaders[:_MOST_SENTENCES]
    accuracy = [f"For {_where(b, p)}, {findings.accuracy_words(b, p)}" for b, p in shown]
    if any(len({p.method for p in bench.private}) > 1 for bench in benches):
        is_swept = len({point.epsilon for bench in benches for point in bench.private}) > 1
        near = f" at its ε nearest to {headline_epsilon(study):g}" * is_swept
        accuracy.insert(0, f"Of several methods, the most accurate{near} is named here.")
    if len(shown) < len(leaders):
        accuracy.append("The tables below have the rest.")
    baselines = {
        "no run of that method without privacy": [bench.plain(point) for bench, point in shown],
        "no popularity baseline": [bench.popularity for bench in benches],
    }
    if lacking := [name for name, found in baselines.items() if not any(found)]:
        accuracy.append(f"The study has {', and '.join(lacking)}.")
    losses = [(b, p, findings.group_words(p, b.plain(p))) for b, p in shown if p.guarantee]
    return answer | {
        "Guarantee": findings.guarantee_sentences([p for b in benches for p in b.points]),
        "Accuracy": accuracy,
        "Attack": _attack_sentences(benches),
        "Who lost most": [f"For {_where(b, p)}, {words}" for b, p, words in losses if words]
        or ["Not known: that takes figures by group, both with and without privacy."],
    }


def headline_epsilon(study: StoredStudy) -> float:
    """The verdict's ε, or else that of a run with default settings."""
    if not study.verdict:
        return DEFAULT_EPSILON
    return study.verdict["epsilon"] or max(c["epsilon"] for c in study.verdict["candidates"])


def _nearest(points: Sequence[Point], epsilon: float) -> Point:
    return min(points, key=lambda p: abs(math.log(p.epsilon / epsilon)) if p.epsilon else math.inf)


def _most_accurate(points: Sequence[Point]) -> Point:
    return max(points, key=lambda point: point.mean(NDCG.key) or 0)


def _leaders(bench: Bench, epsilon: float) -> list[Point]:
    """For each main guarantee, its most accurate method near this ε."""
    if not bench.private:
        return [_most_accurate(bench.points)]
    sizes = Counter(point.guarantee for point in bench.private)
    near = [_nearest(sweep, epsilon) for sweep in bench.sweeps()]
    leaders = []
    for kind, points in grouped(near, lambda point: point.guarantee).items():
        if sizes[kind] >= _MAIN_SHARE * max(sizes.values()):
            # A method must not win by having a far larger ε than the others.
            most = 1.25 * _nearest(points, epsilon).epsilon
            leaders.append(_most_accurate([point for point in points if point.epsilon <= most]))
    return leaders


def _where(bench: Bench, point: Point) -> str:
    how = f"at {point.level}" if point.guarantee else "without privacy"
    clients = f" with {counted(point.clients, 'client')}" * bool(clients_note(bench, point))
    return f"{point.method} on {bench.name}{clients}, {how}"


def _attack_sentences(benches: Sequence[Bench]) -> list[str]:
    attacked = [(b, p, p.attack) for b in benches for p in b.points if p.attack]
    measured = [each for each in attacked if each[2]["auc"] is not None]
    if not measured:
        return ["There were too few users to measure it." if attacked else "No run was attacked."]
    sentences = [f"It asked: “{question(measured[0][2])}” An AUC of 0.5 is chance."]
    for is_private, found in grouped(measured, lambda each: bool(each[1].guarantee)).items():
        bench, point, attack = max(found, key=lambda x: (findings.beats_ceiling(x[2]), x[2]["auc"]))
        count = sum(findings.leaks(each) for *_, each in found)
        sentences.append(
            f"{'With' if is_private else 'Without'} privacy it beat chance in {count} of "
            f"{counted(len(found), 'setting')}. It did best on {_where(bench, point)}: "
            f"{findings.auc_words(attack)}.{findings.ceiling_words(attack)}"
        )
    if not all(findings.leaks(each) for *_, each in measured):
        sentences.append("An attack that finds no leak does not prove that there is none.")
    return sentences


def at_a_glance(bench: Bench, epsilon: float) -> list[Grid]:
    """Each method and guarantee near one ε. Columns that no row defines are left out."""
    rows = []
    for point in (_nearest(sweep, epsilon) for sweep in bench.sweeps()):
        plain, auc = bench.plain(point), point.mean("attack_auc")
        shares = findings.group_shares(point, plain)
        worst = next(iter(shares)) if len(shares) > 1 else ""
        rows.append(
            {
                "Method": point.method + clients_note(bench, point),
                "Guarantee": point.level,
                NDCG.label(point.k): point.estimate(NDCG.key).text(),
                "Of no privacy": _percent(findings.kept(point, plain)),
                "Of popularity": _percent(findings.kept(point, bench.popularity)),
                "Group that kept least": worst and f"{worst}, {shares[worst]:.0%}",
                "Attack AUC": "" if auc is None else number(auc),
            }
        )
    if len(rows) < 2:
        return []
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    lines = [columns, *([row[name] for name in columns] for row in rows)]
    is_swept = len({point.epsilon for point in bench.private}) > 1
    caption = f"Each method is shown at its ε nearest to {epsilon:g}." * is_swept
    return [Grid(bench.name, lines, 2, caption)]


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"
