"""Decides which of a step's loss modules got the predictions, and how to read its arguments."""

import re
from typing import Any

from torch import Tensor

from lightning_evalkit.batches.masks import without_ones
from lightning_evalkit.internals.losses import LossCall
from lightning_evalkit.lightning.predictions.losses.loss_masks import LossMaskReader
from lightning_evalkit.lightning.predictions.losses.loss_modules import LossModuleCall
from lightning_evalkit.lightning.predictions.losses.loss_shapes import labels_of_one_hot, options_of_independent_scores
from lightning_evalkit.lightning.predictions.same_tensors import are_whole_numbers, same_values, value_sample
from lightning_evalkit.lightning.predictions.step_predictions import LossInputs, NoPredictionsError, StepPredictions

_NAME_OF_SOFTMAX_LOSS = re.compile("(?<!Binary)CrossEntropy|Softmax")
_NAMES_OF_IGNORE_INDEX = (
    "ignore_index",
    "ignore_label",
    "ignore_lb",
    "padding_idx",
    "pad_idx",
    "pad_index",
    "pad_id",
    "pad_token_id",
    "pad",
)


class LossModuleReader:
    """Serves one loader. It reads values only the first time that it meets a module's class.

    `given_task` is the `task` that the user set. `looks_for_mask` is False if the user has said which rows count.
    """

    def __init__(self, given_task: str | None, looks_for_mask: bool) -> None:
        self._looks_for_mask = looks_for_mask
        self._given_task = given_task
        # The module's class and the form of its target, for calls whose target held labels.
        self._classifying: set[tuple[Any, ...]] = set()
        # By the module's class.
        self._is_one_hot: dict[type, bool] = {}
        self._class_axes: dict[type, int] = {}
        self._mask_readers: dict[type, LossMaskReader] = {}

    def take_all(self, calls: list[LossModuleCall], batch: Any, check_values: bool) -> list[LossInputs]:
        """The calls of classification losses."""
        return [self._read(call, batch, check_values) for call in calls if self._classifies(call)]

    def take(
        self, calls: list[LossModuleCall], batch: Any, check_values: bool, num_torch_losses: int
    ) -> StepPredictions | None:
        """None without such a call. Raises if the step's losses are about several heads."""
        calls = [call for call in calls if self._classifies(call)]
        if not calls:
            return None
        first = calls[0]
        if not all(_same_arguments(first, other, check_values) for other in calls[1:]):
            lines = [f"  {call}" for call in calls]
            raise NoPredictionsError("\n".join(["It called loss modules on different scores or targets:", *lines]))
        if sum(len(call.inner_losses) for call in calls) < num_torch_losses:
            return None
        return self._read(first, batch, check_values).step

    def one_hot_warning(self, calls: list[LossModuleCall], step: StepPredictions) -> str | None:
        """For `step` from a BCE inside a module that got one class for each row, and made the one-hot target itself."""
        for call in calls:
            has_all_scores = call.scores.numel() == step.preds.numel() == step.target.numel()
            if call.inner_losses and has_all_scores and _class_axes(call) and self._given_task is None:
                return (
                    f"The step passes classes to {call}, which passes them one-hot to a BCE. The metrics are those of "
                    "that BCE, with a threshold for each class. If that is meant, set `task`. To evaluate the most "
                    'likely class, add task="multiclass" to EvalCallback.'
                )
        return None

    def _classifies(self, call: LossModuleCall) -> bool:
        """A regression loss has no labels as its target."""
        if not call.target.numel() or not (_same_shapes(call) or _class_axes(call)):
            return False
        signature = (type(call.module), call.target.ndim, call.target.dtype)
        if signature not in self._classifying and are_whole_numbers(call.target):
            self._classifying.add(signature)
        return signature in self._classifying

    def _read(self, call: LossModuleCall, batch: Any, check_values: bool) -> LossInputs:
        target = call.target
        axes = _class_axes(call)
        if len(axes) == 1:
            self._class_axes[type(call.module)] = axes[0]
        class_axis = self._class_axes.get(type(call.module), axes[0]) if axes else None
        if class_axis is None and self._target_is_one_hot(call):
            class_axis = 1
            target = labels_of_one_hot(target)
        options: dict[str, Any] = {}
        if class_axis is None:
            options = options_of_independent_scores(call.scores.shape)
            if getattr(call.module, "mode", None) in ("binary", "multilabel"):
                options = {"task": call.module.mode, "class_dim": 1}
        # Images have their classes second. Tokens have them on either axis, so the user may have to say.
        elif call.scores.ndim > 3 or (call.scores.ndim == 3 and (not axes or type(call.module) in self._class_axes)):
            options["class_dim"] = class_axis
        if any(getattr(call.module, name, None) is True for name in ("from_logits", "sigmoid", "softmax")):
            options["scores"] = "logits"
        ignored = [getattr(call.module, name, None) for name in _NAMES_OF_IGNORE_INDEX]
        ignore_index = next((value for value in ignored if type(value) is int), None)
        if ignore_index is not None:
            options["ignore_index"] = ignore_index
        description = f"The step returned no predictions, so they are taken from its loss module: {call}."
        mask, warning = self._read_mask(call, target, batch, check_values)
        extras = {} if mask is None else {"mask": mask}
        step = StepPredictions(
            call.scores, target, options, description, warning, extras, original_target=call.original_target
        )
        return LossInputs(str(call), step, class_axis, call.uses is not None, warning)

    def _read_mask(
        self, call: LossModuleCall, target: Tensor, batch: Any, check_values: bool
    ) -> tuple[Tensor | None, str | None]:
        """The mask that the step applies to the module's result, and a warning about one that cannot be observed."""
        if not self._looks_for_mask:
            return None, None
        reader = self._mask_readers.setdefault(type(call.module), LossMaskReader())
        as_loss = LossCall(type(call.module).__name__, call.scores, target, -100, call.uses, call.row_losses)
        mask = reader.read([as_loss], batch, check_values)
        if mask is not None and mask.numel() == target.numel():
            mask = mask.reshape(target.shape)
        return mask, reader.warning

    def _target_is_one_hot(self, call: LossModuleCall) -> bool:
        """For equal shapes, which are independent labels unless the scores go through a softmax."""
        if call.scores.ndim < 2 or call.scores.shape[1] == 1 or call.scores.shape != call.target.shape:
            return False
        if self._given_task is not None:
            return self._given_task == "multiclass"
        cls = type(call.module)
        if cls not in self._is_one_hot:
            row_sums = value_sample(call.scores.sum(1))
            is_softmax_output = bool(call.scores.min() >= 0) and bool(((row_sums - 1).abs() < 0.02).all())
            # A compiled loss does not show its activation.
            has_its_name = _NAME_OF_SOFTMAX_LOSS.search(cls.__name__) is not None
            is_softmax = is_softmax_output or has_its_name
            self._is_one_hot[cls] = call.activation == "softmax" or (call.activation is None and is_softmax)
        return self._is_one_hot[cls]


def _same_shapes(call: LossModuleCall) -> bool:
    return without_ones(call.scores.shape) == without_ones(call.target.shape)


def _class_axes(call: LossModuleCall) -> list[int]:
    """The axes that the target may lack, as in (N, C, H, W) beside (N, H, W) or (N, 1, H, W)."""
    shape = tuple(call.scores.shape)
    if len(shape) < 2 or _same_shapes(call):
        return []
    shapes_without = {1: (shape[0], *shape[2:]), -1: shape[:-1]}
    axes = [axis for axis, rest in shapes_without.items() if without_ones(rest) == without_ones(call.target.shape)]
    return axes if len(shape) > 2 else axes[:1]


def _same_arguments(call: LossModuleCall, other: LossModuleCall, check_values: bool) -> bool:
    if call.scores.numel() != other.scores.numel() or call.target.numel() != other.target.numel():
        return False
    return not check_values or (same_values(call.scores, other.scores) and same_values(call.target, other.target))
