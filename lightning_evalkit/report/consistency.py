"""Checks that the parts of a loaded report fit together, so that a damaged file fails at once and not when used."""

import numpy as np

from lightning_evalkit.report.curves import GRID, Curve, Reliability
from lightning_evalkit.report.data import ReportData
from lightning_evalkit.report.field_types import SchemaError
from lightning_evalkit.report.records import Confusion, Predictions, Result
from lightning_evalkit.report.tasks import TASK_DISPLAYS

# No evaluation makes a larger confusion matrix, and `Report.confusion_matrix` needs memory for every cell.
MAX_CONFUSION_CLASSES = 4096
# Rounding can put a probability or a rate a little outside the range from 0 to 1.
_ROUNDING_SLACK = 0.1


def check_consistency(report: ReportData) -> None:
    """Raise a `SchemaError` if a report, or one of its slices, cannot be the result of an evaluation."""
    num_classes = len(report.class_names)
    is_binary = TASK_DISPLAYS[report.task].has_positive_class
    _require(num_classes == 2 if is_binary else num_classes > 0, "its class names do not fit its task")
    _require(report.num_samples >= 0 and report.num_rows >= 0, "its number of samples is negative")
    _require(_are_counts(report.support), "its support is not made of counts")
    calibration = report.calibration
    uncalibrated_threshold = None if calibration is None else calibration.uncalibrated_threshold
    for threshold in (report.threshold, report.tuned_threshold, uncalibrated_threshold):
        if threshold is not None:
            _require(np.size(threshold) in (1, num_classes), "its thresholds do not match its class names")
            _require(_are_probabilities(np.asarray(threshold)), "a threshold is not a probability")
    if report.confidence is not None:
        _require(0 <= report.confidence <= 1, "the level of its intervals is not between 0 and 1")
    for result in report.results.values():
        _check_result(result, num_classes)
    if report.confusion is not None:
        _check_confusion(report.confusion, num_classes)
    if report.label_confusion is not None:
        _require(report.label_confusion.shape == (num_classes, 2, 2), "its confusion counts do not match its labels")
        _require(_are_counts(report.label_confusion), "its confusion matrix is not made of counts")
    if report.tuned_confusion is not None:
        fits = report.tuned_confusion.shape == (1 if is_binary else num_classes, 2, 2)
        _require(fits and _are_counts(report.tuned_confusion), "its tuned counts do not match its labels")
    if report.reliability is not None:
        _check_reliability(report.reliability)
    _require((report.temperature is None) == (calibration is None), "it has only one of temperature and calibration")
    if report.temperature is not None and calibration is not None:
        _require(0 < report.temperature < np.inf, "its temperature is not a number above 0")
        _check_reliability(calibration.before.reliability)
        _check_reliability(calibration.after.reliability)
    for name, decisions in report.decision_curves.items():
        _require(name in report.class_names, "its decision curves do not match its class names")
        columns = (decisions.thresholds, decisions.model, decisions.treat_all)
        _require(_are_columns(*columns) and np.isfinite(columns).all(), "a decision curve is incomplete")
    for curve in report.curves.values():
        _check_curve(curve)
    if report.predictions is not None:
        _check_predictions(report.predictions)
    for slices in report.slices.values():
        for slice_report in slices.values():
            check_consistency(slice_report)


def _check_result(result: Result, num_classes: int) -> None:
    intervals = result.per_class_intervals
    _require(intervals is None or intervals.shape == (num_classes, 2), "its intervals do not match its class names")
    types = result.entity_types
    if types is not None:
        fits = _are_columns(types.values, types.support) and len(types.values) == len(types.names)
        has_fitting_intervals = types.intervals is None or types.intervals.shape == (len(types.names), 2)
        _require(fits and has_fitting_intervals and _are_counts(types.support), "its entity types are incomplete")


def _check_confusion(cells: Confusion, num_classes: int) -> None:
    _require(num_classes <= MAX_CONFUSION_CLASSES, f"its confusion matrix passes {MAX_CONFUSION_CLASSES:,} classes")
    _require(_are_columns(cells.true, cells.predicted, cells.count), "its confusion matrix is incomplete")
    for classes in (cells.true, cells.predicted):
        _require(_are_indices(classes, num_classes), "its confusion matrix does not match its class names")
    _require(_are_counts(cells.count), "its confusion matrix is not made of counts")


def _check_reliability(bins: Reliability) -> None:
    _require(_are_columns(bins.predicted, bins.observed, bins.count), "its reliability curve is incomplete")
    for probabilities in (bins.predicted, bins.observed):
        _require(_are_probabilities(probabilities), "its reliability curve is not made of probabilities")
    _require(_are_counts(bins.count), "the bins of its reliability curve are not made of counts")


def _check_curve(curve: Curve) -> None:
    columns = (curve.thresholds, curve.tp, curve.fp, curve.tp_above, curve.fp_above)
    _require(_are_columns(*columns), "a curve is incomplete")
    _require(_are_probabilities(curve.thresholds), "a curve's thresholds are not probabilities")
    totals = np.array([curve.positives, curve.negatives])
    _require(all(map(_are_counts, (totals, *columns[1:]))), "a curve is not made of counts")
    for counts, total in ((curve.tp, curve.positives), (curve.fp, curve.negatives)):
        largest_allowed = total * (1 + _ROUNDING_SLACK) + 1e-9 * (curve.positives + curve.negatives)
        _require(counts.max(initial=0) <= largest_allowed, "a curve's counts are above their total")
    if curve.logits is not None:
        fits = _are_columns(curve.thresholds, curve.logits) and not np.isnan(curve.logits).any()
        _require(fits, "a curve's logits do not match its thresholds")
    if curve.grid is not None:
        fits = curve.grid.shape == GRID.shape and _are_indices(curve.grid, len(curve.thresholds))
        _require(fits, "a curve's grid does not match its thresholds")


def _check_predictions(predictions: Predictions) -> None:
    target = predictions.target
    _require(target.ndim in (1, 2) and target.size > 0, "its saved targets have a wrong shape")
    num_rows = len(target)
    _require(predictions.scores is not None or predictions.predicted is not None, "its saved predictions are missing")
    if predictions.scores is not None:
        fits = predictions.scores.ndim == 2 and len(predictions.scores) == num_rows
        _require(fits, "its saved scores do not match its targets")
    for array in (predictions.predicted, predictions.valid):
        _require(array is None or array.shape == target.shape, "its saved predictions do not match its targets")
    if predictions.weights is not None:
        _require(predictions.weights.shape == (num_rows,), "its saved weights do not match its targets")

    num_samples = num_rows
    sample_rows = predictions.sample_rows
    if sample_rows is not None:
        fits = sample_rows.ndim == 1 and _are_indices(sample_rows, num_rows + 1) and sample_rows.sum() == num_rows
        _require(fits, "the sizes of its saved samples do not match its targets")
        num_samples = len(sample_rows)
    for array in (predictions.ids, predictions.units, *predictions.groups.values()):
        _require(array is None or array.shape == (num_samples,), "its saved ids or groups do not fit its samples")


def _require(condition: bool | np.bool_, problem: str) -> None:
    if not condition:
        raise SchemaError(problem)


def _are_columns(*arrays: np.ndarray) -> bool:
    """Whether the arrays hold numbers, have one axis, and are equally long."""
    return all(array.dtype.kind in "iuf" and array.shape == (arrays[0].size,) for array in arrays)


def _are_indices(array: np.ndarray, length: int) -> bool:
    return array.dtype.kind in "iu" and bool(((array >= 0) & (array < length)).all())


def _are_counts(array: np.ndarray) -> bool:
    """Whether the values are finite and not negative. A difference of weighted sums can be a little below 0."""
    if not np.isfinite(array).all():
        return False
    return bool(array.min(initial=0) >= -1e-6 * max(1, array.max(initial=0)))


def _are_probabilities(array: np.ndarray) -> bool:
    return bool(((array >= -_ROUNDING_SLACK) & (array <= 1 + _ROUNDING_SLACK)).all())
