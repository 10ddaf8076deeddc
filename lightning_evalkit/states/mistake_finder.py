"""Finds the mistakes of a batch as it passes, while it can still be open whether its scores are logits."""

from __future__ import annotations

import torch
from torch import Tensor

from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.report import Mistake
from lightning_evalkit.states.mistakes import MAX_MISTAKES, find_mistakes, wrong_cells
from lightning_evalkit.states.plan import StatePlan
from lightning_evalkit.states.temperature import apply_temperature

# More than a report lists: some may prove to be repeated samples, and a device orders them in float32.
NUM_KEPT = 2 * MAX_MISTAKES


class MistakeFinder:
    """Each method takes the type of the scores as the model gave them."""

    def __init__(self, input_format: InputFormat, plan: StatePlan) -> None:
        self._input_format = input_format
        self._thresholds = plan.mistake_thresholds
        self._temperature = plan.temperature

    def calibrated(self, score_type: str, batch: Batch) -> Batch:
        """With the temperature, if there is one. The other methods take such a batch."""
        if self._temperature is None:
            return batch
        return apply_temperature(batch, self._input_format.task, score_type, self._temperature)

    def find(self, score_type: str, batch: Batch, limit: int = NUM_KEPT) -> list[Mistake]:
        """For a batch with ids. This waits for the device."""
        return find_mistakes(batch, self._input_format, self._scored_as(score_type), self._thresholds, limit)

    def worst_rows(self, score_type: str, batch: Batch) -> tuple[Tensor, Tensor]:
        """On a device, for each sample: the row with its lowest margin, and a number in the order of that margin.

        The number is infinite for a sample without a mistake.
        """
        order = torch.cat([self._order_of_rows(self._scored_as(score_type), part) for part in batch.in_row_parts()])
        order, row_in_sample = order.reshape(batch.num_samples, -1).min(1)
        first_rows = torch.arange(0, batch.num_rows, batch.num_rows // batch.num_samples, device=order.device)
        return first_rows + row_in_sample, order

    def _order_of_rows(self, score_type: str, batch: Batch) -> Tensor:
        task = self._input_format.task
        is_wrong = wrong_cells(batch, task.predict(batch, self._thresholds, score_type))
        return torch.where(is_wrong, task.margin_order(batch, score_type), torch.inf).amin(1)

    def _scored_as(self, score_type: str) -> str:
        return score_type if self._temperature is None else "logits"


def fields_of_rows(batch: Batch, rows: Tensor | slice) -> dict[str, Tensor]:
    """What a `Batch` of these rows needs for finding its mistakes, apart from ids."""
    fields = {"target": batch.target, "scores": batch.scores, "predicted": batch.predicted, "valid": batch.valid}
    return {name: values[rows] for name, values in fields.items() if values is not None}
