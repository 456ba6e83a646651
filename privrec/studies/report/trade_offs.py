"""The best trade-offs: settings that no other beats on accuracy and on ε, or on bias."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from privrec.studies.report import plotting
from privrec.studies.report.bias_charts import series_of
from privrec.studies.report.metric_names import COVERAGE, LIFT, NDCG, number
from privrec.studies.report.page import INK, Block, Grid, Line, Look, Plot
from privrec.studies.report.points import Bench, Point, at_usual_clients, grouped

_FEWEST_POINTS = 3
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
    k, panels, rows = bench.points[0].k, [], []
    for unit, all_points in grouped(bench.private, lambda p: p.result["privacy"]["unit"]).items():
        points = at_usual_clients(all_points)  # their number is seldom a choice
        if len(points) < _FEWEST_POINTS:
            continue
        title = f"Each {unit} protected{plotting.clients_note(bench, points[0])}"
        if len({point.epsilon for point in points}) > 1:
            lines = _scatter(bench, points, _epsilon)
            panels.append(Plot(title, f"ε for each {unit}", NDCG.label(k), lines, "log"))
        lines = _scatter(bench, points, _lift)
        panels.append(Plot(title, "Popularity lift, distance from 0", NDCG.label(k), lines))
        fronts = {"ε": pareto_front(points, _epsilon), "lift": pareto_front(points, _lift)}
        for point in sorted(points, key=lambda point: point.epsilon):
            if best_for := [name for name, front in fronts.items() if point in front]:
                method = point.method + plotting.clients_note(bench, point)
                figures = (number(point.mean(metric.key)) for metric in (NDCG, LIFT, COVERAGE))
                words = [method, str(point.guarantee), " and ".join(best_for)]
                rows.append([*words, f"{point.epsilon:g}", *figures])
    sentences = [
        "Up and to the left is better. The steps join the Pareto front: nothing to the left of a",
        "mark on it is as accurate. Mechanisms differ in δ and in whom they trust. The front is",
        "read off these same figures, so it flatters its members a little.",
    ]
    panels = [panel for panel in panels if panel.lines]
    charts = plotting.chart(bench, "trade-offs", "The best trade-offs", sentences, panels)
    header = ["Method", "Guarantee", "Best for its", "ε", NDCG.label(k), LIFT.name, COVERAGE.name]
    table = Grid(f"Settings on a front: {bench.name}", [header, *rows], 3, folded=True)
    return [*charts, table] if charts else []


def _scatter(bench: Bench, points: Sequence[Point], cost: Cost) -> list[Line]:
    lines = [
        replace(line, margins=())
        for label, look, members in series_of(bench, points)
        for line in plotting.line_of(label, replace(look, dash=""), members, cost, NDCG.key)
    ]
    for front in plotting.line_of("", Look(), pareto_front(points, cost), cost, NDCG.key):
        x, y = ([value for value in each for _ in range(2)] for each in (front.x, front.y))
        lines.insert(0, Line("Pareto front", Look(INK), x[1:], y[:-1]))
    return lines
