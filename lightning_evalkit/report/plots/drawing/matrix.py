"""Draws a `MatrixChart`."""

from dataclasses import replace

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
_MAX_NAME_LENGTH = 14
_LISTED_CONFUSIONS = 5


def matrix_height(chart: MatrixChart) -> float | None:
    """The height that a table of labels needs, in inches. A square matrix has None."""
    if chart.weakest_rows is None:
        return None
    return float(np.clip(0.3 * len(chart.row_names), 2.2, 0.16 * _MAX_LABEL_ROWS))


def draw_matrix(ax: Axes, chart: MatrixChart, height: float) -> LegendContent:
    """`height` is about that which the axes will have, in inches."""
    room = min(int(72 * height / (1.25 * _ROW_HEIGHT)), _MAX_LABEL_ROWS)
    if chart.weakest_rows is not None and len(chart.row_names) > room:
        chart = _weakest_labels(chart, chart.weakest_rows[:room])
    has_names = len(chart.row_names) <= room
    # The square root makes rare mistakes visible beside the diagonal.
    image = ax.imshow(
        chart.shares,
        cmap=matplotlib.colormaps["Blues"].with_extremes(bad="white"),
        norm=PowerNorm(0.5, 0, 1),
        aspect="auto",
        interpolation="none" if len(chart.shares) <= 200 else "antialiased",
    )
    index_word = "" if has_names else " (index)"
    label_axes(ax, chart.title, chart.x_label + index_word, chart.y_label + index_word)
    ax.grid(False)
    ax.spines[:].set_visible(False)

    colour_bar = ax.figure.colorbar(image, cax=ax.inset_axes((1.03, 0, 0.035, 1)), ticks=[0, 0.05, 0.25, 0.5, 1])
    colour_bar.set_label(chart.share_label, fontsize=SMALL_TEXT_SIZE, labelpad=0, **PLAIN_TEXT)
    colour_bar.ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    colour_bar.ax.tick_params(labelsize=SMALL_TEXT_SIZE, length=0, pad=2)
    colour_bar.ax.spines[:].set_visible(False)

    if has_names:
        _name_rows_and_columns(ax, chart)
    else:
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    return LegendContent([] if has_names else _commonest_confusions(chart), fits_inside=False)


def write_cells(ax: Axes, chart: MatrixChart) -> None:
    """Write the numbers into the cells, if they fit. The axes must have their final size."""
    shares = np.ma.filled(ax.images[-1].get_array(), np.nan)
    num_rows, num_columns = shares.shape
    cell_width, cell_height = ax.bbox.size * 72 / ax.figure.dpi / (num_columns, num_rows)
    if cell_height < _ROW_HEIGHT or cell_width < 2 * CHARACTER_WIDTH:
        return
    counts = chart.counts
    if counts is not None and chart.weakest_rows is not None and num_rows < len(counts):
        counts = counts[chart.weakest_rows[:num_rows]]

    # From the most to the least that a cell can say.
    percentages = [_percentage(share) for share in shares.ravel()]
    choices = [percentages]
    if counts is not None:
        numbers = [_count(count) for count in counts.ravel()]
        choices.insert(0, numbers)
        if cell_height > 3 * _ROW_HEIGHT:
            choices.insert(
                0, [f"{number}\n{share}".strip() for number, share in zip(numbers, percentages, strict=True)]
            )
    # Bare percentages could be taken for counts, so the label of the colour bar says what they are.
    bare_percentages = [text.removesuffix("%") for text in percentages]
    texts = next((texts for texts in [*choices, bare_percentages] if _width(texts) <= cell_width), None)
    if texts is None:
        return
    if texts is bare_percentages:
        ax.images[-1].colorbar.ax.yaxis.label.set_text(f"{chart.share_label} (cells in %)")  # type: ignore[union-attr]
    for (row, column), share, text in zip(np.ndindex(shares.shape), shares.ravel(), texts, strict=True):
        if share > 0 or num_columns <= 4:
            colour = "white" if share > 0.4 else "black"
            cell = ax.text(column, row, text, ha="center", va="center_baseline", color=colour, **PLAIN_TEXT)
            cell.set(fontsize=SMALL_TEXT_SIZE, in_layout=False)
            if "\n" in text:
                cell.set_verticalalignment("center")


def _weakest_labels(chart: MatrixChart, rows: list[int]) -> MatrixChart:
    remark = f"{len(rows)} of {len(chart.row_names):,} labels with the lowest F1"
    title = ", ".join(filter(None, [chart.title, remark]))
    return replace(chart, title=title, row_names=[chart.row_names[row] for row in rows], shares=chart.shares[rows])


def _name_rows_and_columns(ax: Axes, chart: MatrixChart) -> None:
    rows = short_names(chart.row_names, _MAX_NAME_LENGTH)
    columns = short_names(chart.column_names, _MAX_NAME_LENGTH)
    ax.set_yticks(range(len(rows)), rows, **PLAIN_TEXT)
    fit_side_by_side = len(columns) * (max(map(len, columns)) + 1) <= 34
    turned = {"rotation": 45 if len(columns) <= 12 else 90, "ha": "right", "va": "center", "rotation_mode": "anchor"}
    ax.set_xticks(range(len(columns)), columns, **({} if fit_side_by_side else turned), **PLAIN_TEXT)
    ax.tick_params(length=0, pad=3 if fit_side_by_side else 4)
    if chart.weakest_rows is not None:
        ax.axvline(1.5, color="white", linewidth=3)  # Between the negatives and the positives.


def _commonest_confusions(chart: MatrixChart) -> list[LegendEntry]:
    """With too many classes to name, these say where to look."""
    mistakes = np.nan_to_num(chart.shares)
    np.fill_diagonal(mistakes, 0)
    cells = np.flatnonzero(mistakes)
    largest = cells[np.argsort(-mistakes.ravel()[cells], kind="stable")[:_LISTED_CONFUSIONS]]
    names = short_names(chart.row_names, _MAX_NAME_LENGTH + 2)
    remarks = [
        f"{_percentage(mistakes[true, predicted])} of {names[true]} → {names[predicted]}"
        for true, predicted in zip(*np.divmod(largest, len(mistakes)), strict=True)
    ]
    return [LegendEntry(None, remark) for remark in ["Largest confusions (true → predicted):", *remarks] if remarks]


def _percentage(share: float) -> str:
    if np.isnan(share):
        return ""
    if 0 < share < 0.005:
        return "<1%"
    return ">99%" if 0.995 <= share < 1 else f"{share:.0%}"


def _count(count: float) -> str:
    """Counts with sample weights are no whole numbers."""
    return f"{count:.0f}" if count >= 100 or count == int(count) else f"{count:.3g}"


def _width(texts: list[str]) -> float:
    """In points. A digit is 0.64 of the font's size wide, and the widest sign 0.95."""
    lines = [line for text in texts for line in text.split("\n")]
    return SMALL_TEXT_SIZE * max(0.64 * len(line) + 0.3 * sum(map(line.count, "%<>")) for line in lines) + 0.5
