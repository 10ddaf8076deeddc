"""Metrics of all classes at once: balanced accuracy, MCC, kappa, exact match and the confusion matrix."""

from typing import Any

import numpy as np

from lightning_evalkit.counts import Counts
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.tasks import Multiclass, Multilabel
from lightning_evalkit.metrics.averaging import fill_zero_division
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.count_metric import CountMetric
from lightning_evalkit.metrics.precision_recall_f1 import recall
from lightning_evalkit.metrics.value import MetricValue, Undefined
from lightning_evalkit.report import codes
from lightning_evalkit.states.base import State
from lightning_evalkit.states.counts import ClassCounts, ConfusionCounts, ExactMatchCounts


class _AllClassesMetric(CountMetric):
    """`formula` reduces the class axis. Each label of a multilabel task is a binary task, and they are averaged."""

    def from_states(self, input_format: InputFormat, *states: Any) -> MetricValue:
        counts = states[0]
        task = input_format.task
        if not isinstance(task, Multilabel):
            return self._single_value(self.formula(counts))
        return self._averaged(self._formula_by_label, input_format, counts, task.present_classes(counts))

    def _formula_by_label(self, counts: Counts) -> np.ndarray:
        return self.formula(counts.as_binary_tasks())

    def _single_value(self, value: np.ndarray) -> MetricValue:
        value, warn_about = fill_zero_division(value, self.options.zero_division)
        return MetricValue(value, undefined=Undefined(codes.ZERO_DIVISION, warn_about))


class BalancedAccuracy(_AllClassesMetric):
    """Balanced accuracy: the mean recall of the classes that occur. Its name is "balanced_accuracy".

    For a binary task it is (sensitivity + specificity) / 2. For a multilabel task it is averaged over the labels.

    Args:
        task: "binary", "multiclass" or "multilabel". By default the shapes tell it.
        threshold: The probability from which a score is positive. The default is 0.5.
        **options: The other options of all metrics, such as `num_classes` and `ignore_index`. `__init__` lists them.

    Example:
        >>> from lightning_evalkit import BalancedAccuracy
        >>> BalancedAccuracy()([0.1, 0.2, 0.3, 0.4], [0, 0, 0, 1]).item()
        0.5
    """

    name = "balanced_accuracy"

    def formula(self, counts: Counts) -> np.ndarray:
        return np.nansum(recall(counts), -1) / (counts.support > 0).sum(-1)


class MCC(_AllClassesMetric):
    """Matthews' correlation coefficient, or phi, from -1 to 1. Its name is "mcc".

    For a binary task it is (tp tn - fp fn) / sqrt((tp + fp) (tp + fn) (tn + fp) (tn + fn)). A multiclass task gets
    the generalisation that scikit-learn has, and a multilabel task the average over its labels.

    Args:
        task: "binary", "multiclass" or "multilabel". By default the shapes tell it.
        threshold: The probability from which a score is positive. The default is 0.5.
        **options: The other options of all metrics, such as `num_classes` and `ignore_index`. `__init__` lists them.

    Example:
        >>> from lightning_evalkit import MCC
        >>> MCC()([0.9, 0.8, 0.1, 0.2], [0, 0, 1, 1]).item()
        -1.0
    """

    name = "mcc"

    def formula(self, counts: Counts) -> np.ndarray:
        true = counts.support
        predicted = counts.predicted
        variances = _covariance(true, true, true) * _covariance(predicted, predicted, predicted)
        correlation = _covariance(counts.tp, true, predicted) / np.sqrt(variances)
        return np.where(variances > 0, correlation, np.nan)


class CohenKappa(_AllClassesMetric):
    """Cohen's kappa: (accuracy - chance) / (1 - chance). Its name is "kappa", "kappa_linear" or "kappa_quadratic".

    Chance is the accuracy of predictions that have the same class sizes but are unrelated to the targets.

    Args:
        task: "binary", "multiclass" or "multilabel". By default the shapes tell it.
        weighting: For ordered classes, "linear" or "quadratic" make a mistake cost its distance or the square of
            it. The latter is the quadratic weighted kappa (QWK).
        threshold: The probability from which a score is positive. The default is 0.5.
        **options: The other options of all metrics, such as `num_classes` and `ignore_index`. `__init__` lists them.

    Example:
        >>> from lightning_evalkit import CohenKappa
        >>> CohenKappa()([0.9, 0.8, 0.7, 0.2], [1, 1, 0, 0]).item()
        0.5
    """

    name = "kappa"
    _arguments = ("weighting",)

    def __init__(self, task: str | None = None, *, weighting: str | None = None, **options: Any) -> None:
        super().__init__(task, **options)
        if weighting not in (None, "linear", "quadratic"):
            raise ValueError(f"weighting={weighting!r} is not supported. Use 'linear', 'quadratic' or None.")
        self.weighting = weighting
        if weighting:
            self.name = f"kappa_{weighting}"

    def formula(self, counts: Counts) -> np.ndarray:
        true = counts.support
        predicted = counts.predicted
        return _covariance(counts.tp, true, predicted) / _covariance(true, true, predicted)

    def required_states(self, input_format: InputFormat) -> tuple[State, ...]:
        return (ConfusionCounts(),) if self._is_weighted(input_format) else super().required_states(input_format)

    def from_states(self, input_format: InputFormat, *states: Any) -> MetricValue:
        if self._is_weighted(input_format):
            return self._single_value(self._weighted_kappa(states[0]))
        return super().from_states(input_format, *states)

    def _is_weighted(self, input_format: InputFormat) -> bool:
        # Between two classes all weightings are the same.
        return self.weighting is not None and isinstance(input_format.task, Multiclass)

    def _weighted_kappa(self, matrix: np.ndarray) -> np.ndarray:
        classes = np.arange(matrix.shape[-1], dtype=float)
        power = 1 if self.weighting == "linear" else 2
        cost = np.abs(classes[:, None] - classes) ** power
        true = matrix.sum(-1)
        predicted = matrix.sum(-2)
        cost_by_chance = ((true @ cost) * predicted).sum(-1) / true.sum(-1)
        return 1 - (matrix * cost).sum((-2, -1)) / cost_by_chance


def _covariance(matches: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Of two labelings with these class sizes, times the squared total. Exactly 0 where one is constant."""
    return (matches * second.sum(-1, keepdims=True) - first * second).sum(-1)


class ExactMatch(Metric):
    """Exact match, or subset accuracy: samples with every label, token or pixel right / all samples.

    Its name is "exact_match". For a multilabel task it is scikit-learn's `accuracy_score`.

    Args:
        task: "binary", "multiclass" or "multilabel". By default the shapes tell it.
        threshold: The probability from which a score is positive. The default is 0.5.
        **options: The other options of all metrics, such as `num_classes` and `ignore_index`. `__init__` lists them.

    Example:
        >>> from lightning_evalkit import ExactMatch
        >>> ExactMatch()([[0.9, 0.8], [0.9, 0.1]], [[1, 1], [1, 1]]).item()
        0.5
    """

    name = "exact_match"

    def required_states(self, input_format: InputFormat) -> tuple[State, ...]:
        return (ExactMatchCounts(self.thresholds_for(input_format)),)

    def from_states(self, input_format: InputFormat, *states: Any) -> MetricValue:
        right, total = np.moveaxis(states[0], -1, 0)
        return MetricValue(right / total)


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
        >>> ConfusionMatrix()([0.9, 0.8, 0.1], [1, 0, 0]).tolist()
        [[1, 1], [0, 1]]
    """

    name = "confusion_matrix"

    def __init__(self, task: str | None = None, **options: Any) -> None:
        super().__init__(task, **options)
        if task != "multilabel" and self.options.num_classes:
            reason = ConfusionCounts().unsupported_reason(InputFormat(Multiclass(self.options.num_classes), 0))
            if reason is not None:
                raise ValueError(f"There is no confusion_matrix: {reason}.")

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
