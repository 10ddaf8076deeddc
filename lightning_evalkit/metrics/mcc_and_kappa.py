"""Matthews' correlation coefficient and Cohen's kappa."""

from typing import Any

import numpy as np

from lightning_evalkit.counts import Counts
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.tasks import Multiclass
from lightning_evalkit.metrics.count_metric import AllClassesMetric
from lightning_evalkit.metrics.value import MetricValue
from lightning_evalkit.states.base import State
from lightning_evalkit.states.counts import ConfusionCounts


class MCC(AllClassesMetric):
    """Matthews' correlation coefficient, or phi, from -1 to 1. Its name is "mcc".

    For a binary task it is (tp tn - fp fn) / sqrt((tp + fp) (tp + fn) (tn + fp) (tn + fn)). A multiclass task gets
    the generalisation that scikit-learn has, and a multilabel task the average over its labels.

    Args:
        task: "binary", "multiclass" or "multilabel". By default the shapes tell it.
        threshold: The probability from which a score is positive. The default is 0.5.
        **options: The other options of all metrics, such as `num_classes` and `ignore_index`. `__init__` lists them.

    Example:
        >>> from lightning_evalkit import MCC
        >>> MCC()(preds=[0.9, 0.8, 0.1, 0.2], target=[0, 0, 1, 1]).item()
        -1.0
    """

    name = "mcc"

    def formula(self, counts: Counts) -> np.ndarray:
        true = counts.support
        predicted = counts.predicted
        variances = _covariance(true, true, true) * _covariance(predicted, predicted, predicted)
        correlation = _covariance(counts.tp, true, predicted) / np.sqrt(variances)
        return np.where(variances > 0, correlation, np.nan)


class CohenKappa(AllClassesMetric):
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
        >>> CohenKappa()(preds=[0.9, 0.8, 0.7, 0.2], target=[1, 1, 0, 0]).item()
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
