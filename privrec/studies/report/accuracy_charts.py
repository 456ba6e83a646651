"""Accuracy against ε, against the number of clients, and during training."""

from collections.abc import Sequence

from privrec.core.text import counted
from privrec.studies.report import plotting
from privrec.studies.report.metric_names import NDCG, Metric, number
from privrec.studies.report.page import COLOURS, Bar, Bars, Chart, Line, Look, Plot
from privrec.studies.report.points import NO_PRIVACY, Bench, Key, Point, at_usual_clients, grouped

_MOST_BARS = 40
_MOST_CURVES = 4
_WHOLE_CATALOGUE = "The whole catalogue is ranked."


def accuracy_charts(bench: Bench) -> list[Chart]:
    sweeps = _longer_than_one(grouped(bench.private, lambda p: (p.method, p.guarantee, p.clients)))
    scalings = _longer_than_one(grouped(bench.points, lambda p: (p.method, p.level)))
    charts = _against_epsilon(bench, sweeps, NDCG, _WHOLE_CATALOGUE)
    for metric in _sampled(bench):
        how = "Held-back items are ranked among sampled negatives only, which flatters any model."
        charts += _against_epsilon(bench, sweeps, metric, how)
    shown = [point for points in (*sweeps, *scalings) for point in points]
    beside = {bench.plain(point) for point in shown} | ({bench.popularity} if shown else set())
    others = [point for point in bench.points if point not in {*shown, *beside}]
    return [*charts, *_against_clients(bench, scalings), *_one_by_one(bench, others, bool(shown))]


def _longer_than_one(groups: dict[Key, list[Point]]) -> list[list[Point]]:
    return [points for points in groups.values() if len(points) > 1]


def _sampled(bench: Bench) -> list[Metric]:
    names = (name for point in bench.points for name in point.result["metrics"])
    protocols = dict.fromkeys(name.partition("[")[2][:-1] for name in names if "[" in name)
    return [Metric(f"ndcg@K[{p}]", f"Sampled NDCG@K ({p})", "") for p in protocols]


def _against_epsilon(
    bench: Bench, sweeps: Sequence[list[Point]], metric: Metric, how: str
) -> list[Chart]:
    counts = sorted({sweep[0].clients for sweep in sweeps})
    by_clients, label = len(counts) > 1, metric.label(bench.points[0].k)
    panels = []
    for members in grouped(sweeps, lambda s: (s[0].method * by_clients, s[0].guarantee)).values():
        lines, first = [], members[0][0]
        for sweep in members:
            name, index = sweep[0].method, bench.methods.index(sweep[0].method)
            if by_clients:
                name, index = counted(sweep[0].clients, "client"), counts.index(sweep[0].clients)
            lines += plotting.sweep_line(bench, name, Look.number(index), sweep, metric.key)
        if lines and first.guarantee:
            title = (
                f"{first.method} · " if by_clients else "privacy: "
            ) + first.guarantee.mechanism
            title += "" if by_clients else plotting.clients_note(bench, first)
            lines += plotting.popularity_level(bench, metric.key)
            panels.append(Plot(title, plotting.epsilon_label(first), label, lines, "log"))
    sentences = [
        "A smaller ε is a stronger guarantee.",
        how,
        plotting.NONE_EXPLAINED * any(bench.plain(sweep[0]) for sweep in sweeps),
        plotting.intervals_explained(bench.points),
    ]
    name = f"{metric.slug}-epsilon"
    return plotting.chart(bench, name, f"{label} against ε", sentences, panels, metric != NDCG)


def _against_clients(bench: Bench, scalings: Sequence[list[Point]]) -> list[Chart]:
    firsts = [points[0] for points in scalings]
    names, label = plotting.level_names(firsts), NDCG.label(bench.points[0].k)
    looks, panels = plotting.level_looks(names), []
    for method, members in grouped(scalings, lambda points: points[0].method).items():
        by_level = {points[0].level: points for points in members}
        lines = [
            line
            for level, name in names.items()
            for line in plotting.line_of(
                name, looks[level], by_level.get(level, ()), lambda p: p.clients, NDCG.key
            )
        ]
        if lines:
            lines += plotting.popularity_level(bench, NDCG.key)
            panels.append(Plot(method, "Clients", label, lines, "log"))
    sentences = [
        "The same users are dealt to more and more clients.",
        plotting.intervals_explained(bench.points),
    ]
    title = f"{label} against the number of clients"
    units = plotting.guarantees_explained(firsts)
    return plotting.chart(bench, "ndcg-clients", title, sentences, panels, footnote=units)


def _one_by_one(bench: Bench, points: Sequence[Point], are_the_rest: bool) -> list[Chart]:
    """Settings that lie on no curve."""
    points = [point for point in points if point.mean(NDCG.key) is not None]
    if len(points) < 2:
        return []
    shown = sorted(points, key=lambda point: -(point.mean(NDCG.key) or 0))[:_MOST_BARS]
    names, label = plotting.level_names(shown), NDCG.label(shown[0].k)
    rows = [f"{p.method} · {names[p.level]}{plotting.clients_note(bench, p)}" for p in shown]
    found = [point.estimate(NDCG.key) for point in shown]
    means, margins = [each.mean for each in found], [each.margin or 0 for each in found]
    bar = Bar("", COLOURS[0], means, [number(mean) for mean in means], margins)
    sentences = [
        f"These are the best {len(shown)} of {len(points)}." * (len(shown) < len(points)),
        _WHOLE_CATALOGUE,
        plotting.intervals_explained(shown),
    ]
    title = f"{label} of {'the other settings' if are_the_rest else 'each setting'}"
    panel, units = Bars("", label, rows, [bar]), plotting.guarantees_explained(shown)
    return plotting.chart(bench, "ndcg", title, sentences, [panel], footnote=units)


def curve_line(label: str, look: Look, point: Point) -> list[Line]:
    curve = point.result.get("curve", [])
    rounds, values = [each["round"] for each in curve], [each["valid_ndcg"] for each in curve]
    return [Line(label, look, rounds, values)] if len(curve) > 1 else []


def curve_panel(title: str, lines: Sequence[Line], k: int) -> list[Plot]:
    return [Plot(title, "Round", f"Validation {NDCG.label(k)}", lines, "whole")] if lines else []


def training_charts(bench: Bench) -> list[Chart]:
    groups = []
    for sweep in bench.sweeps():
        last = len(sweep) - 1
        chosen = {round(step * last / (_MOST_CURVES - 1)) for step in range(_MOST_CURVES)}
        groups.append((plotting.sweep_title(bench, sweep[0]), [sweep[i] for i in sorted(chosen)]))
    private = {point.method for point in bench.private}
    for method, points in grouped(bench.points, lambda point: point.method).items():
        groups += [] if method in private else [(method, at_usual_clients(points))]
    levels = sorted({p.epsilon for _, points in groups for p in points if p.guarantee})[::-1]
    panels = []
    for title, points in groups:
        plain = bench.plain(points[0])
        lines = curve_line(NO_PRIVACY, plotting.PLAIN_LOOK, plain) if plain else []
        for point in (each for each in points[::-1] if each.guarantee):
            look = Look.number(levels.index(point.epsilon))
            lines += curve_line(f"ε = {point.epsilon:g}", look, point)
        unit = f" · ε per {points[0].guarantee.unit}" if points[0].guarantee else ""
        panels += curve_panel(title + unit, lines, points[0].k)
    sentences = [
        f"Accuracy after each round of the first seed, at up to {_MOST_CURVES} values of ε.",
        "It is measured on the validation items of a fixed sample of users.",
    ]
    return plotting.chart(bench, "training", "Training curves", sentences, panels)
