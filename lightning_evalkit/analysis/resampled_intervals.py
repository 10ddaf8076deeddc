"""From a metric's spread in a bootstrap or a jackknife to its interval, given how many clusters are behind it."""

import warnings
from typing import Any

import numpy as np

from lightning_evalkit.analysis import statistics
from lightning_evalkit.analysis.clusters import ClusterCounts
from lightning_evalkit.analysis.score_intervals import (
    Size,
    auroc_interval,
    average_precision_interval,
    share_interval,
    variance_from_negatives,
)
from lightning_evalkit.distributed.result import MergedState
from lightning_evalkit.inputs.tasks import POSITIVE_CLASS, Binary
from lightning_evalkit.metrics.accuracy import Accuracy
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.clinical import NPV, YoudenIndex
from lightning_evalkit.metrics.count_metric import AllClassesMetric, CountMetric
from lightning_evalkit.metrics.interval_methods import LOWEST_VALUES, is_whole_auroc, trials_per_class
from lightning_evalkit.metrics.precision_recall_curve import AveragePrecision
from lightning_evalkit.metrics.precision_recall_f1 import Specificity
from lightning_evalkit.metrics.ranking_metric import RankingMetric
from lightning_evalkit.metrics.sample_means import sample_means
from lightning_evalkit.report import Result
from lightning_evalkit.states.base import Ranking

# A bootstrap of few units often lacks the worst ones. Its variance is raised by up to a third, and by a sixth at
# this many degrees of freedom.
_UNITS_SKEW = 100


def class_sizes(metric: Metric, merged: MergedState, clusters: ClusterCounts) -> np.ndarray:
    """For each class, the number of clusters that its value rests on."""
    if isinstance(metric, Specificity | NPV):
        sizes = clusters.negatives
    elif isinstance(metric, AllClassesMetric | YoudenIndex) or is_whole_auroc(metric):
        sizes = np.minimum(clusters.positives, clusters.negatives)
    elif isinstance(metric, CountMetric | RankingMetric) or metric.is_mean_over_samples:
        sizes = clusters.positives
    else:
        sizes = np.full_like(clusters.positives, clusters.total)
    # A precision of 1 can rest on two predictions.
    trials = None if merged.input_format.has_weights else trials_per_class(metric, merged)
    return sizes if trials is None else np.minimum(sizes, np.maximum(trials, 1))


def overall_size(metric: Metric, merged: MergedState, clusters: ClusterCounts) -> Size:
    """The same for the metric's one value."""
    task = merged.input_format.task
    average = metric.average_for(task)
    sizes = class_sizes(metric, merged, clusters).astype(float)
    if metric.is_mean_over_samples:
        # Dice skips an image with nothing in it, so the value rests on the clusters that have a positive.
        with_positive = clusters.positives[metric.covered_classes(merged.input_format)].sum()
        size = min(clusters.total, float(sample_means(metric, merged)[0].effective_samples), max(with_positive, 2))
        return Size(size, size - 1)
    if isinstance(metric, CountMetric | RankingMetric):
        sizes = sizes[metric.covered_classes(merged.input_format)]
    elif isinstance(task, Binary):
        sizes = sizes[-1:]
    sizes = sizes[sizes > 0]
    if not len(sizes) or (isinstance(metric, Accuracy) and average == "micro"):
        return Size(clusters.total, clusters.total - 1)
    if average not in ("macro", POSITIVE_CLASS):
        size = min(sizes.sum(), clusters.total)
        return Size(size, size - 1)
    # The rarest classes limit what is known of a mean over classes. The degrees are Satterthwaite's.
    variances = 1 / sizes
    degrees = variances.sum() ** 2 / (variances**2 / np.maximum(sizes - 1, 1)).sum()
    return Size(min(len(sizes) ** 2 / variances.sum(), clusters.total), min(degrees, clusters.total - 1))


class ResampledIntervals:
    """For the whole dataset or one slice."""

    def __init__(self, merged: MergedState, clusters: ClusterCounts, rows_are_independent: bool, level: float) -> None:
        self._merged = merged
        self._clusters = clusters
        self._rows_are_independent = rows_are_independent
        self._level = level

    def from_bootstrap(self, metric: Metric, value: float, replicates: np.ndarray) -> np.ndarray:
        """The two ends, which are NaN if too many replicates are undefined."""
        size = overall_size(metric, self._merged, self._clusters)
        is_one_class = isinstance(self._merged.input_format.task, Binary)
        negatives = self._clusters.negatives[-1] if is_one_class else self._clusters.total
        positives = self._clusters.positives[-1] if is_one_class else size.clusters
        of_classes = self._variances_from_negatives(metric)
        of_negatives = np.nansum(of_classes) / len(of_classes) ** 2
        return self._bounds(metric, value, replicates, size, positives, negatives, of_negatives)

    def for_classes(self, metric: Metric, result: Result, replicates: np.ndarray) -> np.ndarray:
        """`[classes, 2]`, or the same for entity types."""
        clusters = self._clusters
        if result.entity_types is None:
            values = result.per_class
            sizes = class_sizes(metric, self._merged, clusters)
        else:
            values = result.entity_types.values
            sizes = np.minimum(result.entity_types.support, clusters.total)
        size = Size(np.maximum(sizes, 1), sizes - 1)
        of_negatives = self._variances_from_negatives(metric)
        bounds = self._bounds(metric, values, replicates, size, clusters.positives, clusters.negatives, of_negatives)
        return np.where(sizes[:, None] > 0, bounds, np.nan)

    def from_jackknife(self, metric: Metric, value: float, left_out: np.ndarray) -> np.ndarray:
        """`left_out` has the metric's value without each sample, or without each block of them."""
        bounds = np.array(statistics.jackknife_interval(value, left_out, self._level, LOWEST_VALUES.get(type(metric))))
        if LOWEST_VALUES.get(type(metric)) != 0:
            return bounds
        size = overall_size(metric, self._merged, self._clusters)
        variance = (len(left_out) - 1) * left_out.var()
        if is_whole_auroc(metric):
            return _span(bounds, auroc_interval(value, variance, size.clusters, size.clusters, np.inf, self._level))
        bias = (len(left_out) - 1) * (left_out.mean() - value)
        return _span(bounds, np.clip(bounds - bias, 0, 1), share_interval(value, variance, size, self._level))

    def _bounds(
        self, metric: Metric, value: Any, replicates: np.ndarray, size: Size, positives: Any, negatives: Any, skew: Any
    ) -> np.ndarray:
        """`[..., 2]`. `skew` is average precision's variance from the negatives."""
        level = self._level
        replicates = statistics.defined_replicates(replicates)
        lowest = LOWEST_VALUES.get(type(metric))
        uses_student = self._merged.input_format.has_units or (lowest is not None and not self._rows_are_independent)
        if not (uses_student or is_whole_auroc(metric)):
            # Average precision has long tails even then, which half of Student's allowance covers.
            size = size._replace(degrees=2 * size.degrees if isinstance(metric, AveragePrecision) else np.inf)
        # A bootstrap of k clusters finds only (k - 1) / k of the variance.
        inflation = 1 + 1 / np.maximum(size.degrees, 1)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # About a class whose replicates are all NaN.
            variance = np.nanvar(replicates, 0) * inflation
            bias = np.nanmean(replicates, 0) - value
            if lowest is None:
                stretch = np.sqrt(inflation) * statistics.student_t(level, size.degrees) / statistics.z_value(level)
                return np.stack(statistics.bootstrap_interval(value, replicates, level, stretch), -1)
            percentiles = np.array(statistics.bootstrap_interval(value, replicates, level))

        if is_whole_auroc(metric):
            one_row_each = self._merged.num_rows <= self._clusters.total
            sizes = positives, negatives, size.degrees
            bounds = np.array(auroc_interval(value, variance, *sizes, level, one_row_each=one_row_each))
        else:
            span = 1 - lowest
            if self._merged.input_format.has_units:
                variance = variance * (1 + _UNITS_SKEW / (_UNITS_SKEW + size.degrees) / 3)
            if isinstance(metric, AveragePrecision):
                score = average_precision_interval(value, variance, skew, size, level)
            else:
                score = share_interval((value - lowest) / span, variance / span**2, size, level)
            bounds = _span(percentiles, np.clip(percentiles - bias, lowest, 1), lowest + span * np.array(score))
        return np.moveaxis(np.where(np.isnan(variance + value), np.nan, bounds), 0, -1)

    def _variances_from_negatives(self, metric: Metric) -> np.ndarray:
        """One for each ranked class."""
        if not isinstance(metric, AveragePrecision):
            return np.zeros(1)
        # Weights count as importance, so their sum must not count as a number of rows.
        tables = self._merged.states[Ranking()]
        row_weight = max(table.positives + table.negatives for table in tables) / self._merged.num_rows
        return np.array([variance_from_negatives(table) for table in tables]) * row_weight


def widen_for_one_class(
    bounds: np.ndarray, class_bounds: np.ndarray, metric: Metric, result: Result, merged: MergedState
) -> np.ndarray:
    """A macro average is at least as uncertain as any one class makes it. A resample of a rare class can hide that."""
    if result.average != "macro" or result.per_class is None or LOWEST_VALUES.get(type(metric)) != 0:
        return bounds
    # Their own intervals allow for that already.
    if metric.is_mean_over_samples or is_whole_auroc(metric):
        return bounds
    has_interval = ~np.isnan(class_bounds).any(1)
    averaged = metric.covered_classes(merged.input_format) & has_interval
    if not averaged.any():
        return bounds
    moves = (class_bounds - result.per_class[:, None])[averaged] / averaged.sum()
    return _span(bounds, np.clip(result.value + np.array([moves.min(), moves.max()]), 0, 1))


def _span(*intervals: Any) -> np.ndarray:
    """The shortest interval that holds all these. The ends are the first axis."""
    lows, highs = zip(*intervals, strict=True)
    return np.array([np.min(lows, 0), np.max(highs, 0)])
