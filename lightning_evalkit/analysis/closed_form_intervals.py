"""Intervals from formulas, for independent rows of equal weight. Each function takes one value, or one per class."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_evalkit.analysis import statistics
from lightning_evalkit.analysis.delong import delong_variance
from lightning_evalkit.analysis.score_intervals import Size, auroc_interval, share_interval
from lightning_evalkit.distributed.result import MergedState
from lightning_evalkit.metrics.auroc import AUROC
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.interval_methods import is_whole_auroc, trials_per_class
from lightning_evalkit.metrics.precision_recall_f1 import F1Score
from lightning_evalkit.metrics.sample_means import SampleMean
from lightning_evalkit.states.base import Ranking
from lightning_evalkit.states.rank_tables import RankTable

# DeLong's interval holds from this many samples of the rarer class on, if this many of them are ranked wrongly.
_DELONG_MIN_SAMPLES = 50
_DELONG_MIN_WRONG = 15


def proportion_bounds(metric: Metric, value: Any, trials: Any, level: float) -> np.ndarray:
    """`[..., 2]`: Wilson's interval. It is NaN without trials."""
    is_f1 = isinstance(metric, F1Score)
    proportion = value / (2 - value) if is_f1 else value
    bounds = np.stack(statistics.wilson_interval(np.where(trials > 0, proportion, np.nan), trials, level), -1)
    return 2 * bounds / (1 + bounds) if is_f1 else bounds


def mean_bounds(mean: SampleMean, level: float) -> np.ndarray:
    """`[..., 2]`, which is NaN without two samples that have a score."""
    size = Size(mean.effective_samples, mean.effective_samples - 1)
    bounds = np.stack(share_interval(mean.mean, mean.variance, size, level), -1)
    return np.where(np.isnan(mean.variance)[..., None], np.nan, bounds)


def auroc_bounds(
    metric: Metric, tables: Sequence[RankTable], values: np.ndarray, level: float
) -> tuple[np.ndarray, np.ndarray]:
    """`[tables, 2]`, which is NaN without two positives and two negatives, and whether each interval is DeLong's."""
    positives = np.array([table.positives for table in tables])
    negatives = np.array([table.negatives for table in tables])
    fewer = np.minimum(positives, negatives)
    variances = np.array([delong_variance(table, value) for table, value in zip(tables, values, strict=True)])
    is_delong = (fewer >= _DELONG_MIN_SAMPLES) & (fewer * np.minimum(values, 1 - values) >= _DELONG_MIN_WRONG)
    is_delong |= wants_delong(metric)

    half_widths = statistics.z_value(level) * np.sqrt(variances)
    delong = np.clip([values - half_widths, values + half_widths], 0, 1)
    bounds = np.where(is_delong, delong, auroc_interval(values, variances, positives, negatives, fewer - 1, level))
    return np.where(fewer >= 2, bounds, np.nan).T, is_delong


def wants_delong(metric: Metric) -> bool:
    return isinstance(metric, AUROC) and metric.interval_method == "delong"


def class_bounds(metric: Metric, values: np.ndarray, merged: MergedState, level: float) -> np.ndarray | None:
    """`[classes, 2]`, or None if the metric's values for classes have no formula."""
    trials = trials_per_class(metric, merged)
    if trials is not None:
        return proportion_bounds(metric, values, trials, level)
    if not is_whole_auroc(metric) or metric.required_states(merged.input_format)[0] != Ranking():
        return None
    tables = merged.states[Ranking()]
    if tables[0].dropped_bits is not None:
        return None
    bounds = np.full((len(values), 2), np.nan)
    bounds[-len(tables) :], _ = auroc_bounds(metric, tables, values[-len(tables) :], level)
    return bounds
