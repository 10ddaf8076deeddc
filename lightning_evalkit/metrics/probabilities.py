"""Metrics of the predicted probabilities themselves."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_evalkit.batch.layout import Layout
from lightning_evalkit.formulas.averaging import average
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.outcome import Outcome
from lightning_evalkit.options import whole_number
from lightning_evalkit.states.bank import Spec
from lightning_evalkit.states.sums import CalibrationBins, RowSum, probabilities


class MeanMetric(Metric):
    """Subclass it and write `per_row`: weights, `ignore_index`, sync, slices and intervals follow."""

    def per_row(self, probabilities: Tensor, target: Tensor) -> Tensor:
        """One value per row, or per cell of `target`, from float64 tensors on the data's device.

        Multiclass: `[rows, classes]` and `[rows]` classes. Otherwise both are `[rows, labels]`, with
        one label for a binary task, and `target` is boolean.
        """
        raise NotImplementedError

    def _from_scores(self, scores: Tensor, target: Tensor, kind: str) -> Tensor:
        return self.per_row(probabilities(scores, target, kind), target)

    def _needs(self, layout: Layout) -> tuple[Spec, ...]:
        return (RowSum(self._from_scores),)

    def _evaluate(self, layout: Layout, *states: Any) -> Outcome:
        return Outcome(states[0][..., 0] / states[0][..., 1])


class LogLoss(MeanMetric):
    """Cross-entropy. Probabilities are clipped at float64's epsilon, whatever their type; logits are not."""

    name = "log_loss"
    higher_is_better = False

    def per_row(self, probabilities: Tensor, target: Tensor) -> Tensor:
        if target.ndim == 1:
            of_truth = probabilities.gather(1, target[:, None])[:, 0]
        else:
            of_truth = torch.where(target, probabilities, 1 - probabilities)
        epsilon = float(np.finfo(float).eps)
        return -of_truth.clamp(epsilon, 1 - epsilon).log()

    def _from_scores(self, scores: Tensor, target: Tensor, kind: str) -> Tensor:
        if kind != "logits":
            return super()._from_scores(scores, target, kind)
        if target.ndim == 1:
            return -scores.log_softmax(1).gather(1, target[:, None])[:, 0]
        return -torch.nn.functional.logsigmoid(torch.where(target, scores, -scores))


class BrierScore(MeanMetric):
    """The squared error of the probabilities, summed over classes; halved for two, as in scikit-learn."""

    name = "brier"
    higher_is_better = False

    def per_row(self, probabilities: Tensor, target: Tensor) -> Tensor:
        if target.ndim == 2:
            return (probabilities - target.double()).square()
        classes = torch.arange(probabilities.shape[1], device=target.device)
        errors = (probabilities - (target[:, None] == classes).double()).square().sum(1)
        return errors / 2 if len(classes) == 2 else errors


class CalibrationError(Metric):
    """The mean gap between stated probability and outcome over equal-width bins; of the top class for multiclass."""

    name = "calibration_error"
    higher_is_better = False
    _arguments = ("bins",)

    def __init__(self, task: str | None = None, *, bins: int = 15, **options: Any) -> None:
        super().__init__(task, **options)
        self.bins = whole_number("bins", bins, minimum=1) or 15

    def _needs(self, layout: Layout) -> tuple[Spec, ...]:
        return (CalibrationBins(self.bins),)

    def _evaluate(self, layout: Layout, *states: Any) -> Outcome:
        weight, stated, hits = np.moveaxis(states[0], -3, 0)
        gaps = stated - hits
        per_label = np.abs(gaps).sum(-1) / weight.sum(-1)
        if layout.task != "multilabel":
            return Outcome(per_label[..., 0])
        how = self._averaging(layout)
        if how == "micro":
            return Outcome(np.abs(gaps.sum(-2)).sum(-1) / weight.sum((-2, -1)), per_label, how)
        return Outcome(
            None if how is None else average(per_label, how, hits.sum(-1), weight.sum(-1) > 0), per_label, how
        )
