"""A summary of the logits, of a fixed size, from which a logistic regression on them can be fitted."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_evalkit import arrays
from lightning_evalkit.arrays import Array
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.tasks import Task
from lightning_evalkit.states.base import SumState
from lightning_evalkit.states.probability_sums import LOGIT_OF_CERTAINTY, float64_scores, target_weights

MAX_CLASSES = 128
NUM_MOMENTS = 6
# The bins have equal widths in asinh(logit): 0.03 near 0, and 3% of the logit far from it. They end near 11,000.
_BINS_PER_UNIT = 32
_MIDDLE_BIN = 320
BIN_CENTRES = np.sinh(np.arange(-_MIDDLE_BIN, _MIDDLE_BIN + 1) / _BINS_PER_UNIT)


@dataclass(frozen=True)
class LogitMoments(SumState):
    """`[classes, 2, bins, moments]`: for each class against the rest, a histogram of its negatives and its positives.

    A bin holds the sums of `weight * (logit - centre) ** k`, for k from 0 to 5. The bins are so narrow that these give
    the sum of any smooth function of the logits to about 12 digits.
    """

    needs_scores = True
    uses_probabilities = True

    def unsupported_reason(self, input_format: InputFormat) -> str | None:
        task = input_format.task
        if input_format.has_scores and task.num_classes > MAX_CLASSES:
            return (
                f"it fits a regression for each of at most {MAX_CLASSES} {task.class_noun_plural}, and there are "
                f"{task.num_classes:,}. Use calibration_error or log_loss"
            )
        return super().unsupported_reason(input_format)

    def shape(self, input_format: InputFormat) -> tuple[int, ...]:
        return (input_format.task.num_ranked_classes, 2, len(BIN_CENTRES), NUM_MOMENTS)

    def update(self, total: Array, batch: Batch, input_format: InputFormat, score_type: str) -> None:
        for part in batch.in_row_parts():
            self._add(total, part, input_format.task, score_type)

    def _add(self, total: Array, batch: Batch, task: Task, score_type: str) -> None:
        logits = _logits_against_the_rest(batch, task, score_type)
        logits = logits.nan_to_num().clamp(BIN_CENTRES[0], BIN_CENTRES[-1])  # An ignored row can hold anything.
        steps_from_middle = (logits.asinh() * _BINS_PER_UNIT).round()
        centres = (steps_from_middle / _BINS_PER_UNIT).sinh()
        offsets = arrays.to_device_of((logits - centres).ravel(), total)

        classes = torch.arange(task.num_ranked_classes, device=logits.device)
        histogram = 2 * classes + task.positive_mask(torch.as_tensor(batch.target))
        bins = histogram * len(BIN_CENTRES) + steps_from_middle.long() + _MIDDLE_BIN
        first_cells = arrays.to_device_of(bins.ravel() * NUM_MOMENTS, total)

        weights = target_weights(batch).reshape(batch.num_rows, -1).expand_as(logits)
        amounts = arrays.to_device_of(weights.reshape(-1), total)
        for power in range(NUM_MOMENTS):
            arrays.index_add(total.reshape(-1)[power:], first_cells, amounts)
            amounts = amounts * offsets


def _logits_against_the_rest(batch: Batch, task: Task, score_type: str) -> Tensor:
    """`[rows, ranked classes]`: log(p / (1 - p)) of each class. Probabilities are clipped as for the log loss."""
    scores = float64_scores(batch, task, score_type)
    if score_type != "logits":
        return scores.clamp(0, 1).logit().clamp(-LOGIT_OF_CERTAINTY, LOGIT_OF_CERTAINTY)
    if task.uses_threshold:
        return scores
    log_probabilities = scores.log_softmax(1)
    log_of_rest = (-log_probabilities.exp()).log1p()
    # Only the predicted class can be so likely that 1 - p loses its digits.
    is_top = task.positive_mask(torch.as_tensor(batch.predicted))
    rest_of_top = log_probabilities.masked_fill(is_top, -torch.inf).logsumexp(1, keepdim=True)
    return log_probabilities - torch.where(is_top, rest_of_top, log_of_rest)
