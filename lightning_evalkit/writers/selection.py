"""What is worth showing of a report, the same in every logger."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

import numpy as np

from lightning_evalkit.report import Confusion, Curve, Report
from lightning_evalkit.report.text import MOST_CLASSES, weakest_classes

# Past this, a confusion matrix gives way to its commonest mistakes.
MATRIX_CLASSES = 16
_WEAKEST_CURVES = 10


@dataclass(frozen=True)
class Plot:
    """A way to draw a `Curve`."""

    name: str
    title: str
    x: str
    y: str
    points: Callable[[Curve], tuple[np.ndarray, np.ndarray]]
    area_metric: str
    area_title: str
    diagonal: bool


ROC = Plot("roc_curve", "ROC", "False-positive rate", "True-positive rate", Curve.roc, "auroc", "AUROC", True)
PR = Plot("pr_curve", "Precision-recall", "Recall", "Precision", Curve.pr, "average_precision", "AP", False)


def most_curves(report: Report) -> int:
    """For loggers that keep each curve apart. The weakest classes change by epoch, so they get few."""
    return MOST_CLASSES if len(report.class_names) <= MOST_CLASSES else _WEAKEST_CURVES


def curve_classes(report: Report, most: int) -> list[int]:
    """The classes whose curves are defined: all if they fit, else the weakest."""
    if not report.curves:
        return []
    names = report.class_names
    # All classes are ranked, because the weakest may have no curve.
    order = dict.fromkeys([*weakest_classes(report, max(most, len(names) - 1)), *range(len(names))])
    found = ((index, report.curves.get(names[index])) for index in order)
    return list(islice((i for i, curve in found if curve and curve.positives and curve.negatives), most))


def scope(report: Report, shown: list[int], most: int) -> str:
    """The end of a title that says when classes were left out."""
    total = len(report.class_names)
    if report.task == "binary" or len(shown) == total:
        return ""
    kind = "labels" if report.task == "multilabel" else "classes"
    return f": {len(shown):,}{' weakest' if len(shown) == most else ''} of {total:,} {kind}"


def commonest_confusions(cells: Confusion, most: int) -> Confusion:
    wrong = np.flatnonzero((cells.true != cells.predicted) & (cells.count > 0))
    top = wrong[np.argsort(-cells.count[wrong], kind="stable")[:most]]
    return Confusion(cells.true[top], cells.predicted[top], cells.count[top])
