"""What membership inference found: heat maps over the grid, and ROC curves."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from privrec.core.text import counted
from privrec.studies.report import plotting
from privrec.studies.report.page import GREY, Chart, HeatMap, Line, Look, Plot
from privrec.studies.report.points import Bench, Point, at_usual_clients, grouped

#: Each figure's name, and its value by chance.
ATTACK_FIGURES = {
    "auc": ("AUC", 0.5),
    "accuracy": ("balanced accuracy", 0.5),
    "tpr_at_1pct_fpr": ("true-positive rate at 1% false positives", 0.01),
}
ROC_EXPLAINED = (
    "The share of members found, against the share of non-members wrongly accused. The axes are "
    "logarithmic, as a few confident guesses are what does harm."
)
#: Darkest is at least this far above chance, so that noise does not look like a leak.
_LEAST_RANGE = 0.2


def question(attack: dict[str, Any]) -> str:
    return f"Was this {attack['unit']} in the training data?"


def attack_charts(bench: Bench) -> list[Chart]:
    attacked = [point for point in bench.points if point.attack]
    if not attacked:
        return []
    about = f"{question(attacked[0].attack or {})} {plotting.guarantees_explained(attacked)}"
    maps = [chart for name in ATTACK_FIGURES for chart in _heat_maps(bench, attacked, name, about)]
    return [*maps[:1], *_roc_curves(bench, attacked, about), *maps[1:]]


def _heat_maps(bench: Bench, points: Sequence[Point], name: str, about: str) -> list[Chart]:
    words, chance = ATTACK_FIGURES[name]
    values = {p: value for p in points if (value := p.mean(f"attack_{name}")) is not None}
    if len(values) < 2:
        return []
    limits = chance, max(chance + _LEAST_RANGE, *values.values())
    by_clients = len({point.clients for point in values}) > 1
    # Where the noise is fixed, each method has its own values of ε, and they can share no rows.
    apart = by_clients or any(p.result["config"]["noise_multiplier"] for p in values)
    names, panels = plotting.level_names(list(values)), []
    for title, members in grouped(values, lambda point: point.method * apart).items():
        members.sort(key=lambda point: point.clients)
        found = {(p.level, str(p.clients) if apart else p.method): values[p] for p in members}
        levels = [level for level in names if any(level == row for row, _ in found)]
        columns = list(dict.fromkeys(column for _, column in found))
        cells = [[found.get((level, column)) for column in columns] for level in levels]
        rows = [names[level] for level in levels]
        panels.append(HeatMap(title, "Clients" * apart, rows, columns, cells, limits))
    sentences = [f"Chance is {chance:g}, and darker is a larger leak."]
    return plotting.chart(
        bench, f"attack-{name}", f"Attack {words}", sentences, panels, name != "auc", about
    )


def roc_line(label: str, look: Look, roc: dict[str, Any], curve: str = "tpr") -> list[Line]:
    found = [(x, y) for x, y in zip(roc["fpr"], roc.get(curve) or (), strict=False) if y > 0]
    rates = [x for x, _ in found], [y for _, y in found]
    return [Line(label, look, *rates)] if found else []


def roc_panel(title: str, lines: Sequence[Line]) -> list[Plot]:
    if not lines:
        return []
    ends = [min(line.x[0] for line in lines), 1]
    lines = [*lines, Line("chance", Look(GREY, dash=":"), ends, ends)]
    return [Plot(title, "False-positive rate", "True-positive rate", lines, "log-log")]


def _roc_curves(bench: Bench, points: Sequence[Point], about: str) -> list[Chart]:
    curves = {point: roc for point in points if (roc := (point.attack or {}).get("roc"))}
    groups = [at_usual_clients(each) for each in grouped(curves, lambda p: p.method).values()]
    names = plotting.level_names([point for group in groups for point in group])
    looks, panels = plotting.level_looks(names), []
    for group in groups:
        group.sort(key=lambda point: list(names).index(point.level))
        lines = [
            line
            for p in group
            for line in roc_line(names[p.level], replace(looks[p.level], hollow=False), curves[p])
        ]
        panels += roc_panel(f"{group[0].method} · {counted(group[0].clients, 'client')}", lines)
    return plotting.chart(
        bench, "attack-roc", "ROC curves", [ROC_EXPLAINED], panels, footnote=about
    )
