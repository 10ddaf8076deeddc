"""ROC, precision-recall and reliability curves."""

import math
from functools import cache

import numpy as np

from lightning_evalkit.report import Reliability, Report
from lightning_evalkit.writers.figures.canvas import BODY, FAINT, MARGIN, MUTED, SERIES, SMALL, WIDTH, Canvas
from lightning_evalkit.writers.figures.lettering import labels
from lightning_evalkit.writers.selection import Plot, curve_classes, scope

LEFT, TOP, SIDE, TALL = 70, 46, 300, 296
LEGEND = LEFT + SIDE + 16
_ROW = 31


def curves(report: Report, plot: Plot) -> bytes:
    shown = curve_classes(report, len(SERIES))
    canvas = Canvas(_axes(plot.x, plot.y, SIDE, plot.diagonal))
    canvas.title(plot.title + scope(report, shown, len(SERIES)))
    areas = _areas(report, plot.area_metric)
    right = WIDTH - MARGIN
    if areas is not None:
        canvas.text(right, TOP + 4, plot.area_title, SMALL, align=1)
    room = right - LEGEND - 26 - (0 if areas is None else 66)
    names = labels(report.class_names, shown, BODY, room)
    for row, (index, name, colour) in enumerate(zip(shown, names, SERIES, strict=False), 1):
        canvas.line(*_place(*plot.points(report.curves[report.class_names[index]]), SIDE), colour)
        y = TOP + 4 + row * _ROW
        canvas.box(LEGEND, y - 5, LEGEND + 18, y + 5, colour)
        canvas.text(LEGEND + 26, y, name)
        if areas is not None and not math.isnan(areas[index]):
            canvas.text(right, y, f"{areas[index]:.3f}", align=1)
    return canvas.png()


def reliability(bins: Reliability) -> bytes:
    width = WIDTH - LEFT - 30
    canvas = Canvas(_axes("Predicted probability", "Observed frequency", width, True))
    canvas.title("Reliability (larger dots hold more predictions)")
    x, y = _place(bins.predicted, bins.observed, width)
    canvas.line(x, y, SERIES[0])
    radii = (4 + 8 * np.sqrt(bins.count / bins.count.max())).round() + 0.5
    for index, radius in enumerate(radii.tolist()):
        canvas.dots(x[[index]], y[[index]], radius, SERIES[0])
    return canvas.png()


def _areas(report: Report, metric: str) -> np.ndarray | None:
    """Each class's area under its whole curve, where the report has it."""
    result = report.results.get(metric)
    if result is None:
        return None
    if report.task == "binary" and result.value is not None:
        return np.array([math.nan, result.value])
    return result.per_class


@cache
def _axes(x_title: str, y_title: str, width: int, diagonal: bool) -> Canvas:
    canvas = Canvas()
    bottom = TOP + TALL
    for tick in np.linspace(0, 1, 6):
        x, y = LEFT + tick * width, bottom - tick * TALL
        shade = FAINT if tick else MUTED
        canvas.box(x - 1, TOP, x + 1, bottom, shade)
        canvas.box(LEFT, y - 1, LEFT + width, y + 1, shade)
        canvas.text(x, bottom + 16, f"{tick:g}", SMALL, align=0.5)
        canvas.text(LEFT - 8, y, f"{tick:g}", SMALL, align=1)
    for start in np.arange(0, 1, 0.04) if diagonal else ():
        dash = np.array([start, start + 0.02])
        canvas.line(*_place(dash, dash, width), MUTED)
    canvas.text(LEFT + width / 2, bottom + 42, x_title, align=0.5)
    canvas.text(MARGIN + 8, TOP + TALL / 2, y_title, align=0.5, upright=True)
    return canvas


def _place(x: np.ndarray, y: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    return LEFT + x * width, TOP + (1 - y) * TALL
