"""What a step's loss settles about the predictions that the step returns.

The first step shows which loss has the same target. That loss then tells `ignore_index`, the classes, whether the
scores are logits, and whether the target is one-hot.
"""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

from torch import Tensor

from lightning_evalkit.batches.contents import tensors_in
from lightning_evalkit.lightning.predictions.beside_loss.loss_selection import Selection, find_selection
from lightning_evalkit.lightning.predictions.losses.loss_shapes import labels_of_one_hot
from lightning_evalkit.lightning.predictions.same_tensors import (
    are_whole_numbers,
    nearly_same_values,
    same_values,
    shares_memory,
)
from lightning_evalkit.lightning.predictions.step_predictions import LossInputs, StepPredictions

DEFAULT_IGNORE_INDEX = -100


class Relation(Enum):
    """How the step's target is made from the loss's."""

    SAME = auto()
    TRANSPOSED = auto()
    ONE_HOT = auto()
    WITHOUT_IGNORED = auto()
    # The loss gets `target[mask]`.
    SELECTED = auto()


class LossMatch:
    """Made from a loader's first step, whose values it reads. `given` are the options that the user set."""

    def __init__(self, step: StepPredictions, losses: list[LossInputs], batch: Any, given: Mapping[str, Any]) -> None:
        self._given = given
        self._num_losses = len(losses)
        self._position: int | None = None
        self.relation: Relation | None = None
        self._one_hot_axis = 1
        self.inferred_options: dict[str, Any] = {}
        # No class has this index, so it holds for any target. Ranks then agree, whatever their first batches show.
        if any(loss.step.inferred_options.get("ignore_index") == DEFAULT_IGNORE_INDEX for loss in losses):
            self.inferred_options["ignore_index"] = DEFAULT_IGNORE_INDEX

        relations = [relation_of(step, loss, batch) for loss in losses]
        positions = [position for position, relation in enumerate(relations) if relation]
        if not positions:
            return
        self._position = max(positions, key=lambda position: is_source_of(losses[position], step.preds))
        self.relation = relations[self._position]
        loss = losses[self._position]
        if self.relation is Relation.ONE_HOT:
            self._one_hot_axis = _one_hot_axis(step, loss) or 1
        self.inferred_options |= self._infer_options(step, loss, [losses[position] for position in positions])

    def matching_loss(self, step: StepPredictions, losses: list[LossInputs]) -> LossInputs | None:
        """The loss of a later step that has the same place among the calls, or else the same target."""
        if self._position is None:
            return None
        if len(losses) == self._num_losses:
            return losses[self._position]
        return next((loss for loss in losses if same_values(step.target, loss.step.target)), None)

    def apply(self, step: StepPredictions) -> StepPredictions:
        """`step` with the options and the labels that its loss shows."""
        options = self.inferred_options | step.inferred_options
        if self.relation is Relation.ONE_HOT and self._reads_classes and step.target.shape == step.preds.shape:
            axis = self._one_hot_axis if step.target.ndim > 1 else 0
            step = step._replace(target=labels_of_one_hot(step.target, axis))
        return step._replace(inferred_options=options)

    @property
    def _reads_classes(self) -> bool:
        return self._given.get("task") != "multilabel" and "num_labels" not in self._given

    def _infer_options(self, step: StepPredictions, loss: LossInputs, matching: list[LossInputs]) -> dict[str, Any]:
        inferred = {}
        ignored = {other.step.inferred_options.get("ignore_index") for other in matching} - {None}
        if len(ignored) == 1:
            inferred["ignore_index"] = ignored.pop()
        has_its_shape = step.preds.is_floating_point() and step.preds.shape == loss.step.preds.shape
        if has_its_shape and step.preds.ndim > 2 and not self._given.keys() & {"task", "num_classes", "num_labels"}:
            of_loss = loss.step.inferred_options
            inferred |= {name: of_loss[name] for name in ("task", "class_dim") if name in of_loss}
        if self.relation is Relation.ONE_HOT and step.preds.ndim > 2 and self._reads_classes:
            inferred["class_dim"] = self._one_hot_axis

        counts = {other.step.preds.shape[other.class_axis] for other in matching if other.class_axis}
        task = self._given.get("task")
        are_labels = (
            self.relation is not Relation.ONE_HOT
            and step.preds.numel() == step.target.numel()
            and are_whole_numbers(step.preds)
        )
        if are_labels and len(counts) == 1 and task in (None, "multiclass") and "num_labels" not in self._given:
            (count,) = counts
            # One label a sample, of two classes, is a binary task, as it is without a loss.
            is_binary = count <= 2 and task is None and step.preds.numel() == len(step.preds)
            if not is_binary and len(self._given.get("class_names", range(count))) == count:
                inferred["num_classes"] = count
        return inferred


def has_scores_of(loss: LossInputs, preds: Tensor) -> bool:
    return _holds(preds, loss.step.preds, loss.class_axis)


def has_probabilities_of(loss: LossInputs, preds: Tensor) -> bool:
    if preds.numel() != loss.step.preds.numel() or not bool(((preds >= 0) & (preds <= 1)).all()):
        return False
    return _holds(preds, _probabilities(loss), loss.class_axis)


def is_source_of(loss: LossInputs, preds: Tensor) -> bool:
    """Whether `preds` are the loss's scores, or their probabilities."""
    return has_scores_of(loss, preds) or has_probabilities_of(loss, preds)


def _probabilities(loss: LossInputs) -> Tensor:
    scores = loss.step.preds.float()
    if loss.step.inferred_options.get("scores") == "probabilities":
        return scores
    return scores.sigmoid() if loss.class_axis is None else scores.softmax(loss.class_axis)


def _holds(preds: Tensor, values: Tensor, class_axis: int | None) -> bool:
    """The step may have the classes on the last axis, and the loss on the second."""
    if nearly_same_values(preds, values):
        return True
    return class_axis == 1 and values.ndim > 2 and nearly_same_values(preds, values.movedim(1, -1))


def relation_of(step: StepPredictions, loss: LossInputs, batch: Any) -> Relation | None:
    """None if the step's target is not the loss's."""
    target = step.target
    labels = loss.step.target
    if same_values(target, labels):
        # The first batch of sorted data can be of one class in each of two heads.
        is_varied = bool((labels != labels.flatten()[0]).any())
        if is_varied or shares_memory(target, loss.step.uncopied_target) or is_source_of(loss, step.preds):
            return Relation.SAME
        num_copies = sum(same_values(tensor, target) for tensor in tensors_in(batch))
        return Relation.SAME if num_copies == 1 else None
    if target.numel() == labels.numel():
        return Relation.TRANSPOSED if same_values(target, transposed_like(labels, target)) else None
    if _one_hot_axis(step, loss):
        return Relation.ONE_HOT
    ignore_index = loss.step.inferred_options.get("ignore_index")
    if ignore_index is not None and same_values(target, labels[labels != ignore_index]):
        return Relation.WITHOUT_IGNORED
    return None if selection_of(step, loss, batch) is None else Relation.SELECTED


def selection_of(step: StepPredictions, loss: LossInputs, batch: Any, is_expected: bool = False) -> Selection | None:
    """The mask of the batch with which the step selects its loss's rows."""

    def has_the_scores(mask: Tensor) -> bool:
        return step.preds.shape[: mask.ndim] == mask.shape and is_source_of(
            loss, step.preds[mask.to(step.preds.device)]
        )

    return find_selection(step.target, loss.step.target, batch, is_expected, has_the_scores)


def transposed_like(values: Tensor, target: Tensor) -> Tensor:
    """Swaps the axes of time and samples. Either tensor may be flattened."""
    if values.ndim > 1:
        return values.transpose(0, 1)
    if target.ndim > 1:
        return values.reshape(target.transpose(0, 1).shape).transpose(0, 1)
    return values


def _one_hot_axis(step: StepPredictions, loss: LossInputs) -> int | None:
    """The axis along which the step's target is the loss's classes in one-hot form."""
    if loss.class_axis is None or step.target.ndim < 2 or step.target.shape != step.preds.shape:
        return None
    num_classes = loss.step.preds.shape[loss.class_axis]
    for axis in (1, -1):
        fits = step.target.shape[axis] == num_classes
        if fits and same_values(labels_of_one_hot(step.target, axis), loss.step.target):
            return axis
    return None
