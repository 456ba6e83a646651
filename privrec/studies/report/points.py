"""A point: the runs that differ in their seed alone, and the points that can be compared."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from privrec.core.settings import DEFAULT_CLIENTS
from privrec.core.text import round_up
from privrec.studies.outcomes import Outcome
from privrec.studies.tables import Estimate

Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")
NO_PRIVACY = "no privacy"


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


@dataclass(frozen=True)
class Guarantee:
    """All of a guarantee but ε. Values of ε share a curve only if they share this."""

    mechanism: str
    unit: str
    delta: float

    def __str__(self) -> str:
        return f"per {self.unit} ({self.mechanism}, δ = {self.delta:g})"


@dataclass(frozen=True, eq=False)
class Point:
    #: Finished runs, one for each seed.
    runs: Sequence[Outcome]
    model: str
    #: What else sets it apart, besides its data, its privacy and its number of clients.
    variant: tuple[str, ...] = ()

    @property
    def result(self) -> dict[str, Any]:
        return self.runs[0].record["result"]

    @property
    def method(self) -> str:
        return ", ".join((self.model, *self.variant))

    @property
    def clients(self) -> int:
        return len(self.result["clients"])

    @property
    def k(self) -> int:
        return self.result["config"]["top_k"]

    @cached_property
    def guarantee(self) -> Guarantee | None:
        privacy = self.result["privacy"]
        if privacy["mechanism"] == "none":
            return None
        delta = max(run.record["result"]["privacy"]["delta"] for run in self.runs)
        return Guarantee(privacy["mechanism"], privacy["unit"], delta)

    @cached_property
    def epsilon(self) -> float:
        """The worst-off client's in any seed, never understated. Infinite without privacy.

        Calibration stops a little short of a budget, by an amount that differs between runs, so
        a budget that was kept stands for what was spent.
        """
        if self.guarantee is None:
            return math.inf
        statements = [run.record["result"]["privacy"] for run in self.runs]
        spent = max(each["epsilon"] for each in statements)
        budget = max(c["budget"] or 0 for each in statements for c in each["clients"])
        is_calibrated = self.result["config"]["noise_multiplier"] is None
        return float(round_up(max(spent, budget) if is_calibrated else spent))

    @property
    def level(self) -> str:
        return f"ε = {self.epsilon:g} {self.guarantee}" if self.guarantee else NO_PRIVACY

    @property
    def attack(self) -> dict[str, Any] | None:
        """That of the first seed that was attacked."""
        return next((run.record["attack"] for run in self.runs if run.record.get("attack")), None)

    def estimate(self, metric: str, group: str = "") -> Estimate:
        """`metric` has `@K` for the length of a list."""
        name = metric.replace("@K", f"@{self.k}") + (f"/{group}" if group else "")
        return Estimate.of(run.figures.get(name) for run in self.runs)

    def mean(self, metric: str, group: str = "") -> float | None:
        return self.estimate(metric, group).mean


@dataclass(frozen=True)
class Bench:
    """Points that were judged alike on the same data, so that their figures can be compared."""

    name: str
    points: Sequence[Point]

    @property
    def private(self) -> list[Point]:
        return [point for point in self.points if point.guarantee]

    @property
    def methods(self) -> list[str]:
        return list(dict.fromkeys(point.method for point in (*self.private, *self.points)))

    @cached_property
    def popularity(self) -> Point | None:
        found = [p for p in self.points if not p.guarantee]
        found = [p for p in found if p.result["config"]["model"] == "popularity"]
        return min(found, key=lambda point: len(point.variant), default=None)

    def plain(self, point: Point) -> Point | None:
        """The same method without privacy, with as many clients if there is a choice."""
        found = [
            other
            for other in self.points
            if not other.guarantee
            and other.model == point.model
            and set(other.variant) <= set(point.variant)
        ]
        return min(
            found, key=lambda p: (-len(p.variant), abs(p.clients - point.clients)), default=None
        )

    def sweeps(self) -> list[list[Point]]:
        """For each method and guarantee, its points by rising ε, at one number of clients."""
        groups = grouped(self.private, lambda point: (point.method, point.guarantee))
        usual = Counter(point.clients for point in at_usual_clients(self.private))
        return [
            sorted(at_usual_clients(points, *usual), key=lambda point: point.epsilon)
            for points in groups.values()
        ]


def at_usual_clients(points: Sequence[Point], wanted: int = DEFAULT_CLIENTS) -> list[Point]:
    """Those at the number of clients that has the most points; of several, nearest `wanted`."""
    groups = grouped(points, lambda point: point.clients)
    ranked = sorted(groups, key=lambda n: (-len(groups[n]), abs(math.log(n / wanted))))
    return groups[ranked[0]] if ranked else []
