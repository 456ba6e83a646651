"""Who masks with whom, and how many shares recover a secret."""

import operator
from dataclasses import dataclass
from functools import cached_property

from privrec.core.errors import InputError


@dataclass(frozen=True)
class Topology:
    """The public shape of a round: its clients, and how many may drop out or collude.

    The clients sit on a ring in order of id, joined as a Harary graph. Such a graph of degree k
    stays connected when any k - 1 clients are removed, so the guarantee has no failure
    probability. `neighbours` raises the degree above the least that is safe.
    """

    clients: tuple[int, ...]
    dropouts: int
    colluders: int
    neighbours: int | None = None

    def __post_init__(self) -> None:
        count = len(self.clients)
        if count == 0:
            raise InputError("A secure sum needs at least one client.")
        if self.ring[0] < 0 or len(set(self.ring)) != count:
            raise InputError("Client ids must be distinct and not negative.")
        if self.dropouts < 0 or self.colluders < 0:
            raise InputError("The numbers of dropouts and colluders must not be negative.")
        if self.dropouts + self.colluders >= count:
            raise InputError(
                f"{self.dropouts} dropouts and {self.colluders} colluders leave no honest survivor "
                f"among {count} clients. Lower them to at most {count - 1} together."
            )
        least = min(self.dropouts + self.colluders + 1, count - 1)
        if self.neighbours is not None and self.neighbours < least:
            raise InputError(
                f"{self.dropouts} dropouts and {self.colluders} colluders need at least {least} "
                f"neighbours, not {self.neighbours}. Raise the neighbours or lower the others."
            )

    @cached_property
    def ring(self) -> tuple[int, ...]:
        """The client ids in ascending order. A client's index here is its seat."""
        return tuple(sorted(map(operator.index, self.clients)))

    @property
    def min_survivors(self) -> int:
        """The fewest inputs that a released sum may hold."""
        return len(self.clients) - self.dropouts

    @property
    def threshold(self) -> int:
        """How many shares recover a secret: one more than the colluders can hold.

        A dropout loses at most dropouts - 1 of its neighbours and has at least
        dropouts + colluders of them, so this many always remain.
        """
        return self.colluders + 1

    @cached_property
    def degree(self) -> int:
        """How many neighbours each client has."""
        count = len(self.clients)
        # Degree 1 would be separate pairs, and would expose each pair's sum.
        degree = max(self.dropouts + self.colluders + 1, self.neighbours or 0, 2)
        if degree % 2 and count % 2:  # No regular graph has both odd.
            degree += 1
        return min(degree, count - 1)

    def adjacent(self, seat: int) -> list[int]:
        """The seats of the neighbours of `seat`, in ascending order."""
        count, reach = len(self.clients), self.degree // 2
        offsets = [*range(-reach, 0), *range(1, reach + 1)]
        if self.degree % 2:
            offsets.append(count // 2)
        return sorted((seat + offset) % count for offset in offsets)
