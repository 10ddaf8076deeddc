"""The figures that a report has the data for."""

from collections.abc import Iterable, Iterator

from lightning_evalkit.report import Report
from lightning_evalkit.writers.figures.confusion import confusion
from lightning_evalkit.writers.figures.curves import curves, reliability
from lightning_evalkit.writers.selection import Plot, curve_classes


def figures(report: Report, plots: Iterable[Plot]) -> Iterator[tuple[str, bytes]]:
    """Each figure's name and PNG file."""
    if curve_classes(report, 1):
        for plot in plots:
            yield plot.name, curves(report, plot)
    if (picture := confusion(report)) is not None:
        yield "confusion_matrix", picture
    if report.reliability is not None and len(report.reliability.count):
        yield "reliability_curve", reliability(report.reliability)
