"""States that sum a function of the predicted probabilities, in float64."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_evalkit import arrays
from lightning_evalkit.arrays import Array
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.tasks import Task
from lightning_evalkit.states.base import SumState

# What a probability of 1 counts as: the log loss clips at float64's epsilon.
LOGIT_OF_CERTAINTY = -math.log(sys.float_info.epsilon)


@dataclass(frozen=True)
class RowSum(SumState):
    """The weighted sum of `function(task, scores, target, score_type)`, and the sum of the weights."""

    function: Callable[[Task, Tensor, Tensor, str], Tensor]

    needs_scores = True
    uses_probabilities = True

    def shape(self, input_format: InputFormat) -> tuple[int, ...]:
        return (2,)

    def update(self, total: Array, batch: Batch, input_format: InputFormat, score_type: str) -> None:
        for part in batch.in_row_parts():
            self._add(total, part, input_format.task, score_type)

    def _add(self, total: Array, batch: Batch, task: Task, score_type: str) -> None:
        target = torch.as_tensor(batch.target)
        weights = target_weights(batch)
        values = self.function(task, float64_scores(batch, task, score_type), target, score_type)
        if values.shape == target.shape[:1]:
            weights = weights.reshape(len(target), -1).amax(1)
        elif values.shape != target.shape:
            raise ValueError(
                f"per_row returned shape {tuple(values.shape)} for {len(target)} rows. Return one value a row."
            )
        # An ignored row can have any value, also NaN.
        weighted_values = torch.where(weights > 0, values * weights, 0)
        sums = torch.stack([weighted_values.sum(), weights.sum()])
        total += arrays.to_device_of(sums.detach(), total)


@dataclass(frozen=True)
class CalibrationBins(SumState):
    """`[3, labels, bins]`: the weight, the summed probability and the outcomes. Multiclass bins the top class."""

    bins: int

    needs_scores = True
    uses_probabilities = True

    def shape(self, input_format: InputFormat) -> tuple[int, ...]:
        return (3, input_format.task.labels_per_row, self.bins)

    def update(self, total: Array, batch: Batch, input_format: InputFormat, score_type: str) -> None:
        for part in batch.in_row_parts():
            self._add(total, part, input_format.task, score_type)

    def _add(self, total: Array, batch: Batch, task: Task, score_type: str) -> None:
        probabilities = task.probabilities(float64_scores(batch, task, score_type), score_type)
        stated, came_true = task.calibration_pairs(batch, probabilities)
        stated = stated.nan_to_num()  # An ignored row can hold anything.
        weights = target_weights(batch).reshape(stated.shape)

        edges = torch.arange(1, self.bins, dtype=torch.float64, device=stated.device) * (1 / self.bins)
        first_cell_of_label = torch.arange(task.labels_per_row, device=stated.device) * self.bins
        cells = torch.bucketize(stated.contiguous(), edges) + first_cell_of_label
        cells = arrays.to_device_of(cells.ravel(), total)
        for row, amounts in enumerate((weights, weights * stated, weights * came_true)):
            arrays.index_add(total[row].reshape(-1), cells, arrays.to_device_of(amounts.ravel(), total))


def float64_scores(batch: Batch, task: Task, score_type: str) -> Tensor:
    return torch.as_tensor(task.class_scores(batch, score_type)).double()


def target_weights(batch: Batch) -> Tensor:
    """The weight of each target, which is 0 where it is ignored."""
    target = torch.as_tensor(batch.target)
    weights = torch.ones(target.shape, dtype=torch.float64, device=target.device)
    if batch.weights is not None:
        row_weights = torch.as_tensor(batch.weights)
        weights = weights * (row_weights if target.ndim == 1 else row_weights[:, None])
    if batch.valid is not None:
        weights = weights * torch.as_tensor(batch.valid)
    return weights
