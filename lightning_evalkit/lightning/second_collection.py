"""A second evaluation of a pass, for another reading of its predictions. Its end shows which of the two counts."""

from collections.abc import Callable, Mapping
from typing import Any

from lightning_evalkit.lightning.predictions.step_predictions import StepPredictions
from lightning_evalkit.metrics.collection import MetricCollection

# Makes an empty collection from the options that a step shows.
NewCollection = Callable[[Mapping[str, Any]], MetricCollection]


class SecondCollection:
    """Made at the first batch. It is given up where the user's options fit only the first reading."""

    def __init__(self) -> None:
        self.collection: MetricCollection | None = None
        self._has_given_up = False

    def give_up(self) -> None:
        """Free what was added, and add nothing more in this pass."""
        self._has_given_up = True
        self.collection = None

    def _add(
        self, step: StepPredictions, keep: list[int] | None, holds_batches: bool, new_collection: NewCollection
    ) -> bool:
        """Returns whether the step was added.

        `new_collection` is not kept: a cycle of references would leave a discarded pass in the memory budget.
        """
        if self._has_given_up:
            return False
        try:
            if self.collection is None:
                self.collection = new_collection(step.inferred_options)
                self.collection.pipeline.holds_batches = holds_batches
            self.collection.pipeline.update(step.preds, step.target, keep=keep, **step.extras)
        except ValueError:
            self.give_up()
            return False
        return True
