"""Fits the temperature that gives the lowest log loss, and measures the calibration before and after a temperature.

Each rank works on its own rows, on their device, and only sums travel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from lightning_evalkit import arrays
from lightning_evalkit.distributed.ranks import raise_on_all_ranks
from lightning_evalkit.distributed.result import SyncResult
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.tasks import Task
from lightning_evalkit.messages import describe_error
from lightning_evalkit.metrics.probability_metrics import CALIBRATION_BINS, LOG_LOSS_SUM, CalibrationError
from lightning_evalkit.report import Calibration, CalibrationQuality, Reliability, codes
from lightning_evalkit.states.calibrator import Calibrator
from lightning_evalkit.states.probability_sums import float64_scores, target_weights
from lightning_evalkit.states.state_set import StateSet
from lightning_evalkit.states.temperature import apply_temperature

# The fit looks for the inverse of the temperature, in which the log loss is convex, from 1 / this to this.
_LARGEST_FACTOR = 1e4
_MAX_STEPS = 100
# Newton's method squares its error, so a relative step this small leaves none.
_LAST_STEP = 1e-7
_SCORES_AT_ONCE = 2**18
_SCORES_AT_ONCE_ON_DEVICE = 2**22


@dataclass(frozen=True, eq=False)
class TemperatureScaling:
    temperature: float
    calibration: Calibration
    notes: dict[str, str]


class _NoTemperatureError(Exception):
    """Its text says why no temperature is best, and what to do."""


def calibrate(synced: SyncResult) -> TemperatureScaling | None:
    """None unless a temperature was asked for or applied. Every rank must call it."""
    calibrator = synced.calibrator
    if calibrator is None:
        return None
    if calibrator.temperature is None:
        return _fit_and_measure(synced, calibrator)
    whole = synced.whole
    score_type = str(calibrator.score_type)
    totals_before = _sum_over_ranks(synced, partial(calibrator.before.totals, score_type))
    before = _quality(whole.input_format, *totals_before)
    after = _quality(whole.input_format, whole.states[LOG_LOSS_SUM], whole.states[CALIBRATION_BINS])
    return TemperatureScaling(calibrator.temperature, Calibration(before, after, True, score_type), {})


def reliability_of(bins: np.ndarray) -> Reliability:
    """From the total of `CalibrationBins`."""
    weight, probability_sum, positive_sum = bins.sum(1)
    used = weight > 0
    return Reliability(probability_sum[used] / weight[used], positive_sum[used] / weight[used], weight[used])


def _quality(input_format: InputFormat, loss_sums: np.ndarray, bins: np.ndarray) -> CalibrationQuality:
    total_loss, total_weight = loss_sums
    error = CalibrationError().from_states(input_format, bins).value
    assert error is not None
    return CalibrationQuality(float(total_loss / total_weight), float(error), reliability_of(bins))


def _fit_and_measure(synced: SyncResult, calibrator: Calibrator) -> TemperatureScaling:
    whole = synced.whole
    rows = _Rows(synced, calibrator)
    before = _quality(whole.input_format, whole.states[LOG_LOSS_SUM], whole.states[CALIBRATION_BINS])
    notes = {}
    try:
        temperature = 1 / _best_factor(rows.derivatives)
        after = rows.quality(temperature)
        num_kept, num_thinned_ranks = rows.count()
        if num_thinned_ranks:
            # On the same rows, or the difference would be mostly chance.
            before = rows.quality(None)
            notes[codes.TEMPERATURE_FROM_SAMPLE] = (
                f"The temperature, and the calibration before and after it, are approximate: they come from a random "
                f"sample of {num_kept:,} rows, because the scores take more than a quarter of max_score_bytes. Raise "
                "max_score_bytes for exact values."
            )
    except (_NoTemperatureError, ValueError) as error:  # All ranks raise it together.
        temperature = 1.0
        after = before
        notes[codes.TEMPERATURE_NOT_FITTED] = f"The temperature is left at 1, which changes nothing. {error}"
    return TemperatureScaling(temperature, Calibration(before, after, False, whole.score_type), notes)


def _best_factor(derivatives: Callable[[float], np.ndarray]) -> float:
    """The factor for the logits at which the log loss is lowest, given its first and second derivative."""
    low = 1 / _LARGEST_FACTOR
    high = _LARGEST_FACTOR
    if derivatives(low)[0] >= 0:
        raise _NoTemperatureError(
            "The scores are no better than giving every class the same probability, so the log loss falls without end "
            "as the temperature rises. Train for longer."
        )
    if derivatives(high)[0] <= 0:
        raise _NoTemperatureError(
            "No prediction is wrong, so the log loss falls without end as the temperature nears 0. Validate on more "
            "samples, or on harder ones."
        )
    factor = 1.0
    for _ in range(_MAX_STEPS):
        slope, curvature = derivatives(factor)
        step = -slope / curvature
        if abs(step) <= _LAST_STEP * factor:
            return float(factor + step)
        if slope > 0:
            high = factor
        else:
            low = factor
        factor = factor + step if low < factor + step < high else math.sqrt(low * high)
    return float(factor)


class _Rows:
    """The rows that all ranks have kept. Each method is a collective."""

    def __init__(self, synced: SyncResult, calibrator: Calibrator) -> None:
        self._synced = synced
        self._sample = calibrator.rows
        self._input_format = synced.whole.input_format
        self._score_type = synced.whole.score_type

    def count(self) -> tuple[int, int]:
        """The rows, and the ranks that have left some out."""
        own = [sum(part.num_rows for part in self._sample.parts), self._sample.share < 1]
        (total,) = _sum_over_ranks(self._synced, lambda: [np.array(own, int)])
        return int(total[0]), int(total[1])

    def derivatives(self, factor: float) -> np.ndarray:
        """Those of the summed log loss, by the factor for the logits."""

        def own_sums() -> list[np.ndarray]:
            of_chunk = partial(_derivatives, self._input_format.task, factor)
            sums = [self._scaled(chunk, 1.0).on_device_or_host(of_chunk) for chunk in self._chunks()]
            return [sum(sums, np.zeros(2)) / self._sample.share]

        return _sum_over_ranks(self._synced, own_sums)[0]

    def quality(self, temperature: float | None) -> CalibrationQuality:
        """None stands for the scores as they came."""
        score_type = self._score_type if temperature is None else "logits"

        def own_sums() -> list[np.ndarray]:
            states = StateSet(self._input_format, (LOG_LOSS_SUM, CALIBRATION_BINS), max_score_bytes=0)
            for chunk in self._chunks():
                states.update(chunk if temperature is None else self._scaled(chunk, temperature), (score_type,))
            return [total / self._sample.share for total in states.totals(score_type)]

        return _quality(self._input_format, *_sum_over_ranks(self._synced, own_sums))

    def _scaled(self, chunk: Batch, temperature: float) -> Batch:
        return apply_temperature(chunk, self._input_format.task, self._score_type, temperature)

    def _chunks(self) -> Iterator[Batch]:
        for part in self._sample.parts:
            on_cpu = arrays.is_numpy(part.target)
            if not on_cpu and not arrays.has_float64(part.target.device):
                part = part.to(arrays.CPU)
            num_scores = _SCORES_AT_ONCE if on_cpu else _SCORES_AT_ONCE_ON_DEVICE
            step = max(1, num_scores // self._input_format.score_columns)
            for start in range(0, part.num_rows, step):
                yield part.row_range(slice(start, start + step))


def _derivatives(task: Task, factor: float, batch: Batch) -> np.ndarray:
    """For a batch of logits. In terms of how far each wrong answer's logit is ahead of the truth's."""
    logits = float64_scores(batch, task, "logits")
    target = torch.as_tensor(batch.target)
    if task.uses_threshold:
        lead = torch.where(target, -logits, logits)
        of_wrong = (factor * lead).sigmoid()
        slopes = of_wrong * lead
        curvatures = slopes * (1 - of_wrong) * lead
    else:
        # A masked class has the logit -inf, and 0 times that is NaN.
        lead = (logits - arrays.gather(logits, target)[:, None]).clamp(min=-1e100)
        expected_leads = (factor * lead).softmax(1) * lead
        slopes = expected_leads.sum(1)
        curvatures = (expected_leads * lead).sum(1) - slopes * slopes
    weights = target_weights(batch)
    # No temperature changes the loss of an infinite logit, and an ignored row can hold anything.
    counts = (weights > 0) & slopes.isfinite()
    sums = [torch.where(counts, values * weights, 0).sum() for values in (slopes, curvatures)]
    return arrays.to_numpy(torch.stack(sums))


def _sum_over_ranks(synced: SyncResult, own_sums: Callable[[], list[np.ndarray]]) -> list[np.ndarray]:
    """Every rank gets the very same sums, and so takes the same next step. If one fails, all raise ValueError."""
    own: tuple[str | None, list[np.ndarray]]
    try:
        own = None, own_sums()
    except Exception as error:
        own = f"Measuring the calibration failed with {describe_error(error)}. Lower max_score_bytes.", []
    errors, by_rank = zip(*synced.ranks.gather(own), strict=True)
    raise_on_all_ranks(errors)
    return [np.sum(parts, axis=0) for parts in zip(*by_rank, strict=True)]
