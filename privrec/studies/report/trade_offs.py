"""The best trade-offs: settings that no other beats on accuracy and on ε, or on bias."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from privrec.studies.report import plotting
from privrec.studies.report.bias_charts import series_of
from privrec.studies.report.metric_names import COVERAGE, LIFT, NDCG, number
from privrec.studies.report.page import INK, Block, Grid, Line, Look, Plot
from privrec.studies.report.points import Bench, Point, at_usual_clients, grouped

_FEWEST_POINTS = 3
_CAPTION = (
    "Up and to the left is better. Rings mark the Pareto front: nothing to the left of a ring is "
    "as accurate. Mechanisms differ in whom they trust. The front is read off these same figures, "
    "so it flatters its members a little."
)
Cost = Callable[[Point], float | None]


def pareto_front(points: Sequence[Point], cost: Cost) -> list[Point]:
    """Those that are more accurate than every other of no greater cost, by rising cost."""
    scored = [(cost(point), point.mean(NDCG.key), point) for point in points]
    defined = [(x, y, point) for x, y, point in scored if x is not None and y is not None]
    front, best = [], -1.0
    for _, accuracy, point in sorted(defined, key=lambda each: (each[0], -each[1])):
        if accuracy > best:
            front.append(point)
            best = accuracy
    return front


def _epsilon(point: Point) -> float | None:
    return point.epsilon or None


def _lift(point: Point) -> float | None:
    lift = point.mean(LIFT.key)
    return None if lift is None else abs(lift)


def trade_offs(bench: Bench) -> list[Block]:
    """One front for each unit, as ε of different units cannot be compared."""
    blocks: list[Block] = []
    for unit, all_points in grouped(bench.private, lambda p: p.result["privacy"]["unit"]).items():
        points = at_usual_clients(all_points)  # their number is seldom a choice
        if len(points) < _FEWEST_POINTS:
            continue
        title = f"The best trade-offs, with ε per {unit}{plotting.clients_note(bench, points[0])}"
        label, panels = NDCG.label(points[0].k), []
        if len({point.epsilon for point in points}) > 1:
            panels.append(
                Plot("", f"ε for each {unit}", label, _scatter(bench, points, _epsilon), "log")
            )
        panels.append(
            Plot("", "Popularity lift, distance from 0", label, _scatter(bench, points, _lift))
        )
        panels, units = [p for p in panels if p.lines], plotting.guarantees_explained(points)
        for chart in plotting.chart(
            bench, f"trade-offs {unit}", title, [_CAPTION], panels, footnote=units
        ):
            blocks += [chart, _table(bench, points)]
    return blocks


def _table(bench: Bench, points: Sequence[Point]) -> Grid:
    fronts = {"ε": pareto_front(points, _epsilon), "lift": pareto_front(points, _lift)}
    metrics = NDCG, LIFT, COVERAGE
    lines = [["Method", "Guarantee", "Best for its", *(m.label(points[0].k) for m in metrics)]]
    for point in sorted(points, key=lambda point: point.epsilon):
        if best_for := [name for name, front in fronts.items() if point in front]:
            figures = (number(point.mean(metric.key)) for metric in metrics)
            lines.append([point.method, point.level, " and ".join(best_for), *figures])
    return Grid(f"The settings on these fronts: {bench.name}", lines, 3, folded=True)


def _scatter(bench: Bench, points: Sequence[Point], cost: Cost) -> list[Line]:
    lines = [
        replace(line, margins=())
        for label, look, members in series_of(bench, points)
        for line in plotting.line_of(label, replace(look, dash=""), members, cost, NDCG.key)
    ]
    for front in plotting.line_of("", Look(), pareto_front(points, cost), cost, NDCG.key):
        x, y = ([value for value in each for _ in range(2)] for each in (front.x, front.y))
        rings = replace(
            front, label="Pareto front", look=Look(INK, "o", "", True, size=9), margins=()
        )
        lines = [Line("", Look("#BBBBBB"), x[1:], y[:-1]), *lines, rings]
    return lines
