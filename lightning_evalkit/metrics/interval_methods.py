"""Which confidence interval each metric gets. Any metric can be bootstrapped; a few built-in ones have a formula."""

from collections.abc import Callable, Collection

import numpy as np

from lightning_evalkit.counts import Counts
from lightning_evalkit.distributed.result import MergedState
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.tasks import POSITIVE_CLASS, Binary, Multilabel
from lightning_evalkit.metrics.accuracy import Accuracy, BalancedAccuracy, ExactMatch
from lightning_evalkit.metrics.auroc import AUROC
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.clinical import NPV, YoudenIndex
from lightning_evalkit.metrics.dice import Dice
from lightning_evalkit.metrics.entities import EntityF1, EntityPrecision, EntityRecall
from lightning_evalkit.metrics.mcc_and_kappa import MCC, CohenKappa
from lightning_evalkit.metrics.precision_recall_curve import (
    AveragePrecision,
    EqualErrorRate,
    PrecisionAtRecall,
    RecallAtFPR,
    RecallAtPrecision,
    SpecificityAtRecall,
)
from lightning_evalkit.metrics.precision_recall_f1 import F1Score, FBetaScore, Jaccard, Precision, Recall, Specificity
from lightning_evalkit.metrics.probability_metrics import CalibrationError
from lightning_evalkit.states.base import State
from lightning_evalkit.states.counts import ClassCounts, ConfusionCounts

WILSON = "wilson"
DELONG = "delong"
# For the calibration error: each bin's gap is taken to be normal.
NORMAL_BINS = "normal bins"
# For a mean of the samples' own scores, such as Dice: a score interval from their variance.
SCORE = "score"
# The bootstrap can draw the cells of the confusion matrix, or must draw the samples themselves.
RESAMPLE_COUNTS = "counts"
RESAMPLE_SAMPLES = "samples"

# The metrics that are a proportion of rows, with their denominator. F1 is a function of Jaccard's proportion.
_DENOMINATORS: dict[type[Metric], Callable[[Counts], np.ndarray]] = {
    Precision: lambda counts: counts.predicted,
    Recall: lambda counts: counts.support,
    Specificity: lambda counts: counts.negatives,
    NPV: lambda counts: counts.tn + counts.fn,
    Accuracy: lambda counts: counts.support,
    Jaccard: lambda counts: counts.support + counts.fp,
    F1Score: lambda counts: counts.support + counts.fp,
}
# Those whose micro average counts each row once. In the others a row is a negative of several classes.
_ONE_TRIAL_PER_ROW = (Precision, Recall, Accuracy)

_SHARES = (
    *(Accuracy, BalancedAccuracy, ExactMatch, Precision, Recall, Specificity, NPV, F1Score, FBetaScore, Jaccard),
    *(AUROC, AveragePrecision, RecallAtPrecision, RecallAtFPR, PrecisionAtRecall, SpecificityAtRecall, EqualErrorRate),
    *(Dice, EntityF1, EntityPrecision, EntityRecall),
)
# The lowest value of the metrics that are known to end at 1. That lets them have score intervals.
LOWEST_VALUES: dict[type[Metric], float] = {
    **dict.fromkeys(_SHARES, 0.0),
    **dict.fromkeys((MCC, CohenKappa, YoudenIndex), -1.0),
}


def interval_method(metric: Metric, input_format: InputFormat, multi_row: bool, available: Collection[State]) -> str:
    """The cheapest method that is right. `available` are the states that were accumulated."""
    method = closed_form(metric, input_format, multi_row)
    if method is not None:
        return method
    needs_only_counts = all(type(s) in (ClassCounts, ConfusionCounts) for s in metric.required_states(input_format))
    has_confusion_matrix = isinstance(input_format.task, Binary) or ConfusionCounts() in available
    cells_are_samples = rows_are_independent(input_format, multi_row)
    return RESAMPLE_COUNTS if needs_only_counts and has_confusion_matrix and cells_are_samples else RESAMPLE_SAMPLES


def rows_are_independent(input_format: InputFormat, multi_row: bool) -> bool:
    """And of equal weight, so that counts of rows tell how much is known."""
    return not (multi_row or input_format.has_weights or input_format.has_units)


def is_whole_auroc(metric: Metric) -> bool:
    return isinstance(metric, AUROC) and metric.max_fpr is None


def closed_form(metric: Metric, input_format: InputFormat, multi_row: bool) -> str | None:
    """A method that needs no resampling, where one holds. All need independent samples."""
    task = input_format.task
    if metric.is_mean_over_samples and not input_format.has_units:
        return SCORE
    if input_format.has_weights or input_format.has_units:
        return None
    if isinstance(metric, ExactMatch):
        return WILSON
    if multi_row:
        return None
    if isinstance(metric, AUROC):
        return DELONG if isinstance(task, Binary) and is_whole_auroc(metric) else None
    if isinstance(metric, CalibrationError):
        return None if isinstance(task, Multilabel) else NORMAL_BINS
    if not isinstance(metric, tuple(_DENOMINATORS)):
        return None
    average = metric.average_for(task)
    one_trial_per_row = isinstance(metric, _ONE_TRIAL_PER_ROW) and not isinstance(task, Multilabel)
    return WILSON if average == POSITIVE_CLASS or (average == "micro" and one_trial_per_row) else None


def num_trials(metric: Metric, merged: MergedState) -> float:
    """The denominator of a metric whose method is WILSON."""
    input_format = merged.input_format
    if isinstance(metric, ExactMatch):
        return float(merged.states[metric.required_states(input_format)[0]][1])
    by_class = trials_per_class(metric, merged)
    assert by_class is not None
    if metric.average_for(input_format.task) == POSITIVE_CLASS:
        return float(by_class[-1])
    return float(by_class[metric.covered_classes(input_format)].sum())


def trials_per_class(metric: Metric, merged: MergedState) -> np.ndarray | None:
    """The denominator of each class's value, or None if the metric is no proportion."""
    denominator = next((function for kind, function in _DENOMINATORS.items() if isinstance(metric, kind)), None)
    state = metric.required_states(merged.input_format)[0]
    if denominator is None or not isinstance(state, ClassCounts):
        return None
    counts = merged.states[state]
    return merged.input_format.task.accuracy_terms(counts)[1] if isinstance(metric, Accuracy) else denominator(counts)
