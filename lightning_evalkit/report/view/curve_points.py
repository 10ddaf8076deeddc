"""Chooses the points of a curve that the view gets. The counts at each point stay exact."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from lightning_evalkit.report.curves import Curve
from lightning_evalkit.report.view.json_numbers import json_counts, json_number
from lightning_evalkit.report.view.shown_thresholds import ShownThresholds, ThresholdStyle


class OperatingPoint(NamedTuple):
    """A threshold that was applied or tuned, and the counts there. The curve may lack this point."""

    threshold: float
    tp: float
    fp: float


def curve_points(
    curve: Curve, max_extra_points: int, style: ThresholdStyle, applied: OperatingPoint | None
) -> dict[str, Any]:
    """The curve as plain data.

    It keeps the grid and the `applied` threshold as they are. Of the other points it keeps up to `max_extra_points`,
    each with a threshold just below its score.
    """
    shown = style.below(curve.thresholds, curve.logits)
    is_round = np.zeros(len(curve.thresholds), bool)
    if curve.grid is not None:
        is_round[curve.grid] = True
    if applied is not None:
        is_round |= (curve.thresholds == applied.threshold) & (curve.tp == applied.tp) & (curve.fp == applied.fp)
    kept = is_round.copy()
    kept[_evenly_spaced(np.flatnonzero(shown.is_above_next & ~is_round), max_extra_points)] = True

    tp = curve.tp[kept]
    fp = curve.fp[kept]
    columns = {
        "thresholds": np.where(is_round, curve.thresholds, shown.probabilities)[kept],
        "logits": _logits(shown, is_round)[kept],
        "tp": tp,
        "fp": fp,
        "tp_tied": tp - curve.tp_above[kept],
        "fp_tied": fp - curve.fp_above[kept],
    }
    if applied is not None and applied.threshold not in curve.thresholds[is_round]:
        columns = _with_point(columns, applied)

    logits = columns.pop("logits")
    positives, negatives = json_counts([curve.positives, curve.negatives])
    return {
        "thresholds": columns.pop("thresholds").tolist(),
        "logits": [json_number(logit) for logit in logits.tolist()] if np.isfinite(logits).any() else None,
        **{name: json_counts(column) for name, column in columns.items()},
        "grid": curve.grid is not None,
        "positives": positives,
        "negatives": negatives,
    }


def tuned_point(point: OperatingPoint, style: ThresholdStyle) -> dict[str, Any]:
    """A tuned threshold can be a score itself, so it is lowered like the others, unless it is a round number."""
    tp, fp = json_counts([point.tp, point.fp])
    if round(point.threshold, 4) == point.threshold:
        return {"threshold": point.threshold, "logit": None, "tp": tp, "fp": fp}
    shown = style.below(np.array([point.threshold]))
    return {"threshold": shown.probabilities.item(), "logit": json_number(shown.logits.item()), "tp": tp, "fp": fp}


def _logits(shown: ShownThresholds, is_round: np.ndarray) -> np.ndarray:
    """Beside stops that are logits, the grid's 1 is a logit too: a sigmoid in float32 can reach it."""
    return np.where(is_round & ~np.isposinf(shown.logits), np.nan, shown.logits)


def _with_point(columns: dict[str, np.ndarray], point: OperatingPoint) -> dict[str, np.ndarray]:
    # By its counts, because many large logits share the probability 1.
    predicted = columns["tp"] + columns["fp"]
    is_equal = np.isclose(predicted, point.tp + point.fp, rtol=1e-12, atol=0)
    is_before = np.where(is_equal, columns["thresholds"] > point.threshold, predicted < point.tp + point.fp)
    position = np.count_nonzero(is_before)
    new = {"thresholds": point.threshold, "logits": np.nan, "tp": point.tp, "fp": point.fp, "tp_tied": 0, "fp_tied": 0}
    # Unlike `np.insert`, this keeps a fractional value in an array of integers.
    return {name: np.concatenate([old[:position], [new[name]], old[position:]]) for name, old in columns.items()}


def _evenly_spaced(indices: np.ndarray, limit: int) -> np.ndarray:
    if len(indices) <= limit:
        return indices
    return indices[_even_positions(len(indices), limit)]


@lru_cache(256)
def _even_positions(length: int, count: int) -> np.ndarray:
    return np.linspace(0, length - 1, count).round().astype(int)
