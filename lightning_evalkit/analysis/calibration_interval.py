"""The interval of the calibration error. Noise only ever adds to that metric, so percentiles would miss a true 0."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from lightning_evalkit.analysis.bootstrap import Replicates, SampleBootstrap, replicate_chunks
from lightning_evalkit.analysis.statistics import student_t, z_value
from lightning_evalkit.distributed.result import MergedState
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.value import MetricValue
from lightning_evalkit.states.base import SumState


class CalibrationInterval:
    """It reaches down by all that noise in the bins can have added, and up by the value's standard error."""

    def __init__(self, metric: Metric, merged: MergedState, level: float, seed: int) -> None:
        self._metric = metric
        self._format = merged.input_format
        self._level = level
        (state,) = metric.required_states(merged.input_format)
        assert isinstance(state, SumState)
        self._state = state
        # Each is `[labels, bins]`.
        self._weight, self._probability_sum, self._positive_sum = merged.states[state]
        # The errors that noise gives by itself, each with its degrees of freedom. The widest interval counts.
        self._noise = [(self._of_independent_rows(merged.num_rows, seed), np.inf)]

    def add_bootstrap(self, bootstrap: SampleBootstrap, num_clusters: int) -> None:
        """For rows that are not independent, so that their bins can move together."""

        def gaps(weight: np.ndarray, probability_sum: np.ndarray, positive_sum: np.ndarray) -> np.ndarray:
            return np.nan_to_num((probability_sum - positive_sum) / weight.sum(-1, keepdims=True))

        observed = gaps(self._weight, self._probability_sum, self._positive_sum)
        total_weight = self._weight.sum(-1, keepdims=True)
        drawn = (gaps(*np.moveaxis(totals, 1, 0)) for (totals,) in bootstrap.drawn_states([self._state]))
        self._noise.append((self._errors((chunk - observed) * total_weight for chunk in drawn), num_clusters - 1))

    def of_value(self, value: float | None) -> np.ndarray | None:
        return self._bounds(value, [noise.value for noise, _ in self._noise])

    def of_labels(self, values: np.ndarray | None) -> np.ndarray | None:
        """`[labels, 2]`"""
        return self._bounds(values, [noise.per_class for noise, _ in self._noise])

    def _of_independent_rows(self, num_rows: int, seed: int) -> Replicates:
        stated = np.nan_to_num(self._probability_sum / self._weight)
        observed = np.nan_to_num(self._positive_sum / self._weight)
        if_calibrated = stated * (1 - stated)
        as_observed = observed * (1 - stated) ** 2 + (1 - observed) * stated**2
        row_weight = self._weight.sum(-1).max() / num_rows
        deviation = np.sqrt(np.maximum(if_calibrated, as_observed) * self._weight * row_weight)
        rng = np.random.default_rng(seed)
        sizes = (chunk.stop - chunk.start for chunk in replicate_chunks(3 * deviation.size))
        return self._errors(deviation * rng.standard_normal((size, *deviation.shape)) for size in sizes)

    def _errors(self, gaps_in_chunks: Iterable[np.ndarray]) -> Replicates:
        """The metric's own formula, on the real bins with these gaps."""

        def error(gaps: np.ndarray) -> MetricValue:
            parts = np.broadcast_arrays(self._weight, self._positive_sum + gaps, self._positive_sum)
            return self._metric.from_states(self._format, np.stack(parts, 1))

        return Replicates.join(map(error, gaps_in_chunks))

    def _bounds(self, value: Any, replicates: list[np.ndarray | None]) -> np.ndarray | None:
        low = high = value
        for errors, (_, degrees) in zip(replicates, self._noise, strict=True):
            if value is None or errors is None:
                return None
            quantile = student_t(self._level, degrees) * np.sqrt(1 + 1 / degrees)
            most_added = np.quantile(errors, (1 + self._level) / 2, axis=0) * quantile / z_value(self._level)
            # The absolute value of a normal variable keeps this share of its variance.
            standard_error = errors.std(0) / np.sqrt(1 - 2 / np.pi)
            low = np.minimum(low, value - most_added)
            high = np.maximum(high, value + quantile * standard_error)
        return np.stack([low, high], -1).clip(0, 1)
