"""Finds the slices in which a metric can say nothing about the model, such as recall without positives."""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import compress

import numpy as np

from lightning_evalkit.counts import Counts
from lightning_evalkit.distributed.result import MergedState, SyncResult
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.messages import listed
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.count_metric import CountMetric
from lightning_evalkit.metrics.dice import Dice
from lightning_evalkit.metrics.entities import EntityMetric
from lightning_evalkit.metrics.function_metric import FunctionMetric
from lightning_evalkit.metrics.precision_recall_curve import AveragePrecision
from lightning_evalkit.metrics.value import MetricValue
from lightning_evalkit.report import Report, codes
from lightning_evalkit.states.base import Ranking
from lightning_evalkit.states.sample_scores import ScoreSums


def mark_uninformative(report: Report, synced: SyncResult, metrics: Mapping[str, Metric]) -> None:
    """Such results do not count for the worst slice, and get one note."""
    affected_slices: dict[str, None] = {}
    affected_metrics: dict[str, None] = {}
    for (group, value), merged in synced.slices.items():
        part = report.slices[group][value]
        results = part.results
        if codes.FUNCTION_FAILED in part.notes:
            text = f"In the slice {group} = {value}: {part.notes[codes.FUNCTION_FAILED]}"
            report.notes.setdefault(codes.FUNCTION_FAILED, text)
        for name, result in results.items():
            if result.value is None:
                continue
            if math.isnan(result.value) or _undefined_for_a_perfect_model(metrics[name], merged, synced.whole):
                results[name] = replace(result, informative=False)
                if isinstance(metrics[name], FunctionMetric) and codes.FUNCTION_FAILED in part.notes:
                    continue  # That note has the real reason.
                affected_slices[f"{group} = {value}"] = None
                affected_metrics[name] = None
    if affected_slices:
        report.notes[codes.SLICE_LACKS_CLASS] = (
            f"The slices {listed(affected_slices)} lack a class, so {listed(affected_metrics)} cannot be measured "
            "there, and they do not count for the worst slice. Merge small slices."
        )


def _undefined_for_a_perfect_model(metric: Metric, merged: MergedState, whole: MergedState) -> bool:
    """For the metrics that replace 0/0 by a number, or score false positives alone. All others are NaN there."""
    input_format = merged.input_format
    if isinstance(metric, AveragePrecision):
        covered = metric.covered_classes(input_format)[-input_format.task.num_ranked_classes :]
        return not any(table.positives for table in compress(merged.states[Ranking()], covered))
    if not isinstance(metric, CountMetric | Dice | EntityMetric):
        return False
    (state, *_) = metric.required_states(input_format)
    data = merged.states[state]
    if isinstance(data, ScoreSums):
        scores_empty_masks = isinstance(metric, Dice) and metric.empty == "one"
        return not (scores_empty_masks or data.in_target[-1])
    if not isinstance(data, Counts):
        num_true_classes = np.count_nonzero(data.sum(1))  # Of a confusion matrix.
        return bool(num_true_classes < 2)
    perfect = _of_perfect_model(metric, data, input_format)
    if perfect.value is not None and np.isnan(perfect.value):
        return True
    if not metric.options.labels or perfect.average != "macro" or math.isnan(metric.options.zero_division or 0):
        return False
    # A listed class counts as `zero_division` even where it does not occur, which would make this the worst slice.
    overall = _of_perfect_model(metric, whole.states[state], input_format)
    lacks = np.isnan(np.asarray(perfect.per_class)) & ~np.isnan(np.asarray(overall.per_class))
    return bool(lacks[metric.covered_classes(input_format)].any())


def _of_perfect_model(metric: Metric, counts: Counts, input_format: InputFormat) -> MetricValue:
    """With NaN for 0/0."""
    zeros = np.zeros_like(counts.tp)
    perfect = Counts(tp=counts.support, fp=zeros, fn=zeros, tn=counts.negatives)
    return metric.with_options(zero_division=math.nan).from_states(input_format, perfect)
