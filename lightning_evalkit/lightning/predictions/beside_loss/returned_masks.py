"""Gives the predictions that a step returns the mask of its loss."""

from typing import Any

import torch
from torch import Tensor

from lightning_evalkit.lightning.predictions.beside_loss.loss_match import (
    Relation,
    relation_of,
    selection_of,
    transposed_like,
)
from lightning_evalkit.lightning.predictions.beside_loss.loss_selection import Selection
from lightning_evalkit.lightning.predictions.losses.loss_masks import unseen_mask_warning
from lightning_evalkit.lightning.predictions.same_tensors import is_reading_step, same_values, shares_memory
from lightning_evalkit.lightning.predictions.step_predictions import LossInputs, StepPredictions

# While no label is known, a step may leave out its loss or give it no rows. So the search goes on for some steps.
_LAST_STEP_SEARCHED = 64
_UNKNOWN_MASK = "The step masks its loss, and for some batches it could not be seen which labels were known."
_REAL_LABELS_MASKED = (
    "The step returns more rows than its loss uses. The metrics leave out the same rows as the loss, though their "
    "labels look like real ones. If all returned rows should count, add mask=False to EvalCallback. If not, name the "
    "mask with `mask`."
)


class ReturnedMasks:
    """Serves one loader. Any batch may be the first in which the mask leaves out something, or everything."""

    def __init__(self) -> None:
        self._num_steps = 0
        # Of the loss with the step's target: how many losses the step calls, which it is, and how its target is made.
        self._place: tuple[int, int, Relation] | None = None
        self._calls_a_loss = False
        self._may_be_masked = False
        self._selection: Selection | None = None
        self._has_masked = False
        self._has_missed_a_batch = False

    @property
    def needs_losses(self) -> bool:
        """Whether the next step's losses have to be watched."""
        if self._place is not None:
            return self._may_be_masked
        return self._num_steps < _LAST_STEP_SEARCHED and (self._calls_a_loss or is_reading_step(self._num_steps + 1))

    @property
    def has_found_the_loss(self) -> bool:
        """Whether a loss or a metric has shown what the step does with its target."""
        return self._place is not None

    def apply(self, step: StepPredictions, losses: list[LossInputs], batch: Any) -> StepPredictions:
        """`step` with the mask, or with a warning where that could not be seen."""
        is_watched = self.needs_losses
        self._num_steps += 1
        if not is_watched:
            self._has_missed_a_batch |= self._place is None
            return step
        self._calls_a_loss |= bool(losses)
        loss = self._loss_with_the_target(step, losses, batch)
        mask = self._mask(step, loss, losses, batch)
        warning = step.warning or (None if loss is None else loss.mask_warning)
        self._has_masked |= mask is not None
        if self._has_masked and self._has_missed_a_batch:
            warning = warning or unseen_mask_warning(_UNKNOWN_MASK, batch, mask)
            self._has_missed_a_batch = False
        if mask is None:
            return step._replace(warning=warning)
        if is_reading_step(self._num_steps) and _hides_real_labels(step.target, mask):
            warning = warning or _REAL_LABELS_MASKED
        description = " ".join(filter(None, [step.description, "What the step masks in its loss does not count."]))
        return step._replace(extras={**step.extras, "mask": mask}, description=description, warning=warning)

    def _loss_with_the_target(self, step: StepPredictions, losses: list[LossInputs], batch: Any) -> LossInputs | None:
        if self._place is not None and self._place[0] == len(losses):
            return losses[self._place[1]]
        relations = [relation_of(step, loss, batch) if loss.step.target.numel() else None for loss in losses]
        related = [(position, relation) for position, relation in enumerate(relations) if relation is not None]
        if not related:
            return None
        # Beside a loss of all rows, that of a selection is only logged.
        position, relation = max(related, key=lambda pair: losses[pair[0]].step.target.numel())
        loss = losses[position]
        self._place = (len(losses), position, relation)
        # `y[known]` is a copy even where all labels are known, and a BCE can get a weight in any batch.
        is_copy = not shares_memory(step.target, loss.step.uncopied_target)
        self._may_be_masked |= loss.may_be_masked or is_copy or loss.class_axis is None
        return loss

    def _mask(
        self, step: StepPredictions, loss: LossInputs | None, losses: list[LossInputs], batch: Any
    ) -> Tensor | None:
        target = step.target
        called = losses if loss is None else [loss]
        if called and not any(call.step.target.numel() for call in called):
            return torch.zeros_like(target, dtype=torch.bool)
        if loss is None or loss.step.target.numel() < target.numel():
            mask = self._selected_rows(step, loss, batch)
            self._has_missed_a_batch |= mask is None
            self._has_masked |= loss is not None
            return mask
        mask = loss.step.extras.get("mask")
        if mask is None or mask.numel() != loss.step.target.numel():
            return mask
        if self._place is not None and self._place[2] is Relation.TRANSPOSED:
            mask = transposed_like(mask, target)
        return mask.reshape(target.shape) if mask.numel() == target.numel() else None

    def _selected_rows(self, step: StepPredictions, loss: LossInputs | None, batch: Any) -> Tensor | None:
        """The way that earlier batches showed comes first. It also serves a batch for which no loss was called."""
        mask = None if self._selection is None else self._selection.mask(step.target, batch)
        if loss is None or (mask is not None and same_values(step.target[mask], loss.step.target)):
            return mask
        self._selection = selection_of(step, loss, batch, is_expected=True)
        return None if self._selection is None else self._selection.mask(step.target, batch)


def _hides_real_labels(target: Tensor, mask: Tensor) -> bool:
    """Unknown labels all have one filler."""
    if mask.shape != target.shape[: mask.ndim]:
        return False
    hidden = target[~mask.to(target.device)].float().nan_to_num(-1)
    return len(hidden[hidden >= 0].unique()) > 1
