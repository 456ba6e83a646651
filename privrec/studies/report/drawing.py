"""Laying a chart out and saving it. Sizes are in inches.

The layout is computed from the texts' lengths, as matplotlib's own would draw each panel again.
"""

import io
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from matplotlib import style
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from privrec.studies.report import panels as painters
from privrec.studies.report.labels import CHARACTER, LINE, fitted, width_of
from privrec.studies.report.page import GREY, INK, Bars, Chart, HeatMap, Panel, Plot

_STYLE = {
    "text.parse_math": False,  # a label may hold dollar signs
    "font.size": 8,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#777777",
    "axes.axisbelow": True,
    "grid.color": "#E8E8E8",
    "text.color": INK,
    "svg.fonttype": "none",
    "svg.hashsalt": "privrec",
    "pdf.fonttype": 42,  # publishers refuse Type 3
}
#: No dates, so that the same figures give the same bytes.
_METADATA = {"svg": {"Date": None}, "pdf": {"CreationDate": None}, "png": {}}
_PAGE_WIDTH = 10.6
_LEAST_WIDTH, _LEAST_MAP_WIDTH = 4.0, 1.15
_LEGEND_ROWS = 6
_PAD = 0.12
#: A plot's width and height, by how many stand side by side.
_PLOT_SIZES = {1: (4.6, 2.8), 2: (3.5, 2.4), 3: (2.5, 1.85), 4: (1.72, 1.55)}


@dataclass(frozen=True)
class _Box:
    """A panel's axes, and the room for labels at their left and below."""

    left: float
    width: float
    height: float
    below: float


def render(chart: Chart, formats: Sequence[str]) -> dict[str, bytes]:
    files = {}
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        # An SVG leaves such letters to the browser's fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = _figure(chart)
        for kind in formats:
            content = io.BytesIO()
            figure.savefig(content, format=kind, dpi=150, metadata=_METADATA[kind])
            files[kind] = content.getvalue()
    return files


def _figure(chart: Chart) -> Figure:
    count = len(chart.panels)
    boxes = [_box(panel, count) for panel in chart.panels]
    left, inner = max(box.left for box in boxes), max(box.width for box in boxes)
    step = left + inner + 2 * _PAD
    rows = math.ceil(count / max(1, int(_PAGE_WIDTH / step)))
    columns = math.ceil(count / rows)
    entries = _legend(chart.panels)
    widest = max(map(width_of, (label for label, _ in entries)), default=0) + 0.55
    wanted = min(math.ceil(len(entries) / _LEGEND_ROWS), int(_PAGE_WIDTH / widest))
    width = max(columns * step, wanted * widest + 2 * _PAD, _LEAST_WIDTH)
    across = max(1, min(len(entries), int((width - _PAD) / widest)))
    if sum(width_of(label) + 0.55 for label, _ in entries) < width:
        across = max(1, len(entries))
    heading = fitted(chart.title, int(width / CHARACTER / 1.35), 3)
    titles = [fitted(panel.title, int(inner / CHARACTER / 1.1), 3) for panel in chart.panels]
    legend_top = _PAD + 1.25 * LINE * _lines(heading)
    tops, height = [], legend_top + math.ceil(len(entries) / across) * (LINE + 0.03) + _PAD
    for start in range(0, count, columns):
        tops.append(height + _PAD + LINE * max(map(_lines, titles[start : start + columns])))
        height = tops[-1] + max(box.height + box.below for box in boxes[start : start + columns])
    footnote = fitted(chart.footnote, int(width / CHARACTER), 6)
    height += LINE * _lines(footnote)
    figure = Figure(figsize=(width, height))
    # Nothing is bold, as a PDF takes as long to embed each font as to draw six panels.
    figure.text(_PAD / width, 1 - 0.08 / height, heading, va="top", size=10.5)
    figure.text(_PAD / width, 0.06 / height, footnote, va="bottom", size=7, color="#555555")
    limits = painters.shared_limits([panel for panel in chart.panels if isinstance(panel, Plot)])
    for index, (panel, box) in enumerate(zip(chart.panels, boxes, strict=True)):
        x, y = index % columns * step + left, height - tops[index // columns] - box.height
        axes = figure.add_axes((x / width, y / height, box.width / width, box.height / height))
        axes.set_title(titles[index], loc="left", size=8.5, y=1, pad=5)
        if isinstance(panel, Plot):
            painters.draw_plot(axes, panel, limits[panel.y_label])
        elif isinstance(panel, Bars):
            painters.draw_bars(axes, panel)
        else:
            painters.draw_heat_map(axes, panel)
    if entries:
        corner = (0.04 / width, 1 - legend_top / height)
        handles, blanks = [handle for _, handle in entries], ["x"] * len(entries)
        legend = figure.legend(
            handles, blanks, loc="upper left", bbox_to_anchor=corner, ncols=across, frameon=False
        )
        for text, (label, _) in zip(legend.get_texts(), entries, strict=True):
            text.set_text(label)  # given at once, one that starts with _ would be dropped
    return figure


def _lines(text: str) -> int:
    return len(text.splitlines())


def _box(panel: Panel, count: int) -> _Box:
    if isinstance(panel, Plot):
        across = 3 if count in (5, 6, 9) else min(count, 4)
        return _Box(0.65, *_PLOT_SIZES[across], 0.5)
    rows = painters.row_labels(panel)
    left = max(map(width_of, rows)) + 2 * _PAD
    row_height = LINE * max(map(_lines, rows)) + 0.08
    if isinstance(panel, HeatMap):
        columns = painters.column_labels(panel)
        cell = max(0.45, max(map(width_of, columns)) + _PAD, _LEAST_MAP_WIDTH / len(columns))
        below = 0.2 + LINE * (max(map(_lines, columns)) + bool(panel.x_label))
        return _Box(left, cell * len(columns), (row_height + 0.04) * len(rows), below)
    row_height = max(row_height, 0.125 * len(panel.bars) + 0.08)
    below = 0.35 + LINE * bool(panel.x_label)
    return _Box(left, 3.8 if count == 1 else 1.8, row_height * len(rows), below)


def _legend(panels: Sequence[Panel]) -> list[tuple[str, Artist]]:
    entries: dict[str, Artist] = {}
    lines = [line for panel in panels if isinstance(panel, Plot) for line in panel.lines]
    for line in sorted(lines, key=lambda line: line.look.colour == GREY):  # yardsticks go last
        entries.setdefault(line.label, Line2D([], [], **painters.line_style(line.look)))
    for panel in panels:
        for bar in panel.bars if isinstance(panel, Bars) else ():
            entries.setdefault(bar.label, Patch(color=bar.colour))
    return [(fitted(label, 72, 1), handle) for label, handle in entries.items() if label]
