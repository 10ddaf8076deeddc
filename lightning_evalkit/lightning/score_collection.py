"""A second evaluation of a pass whose step returns labels: that of the scores behind them."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from lightning_evalkit.arrays import with_fallback
from lightning_evalkit.lightning.predictions.beside_loss.scores_behind_labels import ScoresBehindLabels
from lightning_evalkit.metrics.collection import MetricCollection

DIFFERENT_LABELS = (
    "The labels that the step returns are no longer those that the scores of its loss predict, as with a threshold of "
    "its own. So the labels are evaluated, and there is no AUROC. To get both, return the scores and set `threshold`."
)


class ScoreCollection:
    """It takes the place of the labels' evaluation only if the scores predicted the labels in every batch."""

    def __init__(self) -> None:
        self.collection: MetricCollection | None = None
        self._all_match: Tensor | None = None
        self._has_gap = False

    def update(
        self,
        scores: ScoresBehindLabels | None,
        keep: list[int] | None,
        holds_batches: bool,
        new_collection: Callable[[Mapping[str, Any]], MetricCollection],
    ) -> bool:
        """Returns whether all batches so far had scores that could be added.

        `new_collection` is not kept: a cycle of references would leave a discarded pass in the memory budget.
        """
        if scores is None or self._has_gap:
            self._give_up()
            return False
        step = scores.step
        try:
            if self.collection is None:
                self.collection = new_collection(step.inferred_options)
                self.collection.pipeline.holds_batches = holds_batches
            self.collection.pipeline.update(step.preds, step.target, keep=keep, **step.extras)
        except ValueError:  # The user's options may fit the labels only.
            self._give_up()
            return False
        match = scores.match
        earlier = match if self._all_match is None else self._all_match
        self._all_match = with_fallback(lambda: earlier & match, lambda: earlier.cpu() & match.cpu())
        return True

    def is_usable(self) -> bool | None:
        """None if this rank had no batch. This waits for the device."""
        if self._has_gap:
            return False
        return None if self._all_match is None else bool(self._all_match)

    def labels_differ(self) -> bool:
        """Whether a batch has shown that the labels come from elsewhere. This waits for the device."""
        return self._all_match is not None and not self._all_match

    def _give_up(self) -> None:
        self._has_gap = True
        self.collection = None
