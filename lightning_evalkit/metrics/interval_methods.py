"""Which confidence interval each metric gets. Any metric can be bootstrapped; a few built-in ones have a formula."""

from collections.abc import Callable, Collection

import numpy as np

from lightning_evalkit.counts import Counts
from lightning_evalkit.distributed.result import MergedState
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.tasks import POSITIVE_CLASS, Binary, Multilabel
from lightning_evalkit.metrics.accuracy import Accuracy, ExactMatch
from lightning_evalkit.metrics.auroc import AUROC
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.precision_recall_f1 import Precision, Recall, Specificity
from lightning_evalkit.states.base import State
from lightning_evalkit.states.counts import ClassCounts, ConfusionCounts

WILSON = "wilson"
DELONG = "delong"
# The bootstrap can draw the cells of the confusion matrix, or must draw the samples themselves.
RESAMPLE_COUNTS = "counts"
RESAMPLE_SAMPLES = "samples"

# The metrics that are a proportion of rows, with their denominator.
_DENOMINATORS: dict[type[Metric], Callable[[Counts], np.ndarray]] = {
    Precision: lambda counts: counts.predicted,
    Recall: lambda counts: counts.support,
    Specificity: lambda counts: counts.negatives,
    Accuracy: lambda counts: counts.support,
}
# Those whose micro average counts each row once. In the others a row is a negative of several classes.
_ONE_TRIAL_PER_ROW = (Precision, Recall, Accuracy)


def interval_method(metric: Metric, input_format: InputFormat, multi_row: bool, available: Collection[State]) -> str:
    """The cheapest method that is right. `available` are the states that were accumulated."""
    method = closed_form(metric, input_format, multi_row)
    if method is not None:
        return method
    needs_only_counts = all(type(s) in (ClassCounts, ConfusionCounts) for s in metric.required_states(input_format))
    has_confusion_matrix = isinstance(input_format.task, Binary) or ConfusionCounts() in available
    cells_are_samples = not multi_row and not input_format.has_weights
    return RESAMPLE_COUNTS if needs_only_counts and has_confusion_matrix and cells_are_samples else RESAMPLE_SAMPLES


def closed_form(metric: Metric, input_format: InputFormat, multi_row: bool) -> str | None:
    """WILSON or DELONG where that holds: both need independent samples of equal weight."""
    task = input_format.task
    if input_format.has_weights:
        return None
    if isinstance(metric, ExactMatch):
        return WILSON
    if multi_row:
        return None
    if isinstance(metric, AUROC):
        return DELONG if isinstance(task, Binary) and metric.max_fpr is None else None
    if not isinstance(metric, tuple(_DENOMINATORS)):
        return None
    average = metric.average_for(task)
    one_trial_per_row = isinstance(metric, _ONE_TRIAL_PER_ROW) and not isinstance(task, Multilabel)
    return WILSON if average == POSITIVE_CLASS or (average == "micro" and one_trial_per_row) else None


def num_trials(metric: Metric, merged: MergedState) -> float:
    """The denominator of a metric whose method is WILSON."""
    input_format = merged.input_format
    state = merged.states[metric.required_states(input_format)[0]]
    if isinstance(metric, ExactMatch):
        return float(state[1])
    denominator = next(function for kind, function in _DENOMINATORS.items() if isinstance(metric, kind))
    by_class = denominator(state)
    if metric.average_for(input_format.task) == POSITIVE_CLASS:
        return float(by_class[-1])
    return float(by_class[input_format.counted_classes()].sum())
