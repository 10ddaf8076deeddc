"""Which classes are taken for which."""

from functools import lru_cache

import numpy as np

from lightning_evalkit.report import Confusion, Report
from lightning_evalkit.report.text import weakest_classes
from lightning_evalkit.writers.figures.canvas import BODY, HEIGHT, INK, MARGIN, PAPER, SERIES, STRONG, WIDTH, Canvas
from lightning_evalkit.writers.figures.lettering import labels, text_width
from lightning_evalkit.writers.selection import MATRIX_CLASSES, commonest_confusions, scope

_MOST_ROWS = 12
_MOST_BARS = 10
_TOP = 36
_NAME_WIDTH = 150
_UPRIGHT_NAME_WIDTH = 72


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
    frame, left, bottom = _matrix_frame(tuple(names))
    canvas = Canvas(frame)
    _cells(canvas, counts, _shares(counts), left, _TOP, bottom)
    return canvas.png()


@lru_cache(maxsize=8)
def _matrix_frame(names: tuple[str, ...]) -> tuple[Canvas, float, float]:
    """All around the cells, and their left and bottom edges."""
    canvas = Canvas()
    canvas.title("Confusion matrix (shade: share of the true class)")
    classes = range(len(names))
    size = BODY if len(names) <= _MOST_ROWS else 15
    rows = labels(names, classes, size, _NAME_WIDTH)
    left = MARGIN + 34 + _widest(rows, size)
    upright = _widest(rows, size) > (WIDTH - MARGIN - left) / len(names) - 4
    if upright:
        columns = labels(names, classes, size - 2, _UPRIGHT_NAME_WIDTH)
        left, bottom = max(left, 120), HEIGHT - 6 - _widest(columns, size - 2)
        canvas.text(left - 8, (bottom + HEIGHT) / 2, "Predicted", align=1, ink=STRONG)
    else:
        bottom = HEIGHT - 58
        canvas.text((left + WIDTH - MARGIN) / 2, HEIGHT - 16, "Predicted", align=0.5, ink=STRONG)
    for position in classes:
        x = left + (position + 0.5) * (WIDTH - MARGIN - left) / len(names)
        if upright:
            canvas.text(x, bottom + 3, columns[position], size - 2, align=1, upright=True)
        else:
            canvas.text(x, bottom + 15, rows[position], size, align=0.5)
    _row_names(canvas, rows, size, left, _TOP, bottom)
    canvas.text(MARGIN + 8, (_TOP + bottom) / 2, "True", align=0.5, ink=STRONG, upright=True)
    return canvas, left, bottom


def _by_label(report: Report, matrices: np.ndarray) -> bytes | None:
    shown = weakest_classes(report, _MOST_ROWS)
    if not shown:
        return None
    canvas = Canvas()
    canvas.title("Confusion by label" + scope(report, shown, _MOST_ROWS))
    rows = labels(report.class_names, shown, BODY, _NAME_WIDTH)
    left = MARGIN + 8 + _widest(rows, BODY)
    # From [[tn, fp], [fn, tp]] to the order of the titles.
    counts = matrices[shown][:, ::-1, ::-1]
    for position, title in enumerate(("true pos.", "false neg.", "false pos.", "true neg.")):
        canvas.text(left + (position + 0.5) * (WIDTH - MARGIN - left) / 4, _TOP + 16, title, align=0.5, ink=STRONG)
    shares = _shares(counts).reshape(-1, 4)
    _row_names(canvas, rows, BODY, left, _TOP + 32, HEIGHT - MARGIN)
    _cells(canvas, counts.reshape(-1, 4), shares, left, _TOP + 32, HEIGHT - MARGIN)
    return canvas.png()


def _commonest(report: Report, cells: Confusion) -> bytes:
    shown = commonest_confusions(cells, _MOST_BARS)
    canvas = Canvas()
    canvas.title(f"Commonest confusions among {len(report.class_names):,} classes")
    if not len(shown.count):
        canvas.text(WIDTH / 2, HEIGHT / 2, "No mistakes", align=0.5)
        return canvas.png()
    names = labels(report.class_names, [*shown.true.tolist(), *shown.predicted.tolist()], BODY, 190)
    step = max(_widest(names, BODY), 100) + 16
    bars = MARGIN + 2 * step
    for position, title in enumerate(("True", "Predicted", "Count")):
        canvas.text(MARGIN + position * step, _TOP + 18, title, ink=STRONG)
    for row, count in enumerate(shown.count.tolist()):
        y = _TOP + 50 + row * 32
        end = bars + max(2, count / shown.count[0] * (WIDTH - bars - 80))
        canvas.text(MARGIN, y, names[row])
        canvas.text(MARGIN + step, y, names[len(shown.count) + row])
        canvas.box(bars, y - 11, end, y + 11, SERIES[0])
        canvas.text(end + 8, y, _short(count))
    return canvas.png()


def _row_names(canvas: Canvas, names: list[str], size: int, left: float, top: float, bottom: float) -> None:
    for row, name in enumerate(names):
        canvas.text(left - 8, top + (row + 0.5) * (bottom - top) / len(names), name, size, align=1)


def _cells(canvas: Canvas, counts: np.ndarray, shares: np.ndarray, left: float, top: float, bottom: float) -> None:
    height, width = (bottom - top) / len(counts), (WIDTH - MARGIN - left) / counts.shape[1]
    size = min(int(height / 1.3), 36 if width > 150 else BODY)
    # The root keeps rare mistakes visible.
    shades = np.maximum((np.sqrt(shares) * 25).round().astype(int) * STRONG // 25, 5).tolist()
    for row, values in enumerate(counts.tolist()):
        y = top + row * height
        for column, (count, shade) in enumerate(zip(values, shades[row], strict=True)):
            x = left + column * width
            canvas.box(x, y, x + width, y + height, shade)
            if count and len(counts) <= _MOST_ROWS:
                text = _short(count)
                # Shrunk where it would run into the next cell.
                fitting = min(size, int(size * (width - 3) / text_width(text, size)))
                ink = PAPER if shade > 135 else INK
                canvas.text(x + width / 2, y + height / 2, text, fitting, align=0.5, ink=ink, paper=shade)


def _shares(counts: np.ndarray) -> np.ndarray:
    totals = counts.sum(-1, keepdims=True)
    return counts / np.where(totals > 0, totals, 1)


def _widest(texts: list[str], size: int) -> int:
    return max((text_width(text, size) for text in texts), default=0)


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
