"""How much of its budget each client spent."""

from privrec.core.text import round_up
from privrec.studies.report import plotting
from privrec.studies.report.page import COLOURS, GREY, Bar, Bars, Block, Line, Look, Panel, Plot
from privrec.studies.report.points import Bench, Point, grouped

_MOST_NAMED = 12
_MOST_SETTINGS = 6
#: Calibration may leave this share of a budget unspent.
_SLACK = 0.02
BUDGET_EXPLAINED = "The guarantee is that of the client who spent most."


def budget_panel(title: str, point: Point) -> Panel:
    clients, label = point.result["privacy"]["clients"], plotting.epsilon_label(point)
    series = [("spent", COLOURS[0], [client["epsilon"] for client in clients])]
    if all(client["budget"] is not None for client in clients):
        series.insert(0, ("budget", GREY, [client["budget"] for client in clients]))
    if len(clients) <= _MOST_NAMED:
        names = [client["name"] for client in point.result["clients"]]
        rows = [f"client {name}" if name.isdecimal() else name for name in names]
        bars = [Bar(*each, [round_up(value) for value in each[2]]) for each in series]
        return Bars(title, label, rows, bars)
    ranked = sorted(zip(*(values for *_, values in series), strict=True))
    places = range(1, len(ranked) + 1)
    lines = [
        Line(name, Look(colour, "o", "") if name == "spent" else Look(colour), places, values)
        for (name, colour, _), values in zip(series, zip(*ranked, strict=True), strict=True)
    ]
    return Plot(title, "Clients, from the smallest budget", label, lines, "whole")


def budget_charts(bench: Bench) -> list[Block]:
    """Only where clients differ, or leave some budget: else there is nothing to see."""
    uneven = [point for point in bench.private if not _is_even(point)]
    if not uneven:
        said = f"On {bench.name}, every client spent its run's ε, to within {_SLACK:.0%}."
        return [said] if bench.private else []
    patterns = [alike[0] for alike in grouped(uneven, _pattern).values()]
    names = plotting.level_names(patterns)
    panels = [
        budget_panel(f"{p.method} · {names[p.level]}{plotting.clients_note(bench, p)}", p)
        for p in patterns[:_MOST_SETTINGS]
    ]
    sentences = [
        BUDGET_EXPLAINED,
        f"Clients differ, or leave some budget, in {len(uneven)} of {len(bench.private)} private",
        "settings. The first seed is shown, and settings that spend alike are shown once.",
        f"These are the first {len(panels)} of {len(patterns)}." * (len(panels) < len(patterns)),
    ]
    return [*plotting.chart(bench, "budgets", "Each client's budget use", sentences, panels)]


def _is_even(point: Point) -> bool:
    clients = (c for run in point.runs for c in run.record["result"]["privacy"]["clients"])
    return all(client["epsilon"] >= (1 - _SLACK) * point.epsilon for client in clients)


def _pattern(point: Point) -> tuple:
    clients = point.result["privacy"]["clients"]
    return point.guarantee, *((client["budget"], f"{client['epsilon']:.2g}") for client in clients)
