"""Finds the slices in which a metric can say nothing about the model, such as recall without positives."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from lightning_evalkit.counts import Counts
from lightning_evalkit.distributed.result import MergedState, SyncResult
from lightning_evalkit.messages import listed
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.count_metric import CountMetric
from lightning_evalkit.metrics.function_metric import FunctionMetric
from lightning_evalkit.metrics.precision_recall_curve import AveragePrecision
from lightning_evalkit.options import Options
from lightning_evalkit.report import Report, codes
from lightning_evalkit.states.base import Ranking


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
            if math.isnan(result.value) or _undefined_for_a_perfect_model(metrics[name], merged):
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


def _undefined_for_a_perfect_model(metric: Metric, merged: MergedState) -> bool:
    """For the metrics that replace 0/0 by a number. All others are NaN there."""
    if isinstance(metric, AveragePrecision):
        return not any(table.positives for table in merged.states[Ranking()])
    if not isinstance(metric, CountMetric):
        return False
    state = merged.states[metric.required_states(merged.input_format)[0]]
    if not isinstance(state, Counts):
        num_true_classes = np.count_nonzero(state.sum(1))  # Of a confusion matrix.
        return bool(num_true_classes < 2)
    keeps_nan = metric.with_defaults(Options())
    keeps_nan.options = replace(metric.options, zero_division=math.nan)
    zeros = np.zeros_like(state.tp)
    perfect = Counts(tp=state.support, fp=zeros, fn=zeros, tn=state.negatives)
    value = keeps_nan.from_states(merged.input_format, perfect).value
    return value is not None and bool(np.isnan(value))
