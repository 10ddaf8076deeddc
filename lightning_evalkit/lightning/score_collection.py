"""A second evaluation of a pass whose step returns labels: that of the scores behind them."""

from torch import Tensor

from lightning_evalkit.arrays import with_fallback
from lightning_evalkit.lightning.predictions.beside_loss.scores_behind_labels import ScoresBehindLabels
from lightning_evalkit.lightning.second_collection import NewCollection, SecondCollection

DIFFERENT_LABELS = (
    "The labels that the step returns are no longer those that the scores of its loss predict, as with a threshold of "
    "its own. So the labels are evaluated, and there is no AUROC. To get both, return the scores and set `threshold`."
)


class ScoreCollection(SecondCollection):
    """It takes the place of the labels' evaluation only if the scores predicted the labels in every batch."""

    def __init__(self) -> None:
        super().__init__()
        self._all_match: Tensor | None = None

    def update(
        self,
        scores: ScoresBehindLabels | None,
        keep: list[int] | None,
        holds_batches: bool,
        new_collection: NewCollection,
    ) -> bool:
        """Returns whether all batches so far had scores that could be added."""
        if scores is None:
            self.give_up()
            return False
        if not self._add(scores.step, keep, holds_batches, new_collection):
            return False
        match = scores.match
        earlier = match if self._all_match is None else self._all_match
        self._all_match = with_fallback(lambda: earlier & match, lambda: earlier.cpu() & match.cpu())
        return True

    def is_usable(self) -> bool | None:
        """None if this rank had no batch. This waits for the device."""
        if self._has_given_up:
            return False
        return None if self._all_match is None else bool(self._all_match)

    def labels_differ(self) -> bool:
        """Whether a batch has shown that the labels come from elsewhere. This waits for the device."""
        return self._all_match is not None and not self._all_match
