"""What a report shows, as plain values. Drawing and HTML are made from these alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

#: Okabe and Ito's colours, with a wine red for their yellow, which is faint on white.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#882255", "#777777")
INK, GREY = "#222222", "#8A8A8A"
MARKERS = "os^DvPX<>p"
DASHES = ("-", "--", ":", "-.")


@dataclass(frozen=True)
class Look:
    colour: str = INK
    marker: str = ""
    dash: str = "-"
    hollow: bool = False
    size: float = 4
    #: A fitted line shows its marker in the legend only.
    is_fit: bool = False

    @staticmethod
    def number(index: int) -> "Look":
        """Neighbours differ in shape too, so that they can be told apart in grey."""
        return Look(COLOURS[index % len(COLOURS)], MARKERS[index % len(MARKERS)])


@dataclass(frozen=True)
class Line:
    #: Lines with one label share an entry of the legend. Without a label there is none.
    label: str
    look: Look
    #: On an axis of ε, infinity stands for no privacy. With no x, the line is a level at y[0].
    x: Sequence[float]
    y: Sequence[float]
    #: Half the width of each value's interval.
    margins: Sequence[float] = ()


@dataclass(frozen=True)
class Plot:
    title: str
    x_label: str
    y_label: str
    lines: Sequence[Line]
    scale: Literal["linear", "whole", "log", "log-log"] = "linear"


@dataclass(frozen=True)
class Bar:
    label: str
    colour: str
    #: One for each row; None where it is not defined.
    values: Sequence[float | None]
    #: What is written beside each.
    texts: Sequence[str]
    margins: Sequence[float] = ()


@dataclass(frozen=True)
class Bars:
    title: str
    x_label: str
    rows: Sequence[str]
    bars: Sequence[Bar]


@dataclass(frozen=True)
class HeatMap:
    title: str
    x_label: str
    rows: Sequence[str]
    columns: Sequence[str]
    values: Sequence[Sequence[float | None]]
    #: The values of the lightest and the darkest colour.
    limits: tuple[float, float]


Panel = Plot | Bars | HeatMap


@dataclass(frozen=True)
class Chart:
    #: Names its files.
    name: str
    title: str
    caption: str
    panels: Sequence[Panel]
    #: Shown only on a click, in a long report.
    folded: bool = False
    #: Drawn in the figure, which may be used without its caption.
    footnote: str = ""


@dataclass(frozen=True)
class Grid:
    title: str
    #: The header, then the rows.
    lines: Sequence[Sequence[str]]
    #: How many columns at the left hold words, not numbers.
    words: int = 1
    caption: str = ""
    folded: bool = False


@dataclass(frozen=True)
class Command:
    text: str


Block = str | Chart | Grid | Command


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Page:
    title: str
    subtitle: str
    #: Sentences, under each heading of the opening answer.
    answer: dict[str, list[str]]
    sections: Sequence[Section]
    #: What a reader must know before any figure.
    alerts: Sequence[str]
    synthetic: bool

    @property
    def charts(self) -> list[Chart]:
        return [b for section in self.sections for b in section.blocks if isinstance(b, Chart)]
