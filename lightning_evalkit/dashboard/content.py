"""What the view shows of a report, as plain data of bounded size. `static/content.js` reads it."""

from dataclasses import asdict
from typing import Any

import numpy as np

from lightning_evalkit.dashboard.compact import counts, plain, scores
from lightning_evalkit.dashboard.thinning import thinned
from lightning_evalkit.report import Confusion, Reliability, Report
from lightning_evalkit.report.text import weakest_classes

MOST_CURVES = 1_200
# Thresholds beside the grid: for one curve, for all curves together, and the least that a curve gets.
CURVE_POINTS, ALL_POINTS, LEAST_POINTS = 512, 640, 40
MOST_CELLS = 120_000


def headline(report: Report) -> list[dict[str, Any]]:
    """The metrics that are one number."""
    metrics = []
    for name, result in report.results.items():
        if result.value is not None:
            metric = {"name": name, "value": plain(result.value), "higher": bool(result.higher_is_better)}
            interval = {"interval": [plain(end) for end in result.interval]} if result.interval else {}
            metrics.append(metric | interval)
    return metrics


def content(report: Report, detail: float = 1) -> dict[str, Any]:
    """A `detail` below 1 keeps that share of the curves' thresholds and of the confusion cells."""
    names = [metric["name"] for metric in headline(report)]
    label_confusion = report.label_confusion
    return {
        "task": report.task,
        "scores": report.scores,
        "rows": int(report.num_rows),
        "classes": list(report.class_names),
        "support": counts(report.support),
        "confidence": plain(report.confidence),
        "threshold": np.asarray(report.threshold).tolist(),
        "tuned_threshold": np.asarray(report.tuned_threshold).tolist(),
        "results": [
            {
                "name": name,
                "higher": bool(result.higher_is_better),
                "average": result.average,
                "interval_method": result.interval_method,
                "error_bound": plain(result.error_bound),
                "per_class": None if result.per_class is None else scores(result.per_class),
            }
            for name, result in report.results.items()
        ],
        "curves": _curves(report, detail),
        "all_curves": len(report.curves),
        "reliability": _reliability(report.reliability),
        "confusion": report.confusion and _confusion(report.confusion, len(report.class_names), detail),
        "label_confusion": None if label_confusion is None else counts(label_confusion.reshape(-1, 4)),
        "slices": [
            {"group": group, "rows": [_slice(value, part, names) for value, part in parts.items()]}
            for group, parts in report.slices.items()
        ],
        "findings": list(report.findings),
        "notes": list(report.notes.values()),
        # As text, since JavaScript rounds integers past 2**53.
        "mistakes": [asdict(m) | {"id": str(m.id), "confidence": plain(m.confidence)} for m in report.mistakes],
    }


def _curves(report: Report, detail: float) -> list[dict[str, Any]]:
    shown = [i for i in sorted(weakest_classes(report, MOST_CURVES)) if report.class_names[i] in report.curves]
    points = round(detail * np.clip(ALL_POINTS / max(len(shown), 1), LEAST_POINTS, CURVE_POINTS))
    # Enough that another score rarely lies between a threshold and its rounding.
    digits = min(len(str(report.num_rows)) + 3, 11)
    binary = report.confusion_matrix if report.task == "binary" else None
    curves = []
    for index in shown:
        curve = report.curves[report.class_names[index]]
        threshold, tuned = (_of_class(value, index) for value in (report.threshold, report.tuned_threshold))
        cells = binary if report.label_confusion is None else report.label_confusion[index]
        applied = None if cells is None or threshold is None else (threshold, cells[1, 1], cells[0, 1])
        marks = [mark for mark in (threshold, tuned) if mark is not None]
        reliability = _reliability(curve.reliability())
        curves.append({"class": index, "reliability": reliability, **thinned(curve, points, digits, marks, applied)})
    return curves


def _of_class(threshold: float | list[float] | None, index: int) -> float | None:
    if isinstance(threshold, list):
        return threshold[index if len(threshold) > 1 else 0]
    return threshold


def _reliability(bins: Reliability | None) -> dict[str, Any] | None:
    if bins is None:
        return None
    return {"predicted": scores(bins.predicted), "observed": scores(bins.observed), "count": counts(bins.count)}


def _confusion(confusion: Confusion, classes: int, detail: float) -> dict[str, Any]:
    """Cells in reading order, each as its distance from the one before. Too many lose their smallest."""
    true, predicted, count = confusion.true.astype(np.int64), confusion.predicted, confusion.count
    kept, most = np.ones(len(count), bool), round(detail * MOST_CELLS)
    if len(count) > most:
        kept[np.argsort(count, kind="stable")[:-most]] = False
        kept |= true == predicted
    cells = (true * classes + predicted)[kept]
    order = np.argsort(cells)
    return {
        "gaps": np.diff(cells[order], prepend=0).tolist(),
        "counts": counts(count[kept][order]),
        "true_totals": counts(np.bincount(true, count, classes)),
        "predicted_totals": counts(np.bincount(predicted, count, classes)),
        "largest_left_out": counts([count[~kept].max(initial=0)])[0],
    }


def _slice(value: str, part: Report, names: list[str]) -> dict[str, Any]:
    """`metrics` follows the headline: for each, the value and the ends of its interval, if it has one."""
    results = [part.results.get(name) for name in names]
    metrics = [scores([r.value, *(r.interval or ())]) if r else [None] for r in results]
    return {"name": value, "samples": int(part.num_samples), "metrics": metrics}
