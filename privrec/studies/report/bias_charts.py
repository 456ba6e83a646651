"""Who pays for the noise: each metric by group, and bias against accuracy."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

from privrec.studies.report import plotting
from privrec.studies.report.metric_names import (
    BIAS,
    BY_GROUP,
    GROUP_LOOKS,
    GROUP_NAMES,
    GROUPS_EXPLAINED,
    ITEM_GROUPS,
    NDCG,
    Metric,
    number,
)
from privrec.studies.report.page import COLOURS, DASHES, Bar, Bars, Chart, Line, Look, Plot
from privrec.studies.report.points import Bench, Point, grouped

_FEWEST_FOR_A_TREND = 3
_MOST_TRENDS = 12


def bias_explained() -> list[str]:
    return [GROUPS_EXPLAINED, " ".join(f"{metric.name} {metric.meaning}." for metric in BIAS)]


def group_charts(bench: Bench) -> list[Chart]:
    """Few sweeps get a chart each. Many get one for each metric, to be compared side by side."""
    sweeps, k = [sweep for sweep in bench.sweeps() if len(sweep) > 1], bench.points[0].k
    how = [
        plotting.NONE_EXPLAINED * any(bench.plain(sweep[0]) for sweep in sweeps),
        plotting.intervals_explained(bench.points),
    ]
    charts: list[Chart] = []
    if len(sweeps) <= 2:
        for sweep in sweeps:
            method = plotting.sweep_title(bench, sweep[0])
            panels = [p for each in BY_GROUP for p in _by_group(bench, "", sweep, *each)]
            title = f"Accuracy and bias against ε by group, {method}"
            charts += plotting.chart(bench, f"groups-epsilon {method}", title, how, panels)
        return charts
    for metric, groups in BY_GROUP:
        titled = [(plotting.sweep_title(bench, sweep[0]), sweep) for sweep in sweeps]
        panels = [panel for each in titled for panel in _by_group(bench, *each, metric, groups)]
        who = "items" if groups == ITEM_GROUPS else "users"
        name, title = (
            f"{metric.slug}-{who}-epsilon",
            f"{metric.label(k)} against ε by group of {who}",
        )
        sentences = [metric.explained(k), *how]
        charts += plotting.chart(bench, name, title, sentences, panels, folded=bool(charts))
    return charts


def _by_group(
    bench: Bench, title: str, sweep: Sequence[Point], metric: Metric, groups: Sequence[str]
) -> list[Plot]:
    lines = [
        line
        for group in ("", *groups)
        for line in plotting.sweep_line(
            bench, GROUP_NAMES[group], GROUP_LOOKS[group], sweep, metric.key, group
        )
    ]
    is_shown_elsewhere = metric == NDCG or groups == ITEM_GROUPS
    if is_shown_elsewhere and not any(
        p.mean(metric.key, g) is not None for p in sweep for g in groups
    ):
        return []
    of_items = ", by item" * (groups == ITEM_GROUPS)
    labels = plotting.epsilon_label(sweep[0]), metric.label(sweep[0].k) + of_items
    return [Plot(title, *labels, lines, "log")] if lines else []


def group_bars(compared: Sequence[tuple[str, str, Point]]) -> list[Bars]:
    """Each metric by group, for a few points, each with its label and colour."""
    panels = []
    for metric in (NDCG, *BIAS):
        listed = ["", *(group for each, groups in BY_GROUP if each == metric for group in groups)]
        groups = [group for group in listed if compared[0][2].mean(metric.key, group) is not None]
        bars = []
        for label, colour, point in compared:
            values = [point.mean(metric.key, group) for group in groups]
            bars.append(Bar(label, colour, values, [number(value) for value in values]))
        if groups:
            rows = [GROUP_NAMES[group] for group in groups]
            panels.append(Bars(metric.label(compared[0][2].k), "", rows, bars))
    return sorted(panels, key=lambda panel: -len(panel.rows))


def series_of(bench: Bench, points: Sequence[Point]) -> list[tuple[str, Look, list[Point]]]:
    """Private points by method, which has a colour, and by guarantee, which has a shape."""
    kinds = list(dict.fromkeys(point.guarantee for point in bench.private))
    series = []
    for (method, kind), members in grouped(points, lambda p: (p.method, p.guarantee)).items():
        assert kind
        place, index = bench.methods.index(method), kinds.index(kind)
        # Where guarantees do not need the shapes, or colours run out, methods get them too.
        shape = place if len(kinds) == 1 else index + len(kinds) * (place // len(COLOURS))
        dash = DASHES[index % len(DASHES)]
        look = Look(Look.number(place).colour, Look.number(shape).marker, dash)
        alike = [other for other in kinds if other and other.mechanism == kind.mechanism]
        label = f"{method} · {kind.mechanism}"
        label += f" per {kind.unit}" * (len({other.unit for other in alike}) > 1)
        label += f", δ = {kind.delta:g}" * (len({other.delta for other in alike}) > 1)
        series.append((label, look, members))
    return series


def trend_charts(bench: Bench) -> list[Chart]:
    series = [s for s in series_of(bench, bench.private) if len(s[2]) >= _FEWEST_FOR_A_TREND]
    k, panels = bench.points[0].k, []
    for metric in BIAS:
        lines = []
        for label, look, points in series[:_MOST_TRENDS]:
            for dots in _dots(replace(look, dash=""), points, metric):
                lines += [dots, _trend(label, look, dots)]
                plain = [bench.plain(points[0])]
                lines += _dots(Look(look.colour, "*", "", hollow=True, size=7), plain, metric)
        if lines:
            panels.append(Plot("", NDCG.label(k), metric.label(k), lines))
    sentences = [
        "Each mark is one private setting, and each line a least-squares fit through one method's.",
        "Hollow stars are the methods without privacy, and are not fitted."
        * any(bench.plain(points[0]) for *_, points in series),
        f"These are the first {_MOST_TRENDS} of {len(series)}." * (len(series) > _MOST_TRENDS),
    ]
    return plotting.chart(bench, "bias-accuracy", "Bias against accuracy", sentences, panels)


def _dots(look: Look, points: Sequence[Point | None], metric: Metric) -> list[Line]:
    lines = plotting.line_of("", look, points, lambda point: point.mean(NDCG.key), metric.key)
    return [replace(line, margins=()) for line in lines]


def _trend(label: str, look: Look, dots: Line) -> Line:
    if len(set(dots.x)) < _FEWEST_FOR_A_TREND:
        return replace(dots, label=label)
    slope, intercept = statistics.linear_regression(dots.x, dots.y)
    ends = [min(dots.x), max(dots.x)]
    return Line(label, replace(look, is_fit=True), ends, [intercept + slope * x for x in ends])
