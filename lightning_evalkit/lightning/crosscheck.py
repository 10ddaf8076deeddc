"""Holds what a loader's first step returned against its losses. It reads values, so it waits for the device."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_evalkit.lightning.capture_hooks import SOFTMAX_LOSSES, LossCall
from lightning_evalkit.lightning.outputs import Found, copies_in, equal, shares_memory

FIX = 'Return the scores and the true classes: `return {"preds": logits, "target": y}`.'
# Fewer values agree by chance.
FEWEST_ROWS = 4
NO_CLASS = -100


class Loss:
    """One watched loss. `own_target` is the step's tensor, of which the call holds a copy."""

    def __init__(self, call: LossCall, own_target: Tensor) -> None:
        self.call, self.own_target = call, own_target
        self.softmax = call.name in SOFTMAX_LOSSES
        self.classes = call.scores.shape[1] if self.softmax else 2
        self.indexed = self.softmax and call.target.ndim < call.scores.ndim
        self.labels = call.target.argmax(1) if self.softmax and not self.indexed else call.target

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

    def gave(self, preds: Tensor) -> bool:
        return self.has_scores(preds) or self.has_probabilities(preds) or self.has_positive_class(preds)

    def _holds(self, preds: Tensor, values: Tensor) -> bool:
        return _close(preds, values) or (self.softmax and values.ndim > 2 and _close(preds, values.movedim(1, -1)))

    def has_target(self, found: Found, batch: Any) -> bool:
        if not equal(found.target, self.labels):
            return self.indexed and equal(found.target, self.labels[self.labels != self.call.ignore_index])
        # The first batch of sorted data can be of one class in each of two heads.
        varied = bool((self.labels != self.labels.flatten()[0]).any())
        same = shares_memory(found.target, self.own_target)
        return varied or same or copies_in(batch, found.target) == 1 or self.gave(found.preds)


def crosscheck(
    found: Found, calls: list[tuple[LossCall, Tensor]], batch: Any, given: Mapping[str, Any]
) -> tuple[dict[str, Any], str | None]:
    """What the losses tell about the predictions, and the mistake that they show. `given` are the user's options."""
    if found.preds.is_meta or not found.preds.numel() or not found.target.numel():
        return {}, None
    losses = [Loss(call, own_target) for call, own_target in calls]
    own = [loss for loss in losses if loss.has_target(found, batch)]
    mistake = _wrong_preds(found, own) if own else _wrong_target(found, losses, batch)
    if not mistake and "scores" not in given:
        mistake = _wrong_key(found, losses)
    # No class has this index, so it holds for any target. Ranks then agree, whatever their first batches show.
    padded = any(loss.indexed and loss.call.ignore_index == NO_CLASS for loss in losses)
    return ({"ignore_index": NO_CLASS} if padded else {}) | _told(found, own, given), mistake


def _told(found: Found, own: list[Loss], given: Mapping[str, Any]) -> dict[str, Any]:
    told, task = {}, given.get("task")
    if len(ignored := {loss.call.ignore_index for loss in own if loss.indexed}) == 1:
        told["ignore_index"] = ignored.pop()
    counts = {loss.classes for loss in own if loss.softmax}
    are_labels = found.preds.numel() == found.target.numel() and _whole(found.preds)
    if are_labels and len(counts) == 1 and task in (None, "multiclass") and "num_labels" not in given:
        (count,) = counts
        # One label a sample, of two classes, is a binary task, as it is without a loss.
        binary = count <= 2 and task is None and found.preds.numel() == len(found.preds)
        if not binary and len(given.get("class_names", range(count))) == count:
            told["num_classes"] = count
    return told


def _wrong_target(found: Found, losses: list[Loss], batch: Any) -> str | None:
    for loss in losses:
        if not equal(found.target, loss.predicted) or copies_in(batch, found.target):
            continue
        if loss.gave(found.preds):
            return (
                "The target that the step returns is the model's own prediction, and not the target of its "
                f"{loss.call.name}, so the metrics compare the model with itself. {FIX}"
            )
        if found.preds.numel() >= FEWEST_ROWS and equal(found.preds, loss.labels):
            return (
                f"The step returns the target of its {loss.call.name} as the predictions, and the predicted classes "
                f"as the target. They are evaluated so, which swaps precision and recall. {FIX}"
            )
    return None


def _wrong_preds(found: Found, own: list[Loss]) -> str | None:
    preds, rows = found.preds, found.target.numel()
    if any(loss.gave(preds) for loss in own):
        return None
    name, width = own[0].call.name, preds.numel() // rows
    start = "The predictions that the step returns"
    if width > 2 and not any(_fits(preds, width, loss) for loss in own):
        return (
            f"{start} have {width} scores a row, but its {name} has {own[0].classes} classes for the same target. "
            f"They are evaluated as class scores, though they may be features or embeddings. {FIX}"
        )
    if width != 1 or _whole(preds):
        return None
    for loss in own:
        if any(_close(preds, values) for values in _losses_by_row(loss)):
            return f"{start} are each sample's loss from {loss.call.name}, and are evaluated as scores. {FIX}"
        if any(_close(preds, values) for values in _confidences(loss)):
            return (
                f"{start} are the confidence in each predicted class, and are evaluated as the score of class 1 "
                f'("scores" comes before "preds"). {FIX}'
            )
    return None


def _wrong_key(found: Found, losses: list[Loss]) -> str | None:
    if found.options.get("scores") != "logits" or not any(loss.has_probabilities(found.preds) for loss in losses):
        return None
    return (
        'What the step returns as "logits" are probabilities, as its loss shows. They are read as logits, as the '
        'key says. Call the key "probs", or pass scores="probabilities".'
    )


def _fits(preds: Tensor, width: int, loss: Loss) -> bool:
    """Also where the step cut off spare classes."""
    if width >= loss.classes:
        return width == loss.classes
    first = loss.call.scores.movedim(1, -1)[..., :width]
    return _close(preds, first) or _close(preds, first.float().softmax(-1))


def _losses_by_row(loss: Loss) -> list[Tensor]:
    call = loss.call
    if call.by_row is not None:
        return [call.by_row]
    if loss.indexed:
        scores, target = call.scores.float(), call.target.long()
        return [F.cross_entropy(scores, target, reduction="none", ignore_index=call.ignore_index)]
    if loss.softmax:
        return []
    return [-torch.where(call.target > 0.5, loss.probabilities, 1 - loss.probabilities).log()]


def _confidences(loss: Loss) -> list[Tensor]:
    if loss.softmax:
        return [loss.probabilities.amax(1), loss.call.scores.amax(1)]
    return [torch.maximum(loss.probabilities, 1 - loss.probabilities)]


def _whole(values: Tensor) -> bool:
    return not values.is_floating_point() or not bool(values.frac().any())


def _close(returned: Tensor, values: Tensor) -> bool:
    """Equal but for the shape, the device and a pass through 16 bits."""
    if returned.numel() != values.numel() or not returned.is_floating_point():
        return False
    # A sample is evidence enough, and a language model's scores are too large to copy.
    stride = values.numel() // 65_536 | 1
    ours, theirs = (tensor.flatten()[::stride].detach().cpu().float() for tensor in (returned, values))
    return torch.allclose(ours, theirs, rtol=0.01 if len(ours) >= FEWEST_ROWS else 1e-5, atol=1e-6)
