"""Which classes a table or a figure shows when it has no room for all of them."""

import numpy as np

from lightning_evalkit.report.data import ReportData
from lightning_evalkit.report.records import Confusion, merit
from lightning_evalkit.report.tasks import TASK_DISPLAYS

# The number of classes that a person can still read as one list.
MAX_LISTED_CLASSES = 30
# With more classes than this, the commonest confusions are shown in place of the confusion matrix.
MAX_MATRIX_CLASSES = 16
_CURVES_OF_MANY_CLASSES = 10


def weakest_classes(report: ReportData, limit: int) -> list[int]:
    """The indices of all classes if they fit into `limit`, else of the weakest classes that have samples."""
    num_classes = len(report.class_names)
    if num_classes <= limit:
        return list(range(num_classes))
    with_samples = np.flatnonzero(report.support > 0)
    weakest_first = np.argsort(_class_quality(report)[with_samples], kind="stable")
    return with_samples[weakest_first[:limit]].tolist()


def _class_quality(report: ReportData) -> np.ndarray:
    """A number for each class that is higher for a better class: F1, else another metric, else the support."""
    for result in (report.results.get("f1"), *report.results.values()):
        if result is not None and result.per_class is not None:
            return merit(result, result.per_class)
    return report.support


def logged_curve_limit(report: ReportData) -> int:
    """How many curves go to a logger. The weakest classes change with each epoch, so few of them are logged."""
    if len(report.class_names) <= MAX_LISTED_CLASSES:
        return MAX_LISTED_CLASSES
    return _CURVES_OF_MANY_CLASSES


def classes_with_curves(report: ReportData, limit: int) -> list[int]:
    """The indices of the classes whose curves are defined: all if they fit into `limit`, else the weakest."""
    if not report.curves:
        return []
    num_classes = len(report.class_names)
    # Rank more than `limit` classes, because the weakest ones may have no curve.
    ranked = weakest_classes(report, max(limit, num_classes - 1))
    chosen: list[int] = []
    for index in dict.fromkeys([*ranked, *range(num_classes)]):
        if len(chosen) == limit:
            break
        curve = report.curves.get(report.class_names[index])
        if curve is not None and curve.positives and curve.negatives:
            chosen.append(index)
    return chosen


def title_suffix(report: ReportData, shown: list[int], limit: int) -> str:
    """The end of a title, such as `: 10 weakest of 1,000 classes`. It is empty if no class was left out."""
    display = TASK_DISPLAYS[report.task]
    num_classes = len(report.class_names)
    if display.has_positive_class or len(shown) == num_classes:
        return ""
    weakest = " weakest" if len(shown) == limit else ""
    return f": {len(shown):,}{weakest} of {num_classes:,} {display.classes_word}"


def commonest_confusions(cells: Confusion, limit: int) -> Confusion:
    """The largest cells outside the diagonal, from large to small."""
    wrong = np.flatnonzero((cells.true != cells.predicted) & (cells.count > 0))
    largest_first = np.argsort(-cells.count[wrong], kind="stable")
    chosen = wrong[largest_first[:limit]]
    return Confusion(cells.true[chosen], cells.predicted[chosen], cells.count[chosen])
