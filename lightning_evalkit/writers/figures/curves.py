"""ROC, precision-recall and reliability curves."""

import math
from functools import cache

import numpy as np

from lightning_evalkit.report import Reliability, Report
from lightning_evalkit.writers.figures.canvas import BODY, FAINT, MARGIN, MUTED, SERIES, SMALL, WIDTH, Canvas
from lightning_evalkit.writers.figures.lettering import labels
from lightning_evalkit.writers.selection import Plot, curve_classes, scope

LEFT, TOP, SIDE, TALL = 76, 58, 350, 390
LEGEND = LEFT + SIDE + 20
_ROW = 35


def curves(report: Report, plot: Plot) -> bytes:
    shown = curve_classes(report, len(SERIES))
    canvas = Canvas(_axes(plot.x, plot.y, SIDE, plot.diagonal))
    canvas.title(plot.title + scope(report, shown, len(SERIES)))
    areas = _areas(report, plot.area_metric)
    right = WIDTH - MARGIN
    if areas is not None:
        canvas.text(right, TOP + 12, plot.area_title, SMALL, align=1)
    room = right - LEGEND - 26 - (0 if areas is None else 64)
    names = labels(report.class_names, shown, BODY, room)
    for row, (index, name, colour) in enumerate(zip(shown, names, SERIES, strict=False), 1):
        _line(canvas, *plot.points(report.curves[report.class_names[index]]), SIDE, colour)
        y = TOP + 12 + row * _ROW
        canvas.box(LEGEND, y - 5, LEGEND + 18, y + 5, colour)
        canvas.text(LEGEND + 26, y, name)
        if areas is not None and not math.isnan(areas[index]):
            canvas.text(right, y, f"{areas[index]:.3f}", align=1)
    return canvas.png()


def reliability(bins: Reliability) -> bytes:
    width = WIDTH - LEFT - 30
    canvas = Canvas(_axes("Predicted probability", "Observed frequency", width, True))
    canvas.title("Reliability (larger dots hold more predictions)")
    _line(canvas, bins.predicted, bins.observed, width, SERIES[0])
    radii = 4 + 9 * np.sqrt(bins.count / bins.count.max())
    for (x, y), radius in zip(_pixels(bins.predicted, bins.observed, width), radii, strict=True):
        canvas.draw.ellipse((x - radius, y - radius, x + radius, y + radius), fill=SERIES[0])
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
        canvas.text(x, bottom + 18, f"{tick:g}", SMALL, align=0.5)
        canvas.text(LEFT - 8, y, f"{tick:g}", SMALL, align=1)
    for start in np.arange(0, 1, 0.04) if diagonal else ():
        dash = np.array([start, start + 0.02])
        _line(canvas, dash, dash, width, MUTED)
    canvas.text(LEFT + width / 2, bottom + 50, x_title, align=0.5)
    canvas.text(MARGIN + 10, TOP + TALL / 2, y_title, align=0.5, upright=True)
    return canvas


def _pixels(x: np.ndarray, y: np.ndarray, width: int) -> np.ndarray:
    return np.column_stack([LEFT + x * width, TOP + (1 - y) * TALL]).round().astype(int)


def _line(canvas: Canvas, x: np.ndarray, y: np.ndarray, width: int, colour: int) -> None:
    points = _pixels(x, y, width)
    # Pillow's time goes by segments, and the points within a level or upright run add nothing.
    inner = ((points[:-2] == points[1:-1]) & (points[1:-1] == points[2:])).any(1)
    keep = np.ones(len(points), bool)
    keep[1:-1] = ~inner | (np.diff(points[:-1], axis=0) == 0).all(1)
    canvas.draw.line(points[keep].ravel().tolist(), fill=colour, width=3)
