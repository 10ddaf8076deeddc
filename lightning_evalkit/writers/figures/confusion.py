"""Which classes are taken for which."""

import numpy as np

from lightning_evalkit.report import Confusion, Report
from lightning_evalkit.report.text import weakest_classes
from lightning_evalkit.writers.figures.canvas import (
    BODY,
    HEIGHT,
    INK,
    MARGIN,
    PAPER,
    SERIES,
    SMALL,
    STRONG,
    WIDTH,
    Canvas,
)
from lightning_evalkit.writers.figures.lettering import labels, mask
from lightning_evalkit.writers.selection import MATRIX_CLASSES, commonest_confusions, scope

_MOST_ROWS = 12
_TOP = 48
_NAME_WIDTH = 150
_UPRIGHT_NAME_WIDTH = 96


def confusion(report: Report) -> bytes | None:
    if report.label_confusion is not None:
        return _by_label(report, report.label_confusion)
    if report.confusion is None:
        return None
    if len(report.class_names) > MATRIX_CLASSES:
        return _commonest(report, report.confusion)
    matrix = report.confusion_matrix
    assert matrix is not None
    return _matrix(report.class_names, matrix)


def _matrix(names: list[str], counts: np.ndarray) -> bytes:
    canvas = Canvas()
    canvas.title("Confusion matrix (shade: share of the true class)")
    classes = range(len(names))
    size = BODY if len(names) <= _MOST_ROWS else 17
    rows = labels(names, classes, size, _NAME_WIDTH)
    left = MARGIN + 36 + _widest(rows, size)
    step = (WIDTH - MARGIN - left) / len(names)
    upright = _widest(rows, size) > step - 4
    columns = labels(names, classes, size, _UPRIGHT_NAME_WIDTH) if upright else rows
    bottom = HEIGHT - 42 - (_widest(columns, size) if upright else size)
    _cells(canvas, counts, _shares(counts), rows, size, left, _TOP, bottom)
    for position, name in enumerate(columns):
        x = left + (position + 0.5) * step
        if upright:
            canvas.text(x, bottom + 5, name, size, align=1, upright=True)
        else:
            canvas.text(x, bottom + 15, name, size, align=0.5)
    canvas.text((left + WIDTH - MARGIN) / 2, HEIGHT - 18, "Predicted", align=0.5)
    canvas.text(MARGIN + 10, (_TOP + bottom) / 2, "True", align=0.5, upright=True)
    return canvas.png()


def _by_label(report: Report, matrices: np.ndarray) -> bytes:
    shown = weakest_classes(report, _MOST_ROWS)
    canvas = Canvas()
    canvas.title("Confusion by label" + scope(report, shown, _MOST_ROWS))
    rows = labels(report.class_names, shown, BODY, _NAME_WIDTH)
    left = MARGIN + 8 + _widest(rows, BODY)
    # From [[tn, fp], [fn, tp]] to the order of the titles.
    counts = matrices[shown][:, ::-1, ::-1]
    for position, title in enumerate(("true pos.", "false neg.", "false pos.", "true neg.")):
        canvas.text(left + (position + 0.5) * (WIDTH - MARGIN - left) / 4, _TOP + 16, title, align=0.5)
    shares = _shares(counts).reshape(-1, 4)
    _cells(canvas, counts.reshape(-1, 4), shares, rows, BODY, left, _TOP + 36, HEIGHT - MARGIN)
    return canvas.png()


def _commonest(report: Report, cells: Confusion) -> bytes:
    shown = commonest_confusions(cells, _MOST_ROWS)
    canvas = Canvas()
    canvas.title(f"Commonest confusions among {len(report.class_names):,} classes")
    if not len(shown.count):
        canvas.text(WIDTH / 2, HEIGHT / 2, "No mistakes", align=0.5)
        return canvas.png()
    names = labels(report.class_names, [*shown.true.tolist(), *shown.predicted.tolist()], BODY, 190)
    step = max(_widest(names, BODY), 100) + 16
    bars = MARGIN + 2 * step
    for position, title in enumerate(("True", "Predicted", "Count")):
        canvas.text(MARGIN + position * step, _TOP + 18, title, shade=STRONG)
    for row, count in enumerate(shown.count.tolist()):
        y = _TOP + 54 + row * 36
        end = bars + max(2, count / shown.count[0] * (WIDTH - bars - 80))
        canvas.text(MARGIN, y, names[row])
        canvas.text(MARGIN + step, y, names[len(shown.count) + row])
        canvas.box(bars, y - 11, end, y + 11, SERIES[0])
        canvas.text(end + 8, y, _short(count))
    return canvas.png()


def _cells(
    canvas: Canvas,
    counts: np.ndarray,
    shares: np.ndarray,
    names: list[str],
    name_size: int,
    left: float,
    top: float,
    bottom: float,
) -> None:
    if not names:
        return
    height, width = (bottom - top) / len(names), (WIDTH - MARGIN - left) / counts.shape[1]
    size = 34 if min(height, width / 2) > 70 else BODY if width > 60 else SMALL
    # The root keeps rare mistakes visible.
    shades = (np.sqrt(shares) * STRONG).round().astype(int).tolist()
    for row, name in enumerate(names):
        y = top + row * height
        canvas.text(left - 8, y + height / 2, name, name_size, align=1)
        for column, count in enumerate(counts[row].tolist()):
            x, shade = left + column * width, shades[row][column]
            canvas.box(x, y, x + width - 2, y + height - 2, max(shade, 5))
            if count and len(names) <= _MOST_ROWS:
                text = _short(count)
                # Shrunk where it would run into the next cell.
                fitting = min(size, int(size * (width - 3) / mask(text, size).width))
                ink = PAPER if shade > 135 else INK
                canvas.text(x + width / 2 - 1, y + height / 2 - 1, text, fitting, align=0.5, shade=ink)


def _shares(counts: np.ndarray) -> np.ndarray:
    totals = counts.sum(-1, keepdims=True)
    return counts / np.where(totals > 0, totals, 1)


def _widest(texts: list[str], size: int) -> int:
    return max((mask(text, size).width for text in texts), default=0)


def _short(count: float) -> str:
    """About four characters: `7`, `0.25`, `1234`, `12k`, `1.2M`."""
    if count < 10:
        return f"{count:.2g}"
    if count < 10_000:
        return f"{count:.0f}"
    for unit, letter in ((1e3, "k"), (1e6, "M"), (1e9, "G")):
        if count < 999.5 * unit:
            return f"{count / unit:.{int(count < 9.95 * unit)}f}{letter}"
    return f"{count:.0e}"
