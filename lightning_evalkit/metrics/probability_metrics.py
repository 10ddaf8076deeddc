"""Metrics of the predicted probabilities themselves: log loss, the Brier score and the calibration error."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_evalkit import arrays
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.tasks import Multilabel, Task
from lightning_evalkit.metrics.averaging import average_classes
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.value import MetricValue
from lightning_evalkit.options import whole_number
from lightning_evalkit.states.base import State
from lightning_evalkit.states.probability_sums import CalibrationBins, RowSum


class MeanMetric(Metric):
    """The base for your own metric that is a mean over rows.

    Subclass it, set `name` and write `per_row`. Weights, `ignore_index`, DDP, slices and intervals then work, and
    no scores are stored. Set `higher_is_better = False` for a loss.

    Args:
        task: "binary", "multiclass" or "multilabel". By default the shapes tell it.
        scores: "logits" or "probabilities". By default they are logits if any of them is outside 0 to 1.
        **options: The other options of all metrics, such as `num_classes` and `ignore_index`. `__init__` lists them.

    Example:
        >>> from lightning_evalkit import MeanMetric
        >>> class Confidence(MeanMetric):
        ...     name = "confidence"
        ...     def per_row(self, probabilities, target):
        ...         return probabilities.amax(dim=1)
        >>> Confidence()(preds=[[0.5, 0.25, 0.25], [0.0, 1.0, 0.0]], target=[0, 1]).item()
        0.75
    """

    def per_row(self, probabilities: Tensor, target: Tensor) -> Tensor:
        """The values to average. Both arguments are on the data's device.

        Args:
            probabilities: In float64: `[rows, classes]` for a multiclass task, otherwise `[rows, labels]`. A
                binary task has one label.
            target: `[rows]` class indices for a multiclass task, otherwise `[rows, labels]` booleans.

        Returns:
            One value per row, such as `probabilities.amax(dim=1)`, or one per entry of `target`.
        """
        raise NotImplementedError

    def required_states(self, input_format: InputFormat) -> tuple[State, ...]:
        return (RowSum(self._from_scores),)

    def from_states(self, input_format: InputFormat, *states: Any) -> MetricValue:
        weighted_sum, weight = np.moveaxis(states[0], -1, 0)
        return MetricValue(weighted_sum / weight)

    def _from_scores(self, task: Task, scores: Tensor, target: Tensor, score_type: str) -> Tensor:
        return self.per_row(task.probabilities(scores, score_type), target)


class LogLoss(MeanMetric):
    """Log loss, cross-entropy or negative log-likelihood (NLL): the mean of -log(probability of the truth).

    Its name is "log_loss", and lower is better. Probabilities are clipped at float64's epsilon, whatever their
    type. Logits are not clipped.

    Args:
        task: "binary", "multiclass" or "multilabel". By default the shapes tell it.
        scores: "logits" or "probabilities". By default they are logits if any of them is outside 0 to 1.
        **options: The other options of all metrics, such as `num_classes` and `ignore_index`. `__init__` lists them.

    Example:
        >>> from lightning_evalkit import LogLoss
        >>> round(LogLoss()(preds=[0.5, 0.5], target=[0, 1]).item(), 4)
        0.6931
    """

    name = "log_loss"
    higher_is_better = False

    def per_row(self, probabilities: Tensor, target: Tensor) -> Tensor:
        return _log_loss_of_probabilities(probabilities, target)

    def _from_scores(self, task: Task, scores: Tensor, target: Tensor, score_type: str) -> Tensor:
        if score_type != "logits":
            return super()._from_scores(task, scores, target, score_type)
        return _log_loss_of_scores(task, scores, target, score_type)


def _log_loss_of_probabilities(probabilities: Tensor, target: Tensor) -> Tensor:
    if target.ndim == 1:
        of_truth = arrays.gather(probabilities, target)
    else:
        of_truth = torch.where(target, probabilities, 1 - probabilities)
    epsilon = float(np.finfo(float).eps)
    return -of_truth.clamp(epsilon, 1 - epsilon).log()


def _log_loss_of_scores(task: Task, scores: Tensor, target: Tensor, score_type: str) -> Tensor:
    if score_type != "logits":
        return _log_loss_of_probabilities(task.probabilities(scores, score_type), target)
    if target.ndim == 1:
        return -arrays.gather(scores.log_softmax(1), target)
    logits_of_truth = torch.where(target, scores, -scores)
    return -torch.nn.functional.logsigmoid(logits_of_truth)


class BrierScore(MeanMetric):
    """The Brier score: the mean of (probability - outcome)^2. Its name is "brier", and lower is better.

    For a multiclass task the squares are summed over the classes, and halved if there are two, as in scikit-learn.

    Args:
        task: "binary", "multiclass" or "multilabel". By default the shapes tell it.
        scores: "logits" or "probabilities". By default they are logits if any of them is outside 0 to 1.
        **options: The other options of all metrics, such as `num_classes` and `ignore_index`. `__init__` lists them.

    Example:
        >>> from lightning_evalkit import BrierScore
        >>> BrierScore()(preds=[0.5, 1.0], target=[0, 1]).item()
        0.125
    """

    name = "brier"
    higher_is_better = False

    def per_row(self, probabilities: Tensor, target: Tensor) -> Tensor:
        if target.ndim == 2:
            return (probabilities - target.double()).square()
        classes = torch.arange(probabilities.shape[1], device=target.device)
        one_hot = (target[:, None] == classes).double()
        errors = (probabilities - one_hot).square().sum(1)
        return errors / 2 if len(classes) == 2 else errors


class CalibrationError(Metric):
    """The expected calibration error (ECE): the mean over bins of |mean probability - share that came true|.

    Its name is "calibration_error", and lower is better. Each bin weighs its size. For a multiclass task the
    probability is that of the predicted class, and for a multilabel task the labels are averaged.

    Args:
        task: "binary", "multiclass" or "multilabel". By default the shapes tell it.
        bins: The number of bins, which have equal widths.
        scores: "logits" or "probabilities". By default they are logits if any of them is outside 0 to 1.
        **options: The other options of all metrics, such as `num_classes` and `ignore_index`. `__init__` lists them.

    Example:
        >>> from lightning_evalkit import CalibrationError
        >>> CalibrationError()(preds=[0.75, 0.75], target=[0, 1]).item()
        0.25
    """

    name = "calibration_error"
    higher_is_better = False
    _arguments = ("bins",)

    def __init__(self, task: str | None = None, *, bins: int = 15, **options: Any) -> None:
        super().__init__(task, **options)
        self.bins = whole_number("bins", bins, minimum=1) or 15

    def required_states(self, input_format: InputFormat) -> tuple[State, ...]:
        return (CalibrationBins(self.bins),)

    def from_states(self, input_format: InputFormat, *states: Any) -> MetricValue:
        # Each is `[..., labels, bins]`.
        weight, probability_sum, positive_sum = np.moveaxis(states[0], -3, 0)
        gaps = probability_sum - positive_sum
        per_label = np.abs(gaps).sum(-1) / weight.sum(-1)
        if not isinstance(input_format.task, Multilabel):
            return MetricValue(per_label[..., 0])
        average = self.average_for(input_format.task)
        covered = self.covered_classes(input_format)
        if average is None:
            value = None
        elif average == "micro":
            value = np.abs(gaps[..., covered, :].sum(-2)).sum(-1) / weight[..., covered, :].sum((-2, -1))
        else:
            value = average_classes(per_label, average, positive_sum.sum(-1), included=covered & (weight.sum(-1) > 0))
        return MetricValue(value, per_label, average)

    def averages_classes(self, task: Task) -> bool:
        return isinstance(task, Multilabel)


# The states of `LogLoss()` and `CalibrationError()`, which measure what a temperature does.
LOG_LOSS_SUM = RowSum(_log_loss_of_scores)
CALIBRATION_BINS = CalibrationBins(15)
