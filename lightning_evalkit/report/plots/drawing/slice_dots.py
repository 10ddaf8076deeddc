"""Draws a `SliceChart`: a row for each slice, with a dot for each model."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from lightning_evalkit.report.plots.charts import ShownValue, SliceChart, SliceRow
from lightning_evalkit.report.plots.drawing.legends import LegendContent, LegendEntry, interval_name
from lightning_evalkit.report.plots.drawing.style import (
    PLAIN_TEXT,
    ink,
    label_axes,
    light_grid,
    series_marker,
    series_style,
    short_names,
)

# In inches.
_MAX_HEIGHT = 4.5
_MAX_NAME_LENGTH = 18


def slices_height(chart: SliceChart) -> float:
    """The height that the axes need, in inches."""
    return float(np.clip(_row_height(chart) * (len(chart.rows) + 1), 1.0, _MAX_HEIGHT))


def draw_slices(ax: Axes, chart: SliceChart, height: float) -> LegendContent:
    """`height` is about that which the axes will have, in inches."""
    room = max(round(height / _row_height(chart)) - 1, 1)
    rows, title = chart.rows, ""
    if len(rows) > room:
        rows, title = [rows[index] for index in chart.worst_first[:room]], f"{room} worst of {len(rows):,} slices"
    rows = [chart.whole, *rows]

    label_axes(ax, title, chart.x_label, chart.y_label)
    light_grid(ax, "x")
    names = short_names([row.name for row in rows], _MAX_NAME_LENGTH)
    labels = [f"{name} (n={row.size})" for name, row in zip(names, rows, strict=True)]
    ax.set_yticks(range(len(rows)), labels, **PLAIN_TEXT)
    ax.set_ylim(len(rows) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0, pad=3)
    ax.spines["left"].set_visible(False)
    ax.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10]))
    ax.ticklabel_format(axis="x", useOffset=False)
    for position in range(0, len(rows), 2):
        ax.axhspan(position - 0.5, position + 0.5, color=ink(0.04), linewidth=0, zorder=0)

    entries = [_draw_model(ax, chart, rows, index) for index in range(len(chart.models))]
    entries = [entry for entry in entries if entry.name]
    if len(chart.models) == 1 and chart.whole.values[0] is not None:
        ax.axvline(chart.whole.values[0].value, color=ink(0.5), linewidth=0.6, linestyle=(0, (5, 3)), zorder=1.8)
    bars = _bar_names([value for row in rows for value in row.values if value is not None], chart.runs)
    if bars:
        entries.append(LegendEntry(Line2D([], [], color=ink(0.5), linewidth=1), bars))
    entries += [LegendEntry(None, remark) for remark in chart.remarks]
    return LegendContent(entries, fits_inside=False)


def _row_height(chart: SliceChart) -> float:
    return max(0.18, 0.06 * len(chart.models) + 0.06)


def _draw_model(ax: Axes, chart: SliceChart, rows: list[SliceRow], index: int) -> LegendEntry:
    num_models = len(chart.models)
    offset = (index - (num_models - 1) / 2) / (num_models + 1)
    shown = {position + offset: value for position, row in enumerate(rows) if (value := row.values[index])}
    colour = series_style(index)["color"]
    bars = {y: ends for y, value in shown.items() if (ends := _bar(value))}
    if bars:
        ax.hlines(list(bars), *np.transpose(list(bars.values())), color=colour, linewidth=1)
    values = [value.value for value in shown.values()]
    style: dict[str, Any] = {"color": colour, "marker": series_marker(index), "markersize": 3.5, "linestyle": "none"}
    (dots,) = ax.plot(values, list(shown), label=chart.models[index], **style)
    return LegendEntry(dots, chart.models[index])


def _bar(shown: ShownValue) -> tuple[float, float] | None:
    if shown.deviation is None:
        return shown.interval
    return shown.value - shown.deviation, shown.value + shown.deviation


def _bar_names(values: list[ShownValue], runs: str) -> str:
    names = sorted({interval_name(value.confidence) for value in values if value.interval is not None})
    if any(value.deviation is not None for value in values):
        names.append(f"± 1 SD over {runs}")
    return " or ".join(names)
