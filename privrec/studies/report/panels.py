"""Drawing each kind of panel on its axes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import ScaledTranslation

from privrec.studies.report.labels import fitted, log_ticks, tick_label, width_of
from privrec.studies.report.page import GREY, INK, Bars, HeatMap, Look, Plot
from privrec.studies.report.points import grouped

_MOST_MARKS = 12
#: The room at the right of an axis of ε for the runs without privacy, in inches.
_NONE = 0.4
Limits = tuple[float, float]


def line_style(look: Look) -> dict[str, Any]:
    return {
        "color": look.colour,
        "marker": look.marker,
        "linestyle": look.dash or "none",
        "linewidth": 1.3,
        "markersize": look.size + look.hollow,
        "markeredgewidth": 0.9,
        "markerfacecolor": "none" if look.hollow else look.colour,
    }


def shared_limits(plots: Sequence[Plot]) -> dict[str, Limits]:
    """Panels of one figure share its range. A wide interval may run off, and squash nothing."""
    limits = {}
    for label, alike in grouped(plots, lambda plot: plot.y_label).items():
        lines = [line for plot in alike for line in plot.lines]
        values = [y for line in lines for y in line.y]
        low, high = min(values), max(values)
        span = max(high - low, 0.05 * abs(high)) or 1
        widest = max((margin for line in lines for margin in line.margins), default=0)
        pad = 0.07 * span + min(widest, 0.15 * span) + (span - (high - low)) / 2
        limits[label] = max(low - pad, -0.03 * span if low >= 0 else -math.inf), high + pad
    return limits


def _inches(axes: Axes) -> float:
    return axes.bbox.width / axes.figure.dpi


def draw_plot(axes: Axes, plot: Plot, limits: Limits) -> None:
    """Logarithmic axes are drawn as linear ones over logarithms, which is several times quicker."""
    is_log, is_log_log = plot.scale.startswith("log"), plot.scale == "log-log"
    x_values = {x for line in plot.lines for x in line.x}
    none_at = _log_axis(axes, x_values) if is_log else math.inf
    for line in plot.lines:
        look = line_style(replace(line.look, marker="") if line.look.is_fit else line.look)
        if not line.x:
            axes.axhline(line.y[0], **look)
            continue
        x = np.minimum(np.log(line.x), none_at) if is_log else np.array(line.x)
        y = np.log(line.y) if is_log_log else np.array(line.y)
        every = (
            math.ceil(len(x) / _MOST_MARKS * 2) if line.look.dash and len(x) > _MOST_MARKS else 1
        )
        axes.plot(x, y, markevery=every, **look)
        if any(line.margins):
            ends = y - line.margins, y + line.margins
            axes.vlines(x, *ends, color=line.look.colour, linewidth=0.8, alpha=0.5)
    if is_log_log:
        axes.set_yticks(axes.get_xticks(), [text.get_text() for text in axes.get_xticklabels()])
        axes.set_ylim(axes.get_xlim())
    else:
        axes.set_ylim(limits)
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], min_n_ticks=3))
        axes.ticklabel_format(axis="y", useOffset=False)
    if not is_log:
        is_whole = plot.scale == "whole"
        axes.xaxis.set_major_locator(
            MaxNLocator(int(2.4 * _inches(axes)), steps=[1, 2, 5, 10], integer=is_whole)
        )
        axes.ticklabel_format(axis="x", useOffset=False)
    axes.set_xlabel(plot.x_label, size=7.5)
    axes.set_ylabel(plot.y_label, size=7.5)
    axes.tick_params(labelsize=7, length=2)
    axes.grid(axis="both" if is_log_log else "y")


def _log_axis(axes: Axes, values: set[float]) -> float:
    """Set the ticks and the range, and return the place of the runs without privacy."""
    finite, has_none = values - {math.inf}, math.inf in values
    low, high = math.log(min(finite)), math.log(max(finite))
    inches = _inches(axes) - 0.2 - _NONE * has_none
    per_inch = (high - low or 1) / inches
    ticks = {math.log(tick): tick_label(tick) for tick in log_ticks(finite, inches)}
    end = high + _NONE * per_inch * has_none
    if has_none:
        ticks[end] = "none"
        axes.axvline((high + end) / 2, color="#CCCCCC", linewidth=0.7)
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.set_xlim(low - 0.1 * per_inch, end + 0.1 * per_inch)
    return end


def row_labels(panel: Bars | HeatMap) -> list[str]:
    return [fitted(row, 70, 2) for row in panel.rows]


def column_labels(panel: HeatMap) -> list[str]:
    return [fitted(column, 14, 4) for column in panel.columns]


def _name_rows(axes: Axes, panel: Bars | HeatMap) -> None:
    axes.set_yticks(range(len(panel.rows)), row_labels(panel))
    axes.set_ylim(len(panel.rows) - 0.5, -0.5)
    axes.set_xlabel(panel.x_label, size=7.5)
    axes.tick_params(labelsize=7.5, length=0)
    axes.spines["left"].set_visible(False)


def draw_bars(axes: Axes, panel: Bars) -> None:
    thickness, ends = 0.8 / len(panel.bars), [0.0]
    beside = axes.transData + ScaledTranslation(0.03, 0, axes.figure.dpi_scale_trans)
    for index, bar in enumerate(panel.bars):
        for row, (value, text) in enumerate(zip(bar.values, bar.texts, strict=True)):
            y, length = row - 0.4 + (index + 0.5) * thickness, value or 0
            margin = bar.margins[row] if bar.margins else 0
            corner = 0, y - 0.45 * thickness
            axes.add_artist(Rectangle(corner, length, 0.9 * thickness, color=bar.colour, lw=0))
            if margin:
                axes.plot([length - margin, length + margin], [y, y], color=INK, linewidth=0.8)
            ends += [length, length + margin]
            axes.text(
                max(length + margin, 0), y, text, transform=beside, size=6.5, va="center_baseline"
            )
    room = max(width_of(text) for bar in panel.bars for text in bar.texts) / _inches(axes)
    low, span = min(ends), max(ends) - min(ends) or 1
    axes.set_xlim(low, low + span / (1 - room))
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.axvline(0, color=GREY, linewidth=0.8)
    _name_rows(axes, panel)


def draw_heat_map(axes: Axes, panel: HeatMap) -> None:
    """Each cell holds its number, so no colour bar is needed."""
    low, high = panel.limits
    for y, row in enumerate(panel.values):
        for x, value in enumerate(row):
            shade = 0.0 if value is None else max((value - low) / (high - low), 0.0)
            fill = "white" if value is None else colormaps["Blues"](0.06 + 0.9 * shade)
            axes.add_artist(Rectangle((x - 0.5, y - 0.5), 1, 1, facecolor=fill, edgecolor="white"))
            text, colour = "–" if value is None else f"{value:.3f}", "white" if shade > 0.6 else INK
            axes.text(x, y, text, color=colour, size=7.5, ha="center", va="center")
    axes.set_xticks(range(len(panel.columns)), column_labels(panel))
    axes.set_xlim(-0.5, len(panel.columns) - 0.5)
    axes.spines["bottom"].set_visible(False)
    _name_rows(axes, panel)
