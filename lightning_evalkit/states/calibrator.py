"""The last step before the states: it applies a temperature to each batch, or keeps rows to fit one."""

from __future__ import annotations

import copy

import torch

from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.invalid_values import InvalidValueCounts, LikelyScoreType, read_score_type
from lightning_evalkit.states.plan import StatePlan
from lightning_evalkit.states.row_sample import RowSample
from lightning_evalkit.states.state_set import StateSet
from lightning_evalkit.states.temperature import apply_temperature

# The rows for a fit have their own memory, so that they never cost AUROC its exact value: this share of
# `max_score_bytes`, but enough for a good estimate.
_SHARE_FOR_ROWS = 1 / 4
_MIN_BYTES_FOR_ROWS = 2**20


class Calibrator:
    """Gets each sample once, after repeats are dropped. Only a plan with `calibration_states` has one."""

    def __init__(self, input_format: InputFormat, plan: StatePlan, max_score_bytes: int) -> None:
        # None if it is to be fitted.
        self.temperature = plan.temperature
        # For the fit.
        self.rows = RowSample(max(int(max_score_bytes * _SHARE_FOR_ROWS), _MIN_BYTES_FOR_ROWS))
        # With a temperature: the calibration of the scores as they came.
        self.before = StateSet(input_format, plan.calibration_states, max_score_bytes)
        # What the scores were taken for in the first batch, and from `for_sync` on what they are.
        self.score_type: LikelyScoreType | None = None
        self._input_format = input_format

    def must_wait(self, invalid: InvalidValueCounts) -> bool:
        """Whether batches should be held, because it is not yet known how to apply the temperature to them."""
        return self.temperature is not None and len(invalid.possible_score_types(self._input_format)) > 1

    def add_early(self, batch: Batch, invalid: InvalidValueCounts) -> Batch:
        """`add`, before the pass is over."""
        possible_types = invalid.possible_score_types(self._input_format)
        if self.temperature is None:
            return self._add(batch, possible_types[0], possible_types)
        likely_type = invalid.likely_score_type(self._input_format)
        if self.score_type is None:
            self.score_type = likely_type
        return self._add(batch, likely_type, possible_types)

    def for_sync(self, score_type: str) -> Calibrator:
        """A copy that knows the score type of the whole dataset, and that `add` can take the held batches to."""
        if self.score_type is not None and read_score_type(self.score_type) != score_type:
            raise ValueError(
                "The first scores were all between 0 and 1, so the temperature was applied to them as probabilities, "
                'but later scores were not. Set scores="logits".'
            )
        calibrator = copy.copy(self)
        calibrator.score_type = score_type
        calibrator.rows = self.rows.copy()
        calibrator.before = self.before.copy(for_update=True)
        return calibrator

    def add(self, batch: Batch) -> Batch:
        """Returns the batch as the states are to see it. With a temperature, its scores are logits."""
        assert isinstance(self.score_type, str)
        return self._add(batch, self.score_type, (self.score_type,))

    def move(self, device: torch.device) -> None:
        self.rows.move(device)
        self.before.move(device)

    def _add(self, batch: Batch, likely_type: LikelyScoreType, possible_types: tuple[str, ...]) -> Batch:
        if self.temperature is None:
            self.rows.add(batch)
            return batch
        self.before.update(batch, possible_types)
        return apply_temperature(batch, self._input_format.task, likely_type, self.temperature)
