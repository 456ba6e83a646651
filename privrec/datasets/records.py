"""What a reader hands over: rows and item descriptions, before any filter."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


class Labels(NamedTuple):
    """A column of text: each row holds `names[code]`.

    The names are distinct and in `id_order`, so nothing downstream depends on the order of rows.
    """

    codes: np.ndarray
    names: list[str]


def id_order(name: str) -> tuple[int, str]:
    """The sort key of ids: shorter first, which puts whole numbers in numeric order."""
    return len(name), name


@dataclass(frozen=True, slots=True)
class Item:
    """One entry of an item file."""

    title: str = ""
    categories: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    text: str = ""  # its words become tags
    numbers: dict[str, float] = field(default_factory=dict)


@dataclass
class Records:
    """Interactions in the file's order. A user-item pair may be repeated."""

    name: str
    users: Labels
    items: Labels
    ratings: np.ndarray | None = None
    times: np.ndarray | None = None
    clients: Labels | None = None
    part: np.ndarray | None = None
    item_file: dict[str, Item] | None = None
    rating_scale: tuple[float, float] | None = None  # when the format fixes it
    dropped: dict[str, int] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
