"""Draws a confusion matrix, or its most important part."""

from functools import lru_cache

import numpy as np

from lightning_evalkit.report import Confusion, Report
from lightning_evalkit.report.shown_classes import (
    MAX_MATRIX_CLASSES,
    commonest_confusions,
    title_suffix,
    weakest_classes,
)
from lightning_evalkit.writers.figures.canvas import (
    BLUE,
    DARK,
    HEIGHT,
    LINE_COLOURS,
    MARGIN,
    TEXT_SIZE,
    WHITE,
    WIDTH,
    Canvas,
)
from lightning_evalkit.writers.figures.fonts import fit_class_names, text_width

# With more rows than this, the cells have no room for numbers.
_MAX_ROWS_WITH_NUMBERS = 12
_MAX_BARS = 10
_TOP = 36
_RIGHT = WIDTH - MARGIN
_NAME_WIDTH = 150
_VERTICAL_NAME_WIDTH = 72
_BAR_NAME_WIDTH = 190
_CELL_SHADES = 25
_LIGHTEST_CELL = 5
_DARKEST_CELL_WITH_DARK_TEXT = 135


def draw_confusion(report: Report) -> bytes | None:
    """The figure that suits the task and the number of classes, or None if the report has no confusion counts."""
    if report.label_confusion is not None:
        return _draw_counts_by_label(report, report.label_confusion)
    if report.confusion is None:
        return None
    if len(report.class_names) > MAX_MATRIX_CLASSES:
        return _draw_commonest_confusions(report, report.confusion)
    return _draw_matrix(report.class_names, np.asarray(report.confusion_matrix))


def _draw_matrix(class_names: list[str], counts: np.ndarray) -> bytes:
    frame, left, bottom = _matrix_frame(tuple(class_names))
    canvas = Canvas(frame)
    _draw_cells(canvas, counts, _shares_of_row(counts), left, _TOP, bottom)
    return canvas.png()


@lru_cache(maxsize=8)
def _matrix_frame(class_names: tuple[str, ...]) -> tuple[Canvas, float, float]:
    """The title and the labels, which are the same in each epoch. Also the left and the bottom edge of the cells."""
    canvas = Canvas()
    canvas.title("Confusion matrix (shade: share of the true class)")
    num_classes = len(class_names)
    classes = range(num_classes)
    size = TEXT_SIZE if num_classes <= _MAX_ROWS_WITH_NUMBERS else 15
    row_names = fit_class_names(class_names, classes, size, _NAME_WIDTH)
    widest_name = _max_text_width(row_names, size)
    left = MARGIN + 34 + widest_name
    names_fit_columns = widest_name <= (_RIGHT - left) / num_classes - 4
    if names_fit_columns:
        bottom = HEIGHT - 58
        canvas.text((left + _RIGHT) / 2, HEIGHT - 16, "Predicted", align=0.5, colour=BLUE)
        for name, x in zip(row_names, _centres(left, _RIGHT, num_classes), strict=True):
            canvas.text(x, bottom + 15, name, size, align=0.5)
    else:
        column_names = fit_class_names(class_names, classes, size - 2, _VERTICAL_NAME_WIDTH)
        left = max(left, 120)
        bottom = HEIGHT - 6 - _max_text_width(column_names, size - 2)
        canvas.text(left - 8, (bottom + HEIGHT) / 2, "Predicted", align=1, colour=BLUE)
        for name, x in zip(column_names, _centres(left, _RIGHT, num_classes), strict=True):
            canvas.text(x, bottom + 3, name, size - 2, align=1, vertical=True)
    _draw_row_names(canvas, row_names, size, left, _TOP, bottom)
    canvas.text(MARGIN + 8, (_TOP + bottom) / 2, "True", align=0.5, colour=BLUE, vertical=True)
    return canvas, left, bottom


def _draw_counts_by_label(report: Report, matrices: np.ndarray) -> bytes | None:
    shown = weakest_classes(report, _MAX_ROWS_WITH_NUMBERS)
    if not shown:
        return None
    canvas = Canvas()
    canvas.title("Confusion by label" + title_suffix(report, shown, _MAX_ROWS_WITH_NUMBERS))
    row_names = fit_class_names(report.class_names, shown, TEXT_SIZE, _NAME_WIDTH)
    left = MARGIN + 8 + _max_text_width(row_names, TEXT_SIZE)
    top = _TOP + 32
    bottom = HEIGHT - MARGIN
    headings = ("true pos.", "false neg.", "false pos.", "true neg.")
    for heading, x in zip(headings, _centres(left, _RIGHT, len(headings)), strict=True):
        canvas.text(x, _TOP + 16, heading, align=0.5, colour=BLUE)
    # From [[tn, fp], [fn, tp]] to the order of the headings.
    counts = matrices[shown][:, ::-1, ::-1]
    shares = _shares_of_row(counts)
    _draw_row_names(canvas, row_names, TEXT_SIZE, left, top, bottom)
    _draw_cells(canvas, counts.reshape(-1, 4), shares.reshape(-1, 4), left, top, bottom)
    return canvas.png()


def _draw_commonest_confusions(report: Report, cells: Confusion) -> bytes:
    shown = commonest_confusions(cells, _MAX_BARS)
    num_bars = len(shown.count)
    canvas = Canvas()
    canvas.title(f"Commonest confusions among {len(report.class_names):,} classes")
    if num_bars == 0:
        canvas.text(WIDTH / 2, HEIGHT / 2, "No mistakes", align=0.5)
        return canvas.png()
    classes = [*shown.true.tolist(), *shown.predicted.tolist()]
    names = fit_class_names(report.class_names, classes, TEXT_SIZE, _BAR_NAME_WIDTH)
    true_names = names[:num_bars]
    predicted_names = names[num_bars:]
    column_width = max(_max_text_width(names, TEXT_SIZE), 100) + 16
    bar_left = MARGIN + 2 * column_width
    longest_bar = WIDTH - bar_left - 80
    for position, heading in enumerate(("True", "Predicted", "Count")):
        canvas.text(MARGIN + position * column_width, _TOP + 18, heading, colour=BLUE)
    for row, count in enumerate(shown.count.tolist()):
        y = _TOP + 50 + row * 32
        bar_right = bar_left + max(2, count / shown.count[0] * longest_bar)
        canvas.text(MARGIN, y, true_names[row])
        canvas.text(MARGIN + column_width, y, predicted_names[row])
        canvas.rectangle(bar_left, y - 11, bar_right, y + 11, LINE_COLOURS[0])
        canvas.text(bar_right + 8, y, _short_count(count))
    return canvas.png()


def _draw_row_names(canvas: Canvas, names: list[str], size: int, left: float, top: float, bottom: float) -> None:
    for name, y in zip(names, _centres(top, bottom, len(names)), strict=True):
        canvas.text(left - 8, y, name, size, align=1)


def _draw_cells(canvas: Canvas, counts: np.ndarray, shares: np.ndarray, left: float, top: float, bottom: float) -> None:
    num_rows, num_columns = counts.shape
    height = (bottom - top) / num_rows
    width = (_RIGHT - left) / num_columns
    max_size = min(int(height / 1.3), 36 if width > 150 else TEXT_SIZE)
    colours = _cell_colours(shares).tolist()
    for row, row_counts in enumerate(counts.tolist()):
        y = top + row * height
        for column, count in enumerate(row_counts):
            x = left + column * width
            fill = colours[row][column]
            canvas.rectangle(x, y, x + width, y + height, fill)
            if count == 0 or num_rows > _MAX_ROWS_WITH_NUMBERS:
                continue
            text = _short_count(count)
            # Smaller where the number would reach into the next cell.
            size = min(max_size, int(max_size * (width - 3) / text_width(text, max_size)))
            colour = WHITE if fill > _DARKEST_CELL_WITH_DARK_TEXT else DARK
            canvas.text(x + width / 2, y + height / 2, text, size, align=0.5, colour=colour, background=fill)


def _cell_colours(shares: np.ndarray) -> np.ndarray:
    # The square root keeps rare mistakes visible.
    shades = (np.sqrt(shares) * _CELL_SHADES).round().astype(int)
    return np.maximum(shades * BLUE // _CELL_SHADES, _LIGHTEST_CELL)


def _shares_of_row(counts: np.ndarray) -> np.ndarray:
    totals = counts.sum(-1, keepdims=True)
    return counts / np.where(totals > 0, totals, 1)


def _centres(start: float, end: float, count: int) -> list[float]:
    """The centres of `count` equal parts between `start` and `end`."""
    return [start + (position + 0.5) * (end - start) / count for position in range(count)]


def _max_text_width(texts: list[str], size: int) -> int:
    return max((text_width(text, size) for text in texts), default=0)


def _short_count(count: float) -> str:
    """A count in about four characters: `7`, `0.25`, `1234`, `12k`, `1.2M`."""
    if count < 10:
        return f"{count:.2g}"
    if count < 10_000:
        return f"{count:.0f}"
    for unit, letter in ((1e3, "k"), (1e6, "M"), (1e9, "G")):
        if count < 999.5 * unit:
            decimals = 1 if count < 9.95 * unit else 0
            return f"{count / unit:.{decimals}f}{letter}"
    return f"{count:.0e}"
