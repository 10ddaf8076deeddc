"""What the view shows of a report, as plain data of limited size.

`static/content.js` reads this data. `dashboard/schema.py` lists its fields, and says how to add one.
"""

import base64
from typing import Any

import numpy as np

from lightning_evalkit.report import codes
from lightning_evalkit.report.curves import Reliability
from lightning_evalkit.report.data import ReportData, scalar_results
from lightning_evalkit.report.records import CalibrationQuality, Confusion, EntityResults, Mistake, Result
from lightning_evalkit.report.shown_classes import weakest_classes
from lightning_evalkit.report.tables import describe_average
from lightning_evalkit.report.tasks import TASK_DISPLAYS
from lightning_evalkit.report.view.curve_points import OperatingPoint, curve_points, tuned_point
from lightning_evalkit.report.view.json_numbers import json_counts, json_number, json_scores
from lightning_evalkit.report.view.shown_thresholds import ThresholdStyle

MAX_CURVES = 1_200
MAX_CONFUSION_CELLS = 120_000

# The curves share a number of points besides those of the grid, within a minimum and a maximum for each curve.
_POINTS_OF_ALL_CURVES = 640
_MIN_POINTS_PER_CURVE = 40
_MAX_POINTS_PER_CURVE = 512


def view_header(
    report: ReportData, *, stage: str = "", loader: str | None = None, epoch: int | None = None, position: int = 0
) -> dict[str, Any]:
    """The little that the view needs to list an evaluation. `position` is the loader's index in its stage."""
    return {
        "stage": stage,
        "loader": None if loader is None else str(loader),
        "epoch": None if epoch is None else int(epoch),
        "position": position,
        "samples": int(report.num_samples),
        "metrics": [_header_metric(name, result) for name, result in scalar_results(report).items()],
    }


def _header_metric(name: str, result: Result) -> dict[str, Any]:
    metric: dict[str, Any] = {"name": name, "value": json_number(result.value), "higher": bool(result.higher_is_better)}
    if result.best_value is not None:
        metric["best"] = json_number(result.best_value)
    if result.interval is not None:
        metric["interval"] = [json_number(end) for end in result.interval]
    return metric


def view_content(report: ReportData, detail: float = 1) -> dict[str, Any]:
    """The rest of what the view shows. A `detail` below 1 keeps that share of curve points and confusion cells."""
    label_confusion = report.label_confusion
    return {
        "task": report.task,
        "scores": report.scores,
        "rows": int(report.num_rows),
        "units": report.num_units,
        "aggregate": report.aggregate,
        "classes": list(report.class_names),
        "support": json_counts(report.support),
        "confidence": json_number(report.confidence),
        "threshold": np.asarray(report.threshold).tolist(),
        "tuned_threshold": np.asarray(report.tuned_threshold).tolist(),
        "results": [_result(name, result) for name, result in report.results.items()],
        "curves": _curves(report, detail),
        "all_curves": len(report.curves),
        "reliability": _reliability(report.reliability),
        "calibration": _calibration(report),
        "decision_curves": _decision_curves(report),
        "confusion": _confusion(report.confusion, len(report.class_names), detail),
        "label_confusion": None if label_confusion is None else json_counts(label_confusion.reshape(-1, 4)),
        "slices": [_slices(report, group) for group in report.slices],
        "findings": _findings(report),
        "notes": [{"code": code, "text": text} for code, text in report.notes.items()],
        "mistakes": [_mistake(mistake) for mistake in report.mistakes],
    }


def _result(name: str, result: Result) -> dict[str, Any]:
    return {
        "name": name,
        "higher": bool(result.higher_is_better),
        "best": json_number(result.best_value),
        "average": describe_average(result),
        "interval_method": result.interval_method,
        "error_bound": json_number(result.error_bound),
        "per_class": None if result.per_class is None else json_scores(result.per_class),
        "class_intervals": _intervals(result.per_class_intervals),
        "entity_types": None if result.entity_types is None else _entity_types(result.entity_types),
    }


def _intervals(intervals: np.ndarray | None) -> list[Any] | None:
    return None if intervals is None else [json_scores(ends) for ends in intervals.T]


def _entity_types(types: EntityResults) -> dict[str, Any]:
    return {
        "names": list(types.names),
        "values": json_scores(types.values),
        "support": json_counts(types.support),
        "intervals": _intervals(types.intervals),
    }


def _findings(report: ReportData) -> list[dict[str, str]]:
    # A sentence that the user appended has no code.
    finding_codes = iter(report.finding_codes)
    return [{"code": next(finding_codes, codes.OTHER_FINDING), "text": text} for text in report.findings]


def _mistake(mistake: Mistake) -> dict[str, Any]:
    return {
        # As text, because JavaScript rounds integers above 2**53.
        "id": str(mistake.id),
        "true": mistake.true,
        "predicted": mistake.predicted,
        "confidence": json_number(mistake.confidence),
        "margin": json_number(mistake.margin),
        "image": None if mistake.image is None else base64.b64encode(mistake.image).decode(),
        "text": mistake.text,
    }


def _curves(report: ReportData, detail: float) -> list[dict[str, Any]]:
    candidates = sorted(weakest_classes(report, MAX_CURVES))
    shown = [index for index in candidates if report.class_names[index] in report.curves]
    equal_share = _POINTS_OF_ALL_CURVES / max(len(shown), 1)
    max_points = round(detail * np.clip(equal_share, _MIN_POINTS_PER_CURVE, _MAX_POINTS_PER_CURVE))
    # With this many digits, another score rarely lies between a score and the threshold that is shown for it.
    digits = int(np.clip(len(str(report.num_rows)) + 4, 7, 11))
    style = ThresholdStyle(report.scores == "logits", digits)
    curves = []
    for index in shown:
        curve = report.curves[report.class_names[index]]
        points = curve_points(curve, max_points, style, _applied_point(report, index))
        tuned = _tuned_point(report, index)
        points["tuned"] = None if tuned is None else tuned_point(tuned, style)
        curves.append({"class": index, "reliability": _reliability(curve.reliability()), **points})
    return curves


def _tuned_point(report: ReportData, index: int) -> OperatingPoint | None:
    threshold = _threshold_of_class(_tuned_threshold_on_curves(report), index)
    if threshold is None or report.tuned_confusion is None:
        return None
    matrix = report.tuned_confusion[index if len(report.tuned_confusion) > 1 else 0]
    return OperatingPoint(threshold, tp=matrix[1, 1], fp=matrix[0, 1])


def _tuned_threshold_on_curves(report: ReportData) -> float | list[float] | None:
    """The curves are without a temperature that was only just fitted."""
    if report.calibration is None or report.calibration.applied:
        return report.tuned_threshold
    return report.calibration.uncalibrated_threshold


def _threshold_of_class(threshold: float | list[float] | None, index: int) -> float | None:
    if not isinstance(threshold, list):
        return threshold
    return threshold[index] if len(threshold) > 1 else threshold[0]


def _applied_point(report: ReportData, index: int) -> OperatingPoint | None:
    threshold = _threshold_of_class(report.threshold, index)
    matrix = None
    if report.label_confusion is not None:
        matrix = report.label_confusion[index]
    elif TASK_DISPLAYS[report.task].has_positive_class:
        matrix = report.confusion_matrix
    if threshold is None or matrix is None:
        return None
    return OperatingPoint(threshold, tp=matrix[1, 1], fp=matrix[0, 1])


def _reliability(bins: Reliability | None) -> dict[str, Any] | None:
    if bins is None:
        return None
    num_bins = len(bins.count)
    scores = json_scores(np.concatenate([bins.predicted, bins.observed]))
    return {"predicted": scores[:num_bins], "observed": scores[num_bins:], "count": json_counts(bins.count)}


def _calibration(report: ReportData) -> dict[str, Any] | None:
    calibration = report.calibration
    if calibration is None:
        return None
    return {
        "temperature": json_number(report.temperature),
        "applied": bool(calibration.applied),
        "scores": calibration.scores,
        "uncalibrated_threshold": np.asarray(calibration.uncalibrated_threshold).tolist(),
        "before": _calibration_quality(calibration.before),
        "after": _calibration_quality(calibration.after),
    }


def _calibration_quality(quality: CalibrationQuality) -> dict[str, Any]:
    return {
        "log_loss": json_number(quality.log_loss),
        "calibration_error": json_number(quality.calibration_error),
        "reliability": _reliability(quality.reliability),
    }


def _decision_curves(report: ReportData) -> list[dict[str, Any]]:
    return [
        {
            "class": report.class_names.index(name),
            "thresholds": json_scores(curve.thresholds),
            "model": json_scores(curve.model),
            "treat_all": json_scores(curve.treat_all),
        }
        for name, curve in report.decision_curves.items()
    ]


def _confusion(cells: Confusion | None, num_classes: int, detail: float) -> dict[str, Any] | None:
    """The cells row by row, each placed by its distance from the cell before. If too many, the smallest go."""
    if cells is None:
        return None
    true = cells.true.astype(np.int64)
    max_cells = round(detail * MAX_CONFUSION_CELLS)
    kept = np.ones(len(cells.count), bool)
    if len(cells.count) > max_cells:
        smallest_first = np.argsort(cells.count, kind="stable")
        kept[smallest_first[:-max_cells]] = False
        kept |= true == cells.predicted
    positions = (true * num_classes + cells.predicted)[kept]
    order = np.argsort(positions)
    largest_left_out = cells.count[~kept].max(initial=0)
    return {
        "gaps": np.diff(positions[order], prepend=0).tolist(),
        "counts": json_counts(cells.count[kept][order]),
        "true_totals": json_counts(np.bincount(true, cells.count, num_classes)),
        "predicted_totals": json_counts(np.bincount(cells.predicted, cells.count, num_classes)),
        "largest_left_out": json_counts([largest_left_out])[0],
    }


def _slices(report: ReportData, group: str) -> dict[str, Any]:
    metric_names = list(scalar_results(report))
    rows = []
    for slice_name, slice_report in report.slices[group].items():
        results = [slice_report.results.get(name) for name in metric_names]
        metrics = [_value_and_interval(result) for result in results]
        uninformative = [index for index, result in enumerate(results) if result is not None and not result.informative]
        sizes = {"samples": int(slice_report.num_samples), "units": slice_report.num_units}
        rows.append({"name": slice_name, **sizes, "metrics": metrics, "uninformative": uninformative})
    return {"group": group, "rows": rows}


def _value_and_interval(result: Result | None) -> list[Any]:
    if result is None:
        return [None]
    if result.interval is None:
        return json_scores([result.value])
    return json_scores([result.value, *result.interval])
