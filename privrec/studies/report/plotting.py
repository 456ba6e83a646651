"""Steps that the charts of every section share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from privrec.core.text import counted
from privrec.studies.report.page import GREY, INK, Chart, Line, Look, Panel
from privrec.studies.report.points import NO_PRIVACY, Bench, Point, grouped

MOST_PANELS = 16
PLAIN_LOOK = Look(INK, "o", "--", hollow=True)
NONE_EXPLAINED = "Hollow marks at “none” are the same method without privacy."


def line_of(
    label: str,
    look: Look,
    points: Iterable[Point | None],
    x: Callable[[Point], float | None],
    metric: str,
    group: str = "",
) -> list[Line]:
    """A line through those points that define the figure, or nothing if none does."""
    found = [(x(point), point.estimate(metric, group)) for point in points if point]
    values = [
        (at, y.mean, y.margin or 0) for at, y in found if at is not None and y.mean is not None
    ]
    return [Line(label, look, *zip(*sorted(values), strict=True))] if values else []


def sweep_line(
    bench: Bench, label: str, look: Look, sweep: Sequence[Point], metric: str, group: str = ""
) -> list[Line]:
    """A figure against ε, ending in the same method without privacy."""
    lines = line_of(label, look, sweep, lambda point: point.epsilon or None, metric, group)
    end = replace(look, dash="", hollow=True)
    plain = line_of("", end, [bench.plain(sweep[0])], lambda point: point.epsilon, metric, group)
    return lines and lines + plain


def popularity_level(bench: Bench, metric: str) -> list[Line]:
    value = bench.popularity.mean(metric) if bench.popularity else None
    label = f"popularity, {NO_PRIVACY}"
    return [] if value is None else [Line(label, Look(GREY, dash=":"), (), [value])]


def epsilon_label(point: Point) -> str:
    assert point.guarantee
    return f"ε for each {point.guarantee.unit}, δ = {point.guarantee.delta:g}"


def sweep_title(bench: Bench, point: Point) -> str:
    assert point.guarantee
    return f"{point.method} · {point.guarantee.mechanism}{clients_note(bench, point)}"


def clients_note(bench: Bench, point: Point) -> str:
    """The number of clients, where the study has several."""
    varies = len({each.clients for each in bench.private or bench.points}) > 1
    return f" · {counted(point.clients, 'client')}" * varies


def level_names(points: Sequence[Point]) -> dict[str, str]:
    """A short name for each level of privacy, weakest first. It says all that differs."""
    private = [(p, p.guarantee) for p in points if p.guarantee]
    kinds = list(dict.fromkeys(guarantee for _, guarantee in private))
    names = {p.level: NO_PRIVACY for p in points if not p.guarantee}
    for point, kind in sorted(private, key=lambda each: (kinds.index(each[1]), -each[0].epsilon)):
        names[point.level] = (
            f"{kind.mechanism}, ε = {point.epsilon:g}"
            + f" per {kind.unit}" * (len({each.unit for each in kinds}) > 1)
            + f", δ = {kind.delta:g}" * (len({each.delta for each in kinds} - {0}) > 1)
        )
        if noise := point.result["config"]["noise_multiplier"]:
            names[point.level] += f" (noise {noise:g})"
    return names


def level_looks(names: dict[str, str]) -> dict[str, Look]:
    private = [level for level in names if level != NO_PRIVACY]
    return {NO_PRIVACY: PLAIN_LOOK} | {x: Look.number(i) for i, x in enumerate(private)}


def guarantees_explained(points: Sequence[Point]) -> str:
    kinds = dict.fromkeys(point.guarantee for point in points if point.guarantee)
    alike = grouped(kinds, lambda kind: f"ε is for each {kind.unit}, with δ = {kind.delta:g}")
    return " ".join(
        f"Under {' and '.join(kind.mechanism for kind in each)}, {words}."
        for words, each in alike.items()
    )


def intervals_explained(points: Sequence[Point]) -> str:
    if any(len(point.runs) > 1 for point in points):
        return "Values are means over seeds, and whiskers are 95% intervals."
    return "Each value is from one run, so there are no intervals."


def chart(
    bench: Bench,
    name: str,
    title: str,
    sentences: Sequence[str],
    panels: Sequence[Panel],
    folded: bool = False,
    footnote: str = "",
) -> list[Chart]:
    """A chart, or nothing if the data support no panel."""
    if len(panels) > MOST_PANELS:
        sentences = [*sentences, f"These are the first {MOST_PANELS} of {len(panels)} panels."]
    caption, shown = " ".join(filter(None, sentences)), panels[:MOST_PANELS]
    found = Chart(
        f"{name} {bench.name}", f"{title}: {bench.name}", caption, shown, folded, footnote
    )
    return [found] if panels else []
