"""Draws ROC, precision-recall and reliability curves."""

import math
from functools import cache

import numpy as np

from lightning_evalkit.report import Reliability, Report
from lightning_evalkit.report.metric_names import find_result
from lightning_evalkit.report.shown_classes import classes_with_curves, title_suffix
from lightning_evalkit.report.tasks import TASK_DISPLAYS
from lightning_evalkit.writers.curve_types import CurveType
from lightning_evalkit.writers.figures.canvas import (
    LIGHT_BLUE,
    LINE_COLOURS,
    MARGIN,
    PALE_BLUE,
    SMALL_TEXT_SIZE,
    TEXT_SIZE,
    WIDTH,
    Canvas,
)
from lightning_evalkit.writers.figures.fonts import fit_class_names

AXES_LEFT = 70
AXES_TOP = 46
AXES_WIDTH = 300
AXES_HEIGHT = 296

LEGEND_LEFT = AXES_LEFT + AXES_WIDTH + 16
_LEGEND_TOP = AXES_TOP + 4
_LEGEND_RIGHT = WIDTH - MARGIN
_LEGEND_NAMES_LEFT = LEGEND_LEFT + 26
_LEGEND_AREA_WIDTH = 66
_LEGEND_ROW_HEIGHT = 31


def draw_curves(report: Report, curve_type: CurveType) -> bytes:
    """One line for each class, or for the weakest classes, with a legend."""
    limit = len(LINE_COLOURS)
    shown = classes_with_curves(report, limit)
    canvas = Canvas(_empty_axes(curve_type.x_label, curve_type.y_label, AXES_WIDTH, curve_type.has_diagonal))
    canvas.title(curve_type.title + title_suffix(report, shown, limit))
    for index, colour in zip(shown, LINE_COLOURS, strict=False):
        x, y = curve_type.points(report.curves[report.class_names[index]])
        canvas.line(*_to_pixels(x, y, AXES_WIDTH), colour)
    _draw_legend(canvas, report, shown, curve_type)
    return canvas.png()


def _draw_legend(canvas: Canvas, report: Report, shown: list[int], curve_type: CurveType) -> None:
    areas = _areas_by_class(report, curve_type.area_metric)
    name_width = _LEGEND_RIGHT - _LEGEND_NAMES_LEFT
    if areas is not None:
        canvas.text(_LEGEND_RIGHT, _LEGEND_TOP, curve_type.area_label, SMALL_TEXT_SIZE, align=1)
        name_width -= _LEGEND_AREA_WIDTH
    names = fit_class_names(report.class_names, shown, TEXT_SIZE, name_width)
    for row, index in enumerate(shown):
        y = _LEGEND_TOP + (row + 1) * _LEGEND_ROW_HEIGHT
        canvas.rectangle(LEGEND_LEFT, y - 5, LEGEND_LEFT + 18, y + 5, LINE_COLOURS[row])
        canvas.text(_LEGEND_NAMES_LEFT, y, names[row])
        if areas is not None and not math.isnan(areas[index]):
            canvas.text(_LEGEND_RIGHT, y, f"{areas[index]:.3f}", align=1)


def _areas_by_class(report: Report, metric: str) -> np.ndarray | None:
    """The area under each class's curve, if the report has that metric."""
    result = find_result(report, metric)
    if result is None:
        return None
    if TASK_DISPLAYS[report.task].has_positive_class and result.value is not None:
        return np.array([math.nan, result.value])
    return result.per_class


def draw_reliability(bins: Reliability) -> bytes:
    width = WIDTH - AXES_LEFT - 30
    canvas = Canvas(_empty_axes("Predicted probability", "Observed frequency", width, has_diagonal=True))
    canvas.title("Reliability (larger dots hold more predictions)")
    x, y = _to_pixels(bins.predicted, bins.observed, width)
    canvas.line(x, y, LINE_COLOURS[0])
    relative_sizes = np.sqrt(bins.count / bins.count.max())
    radii = (4 + 8 * relative_sizes).round() + 0.5
    for index, radius in enumerate(radii.tolist()):
        canvas.dots(x[[index]], y[[index]], radius, LINE_COLOURS[0])
    return canvas.png()


@cache
def _empty_axes(x_label: str, y_label: str, width: int, has_diagonal: bool) -> Canvas:
    canvas = Canvas()
    bottom = AXES_TOP + AXES_HEIGHT
    for tick in np.linspace(0, 1, 6):
        x = AXES_LEFT + tick * width
        y = bottom - tick * AXES_HEIGHT
        colour = LIGHT_BLUE if tick == 0 else PALE_BLUE
        canvas.rectangle(x - 1, AXES_TOP, x + 1, bottom, colour)
        canvas.rectangle(AXES_LEFT, y - 1, AXES_LEFT + width, y + 1, colour)
        canvas.text(x, bottom + 16, f"{tick:g}", SMALL_TEXT_SIZE, align=0.5)
        canvas.text(AXES_LEFT - 8, y, f"{tick:g}", SMALL_TEXT_SIZE, align=1)
    if has_diagonal:
        for start in np.arange(0, 1, 0.04):
            dash = np.array([start, start + 0.02])
            canvas.line(*_to_pixels(dash, dash, width), LIGHT_BLUE)
    canvas.text(AXES_LEFT + width / 2, bottom + 42, x_label, align=0.5)
    canvas.text(MARGIN + 8, AXES_TOP + AXES_HEIGHT / 2, y_label, align=0.5, vertical=True)
    return canvas


def _to_pixels(x: np.ndarray, y: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The positions in the image of points whose values are between 0 and 1."""
    return AXES_LEFT + x * width, AXES_TOP + (1 - y) * AXES_HEIGHT
