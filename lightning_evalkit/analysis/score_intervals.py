"""Intervals for a metric between 0 and 1 that hold with few positives or few units. All arguments can be arrays.

Like Wilson's, they hold every true value that is within a few of its own standard errors of the observed one. A model
gives the shape of that standard error, and the observed variance gives its scale. docs/intervals.md has the coverage.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lightning_evalkit.analysis.statistics import student_t
from lightning_evalkit.states.rank_tables import RankTable

Bounds = tuple[np.ndarray, np.ndarray]


class _Floor(NamedTuple):
    """A variance that comes from a few mistakes is often far too low, as the worst ones have not occurred yet.

    So it is at least a share of the model's. The numbers are the lowest that gave 93% in simulations.
    """

    # The share is one half where this many clusters' worth is wrong.
    half_at: float
    # It falls to nothing where the mistakes are spread like this many of equal size.
    none_at: float


_SHARE_FLOOR = _Floor(1, 25)
_AUROC_FLOOR_OF_ROWS = _Floor(8, 100)
_AUROC_FLOOR_OF_CLUSTERS = _Floor(3, 25)
# How much a variance that comes from a few high-scoring negatives extends average precision's interval downwards.
_AP_SKEW = 1.75


class Size(NamedTuple):
    """Of the data behind a value, in clusters."""

    clusters: Any
    # Of Student's t.
    degrees: Any


def share_interval(value: Any, variance: Any, size: Size, level: float) -> Bounds:
    """With the shape of a proportion."""
    num_wrong = size.clusters * np.minimum(value, 1 - value)
    least_scale = _least_scale(value, variance, num_wrong, _SHARE_FLOOR)
    quantile = student_t(level, size.degrees)
    return _invert(value, variance, lambda true: true * (1 - true) / size.clusters, least_scale, quantile)


def auroc_interval(
    auroc: Any, variance: Any, positives: Any, negatives: Any, degrees: Any, level: float, *, one_row_each: bool = True
) -> Bounds:
    """With the shape that Newcombe (2006) gave Hanley and McNeil's variance."""

    def model(true: np.ndarray) -> np.ndarray:
        pair_terms = (1 - true) / (2 - true) + true / (1 + true)
        return true * (1 - true) * (1 + ((positives + negatives) / 2 - 1) * pair_terms) / (positives * negatives)

    num_wrong = np.minimum(positives, negatives) * np.minimum(auroc, 1 - auroc)
    floor = _AUROC_FLOOR_OF_ROWS if one_row_each else _AUROC_FLOOR_OF_CLUSTERS
    least_scale = _least_scale(auroc, variance, num_wrong, floor)
    return _invert(auroc, variance, model, least_scale, student_t(level, degrees))


def average_precision_interval(value: Any, variance: Any, of_negatives: Any, size: Size, level: float) -> Bounds:
    """`of_negatives` is the part of the variance that `variance_from_negatives` gives."""

    def model(true: np.ndarray) -> np.ndarray:
        return true * (1 - true) / size.clusters

    # A missed positive costs its share of the value, so a low value needs little room for it.
    least_scale = value * _least_scale(value, variance, size.clusters * (1 - value), _SHARE_FLOOR)
    quantile = student_t(level, size.degrees)
    low, high = _invert(value, variance, model, least_scale, quantile)
    skew = np.nan_to_num(np.sqrt(of_negatives) / (1 - value) * np.minimum(1, of_negatives / variance), posinf=0)
    skewed_low, _ = _invert(value, variance, model, 0, quantile * (1 + _AP_SKEW * skew))
    return np.minimum(low, skewed_low), high


def variance_from_negatives(table: RankTable) -> float:
    """Of average precision. One negative lowers the precision of every positive that it outranks."""
    tp = table.tp
    loss_per_threshold = np.where(tp > 0, table.positives_at * tp / (tp + table.fp) ** 2, 0) / table.positives
    loss = np.cumsum(loss_per_threshold[::-1])[::-1]
    new_negatives = np.diff(table.fp, prepend=0)
    return float(np.maximum(new_negatives @ loss**2 - (new_negatives @ loss) ** 2 / table.negatives, 0))


def _least_scale(value: Any, variance: Any, num_wrong: Any, floor: _Floor) -> np.ndarray:
    equal_mistakes = np.where(variance > 1e-24, np.minimum(value, 1 - value) ** 2 / np.maximum(variance, 1e-24), 0)
    return floor.half_at / (floor.half_at + num_wrong) * np.clip(1 - equal_mistakes / floor.none_at, 0, 1)


def _invert(
    value: Any, variance: Any, model: Callable[[np.ndarray], np.ndarray], least_scale: Any, quantile: Any
) -> Bounds:
    """By bisection, for both ends at once."""
    value = np.clip(value, 0, 1)
    is_inside = (value > 1e-12) & (value < 1 - 1e-12)
    scale = np.where(is_inside, np.maximum(variance / model(np.where(is_inside, value, 0.5)), least_scale), 1)
    inner = np.array([value, value], float)
    outer = np.array([np.zeros_like(value), np.ones_like(value)], float)
    for _ in range(50):
        middle = (inner + outer) / 2
        is_within = (middle - value) ** 2 <= quantile**2 * scale * model(middle)
        inner = np.where(is_within, middle, inner)
        outer = np.where(is_within, outer, middle)
    return inner[0], inner[1]
