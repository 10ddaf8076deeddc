"""Chooses the points of a curve that the view gets. The counts at each point stay exact."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from lightning_evalkit.report.curves import Curve
from lightning_evalkit.report.view.json_numbers import json_counts, round_significant


class OperatingPoint(NamedTuple):
    """The threshold that the report's metrics used, and the counts there. The curve may lack this point."""

    threshold: float
    tp: float
    fp: float


def curve_points(
    curve: Curve,
    max_extra_points: int,
    digits: int,
    required_thresholds: list[float],
    operating_point: OperatingPoint | None,
) -> dict[str, Any]:
    """The curve as plain data.

    It keeps the grid, `required_thresholds` and `operating_point` exactly. Of the other points it keeps up to
    `max_extra_points`, and rounds their thresholds to `digits` digits.
    """
    required = np.zeros(len(curve.thresholds), bool)
    if curve.grid is not None:
        required[curve.grid] = True
    for threshold in required_thresholds:
        required |= curve.thresholds == threshold
    kept = required.copy()
    kept[_evenly_spaced(np.flatnonzero(~required), max_extra_points)] = True

    exact_thresholds = curve.thresholds[kept].astype(np.float64)
    thresholds = _rounded_thresholds(exact_thresholds, required[kept], digits)
    tp = curve.tp[kept]
    fp = curve.fp[kept]
    counts = {"tp": tp, "fp": fp, "tp_tied": tp - curve.tp_above[kept], "fp_tied": fp - curve.fp_above[kept]}
    if operating_point is not None and operating_point.threshold not in exact_thresholds:
        position = int(np.count_nonzero(exact_thresholds > operating_point.threshold))
        thresholds = _inserted(thresholds, position, operating_point.threshold)
        new_counts = {"tp": operating_point.tp, "fp": operating_point.fp, "tp_tied": 0, "fp_tied": 0}
        counts = {name: _inserted(column, position, new_counts[name]) for name, column in counts.items()}

    positives, negatives = json_counts([curve.positives, curve.negatives])
    return {
        "thresholds": thresholds.tolist(),
        **{name: json_counts(column) for name, column in counts.items()},
        "grid": curve.grid is not None,
        "positives": positives,
        "negatives": negatives,
    }


def _evenly_spaced(indices: np.ndarray, limit: int) -> np.ndarray:
    if len(indices) <= limit:
        return indices
    return indices[_even_positions(len(indices), limit)]


@lru_cache(256)
def _even_positions(length: int, count: int) -> np.ndarray:
    return np.linspace(0, length - 1, count).round().astype(int)


def _rounded_thresholds(exact: np.ndarray, stays_exact: np.ndarray, digits: int) -> np.ndarray:
    # Round down, so that the score which a threshold came from is still at or above it.
    distance_to_0_or_1 = np.minimum(exact, 1 - exact)
    rounded = round_significant(exact, digits, distance_to_0_or_1, np.floor)
    rounded = np.where(stays_exact, exact, rounded)
    # Rounding must not make two thresholds equal, or swap them.
    out_of_order = rounded[1:] >= rounded[:-1]
    if not out_of_order.any():
        return rounded
    collides = np.isin(rounded, rounded[:-1][out_of_order]) | np.isin(rounded, rounded[1:][out_of_order])
    return np.where(collides, exact, rounded)


def _inserted(array: np.ndarray, position: int, value: float) -> np.ndarray:
    """Unlike `np.insert`, this keeps a fractional value in an array of integers."""
    return np.concatenate([array[:position], [value], array[position:]])
