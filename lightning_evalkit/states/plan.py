"""What to accumulate. The metrics decide it once, when the first batch has shown the input format."""

from dataclasses import dataclass

import numpy as np

from lightning_evalkit.inputs.thresholds import Thresholds
from lightning_evalkit.states.base import AllPredictions, State, SumState


@dataclass(frozen=True, eq=False)
class StatePlan:
    states: tuple[State, ...]
    slice_states: tuple[State, ...] = ()
    # Probabilities at which every curve gets a point.
    curve_grid: np.ndarray | None = None
    # The thresholds that decide what is a mistake.
    mistake_thresholds: Thresholds | None = None
    save_predictions: bool = False
    # Whether an interval has to resample the samples: if each is one row, and if some have several.
    resamples_single_rows: bool = False
    resamples_multi_rows: bool = False
    # What the logits are divided by before any state sees them, and whether rows are kept to fit such a number.
    temperature: float | None = None
    fits_temperature: bool = False
    # With either: those of `states` that measure the calibration.
    calibration_states: tuple[SumState, ...] = ()

    @property
    def keeps_all_samples(self) -> bool:
        """Whether the samples are kept even past `max_score_bytes`."""
        return self.save_predictions or any(isinstance(state, AllPredictions) for state in self.states)

    def needs_samples(self, multi_row: bool) -> bool:
        """Whether the states are not enough, and the samples themselves should be gathered."""
        resamples = self.resamples_multi_rows if multi_row else self.resamples_single_rows
        return resamples or self.keeps_all_samples
