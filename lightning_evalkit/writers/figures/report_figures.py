"""Draws all the figures that a report has the data for."""

from collections.abc import Iterable, Iterator

from lightning_evalkit.report import Report
from lightning_evalkit.report.shown_classes import classes_with_curves
from lightning_evalkit.writers.curve_types import CurveType
from lightning_evalkit.writers.figures.confusion import draw_confusion
from lightning_evalkit.writers.figures.curves import draw_curves, draw_reliability


def draw_figures(report: Report, curve_types: Iterable[CurveType]) -> Iterator[tuple[str, bytes]]:
    """The name and the PNG file of each figure."""
    if classes_with_curves(report, limit=1):
        for curve_type in curve_types:
            yield curve_type.name, draw_curves(report, curve_type)
    confusion_png = draw_confusion(report)
    if confusion_png is not None:
        yield "confusion_matrix", confusion_png
    if report.reliability is not None and len(report.reliability.count):
        yield "reliability_curve", draw_reliability(report.reliability)
