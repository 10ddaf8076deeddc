"""The confusion matrix as a metric."""

from typing import Any

import numpy as np

from lightning_evalkit.counts import Counts
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.tasks import Multiclass, Multilabel
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.value import MetricValue
from lightning_evalkit.states.base import State
from lightning_evalkit.states.counts import ClassCounts, ConfusionCounts


class ConfusionMatrix(Metric):
    """The confusion matrix: cell (i, j) counts the rows of true class i that were predicted as class j.

    Its name is "confusion_matrix". A multilabel task gives `[labels, 2, 2]`, each `[[tn, fp], [fn, tp]]`. A
    multiclass task can have up to 4,096 classes.

    Args:
        task: "binary", "multiclass" or "multilabel". By default the shapes tell it.
        threshold: The probability from which a score is positive. The default is 0.5.
        **options: The other options of all metrics, such as `num_classes` and `ignore_index`. `__init__` lists them.

    Example:
        >>> from lightning_evalkit import ConfusionMatrix
        >>> ConfusionMatrix()(preds=[0.9, 0.8, 0.1], target=[1, 0, 0]).tolist()
        [[1, 1], [0, 1]]
    """

    name = "confusion_matrix"

    def __init__(self, task: str | None = None, **options: Any) -> None:
        super().__init__(task, **options)
        if task != "multilabel" and self.options.num_classes:
            reason = ConfusionCounts().unsupported_reason(InputFormat(Multiclass(self.options.num_classes), 0))
            if reason is not None:
                raise ValueError(f"Cannot compute confusion_matrix: {reason}.")

    def required_states(self, input_format: InputFormat) -> tuple[State, ...]:
        if input_format.task.uses_threshold:
            return (ClassCounts(self.thresholds_for(input_format)),)
        return (ConfusionCounts(),)

    def from_states(self, input_format: InputFormat, *states: Any) -> MetricValue:
        if isinstance(states[0], Counts):
            return MetricValue(confusion_from_counts(states[0], input_format))
        return MetricValue(states[0])


def confusion_from_counts(counts: Counts, input_format: InputFormat) -> np.ndarray:
    """`[2, 2]` for a binary task, and `[labels, 2, 2]` for a multilabel one."""
    matrices = counts.matrices().astype(ClassCounts().dtype(input_format))
    return matrices if isinstance(input_format.task, Multilabel) else matrices[..., -1, :, :]
