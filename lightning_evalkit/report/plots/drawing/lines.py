"""Draws a `LineChart`."""

from collections import Counter
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from lightning_evalkit.report.plots.charts import ChartLine, LineChart
from lightning_evalkit.report.plots.drawing.legends import LegendContent, LegendEntry
from lightning_evalkit.report.plots.drawing.style import ink, label_axes, light_grid, series_marker, series_style

# A line along an end of the range stays clear of the axis.
_MARGIN = 0.02
_REFERENCE_DASHES = ((0, (5, 3)), "-", (0, (1, 2)), (0, (6, 2, 1, 2)))


def draw_lines(ax: Axes, chart: LineChart) -> LegendContent:
    label_axes(ax, chart.title, chart.x_label, chart.y_label)
    light_grid(ax, "both")
    low, high = chart.y_range
    margin = _MARGIN * (high - low)
    ax.set(xlim=(-_MARGIN, 1 + _MARGIN), ylim=(low - margin, high + margin))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))

    num_bands = sum(line.deviation is not None for line in chart.lines)
    band_opacity = 0.2 if num_bands <= 3 else 0.1
    drawn: Counter[str] = Counter()
    entries = []
    for line in chart.lines:
        style = _style(line, drawn[line.role])
        if line.role != "background":
            _draw_line(ax, line, style, chart.y_range, band_opacity)
        drawn[line.role] += 1
        if line.name or line.value:
            entries.append(LegendEntry(Line2D([], [], **style), line.name, line.value))
    _draw_background(ax, [line for line in chart.lines if line.role == "background"])

    if num_bands:
        entries.append(LegendEntry(Patch(color=ink(0.2), linewidth=0), f"± 1 SD over {chart.runs}"))
    entries += [LegendEntry(None, remark) for remark in chart.remarks]
    return LegendContent(entries, chart.value_name)


def _style(line: ChartLine, index: int) -> dict[str, Any]:
    """`index` counts the lines of the same role."""
    if line.role == "reference":
        dashes = _REFERENCE_DASHES[index % len(_REFERENCE_DASHES)]
        return {"color": ink(0.5), "linewidth": 0.6, "linestyle": dashes, "zorder": 1.8}
    if line.role == "background":
        return {"color": ink(0.25), "linewidth": 0.6}
    if line.role == "average":
        return {"color": ink(0.9), "linewidth": 1.9, "linestyle": "-", "zorder": 2.1}
    if line.marker_shares is not None:
        return {**series_style(index), "linewidth": 0.9, "marker": series_marker(index), "markersize": 3.5}
    return {**series_style(index), "linewidth": 1.2}


def _draw_line(
    ax: Axes, line: ChartLine, style: dict[str, Any], y_range: tuple[float, float], band_opacity: float
) -> None:
    x, y = line.points
    colour = style["color"]
    ax.plot(x, y, label=line.name, **{**style, "marker": "none"})
    if line.deviation is not None:
        low, high = y - line.deviation, y + line.deviation
        if y_range == (0, 1):  # A share cannot leave this range.
            low, high = low.clip(0, 1), high.clip(0, 1)
        ax.fill_between(x, low, high, color=colour, alpha=band_opacity, linewidth=0, zorder=1.6)
    if line.marker_shares is not None:
        areas = 6 + 40 * line.marker_shares
        marker = style["marker"]
        ax.scatter(x, y, areas, color=colour, marker=marker, edgecolors=ink(0), linewidths=0.4, zorder=3, clip_on=False)


def _draw_background(ax: Axes, lines: list[ChartLine]) -> None:
    """As one artist, because there can be a thousand."""
    if lines:
        segments = [np.column_stack(line.points) for line in lines]
        strength = 0.25 if len(lines) <= 30 else 0.17
        ax.add_collection(LineCollection(segments, colors=[ink(strength)], linewidths=0.5, zorder=1.5), autolim=False)
