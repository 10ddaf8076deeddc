"""Count metrics of diagnostic tests: the negative predictive value, Youden's index and the net benefit."""

from dataclasses import replace
from typing import Any

import numpy as np

from lightning_evalkit.counts import Counts
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.tasks import POSITIVE_CLASS, Binary, Task
from lightning_evalkit.inputs.thresholds import Thresholds
from lightning_evalkit.metrics.averaging import average_classes
from lightning_evalkit.metrics.count_metric import CountMetric
from lightning_evalkit.metrics.value import MetricValue
from lightning_evalkit.states.base import State


class NPV(CountMetric):
    """The negative predictive value: tn / (tn + fn). Its name is "npv".

    Args:
        task: "binary", "multiclass" or "multilabel". By default the shapes tell it.
        threshold: The probability from which a score is positive. The default is 0.5.
        average: "macro", "micro", "weighted", or None for one value per class. By default it is the value of the
            positive class for a binary task, and otherwise "macro".
        zero_division: The value of 0/0: 0, 1 or float("nan"). By default 0, with a warning.
        **options: The other options of all metrics, such as `num_classes` and `ignore_index`. `__init__` lists them.

    Example:
        >>> from lightning_evalkit import NPV
        >>> NPV()(preds=[0.9, 0.2, 0.1], target=[1, 0, 1]).item()
        0.5
    """

    name = "npv"

    def formula(self, counts: Counts) -> np.ndarray:
        return counts.tn / (counts.tn + counts.fn)


class YoudenIndex(CountMetric):
    """Youden's J at the threshold: recall + specificity - 1. Its name is "youden".

    Args:
        task: "binary", "multiclass" or "multilabel". By default the shapes tell it.
        threshold: The probability from which a score is positive. The default is 0.5.
        average: "macro" (the default), "micro", "weighted", or None for one value per class. A binary task has the
            same value for both classes.
        **options: The other options of all metrics, such as `num_classes` and `ignore_index`. `__init__` lists them.

    Example:
        >>> from lightning_evalkit import YoudenIndex
        >>> YoudenIndex()(preds=[0.9, 0.2, 0.1], target=[1, 0, 1]).item()
        0.5
    """

    name = "youden"

    def formula(self, counts: Counts) -> np.ndarray:
        # As one fraction, so that thresholds that are equally good get equal values.
        return (counts.tp * counts.tn - counts.fp * counts.fn) / (counts.support * counts.negatives)

    def average_for(self, task: Task) -> str | None:
        return POSITIVE_CLASS if isinstance(task, Binary) else super().average_for(task)


class NetBenefit(CountMetric):
    """The net benefit at the threshold t: (tp - fp * t / (1 - t)) / n. Its name is "net_benefit".

    The threshold says how a false positive weighs against a true one: 0.1 accepts nine for each. In an `Evaluator` or
    `EvalCallback`, this metric also gives the report its `decision_curves`. It is for binary and multilabel tasks.

    Args:
        task: "binary" or "multilabel". By default the shapes tell it.
        threshold: The probability from which a score is positive: one number, or one per label. The default is 0.5.
        average: For a multilabel task "macro" (the default), "micro", "weighted", or None for one value per label.
        **options: The other options of all metrics, such as `num_labels` and `ignore_index`. `__init__` lists them.

    Example:
        >>> from lightning_evalkit import NetBenefit
        >>> round(NetBenefit(threshold=0.2)(preds=[0.9, 0.3, 0.3, 0.1], target=[1, 1, 0, 0]).item(), 4)
        0.4375
    """

    name = "net_benefit"

    def formula(self, counts: Counts) -> np.ndarray:
        thresholds = self.tuned_thresholds or Thresholds.at(self.options.threshold)
        harm = np.where(counts.fp > 0, counts.fp * np.exp(thresholds.logits), 0)
        return (counts.tp - harm) / counts.total

    def required_states(self, input_format: InputFormat) -> tuple[State, ...]:
        if not input_format.task.uses_threshold:
            raise ValueError(
                f"{self.name} weighs false positives by the threshold, and a multiclass task has none. For two classes "
                "set task='binary'. For more, pass the probability of the class that is treated, with a binary target."
            )
        return super().required_states(input_format)

    def from_states(self, input_format: InputFormat, *states: Any) -> MetricValue:
        result = super().from_states(input_format, *states)
        assert result.per_class is not None
        if isinstance(input_format.task, Binary):
            # Only the positive class is treated.
            return replace(result, per_class=np.where([False, True], result.per_class, np.nan))
        if result.average == "micro":
            # The counts of labels with different thresholds cannot be added.
            rows = states[0].total
            included = self.covered_classes(input_format) & (rows > 0)
            return replace(result, value=average_classes(result.per_class, "weighted", rows, included))
        return result

    def average_for(self, task: Task) -> str | None:
        return POSITIVE_CLASS if isinstance(task, Binary) else super().average_for(task)
