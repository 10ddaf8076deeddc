"""Compares what a loader's first step returned with its losses. It reads values, so it waits for the device."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_evalkit.internals.losses import SOFTMAX_LOSSES, LossCall
from lightning_evalkit.lightning.predictions.batch_tensors import count_copies, same_values, shares_memory
from lightning_evalkit.lightning.predictions.step_predictions import StepPredictions

FIX = 'Return the scores and the true classes: `return {"preds": logits, "target": y}`.'
# Fewer values agree by chance.
MIN_ROWS = 4
DEFAULT_IGNORE_INDEX = -100


class WatchedLoss:
    """One watched loss. `original_target` is the step's tensor, of which the call holds a copy."""

    def __init__(self, call: LossCall, original_target: Tensor) -> None:
        self.call, self.original_target = call, original_target
        self.softmax = call.name in SOFTMAX_LOSSES
        self.classes = call.scores.shape[1] if self.softmax else 2
        self.has_index_target = self.softmax and call.target.ndim < call.scores.ndim
        self.labels = call.target.argmax(1) if self.softmax and not self.has_index_target else call.target

    @cached_property
    def probabilities(self) -> Tensor:
        scores = self.call.scores.float()
        if self.call.name == "binary_cross_entropy":
            return scores
        return scores.softmax(1) if self.softmax else scores.sigmoid()

    @cached_property
    def predicted(self) -> Tensor:
        return self.call.scores.argmax(1) if self.softmax else self.probabilities > 0.5

    def has_scores(self, preds: Tensor) -> bool:
        return self._holds(preds, self.call.scores)

    def has_probabilities(self, preds: Tensor) -> bool:
        inside = preds.numel() == self.call.scores.numel() and bool(preds.min() >= 0) and bool(preds.max() <= 1)
        return inside and self._holds(preds, self.probabilities)

    def has_positive_class(self, preds: Tensor) -> bool:
        if not self.softmax or self.classes != 2:
            return False
        return _close(preds, self.probabilities[:, 1]) or _close(preds, self.call.scores[:, 1])

    def is_source_of(self, preds: Tensor) -> bool:
        return self.has_scores(preds) or self.has_probabilities(preds) or self.has_positive_class(preds)

    def _holds(self, preds: Tensor, values: Tensor) -> bool:
        return _close(preds, values) or (self.softmax and values.ndim > 2 and _close(preds, values.movedim(1, -1)))

    def has_target(self, step: StepPredictions, batch: Any) -> bool:
        if not same_values(step.target, self.labels):
            return self.has_index_target and same_values(
                step.target, self.labels[self.labels != self.call.ignore_index]
            )
        # The first batch of sorted data can be of one class in each of two heads.
        varied = bool((self.labels != self.labels.flatten()[0]).any())
        same = shares_memory(step.target, self.original_target)
        return varied or same or count_copies(batch, step.target) == 1 or self.is_source_of(step.preds)


def crosscheck(
    step: StepPredictions, calls: list[tuple[LossCall, Tensor]], batch: Any, given: Mapping[str, Any]
) -> tuple[dict[str, Any], str | None]:
    """The options that the losses imply, and a warning of any mistake. `given` are the options that the user set."""
    if step.preds.is_meta or not step.preds.numel() or not step.target.numel():
        return {}, None
    losses = [WatchedLoss(call, original_target) for call, original_target in calls]
    matching = [loss for loss in losses if loss.has_target(step, batch)]
    mistake = _wrong_preds(step, matching) if matching else _wrong_target(step, losses, batch)
    if not mistake and "scores" not in given:
        mistake = _wrong_key(step, losses)
    # No class has this index, so it holds for any target. Ranks then agree, whatever their first batches show.
    padded = any(loss.has_index_target and loss.call.ignore_index == DEFAULT_IGNORE_INDEX for loss in losses)
    inferred = {"ignore_index": DEFAULT_IGNORE_INDEX} if padded else {}
    return inferred | _infer_options(step, matching, given), mistake


def _infer_options(step: StepPredictions, matching: list[WatchedLoss], given: Mapping[str, Any]) -> dict[str, Any]:
    inferred = {}
    task = given.get("task")
    ignored = {loss.call.ignore_index for loss in matching if loss.has_index_target}
    if len(ignored) == 1:
        inferred["ignore_index"] = ignored.pop()
    counts = {loss.classes for loss in matching if loss.softmax}
    are_labels = step.preds.numel() == step.target.numel() and _are_whole_numbers(step.preds)
    if are_labels and len(counts) == 1 and task in (None, "multiclass") and "num_labels" not in given:
        (count,) = counts
        # One label a sample, of two classes, is a binary task, as it is without a loss.
        binary = count <= 2 and task is None and step.preds.numel() == len(step.preds)
        if not binary and len(given.get("class_names", range(count))) == count:
            inferred["num_classes"] = count
    return inferred


def _wrong_target(step: StepPredictions, losses: list[WatchedLoss], batch: Any) -> str | None:
    for loss in losses:
        if not same_values(step.target, loss.predicted) or count_copies(batch, step.target):
            continue
        if loss.is_source_of(step.preds):
            return (
                "The target that the step returns is the model's prediction, and not the target of its "
                f"{loss.call.name}, so the metrics compare the model with itself. {FIX}"
            )
        if step.preds.numel() >= MIN_ROWS and same_values(step.preds, loss.labels):
            return (
                f"The step returns the target of its {loss.call.name} as the predictions, and the predicted classes "
                f"as the target. They are evaluated as returned, which swaps precision and recall. {FIX}"
            )
    return None


def _wrong_preds(step: StepPredictions, matching: list[WatchedLoss]) -> str | None:
    preds, rows = step.preds, step.target.numel()
    if any(loss.is_source_of(preds) for loss in matching):
        return None
    name, width = matching[0].call.name, preds.numel() // rows
    start = "The predictions that the step returns"
    if width > 2 and not any(_fits(preds, width, loss) for loss in matching):
        return (
            f"{start} have {width} scores for each sample, but its {name} has {matching[0].classes} classes "
            "for the same target. They are evaluated as class scores, though they may be features or embeddings. "
            f"{FIX}"
        )
    if width != 1 or _are_whole_numbers(preds):
        return None
    for loss in matching:
        if any(_close(preds, values) for values in _losses_by_row(loss)):
            return f"{start} are each sample's loss from {loss.call.name}, and are evaluated as scores. {FIX}"
        if any(_close(preds, values) for values in _confidences(loss)):
            return (
                f"{start} are the confidence in each predicted class, and are evaluated as the score of class 1 "
                f'(the key "scores" is used before "preds"). {FIX}'
            )
    return None


def _wrong_key(step: StepPredictions, losses: list[WatchedLoss]) -> str | None:
    returned_as_logits = step.inferred_options.get("scores") == "logits"
    if not returned_as_logits or not any(loss.has_probabilities(step.preds) for loss in losses):
        return None
    return (
        'The step returns probabilities under the key "logits", as its loss shows. Because of the key, they are '
        'read as logits. Rename the key to "probs", or pass scores="probabilities".'
    )


def _fits(preds: Tensor, width: int, loss: WatchedLoss) -> bool:
    """Also where the step cut off spare classes."""
    if width >= loss.classes:
        return width == loss.classes
    first = loss.call.scores.movedim(1, -1)[..., :width]
    return _close(preds, first) or _close(preds, first.float().softmax(-1))


def _losses_by_row(loss: WatchedLoss) -> list[Tensor]:
    call = loss.call
    if call.row_losses is not None:
        return [call.row_losses]
    if loss.has_index_target:
        scores, target = call.scores.float(), call.target.long()
        return [F.cross_entropy(scores, target, reduction="none", ignore_index=call.ignore_index)]
    if loss.softmax:
        return []
    return [-torch.where(call.target > 0.5, loss.probabilities, 1 - loss.probabilities).log()]


def _confidences(loss: WatchedLoss) -> list[Tensor]:
    if loss.softmax:
        return [loss.probabilities.amax(1), loss.call.scores.amax(1)]
    return [torch.maximum(loss.probabilities, 1 - loss.probabilities)]


def _are_whole_numbers(values: Tensor) -> bool:
    return not values.is_floating_point() or not bool(values.frac().any())


def _close(returned: Tensor, values: Tensor) -> bool:
    """Equal but for the shape, the device and a pass through 16 bits."""
    if returned.numel() != values.numel() or not returned.is_floating_point():
        return False
    # A sample is evidence enough, and a language model's scores are too large to copy.
    stride = values.numel() // 65_536 | 1
    ours, theirs = (tensor.flatten()[::stride].detach().cpu().float() for tensor in (returned, values))
    return torch.allclose(ours, theirs, rtol=0.01 if len(ours) >= MIN_ROWS else 1e-5, atol=1e-6)
