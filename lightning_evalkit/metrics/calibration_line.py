"""The calibration slope and intercept: logistic regressions of the outcome on the predicted logit."""

from typing import Any, ClassVar

import numpy as np

from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.tasks import POSITIVE_CLASS, Binary, Multiclass, Task
from lightning_evalkit.metrics.averaging import average_classes
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.logistic_fit import Fit, fit_intercept, fit_slope
from lightning_evalkit.metrics.value import MetricValue, Undefined
from lightning_evalkit.report import codes
from lightning_evalkit.states.base import State
from lightning_evalkit.states.logit_moments import LogitMoments


class CalibrationLineMetric(Metric):
    """A subclass fits one class against the rest. A micro average is one fit to the logits of all classes."""

    higher_is_better = False
    # The value of a calibrated model. The nearer to it, the better.
    best_value: ClassVar[float]

    def fit(self, moments: np.ndarray) -> Fit:
        raise NotImplementedError

    def required_states(self, input_format: InputFormat) -> tuple[State, ...]:
        return (LogitMoments(),)

    def average_for(self, task: Task) -> str | None:
        return POSITIVE_CLASS if isinstance(task, Binary) else super().average_for(task)

    def default_average(self, task: Task) -> str:
        has_two_classes = isinstance(task, Multiclass) and task.num_classes == 2 and not self.options.labels
        return POSITIVE_CLASS if has_two_classes else super().default_average(task)

    def averages_classes(self, task: Task) -> bool:
        return True

    def from_states(self, input_format: InputFormat, *states: Any) -> MetricValue:
        moments = states[0]
        average = self.average_for(input_format.task)
        per_class, is_approximate = self.fit(moments)
        if isinstance(input_format.task, Binary):
            value = per_class[..., 0]
            per_class = np.stack([np.full_like(value, np.nan), value], -1)
            return MetricValue(value, per_class, average, _reason_to_warn(np.isnan(value), is_approximate[..., 0]))

        per_class = np.where(input_format.counted_classes(), per_class, np.nan)
        included = self.covered_classes(input_format)
        if average == "micro":
            value, is_approximate = self.fit(moments[..., included, :, :, :].sum(-4))
            return MetricValue(value, per_class, average, _reason_to_warn(np.isnan(value), is_approximate))
        undefined = _reason_to_warn(np.isnan(per_class) & included, is_approximate & included)
        if average is None:
            return MetricValue(None, per_class, None, undefined)
        support = moments[..., 1, :, 0].sum(-1)
        return MetricValue(average_classes(per_class, average, support, included), per_class, average, undefined)


def _reason_to_warn(is_undefined: np.ndarray, is_approximate: np.ndarray) -> Undefined:
    if not is_approximate.any():
        return Undefined(codes.NO_FINITE_FIT, is_undefined)
    detail = "NaN where it has no finite value" if is_undefined.any() else None
    return Undefined(codes.APPROXIMATE_FIT, is_approximate | is_undefined, detail)


class CalibrationSlope(CalibrationLineMetric):
    """The calibration slope: b in the logistic regression logit(outcome) = a + b * logit(probability).

    Its name is "calibration_slope", and 1 is best. Below 1 the probabilities are too extreme, and above 1 too
    cautious. It is NaN, with a warning, if a threshold separates the classes or all scores are equal. With several
    classes or labels, each is fitted against the rest.

    Args:
        task: "binary", "multiclass" or "multilabel". By default the shapes tell it.
        average: "macro" (the default), "micro", "weighted", or None for one value per class.
        scores: "logits" or "probabilities". By default they are logits if any of them is outside 0 to 1.
        **options: The other options of all metrics, such as `num_classes` and `ignore_index`. `__init__` lists them.

    Example:
        >>> from lightning_evalkit import CalibrationSlope
        >>> preds = [0.1, 0.1, 0.1, 0.1, 0.9, 0.9, 0.9, 0.9]
        >>> round(CalibrationSlope()(preds, target=[0, 0, 0, 1, 0, 1, 1, 1]).item(), 4)
        0.5
    """

    name = "calibration_slope"
    best_value = 1.0

    def fit(self, moments: np.ndarray) -> Fit:
        return fit_slope(moments)


class CalibrationIntercept(CalibrationLineMetric):
    """Calibration-in-the-large: a in the logistic regression logit(outcome) = a + logit(probability).

    Its name is "calibration_intercept", and 0 is best. Above 0 the probabilities are too low on the whole, and below 0
    too high. It is NaN, with a warning, without a positive or without a negative. With several classes or labels, each
    is fitted against the rest.

    Args:
        task: "binary", "multiclass" or "multilabel". By default the shapes tell it.
        average: "macro" (the default), "micro", "weighted", or None for one value per class.
        scores: "logits" or "probabilities". By default they are logits if any of them is outside 0 to 1.
        **options: The other options of all metrics, such as `num_classes` and `ignore_index`. `__init__` lists them.

    Example:
        >>> from lightning_evalkit import CalibrationIntercept
        >>> round(CalibrationIntercept()(preds=[0.25, 0.25], target=[0, 1]).item(), 4)
        1.0986
    """

    name = "calibration_intercept"
    best_value = 0.0

    def fit(self, moments: np.ndarray) -> Fit:
        return fit_intercept(moments)
