"""From the states of a `MetricCollection` to its `Report`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lightning_evalkit.analysis.calibration import calibrate, reliability_of
from lightning_evalkit.analysis.curves import make_curves
from lightning_evalkit.analysis.findings import find_findings
from lightning_evalkit.analysis.interval_inputs import gather_interval_inputs
from lightning_evalkit.analysis.intervals import add_intervals
from lightning_evalkit.analysis.threshold_tuning import extreme_threshold_note, tune_thresholds
from lightning_evalkit.analysis.uninformative_slices import mark_uninformative
from lightning_evalkit.distributed.coverage import Tracker
from lightning_evalkit.distributed.ranks import Ranks
from lightning_evalkit.distributed.result import MergedState, SyncResult
from lightning_evalkit.inputs.invalid_values import UnusableScoresError
from lightning_evalkit.inputs.tasks import Multilabel
from lightning_evalkit.inputs.thresholds import Thresholds
from lightning_evalkit.metrics.base import Metric, check_whole_samples, supported_metrics
from lightning_evalkit.metrics.calibration_line import CalibrationLineMetric
from lightning_evalkit.metrics.collection import MetricCollection
from lightning_evalkit.metrics.confusion_matrix import ConfusionMatrix, confusion_from_counts
from lightning_evalkit.metrics.registry import to_recipe
from lightning_evalkit.metrics.required_states import has_decision_curves, report_counts
from lightning_evalkit.metrics.tuning_goal import TuningGoal
from lightning_evalkit.metrics.value import MetricValue, histogram_note, undefined_notes
from lightning_evalkit.pipeline import Pipeline
from lightning_evalkit.progress import progress_bars
from lightning_evalkit.report import Confusion, Predictions, Reliability, Report, Result, codes
from lightning_evalkit.report.curves import decision_curve
from lightning_evalkit.report.data import attach_predictions
from lightning_evalkit.report.records import EntityResults
from lightning_evalkit.states.base import Ranking
from lightning_evalkit.states.counts import ClassCounts, ConfusionCounts
from lightning_evalkit.states.probability_sums import CalibrationBins
from lightning_evalkit.states.temperature import thresholds_with_temperature


class Tuned(NamedTuple):
    """What a validation has found for a test to apply. Each is None unless it was asked for."""

    # For the scores as the model gives them.
    thresholds: Thresholds | None = None
    temperature: float | None = None
    # Those that pick the same samples after the temperature.
    calibrated_thresholds: Thresholds | None = None


def compute_report(
    collection: MetricCollection, ranks: Ranks, tracker: Tracker | None = None
) -> tuple[Report | None, Tuned | None]:
    """Sync, then build the report, fit the temperature and tune the thresholds.

    Every rank must call it. There is no report if no rank has a sample. Warnings are left in the report's notes.
    """
    with progress_bars(None if ranks.rank == 0 else False), np.errstate(all="ignore"):
        synced = collection.pipeline.sync(ranks, tracker)
        if synced is None:
            return None, None
        synced.whole.check_not_empty()
        # It has collectives, so it comes before anything that could fail on one rank alone.
        scaling = calibrate(synced)
        report = build_report(collection, synced)
        if scaling is not None:
            report.temperature = scaling.temperature
            report.calibration = scaling.calibration
            report.notes |= scaling.notes
        fitted_temperature = report.temperature if collection.options.calibrate else None
        if collection.tuning_goal is None:
            return report, None if fitted_temperature is None else Tuned(temperature=fitted_temperature)
        thresholds = _add_tuning(report, collection, collection.tuning_goal, synced.whole)
        if fitted_temperature is None:
            return report, Tuned(thresholds)
        calibrated = _calibrate_tuned_threshold(report, thresholds, fitted_temperature, synced.whole)
        return report, Tuned(thresholds, fitted_temperature, calibrated)


def check_setup(collection: MetricCollection, pipeline: Pipeline) -> None:
    """Raise what this rank's batches so far prove to be wrong with the data, the options or a metric's formula."""
    with suppress(UnusableScoresError):
        values_so_far(collection, pipeline)
    pipeline.mistakes.check_decode()


def values_so_far(collection: MetricCollection, pipeline: Pipeline) -> tuple[int, dict[str, MetricValue]]:
    """The number of rows and the metrics of this rank's batches, without the rest of a report."""
    with np.errstate(all="ignore"):
        synced = pipeline.sync(Ranks.alone())
        if synced is None or synced.whole.is_empty:
            return 0, {}
        metrics, _ = single_value_metrics(collection, synced.whole)
        return synced.whole.num_rows, {name: metric.from_merged(synced.whole) for name, metric in metrics.items()}


def build_report(collection: MetricCollection, synced: SyncResult) -> Report:
    whole = synced.whole
    whole.check_not_empty()
    options = collection.options
    metrics, unsupported_notes = single_value_metrics(collection, whole)
    check_whole_samples(metrics, synced)
    counts_state = report_counts(whole.input_format, collection.report_thresholds)
    # The last collective. It comes first, so that no rank can fail before it and leave the others waiting.
    interval_inputs = gather_interval_inputs(synced, metrics) if options.intervals else None

    values = {name: metric.from_merged(whole) for name, metric in metrics.items()}
    report = _basic_report(whole, metrics, values, counts_state)
    report.notes = synced.notes | unsupported_notes | report.notes
    if synced.uses_histograms:
        texts = [histogram_note(values, options.max_score_bytes), report.notes.get(codes.HISTOGRAMS)]
        report.notes[codes.HISTOGRAMS] = " ".join(filter(None, texts))
    if Ranking() in whole.states:
        report.curves = make_curves(whole.states[Ranking()], whole.input_format, whole.score_type)
    if has_decision_curves(metrics, whole.input_format):
        with_rows = {name: curve for name, curve in report.curves.items() if curve.positives + curve.negatives}
        report.decision_curves = {name: decision_curve(curve) for name, curve in with_rows.items()}

    for (group, value), merged in synced.slices.items():
        slice_values = {name: metric.from_merged(merged) for name, metric in metrics.items()}
        report.slices.setdefault(group, {})[value] = _basic_report(merged, metrics, slice_values, counts_state)
    for group in synced.unsliced_groups:
        report.slices[group] = {}  # Its worst slice is then NaN, and not a missing key.
    for key in synced.parts():
        part = report if key is None else report.slices[key[0]][key[1]]
        part.num_units = synced.units_in(key)
        part.aggregate = synced.aggregate
    mark_uninformative(report, synced, metrics)

    report.flattened = synced.flattened
    report.mistakes = synced.mistakes
    for code, text in find_findings(report, synced, metrics, counts_state):
        report.findings.append(text)
        report.finding_codes.append(code)
    if options.intervals:
        add_intervals(report, synced, interval_inputs, metrics, counts_state, options.intervals, options.seed)
    if options.save_predictions and synced.samples is not None:
        attach_predictions(report, Predictions(**vars(synced.samples.copy())))
        report.ids_are_indices = synced.ids_are_indices
    return report


def single_value_metrics(collection: MetricCollection, whole: MergedState) -> tuple[dict[str, Metric], dict[str, str]]:
    """The metrics that the data can give, without `ConfusionMatrix`, and warnings about those that it cannot."""
    supported, notes = supported_metrics(collection.metrics, whole.input_format)
    return {name: metric for name, metric in supported.items() if not isinstance(metric, ConfusionMatrix)}, notes


def _basic_report(
    merged: MergedState, metrics: Mapping[str, Metric], values: Mapping[str, MetricValue], counts_state: ClassCounts
) -> Report:
    """What the whole dataset's report and that of a slice both have."""
    input_format = merged.input_format
    task = input_format.task
    counts = merged.states[counts_state]
    ignore_index = input_format.ignore_index
    report = Report(
        task=task.name,
        scores=merged.score_type,
        num_samples=merged.num_samples,
        num_rows=merged.num_rows,
        class_names=input_format.class_names(),
        support=counts.support.astype(counts_state.dtype(input_format)),
        results={name: _to_result(values[name], metric) for name, metric in metrics.items()},
        reliability=_reliability(merged),
        ignore_index=math.nan if isinstance(ignore_index, str) else ignore_index,
        notes=undefined_notes(values, input_format),
    )
    if counts_state.thresholds is not None:
        report.threshold = counts_state.thresholds.for_report(per_label=False)
    if isinstance(task, Multilabel):
        report.label_confusion = confusion_from_counts(counts, input_format)
    elif task.uses_threshold:
        report.confusion = _nonzero_cells(confusion_from_counts(counts, input_format))
    elif ConfusionCounts() in merged.states:
        report.confusion = _nonzero_cells(merged.states[ConfusionCounts()])
    return report


def _to_result(value: MetricValue, metric: Metric) -> Result:
    entity_types = None
    if value.entity_types is not None and value.per_class is not None:
        entity_types = EntityResults(value.entity_types.names, value.per_class, value.entity_types.support)
    return Result(
        value=None if value.value is None else float(value.value),
        per_class=value.per_class if entity_types is None else None,
        higher_is_better=metric.higher_is_better,
        average=value.average,
        error_bound=value.largest_error_bound,
        recipe=to_recipe(metric),
        entity_types=entity_types,
        best_value=metric.best_value if isinstance(metric, CalibrationLineMetric) else None,
    )


def _nonzero_cells(matrix: np.ndarray) -> Confusion:
    true, predicted = np.divmod(np.flatnonzero(matrix != 0), len(matrix))
    return Confusion(true, predicted, matrix[true, predicted])


def _reliability(merged: MergedState) -> Reliability | None:
    """From the bins of the calibration error, if that was asked for."""
    for state, total in merged.states.items():
        if isinstance(state, CalibrationBins):
            return reliability_of(total)
    return None


def _add_tuning(report: Report, collection: MetricCollection, goal: TuningGoal, whole: MergedState) -> Thresholds:
    tuning = tune_thresholds(goal, whole, collection.report_thresholds)
    report.tuned_threshold = tuning.thresholds.for_report(per_label=isinstance(whole.input_format.task, Multilabel))
    report.tuned_confusion = tuning.confusion
    report.notes |= tuning.notes
    no_interval_reason = None
    if collection.options.intervals:
        no_interval_reason = "its threshold was tuned on these samples, so it is optimistic"
    for name, metric in goal.metrics.items():
        result = _to_result(tuning.values[name], metric)
        report.results[f"{name}_tuned"] = replace(result, interval_method=no_interval_reason, recipe=None)
    return tuning.thresholds


def _calibrate_tuned_threshold(
    report: Report, thresholds: Thresholds, temperature: float, whole: MergedState
) -> Thresholds:
    """Give the report the threshold that goes with its fitted temperature, and return that."""
    assert report.calibration is not None
    score_dtype = whole.states[Ranking()][0].thresholds.dtype
    calibrated = thresholds_with_temperature(thresholds, whole.score_type, score_dtype, temperature)
    report.calibration = replace(report.calibration, uncalibrated_threshold=report.tuned_threshold)
    report.tuned_threshold = calibrated.for_report(per_label=isinstance(report.tuned_threshold, list))
    report.notes |= extreme_threshold_note(whole.input_format.ranked_class_names(), calibrated.logits)
    return calibrated
