"""Adds confidence intervals to a report. metrics/interval_methods.py says which metric gets which."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lightning_evalkit.analysis import statistics
from lightning_evalkit.analysis.bootstrap import SampleBootstrap, affordable_blocks, order_by_content, resample_counts
from lightning_evalkit.analysis.interval_inputs import IntervalInputs, SliceInputs
from lightning_evalkit.analysis.jackknife import (
    LOWEST_VALUES,
    jackknife_counts,
    jackknife_matrix,
    matrix_has_jackknife,
    uses_jackknife,
)
from lightning_evalkit.distributed.result import MergedState, SyncResult
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.tasks import Binary
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.function_metric import FunctionMetric
from lightning_evalkit.metrics.interval_methods import DELONG, RESAMPLE_COUNTS, WILSON, interval_method, num_trials
from lightning_evalkit.progress import progress
from lightning_evalkit.report import Report, Result
from lightning_evalkit.states.base import Ranking
from lightning_evalkit.states.counts import ClassCounts

BOOTSTRAP = "bootstrap"
JACKKNIFE = "jackknife"
_SAMPLES_NOT_KEPT = (
    "resampling needs every sample, and not all were kept. Raise max_score_bytes, or, if later batches have "
    "several rows a sample, start with such a batch"
)


class Interval(NamedTuple):
    bounds: tuple[float, float] | None
    # Or the reason why there is none.
    method: str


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
            part.results[name] = replace(part.results[name], interval=interval.bounds, interval_method=interval.method)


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
        self._bootstraps: dict[int, SampleBootstrap] = {}

    def intervals(self, results: Mapping[str, Result], metrics: Mapping[str, Metric]) -> dict[str, Interval]:
        merged = self._merged
        found: dict[str, Interval] = {}
        # The metrics in each of these share their resamples.
        from_counts: dict[str, Metric] = {}
        jackknifed_matrix: dict[str, Metric] = {}
        jackknifed_samples: dict[str, Metric] = {}
        for name, result in results.items():
            metric = metrics[name]
            method = interval_method(metric, merged.input_format, self._synced.multi_row, merged.states)
            reason = self._reason_for_none(result)
            if reason is not None:
                found[name] = Interval(None, reason)
            elif method == WILSON:
                found[name] = self._wilson(metric, result)
            elif method == DELONG:
                found[name] = self._delong(result)
            elif method == RESAMPLE_COUNTS and matrix_has_jackknife(metric, merged):
                jackknifed_matrix[name] = metric
            elif method == RESAMPLE_COUNTS:
                from_counts[name] = metric
            elif self._inputs is None:
                found[name] = Interval(None, _SAMPLES_NOT_KEPT)
            elif uses_jackknife(metric, merged.input_format):
                jackknifed_samples[name] = metric
            else:
                found[name] = self._resample_samples(metric, result)
        left_out = jackknife_matrix(jackknifed_matrix, merged, self._seed) | self._jackknife(jackknifed_samples)
        for name, values in left_out.items():
            found[name] = self._from_left_out(metrics[name], results[name], values)
        for name, replicates in resample_counts(from_counts, merged, self._seed).items():
            found[name] = self._from_replicates(results[name], replicates)
        return {name: self._widen_if_flat(interval) for name, interval in found.items()}

    def _reason_for_none(self, result: Result) -> str | None:
        if result.value is None:
            return "it has one value per class. Choose an average"
        if not np.isfinite(result.value) or not self._merged.num_rows:
            return "the metric itself is undefined or infinite"
        if self._synced.flattened:
            return (
                "its rows are flattened tokens or pixels, which are not independent. Pass them as (B, T, C) and (B, T)"
            )
        if self._merged.num_samples < 2:
            return "there is only one sample"
        return None

    def _wilson(self, metric: Metric, result: Result) -> Interval:
        trials = num_trials(metric, self._merged)
        if not trials:
            return Interval(None, "the metric itself is 0/0")
        return Interval(statistics.wilson_interval(result.value or 0, trials, self._level), WILSON)

    def _delong(self, result: Result) -> Interval:
        table = self._merged.states[Ranking()][0]
        if min(table.positives, table.negatives) < 2:
            return Interval(None, "it needs two positives and two negatives")
        auroc = result.value or 0
        low, high = statistics.normal_interval(auroc, statistics.delong_variance(table, auroc), self._level)
        histogram_error = result.error_bound or 0
        return Interval((max(low - histogram_error, 0), min(high + histogram_error, 1)), DELONG)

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

    def _resample_samples(self, metric: Metric, result: Result) -> Interval:
        num_blocks = affordable_blocks(metric, self._merged.input_format)
        if num_blocks is None:
            return Interval(None, "there are too many classes to resample it. Merge classes")
        if num_blocks not in self._bootstraps:
            self._bootstraps[num_blocks] = SampleBootstrap(
                self._samples, self._merged, self._order, num_blocks, self._seed
            )
        replicates = self._bootstraps[num_blocks].replicates(metric)
        interval = self._from_replicates(result, replicates)
        # Such a function need not be a proportion, so `_widen_if_flat` cannot help it.
        if isinstance(metric, FunctionMetric) and interval.bounds and np.ptp(interval.bounds) < 1e-12:
            return Interval(None, "every resample gave the same value. Evaluate more samples")
        return interval

    @property
    def _samples(self) -> Batch:
        assert self._inputs is not None and self._inputs.samples is not None
        return self._inputs.samples

    @cached_property
    def _order(self) -> np.ndarray:
        return order_by_content(self._samples)

    def _from_replicates(self, result: Result, replicates: np.ndarray) -> Interval:
        defined = statistics.defined_replicates(replicates)
        if defined is None:
            return Interval(None, "too many resamples lack the rare class that it needs. Evaluate more samples of it")
        return Interval(statistics.bootstrap_interval(result.value or 0, defined, self._level), BOOTSTRAP)

    def _from_left_out(self, metric: Metric, result: Result, left_out: np.ndarray) -> Interval:
        if not np.isfinite(left_out).all():
            return Interval(None, "it is undefined without one of the samples. Evaluate more samples")
        lowest = LOWEST_VALUES.get(type(metric))
        return Interval(statistics.jackknife_interval(result.value or 0, left_out, self._level, lowest), JACKKNIFE)

    def _widen_if_flat(self, interval: Interval) -> Interval:
        """Resampling a flat 0 or 1 shows no spread, yet few samples prove little: bound it as a proportion."""
        if interval.bounds is None or not any(np.allclose(interval.bounds, end, 0, 1e-12) for end in (0, 1)):
            return interval
        num_samples = self._merged.num_samples
        support = self._counts.support
        samples_per_class = support[support > 0] / self._counts.total.max() * num_samples
        if not len(samples_per_class):
            return interval
        # The rarest class limits what is known. An average over classes has that many samples of each.
        num_averaged = 1 if isinstance(self._merged.input_format.task, Binary) else len(samples_per_class)
        trials = min(samples_per_class.min() * num_averaged, num_samples)
        return Interval(statistics.wilson_interval(round(interval.bounds[0]), float(trials), self._level), WILSON)
