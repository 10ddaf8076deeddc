"""Adds confidence intervals to a report. metrics/interval_methods.py says which metric gets which."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lightning_evalkit.analysis import statistics
from lightning_evalkit.analysis.bootstrap import (
    Replicates,
    SampleBootstrap,
    affordable_blocks,
    order_by_content,
    resample_counts,
)
from lightning_evalkit.analysis.calibration_interval import CalibrationInterval
from lightning_evalkit.analysis.closed_form_intervals import (
    auroc_bounds,
    class_bounds,
    mean_bounds,
    proportion_bounds,
    wants_delong,
)
from lightning_evalkit.analysis.clusters import ClusterCounts
from lightning_evalkit.analysis.delong import clustered_variance, placement_of_rows
from lightning_evalkit.analysis.interval_inputs import IntervalInputs, SliceInputs
from lightning_evalkit.analysis.jackknife import (
    jackknife_counts,
    jackknife_matrix,
    matrix_has_jackknife,
    uses_jackknife,
)
from lightning_evalkit.analysis.resampled_intervals import ResampledIntervals, widen_for_one_class
from lightning_evalkit.analysis.score_intervals import auroc_interval
from lightning_evalkit.distributed.result import MergedState, SyncResult
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.tasks import Binary
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.calibration_line import CalibrationLineMetric
from lightning_evalkit.metrics.function_metric import FunctionMetric
from lightning_evalkit.metrics.interval_methods import (
    DELONG,
    NORMAL_BINS,
    RESAMPLE_COUNTS,
    SCORE,
    WILSON,
    interval_method,
    is_whole_auroc,
    num_trials,
    rows_are_independent,
)
from lightning_evalkit.metrics.probability_metrics import CalibrationError
from lightning_evalkit.metrics.sample_means import sample_means
from lightning_evalkit.progress import progress
from lightning_evalkit.report import Report, Result
from lightning_evalkit.states.base import Ranking
from lightning_evalkit.states.counts import ClassCounts

BOOTSTRAP = "bootstrap"
JACKKNIFE = "jackknife"
NEWCOMBE = "newcombe"
# With more classes, none has an interval of its own.
_MAX_CLASSES_WITH_INTERVALS = 10_000
_SAMPLES_NOT_KEPT = (
    "resampling needs every sample, and not all were kept. Raise max_score_bytes, or, if later batches have "
    "several rows a sample, start with such a batch"
)
_PER_CLASS_ONLY = "it has one value per class. Choose an average, or name a class"


class Interval(NamedTuple):
    # The two ends, or None.
    bounds: np.ndarray | None
    # Or the reason why there is none.
    method: str
    # `[classes, 2]`
    per_class: np.ndarray | None = None


def add_intervals(
    report: Report,
    synced: SyncResult,
    inputs: IntervalInputs | None,
    metrics: Mapping[str, Metric],
    counts_state: ClassCounts,
    level: float,
    seed: int,
) -> None:
    """To the whole dataset's results and to those of each slice."""
    parts = synced.parts()
    for key, merged in progress(parts.items(), len(parts), "Intervals"):
        part = report if key is None else report.slices[key[0]][key[1]]
        part.confidence = level
        slice_inputs = None if inputs is None else inputs.of_slice(key)
        estimator = _IntervalEstimator(merged, slice_inputs, synced, counts_state, level, seed)
        for name, interval in estimator.intervals(part.results, metrics).items():
            part.results[name] = _with_interval(part.results[name], interval, merged.input_format.has_units)


def _with_interval(result: Result, interval: Interval, has_units: bool) -> Result:
    if result.entity_types is None:
        result = replace(result, per_class_intervals=interval.per_class)
    else:
        result = replace(result, entity_types=replace(result.entity_types, intervals=interval.per_class))
    if result.value is None or interval.bounds is None:
        return replace(result, interval_method=_PER_CLASS_ONLY if result.value is None else interval.method)
    low, high = map(float, interval.bounds)
    method = f"clustered {interval.method}" if has_units else interval.method
    return replace(result, interval=(min(low, result.value), max(high, result.value)), interval_method=method)


class _IntervalEstimator:
    """For the whole dataset or one slice. It has `inputs` if the samples were kept."""

    def __init__(
        self,
        merged: MergedState,
        inputs: SliceInputs | None,
        synced: SyncResult,
        counts_state: ClassCounts,
        level: float,
        seed: int,
    ) -> None:
        self._merged = merged
        self._inputs = inputs
        self._synced = synced
        self._counts = merged.states[counts_state]
        self._level = level
        self._seed = seed
        self._rows_are_independent = rows_are_independent(merged.input_format, synced.multi_row)
        self._bootstraps: dict[int, SampleBootstrap] = {}

    def intervals(self, results: Mapping[str, Result], metrics: Mapping[str, Metric]) -> dict[str, Interval]:
        merged = self._merged
        found: dict[str, Interval] = {}
        class_formulas: dict[str, np.ndarray] = {}
        # The metrics in each of these share their resamples.
        from_counts: dict[str, Metric] = {}
        jackknifed_matrix: dict[str, Metric] = {}
        jackknifed_samples: dict[str, Metric] = {}
        for name, result in results.items():
            metric = metrics[name]
            reason = self._reason_for_none(result)
            if reason is not None:
                found[name] = Interval(None, reason)
                continue
            per_class = self._class_formula(metric, result)
            if per_class is not None:
                class_formulas[name] = per_class
            method = interval_method(metric, merged.input_format, self._synced.multi_row, merged.states)
            if result.value is None and (per_class is not None or uses_jackknife(metric, merged.input_format)):
                found[name] = Interval(None, _PER_CLASS_ONLY)
            elif method == WILSON:
                found[name] = self._wilson(metric, result)
            elif method == DELONG:
                found[name] = self._auroc_of_rows(metric, result)
            elif method == SCORE:
                found[name] = self._mean_of_samples(metric)
            elif method == NORMAL_BINS:
                found[name] = self._calibration(metric, result, None)
            elif method == RESAMPLE_COUNTS and matrix_has_jackknife(metric, merged):
                jackknifed_matrix[name] = metric
            elif method == RESAMPLE_COUNTS:
                from_counts[name] = metric
            elif self._inputs is None:
                found[name] = Interval(None, _SAMPLES_NOT_KEPT)
            elif uses_jackknife(metric, merged.input_format):
                jackknifed_samples[name] = metric
            else:
                found[name] = self._from_samples(metric, result, needs_classes=per_class is None)
        left_out = jackknife_matrix(jackknifed_matrix, merged, self._seed) | self._jackknife(jackknifed_samples)
        for name, values in left_out.items():
            found[name] = self._from_left_out(metrics[name], results[name], values)
        for name, replicates in resample_counts(from_counts, merged, self._seed).items():
            found[name] = self._from_replicates(metrics[name], results[name], replicates, name not in class_formulas)
        for name, per_class in class_formulas.items():
            found[name] = found[name]._replace(per_class=per_class)
        for name, (bounds, method, per_class) in found.items():
            if method == BOOTSTRAP and bounds is not None and per_class is not None:
                bounds = widen_for_one_class(bounds, per_class, metrics[name], results[name], merged)
                found[name] = Interval(bounds, method, per_class)
        return {name: self._widen_if_flat(metrics[name], interval) for name, interval in found.items()}

    def _reason_for_none(self, result: Result) -> str | None:
        if (result.value is not None and not np.isfinite(result.value)) or not self._merged.num_rows:
            return "the metric itself is undefined or infinite"
        if self._synced.hides_dependence:
            return (
                "its rows are flattened tokens or pixels, which are not independent. Pass them as (B, T, C) and (B, T)"
            )
        if self._merged.num_samples < 2:
            return "there is only one sample"
        if not self._rows_are_independent and self._inputs is not None and self._clusters.total < 2:
            return "there is only one unit" if self._merged.input_format.has_units else "only one sample counts"
        return None

    def _class_formula(self, metric: Metric, result: Result) -> np.ndarray | None:
        if not self._rows_are_independent or result.per_class is None:
            return None
        if len(result.per_class) > _MAX_CLASSES_WITH_INTERVALS:
            return None
        return class_bounds(metric, result.per_class, self._merged, self._level)

    def _wilson(self, metric: Metric, result: Result) -> Interval:
        trials = num_trials(metric, self._merged)
        if not trials:
            return Interval(None, "the metric itself is 0/0")
        return Interval(proportion_bounds(metric, result.value, trials, self._level), WILSON)

    def _mean_of_samples(self, metric: Metric) -> Interval:
        overall, of_classes = sample_means(metric, self._merged)
        per_class = None if of_classes is None else mean_bounds(of_classes, self._level)
        bounds = mean_bounds(overall, self._level)
        if np.isnan(bounds).any():
            return Interval(None, "fewer than two samples have a score", per_class)
        return Interval(bounds, SCORE, per_class)

    def _auroc_of_rows(self, metric: Metric, result: Result) -> Interval:
        tables = self._merged.states[Ranking()]
        (bounds,), (is_delong,) = auroc_bounds(metric, tables, np.array([result.value]), self._level)
        if np.isnan(bounds).any():
            return Interval(None, "it needs two positives and two negatives")
        histogram_error = result.error_bound or 0
        widened = np.clip(bounds + np.array([-histogram_error, histogram_error]), 0, 1)
        return Interval(widened, DELONG if is_delong else NEWCOMBE)

    def _auroc_of_clusters(self, metric: Metric, result: Result) -> Interval:
        found = clustered_variance(placement_of_rows(self._samples, self._merged), self._samples)
        if found is None:
            return Interval(None, "it needs two independent positives and two independent negatives")
        auroc = result.value or 0
        if wants_delong(metric):
            bounds = np.array(statistics.normal_interval(auroc, found.variance, self._level))
        else:
            one_row_each = self._merged.num_rows <= self._clusters.total
            bounds = np.array(auroc_interval(auroc, *found, found.degrees, self._level, one_row_each=one_row_each))
        return Interval(bounds, DELONG if wants_delong(metric) else NEWCOMBE, np.array([[np.nan, np.nan], bounds]))

    def _calibration(self, metric: Metric, result: Result, bootstrap: SampleBootstrap | None) -> Interval:
        interval = CalibrationInterval(metric, self._merged, self._level, self._seed)
        if bootstrap is not None:
            interval.add_bootstrap(bootstrap, self._clusters.total)
        method = NORMAL_BINS if bootstrap is None else BOOTSTRAP
        return Interval(interval.of_value(result.value), method, interval.of_labels(result.per_class))

    def _jackknife(self, metrics: Mapping[str, Metric]) -> dict[str, np.ndarray]:
        """Each metric's values without one sample, or one block of samples, at a time."""
        if self._inputs is None:
            return {}
        input_format = self._merged.input_format
        left_out = {name: values for name, values in self._inputs.aurocs.items() if name in metrics}
        for state, labels in self._inputs.labels.items():
            sharing = {name: m for name, m in metrics.items() if m.required_states(input_format) == (state,)}
            left_out |= jackknife_counts(sharing, labels, order_by_content(labels), input_format, self._seed)
        return left_out

    def _from_samples(self, metric: Metric, result: Result, needs_classes: bool) -> Interval:
        input_format = self._merged.input_format
        is_binary_auroc = is_whole_auroc(metric) and isinstance(input_format.task, Binary)
        if is_binary_auroc and (input_format.has_units or wants_delong(metric)):
            return self._auroc_of_clusters(metric, result)
        num_blocks = affordable_blocks(metric, input_format)
        if num_blocks is None:
            return Interval(None, "there are too many classes to resample it. Merge classes")
        if num_blocks not in self._bootstraps:
            self._bootstraps[num_blocks] = SampleBootstrap(
                self._samples, self._merged, self._order, num_blocks, self._seed
            )
        bootstrap = self._bootstraps[num_blocks]
        if isinstance(metric, CalibrationError):
            return self._calibration(metric, result, bootstrap)
        interval = self._from_replicates(metric, result, bootstrap.replicates(metric), needs_classes)
        # Such a function need not be a proportion, so `_widen_if_flat` cannot help it.
        if isinstance(metric, FunctionMetric) and interval.bounds is not None and np.ptp(interval.bounds) < 1e-12:
            return Interval(None, "every resample gave the same value. Evaluate more samples")
        return interval

    @property
    def _samples(self) -> Batch:
        assert self._inputs is not None and self._inputs.samples is not None
        return self._inputs.samples

    @cached_property
    def _order(self) -> np.ndarray | None:
        return order_by_content(self._samples) if self._samples.units is None else None

    @cached_property
    def _clusters(self) -> ClusterCounts:
        if self._rows_are_independent:
            return ClusterCounts.of_rows(self._counts, self._merged.num_rows)
        assert self._inputs is not None
        samples = self._inputs.samples or next(iter(self._inputs.labels.values()), None)
        if samples is None:  # The jackknife of AUROC gathers none.
            return ClusterCounts.at_most(self._counts, self._merged)
        return ClusterCounts.of_samples(samples, self._merged.input_format.task)

    @cached_property
    def _resampled(self) -> ResampledIntervals:
        return ResampledIntervals(self._merged, self._clusters, self._rows_are_independent, self._level)

    def _from_replicates(self, metric: Metric, result: Result, replicates: Replicates, needs_classes: bool) -> Interval:
        per_class = None
        if needs_classes and replicates.per_class is not None:
            per_class = self._resampled.for_classes(metric, result, replicates.per_class)
        if result.value is None or replicates.value is None:
            return Interval(None, _PER_CLASS_ONLY, per_class)
        bounds = self._resampled.from_bootstrap(metric, result.value, replicates.value)
        if np.isnan(bounds).any():
            reason = "too many resamples lack the rare class that it needs. Evaluate more samples of it"
            return Interval(None, reason, per_class)
        return Interval(bounds, BOOTSTRAP, per_class)

    def _from_left_out(self, metric: Metric, result: Result, left_out: np.ndarray) -> Interval:
        if not np.isfinite(left_out).all():
            return Interval(None, "it is undefined without one of the samples. Evaluate more samples")
        return Interval(self._resampled.from_jackknife(metric, result.value or 0, left_out), JACKKNIFE)

    def _widen_if_flat(self, metric: Metric, interval: Interval) -> Interval:
        """Resampling a flat 0 or 1 shows no spread, yet few samples prove little: bound it as a proportion."""
        if interval.bounds is None or wants_delong(metric) or isinstance(metric, CalibrationLineMetric):
            return interval
        if not any(np.allclose(interval.bounds, end, 0, 1e-12) for end in (0, 1)):
            return interval
        num_clusters = self._clusters.total if self._merged.input_format.has_units else self._merged.num_samples
        support = self._counts.support
        clusters_per_class = support[support > 0] / self._counts.total.max() * num_clusters
        if not len(clusters_per_class):
            return interval
        # The rarest class limits what is known. An average over classes has that many samples of each.
        num_averaged = 1 if isinstance(self._merged.input_format.task, Binary) else len(clusters_per_class)
        trials = min(clusters_per_class.min() * num_averaged, num_clusters)
        bounds = np.array(statistics.wilson_interval(round(interval.bounds[0]), float(trials), self._level))
        return interval._replace(bounds=bounds, method=WILSON)
