"""The three kinds of state that a metric can ask for.

A `State` is a frozen specification and holds no data. Metrics that ask for equal ones share the data.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from lightning_evalkit.arrays import Array
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.invalid_values import ONLY_LABELS


@dataclass(frozen=True)
class State:
    # Whether predicted labels are not enough.
    needs_scores: ClassVar[bool] = False
    # Whether the values of the probabilities matter, and not only their order.
    uses_probabilities: ClassVar[bool] = False

    def unsupported_reason(self, input_format: InputFormat) -> str | None:
        """Why this data cannot fill the state, and what to do. The metrics that need it are then left out."""
        return ONLY_LABELS if self.needs_scores and not input_format.has_scores else None


@dataclass(frozen=True)
class SumState(State):
    """An array of a fixed shape that batches and ranks add to."""

    # Whether most cells stay 0, so that only the others travel. Its `update` must change `total` in a single step.
    is_sparse: ClassVar[bool] = False

    def shape(self, input_format: InputFormat) -> tuple[int, ...]:
        raise NotImplementedError

    def update(self, total: Array, batch: Batch, input_format: InputFormat, score_type: str) -> None:
        """Add the batch to `total`, in place and without waiting for the device."""
        raise NotImplementedError

    def read(self, total: np.ndarray, input_format: InputFormat) -> Any:
        """What a formula gets. `total` can have leading axes."""
        return total

    def dtype(self, input_format: InputFormat) -> str:
        return "float64" if input_format.has_weights or self.uses_probabilities else "int64"

    def depends_on_score_type(self, input_format: InputFormat) -> bool:
        """If so, it is kept for logits and for probabilities until the pass has shown which the scores are."""
        return self.uses_probabilities or input_format.task.uses_threshold


@dataclass(frozen=True)
class Ranking(State):
    """A list of rank tables, made from the score store.

    The view "classes" has one table per class, "pooled" one for all classes together, and "balanced" one per
    class in which every other class weighs the same.
    """

    view: str = "classes"

    needs_scores = True


@dataclass(frozen=True)
class AllPredictions(State):
    """Every sample of every rank, whatever memory that takes. A formula gets the `Batch` and the score type."""

    needs_scores = True
    uses_probabilities = True
