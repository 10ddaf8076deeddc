"""Draws a `MatrixChart`."""

from dataclasses import replace
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.ticker import MaxNLocator, PercentFormatter

from lightning_evalkit.report.plots.charts import MatrixChart
from lightning_evalkit.report.plots.drawing.legends import LegendContent, LegendEntry
from lightning_evalkit.report.plots.drawing.style import (
    CHARACTER_WIDTH,
    PLAIN_TEXT,
    SMALL_TEXT_SIZE,
    label_axes,
    short_names,
)

# In points: the least height of a row that has a name or a number.
_ROW_HEIGHT = 8.0
_MAX_LABEL_ROWS = 24
_MAX_NUMBERED_COLUMNS = 14
_MAX_NAME_LENGTH = 14
_LISTED_CONFUSIONS = 5


def matrix_height(chart: MatrixChart) -> float | None:
    """The height that a table of labels needs, in inches. A square matrix has None."""
    if chart.weakest_rows is None:
        return None
    return float(np.clip(0.3 * len(chart.row_names), 2.2, 0.16 * _MAX_LABEL_ROWS))


def draw_matrix(ax: Axes, chart: MatrixChart, height: float) -> None:
    """All but the numbers. `height` is about that which the axes will have, in inches."""
    room = min(max(int(72 * height / (1.15 * _ROW_HEIGHT)), 1), _MAX_LABEL_ROWS)
    chart = _with_rows(chart, room)
    has_names = len(chart.row_names) <= room
    # With many classes each mistake is rare, and the square root makes it visible beside the diagonal.
    ax.imshow(
        chart.shares,
        cmap=matplotlib.colormaps["Blues"].with_extremes(bad="white"),
        norm=PowerNorm(1.0 if len(chart.column_names) <= 4 else 0.5, 0, 1),
        aspect="auto",
        interpolation="none",
    )
    index_word = "" if has_names else " (index)"
    label_axes(ax, chart.title, chart.x_label + index_word, chart.y_label + index_word)
    ax.grid(False)
    ax.spines[:].set_visible(False)
    if has_names:
        _name_rows_and_columns(ax, chart)
    else:
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    # Where numbers will fit, they need the room more than a colour bar does.
    if not has_names or len(chart.column_names) > _MAX_NUMBERED_COLUMNS:
        _add_colour_bar(ax, chart)


def finish_matrix(ax: Axes, chart: MatrixChart) -> LegendContent:
    """Write the numbers into the cells, if they fit. The axes must have their final size."""
    image: Any = ax.images[-1]
    chart = _with_rows(chart, len(image.get_array()))
    points_per_pixel = 72 / ax.figure.dpi
    cell_width = ax.bbox.width * points_per_pixel / len(chart.column_names)
    cell_height = ax.bbox.height * points_per_pixel / len(chart.row_names)
    texts, meaning = _cell_texts(chart, cell_width, cell_height)
    if not texts:
        if image.colorbar is None:
            _add_colour_bar(ax, chart)
        entries = _largest_confusions(chart) if chart.weakest_rows is None else []
        return LegendContent(entries, fits_inside=False)

    for (row, column), share, text in zip(np.ndindex(chart.shares.shape), chart.shares.ravel(), texts, strict=True):
        if share > 0 or len(chart.column_names) <= 4:
            colour = "white" if image.norm(np.nan_to_num(share)) > 0.62 else "black"
            cell = ax.text(column, row, text, ha="center", color=colour, fontsize=SMALL_TEXT_SIZE, **PLAIN_TEXT)
            cell.set(verticalalignment="center" if "\n" in text else "center_baseline", in_layout=False)
    return LegendContent([LegendEntry(None, meaning)], fits_inside=False)


def _cell_texts(chart: MatrixChart, width: float, height: float) -> tuple[list[str], str]:
    """The most that cells of this size in points can say, and what it means."""
    if height < _ROW_HEIGHT or width < 2 * CHARACTER_WIDTH:
        return [], ""
    percentages = [_percentage(share) for share in chart.shares.ravel()]
    choices = []
    if chart.counts is not None:
        counts = [_count(count) for count in chart.counts.ravel()]
        if height > 3 * _ROW_HEIGHT and len(chart.column_names) <= 6:
            both = [f"{count}\n{share}".strip() for count, share in zip(counts, percentages, strict=True)]
            choices.append((both, f"Count, and % of {chart.share_of}"))
        choices.append((counts, f"Count, shaded by % of {chart.share_of}"))
    choices.append((percentages, f"% of {chart.share_of}"))
    choices.append(([text.removesuffix("%") for text in percentages], f"% of {chart.share_of}"))
    return next((choice for choice in choices if _width(choice[0]) <= width), ([], ""))


def _add_colour_bar(ax: Axes, chart: MatrixChart) -> None:
    ticks = [0, 0.05, 0.25, 0.5, 1]
    colour_bar = ax.figure.colorbar(ax.images[-1], cax=ax.inset_axes((1.03, 0, 0.035, 1)), ticks=ticks)
    colour_bar.set_label(f"Share of {chart.share_of}", fontsize=SMALL_TEXT_SIZE, labelpad=0, **PLAIN_TEXT)
    colour_bar.ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    colour_bar.ax.tick_params(labelsize=SMALL_TEXT_SIZE, length=0, pad=2)
    colour_bar.ax.spines[:].set_visible(False)


def _with_rows(chart: MatrixChart, room: int) -> MatrixChart:
    """A table of labels, cut to the weakest that there is room for."""
    if chart.weakest_rows is None or len(chart.row_names) <= room:
        return chart
    rows = chart.weakest_rows[:room]
    remark = f"{len(rows)} of {len(chart.row_names):,} labels with the lowest F1"
    return replace(
        chart,
        title=", ".join(filter(None, [chart.title, remark])),
        row_names=[chart.row_names[row] for row in rows],
        shares=chart.shares[rows],
        counts=None if chart.counts is None else chart.counts[rows],
    )


def _name_rows_and_columns(ax: Axes, chart: MatrixChart) -> None:
    rows = short_names(chart.row_names, _MAX_NAME_LENGTH)
    columns = short_names(chart.column_names, _MAX_NAME_LENGTH)
    ax.set_yticks(range(len(rows)), rows, **PLAIN_TEXT)
    fit_side_by_side = len(columns) * (max(map(len, columns)) + 1) <= 34
    angle = 45 if len(columns) <= 12 else 90
    turned: dict[str, Any] = {"rotation": angle, "ha": "right", "va": "center", "rotation_mode": "anchor"}
    ax.set_xticks(range(len(columns)), columns, **({} if fit_side_by_side else turned), **PLAIN_TEXT)
    ax.tick_params(length=0, pad=3 if fit_side_by_side else 4)
    if chart.weakest_rows is not None:
        ax.axvline(1.5, color="white", linewidth=3)  # Between the negatives and the positives.


def _largest_confusions(chart: MatrixChart) -> list[LegendEntry]:
    """Where the cells have no room for numbers, these say where to look."""
    mistakes = np.nan_to_num(chart.shares)
    np.fill_diagonal(mistakes, 0)
    cells = np.flatnonzero(mistakes)
    largest = cells[np.argsort(-mistakes.ravel()[cells], kind="stable")[:_LISTED_CONFUSIONS]]
    names = short_names(chart.row_names, _MAX_NAME_LENGTH + 2)
    remarks = [
        f"{names[true]} → {names[predicted]}: {_percentage(mistakes[true, predicted])}"
        for true, predicted in zip(*np.divmod(largest, len(mistakes)), strict=True)
    ]
    return [LegendEntry(None, remark) for remark in ["Largest confusions (true → predicted):", *remarks] if remarks]


def _percentage(share: float) -> str:
    if np.isnan(share):
        return ""
    if 0 < share <= 0.005:
        return "<1%"
    return ">99%" if 0.995 <= share < 1 else f"{share:.0%}"


def _count(count: float) -> str:
    """Counts with sample weights are no whole numbers."""
    return f"{count:.0f}" if count >= 100 or count == int(count) else f"{count:.3g}"


def _width(texts: list[str]) -> float:
    """In points. A digit is 0.64 of the font's size wide, and the widest sign 0.95."""
    lines = [line for text in texts for line in text.split("\n")]
    return SMALL_TEXT_SIZE * max(0.64 * len(line) + 0.3 * sum(map(line.count, "%<>")) for line in lines) + 0.5
