"""Accuracy, top-k accuracy, balanced accuracy and exact match."""

from dataclasses import replace
from typing import Any

import numpy as np

from lightning_evalkit.counts import Counts
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.tasks import Multilabel, Task
from lightning_evalkit.inputs.thresholds import Thresholds
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.count_metric import AllClassesMetric, CountMetric
from lightning_evalkit.metrics.precision_recall_f1 import recall
from lightning_evalkit.metrics.value import MetricValue
from lightning_evalkit.options import DEFAULT, Options, whole_number
from lightning_evalkit.states.base import State
from lightning_evalkit.states.counts import ExactMatchCounts, TopKCounts


class Accuracy(CountMetric):
    """Accuracy: right predictions / all predictions. Its name is "accuracy", or "top_5_accuracy" and so on.

    For a multilabel task each label of each sample is a prediction, which gives 1 - Hamming loss. `ExactMatch`
    asks for all labels of a sample to be right.

    Args:
        task: "binary", "multiclass" or "multilabel". By default the shapes tell it.
        top_k: For a multiclass task, a row is right if its class is among this many highest scores. Of tied
            classes the predicted one comes first, and then, as in scikit-learn, those with a higher index.
        threshold: The probability from which a score is positive. The default is 0.5.
        average: Left out, all rows count alike. "macro", "weighted" or None give the accuracy of each class. The
            `average` and `labels` of an `Evaluator` or `EvalCallback` do not apply to this metric.
        **options: The other options of all metrics, such as `num_classes` and `ignore_index`. `__init__` lists them.

    Example:
        >>> from lightning_evalkit import Accuracy
        >>> Accuracy()(preds=[[0.7, 0.2, 0.1], [0.5, 0.3, 0.2]], target=[0, 1]).item()
        0.5
        >>> Accuracy(top_k=2)(preds=[[0.7, 0.2, 0.1], [0.5, 0.3, 0.2]], target=[0, 1]).item()
        1.0
    """

    name = "accuracy"
    _arguments = ("top_k",)
    differs_for_one_hot = True

    def __init__(self, task: str | None = None, *, top_k: int = 1, **options: Any) -> None:
        super().__init__(task, **options)
        self.top_k = whole_number("top_k", top_k, minimum=1) or 1
        if self.top_k > 1:
            self.name = f"top_{self.top_k}_accuracy"
            self._check_top_k(self.options.task or "multiclass", self.options.num_classes or self.top_k)

    def required_states(self, input_format: InputFormat) -> tuple[State, ...]:
        self._check_labels(input_format.task)
        if self.top_k == 1:
            return super().required_states(input_format)
        self._check_top_k(input_format.task.name, input_format.task.num_classes)
        return (TopKCounts(k=self.top_k),)

    def from_states(self, input_format: InputFormat, *states: Any) -> MetricValue:
        task = input_format.task

        def accuracy(counts: Counts) -> np.ndarray:
            right, total = task.accuracy_terms(counts)
            return right / total

        _, total = task.accuracy_terms(states[0])
        result = self._averaged(accuracy, input_format, states[0], present=total > 0)
        if not self._counts_rows_alike:
            return result
        # For a class it would only repeat the recall, but for a label it says something new.
        per_label = result.per_class if isinstance(task, Multilabel) else None
        return replace(result, per_class=per_label, average=None)

    def average_for(self, task: Task) -> str | None:
        return "micro" if self._counts_rows_alike else self.options.average

    @property
    def _counts_rows_alike(self) -> bool:
        # The accuracy of the positive class alone would be its recall.
        return self.options.average in (DEFAULT, "binary")

    def with_defaults(self, defaults: Options, tuned_thresholds: Thresholds | None = None) -> Metric:
        # Someone who asks for a macro F1 still means the plain accuracy.
        return super().with_defaults(replace(defaults, average=DEFAULT, labels=None), tuned_thresholds)

    def _check_labels(self, task: Task) -> None:
        if self.options.labels and self.average_for(task) == "micro" and not isinstance(task, Multilabel):
            raise ValueError(
                f"{self.name} counts all rows alike, so labels has no classes to choose from. For the share of right "
                "rows in some classes, use Recall(labels=..., average='micro')."
            )

    def _check_top_k(self, task: str, num_classes: int) -> None:
        start = f"top_k={self.top_k} needs a multiclass task with at least {self.top_k} classes, but"
        if task != "multiclass":
            raise ValueError(f"{start} the task is {task}. Use the plain accuracy.")
        if self.top_k > num_classes:
            raise ValueError(f"{start} there are {num_classes}. Lower top_k.")


class BalancedAccuracy(AllClassesMetric):
    """Balanced accuracy: the mean recall of the classes that occur. Its name is "balanced_accuracy".

    For a binary task it is (sensitivity + specificity) / 2. For a multilabel task it is averaged over the labels.

    Args:
        task: "binary", "multiclass" or "multilabel". By default the shapes tell it.
        threshold: The probability from which a score is positive. The default is 0.5.
        **options: The other options of all metrics, such as `num_classes` and `ignore_index`. `__init__` lists them.

    Example:
        >>> from lightning_evalkit import BalancedAccuracy
        >>> BalancedAccuracy()(preds=[0.1, 0.2, 0.3, 0.4], target=[0, 0, 0, 1]).item()
        0.5
    """

    name = "balanced_accuracy"

    def formula(self, counts: Counts) -> np.ndarray:
        return np.nansum(recall(counts), -1) / (counts.support > 0).sum(-1)


class ExactMatch(Metric):
    """Exact match, or subset accuracy: samples with every label, token or pixel right / all samples.

    Its name is "exact_match". For a multilabel task it is scikit-learn's `accuracy_score`.

    Args:
        task: "binary", "multiclass" or "multilabel". By default the shapes tell it.
        threshold: The probability from which a score is positive. The default is 0.5.
        **options: The other options of all metrics, such as `num_classes` and `ignore_index`. `__init__` lists them.

    Example:
        >>> from lightning_evalkit import ExactMatch
        >>> ExactMatch()(preds=[[0.9, 0.8], [0.9, 0.1]], target=[[1, 1], [1, 1]]).item()
        0.5
    """

    name = "exact_match"

    def required_states(self, input_format: InputFormat) -> tuple[State, ...]:
        return (ExactMatchCounts(self.thresholds_for(input_format)),)

    def from_states(self, input_format: InputFormat, *states: Any) -> MetricValue:
        right, total = np.moveaxis(states[0], -1, 0)
        return MetricValue(right / total)
