"""Decides which of a step's loss modules got the predictions, and how to read its arguments."""

from typing import Any

from lightning_evalkit.batches.masks import without_ones
from lightning_evalkit.lightning.predictions.loss_masks import unseen_mask_warning
from lightning_evalkit.lightning.predictions.loss_modules import LossModuleCall
from lightning_evalkit.lightning.predictions.loss_shapes import labels_of_one_hot, options_of_independent_scores
from lightning_evalkit.lightning.predictions.same_tensors import are_whole_numbers, same_values, value_sample
from lightning_evalkit.lightning.predictions.step_predictions import LossInputs, NoPredictionsError, StepPredictions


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

    def _classifies(self, call: LossModuleCall) -> bool:
        """A regression loss has no labels as its target."""
        if not call.target.numel() or not (_same_shapes(call) or _class_axis(call)):
            return False
        signature = (type(call.module), call.target.ndim, call.target.dtype)
        if signature not in self._classifying and are_whole_numbers(call.target):
            self._classifying.add(signature)
        return signature in self._classifying

    def _read(self, call: LossModuleCall, batch: Any, check_values: bool) -> LossInputs:
        target = call.target
        class_axis = _class_axis(call)
        if class_axis is None and self._target_is_one_hot(call):
            class_axis = 1
            target = labels_of_one_hot(target)
        options: dict[str, Any] = {}
        if class_axis is None:
            options = options_of_independent_scores(call.scores.shape)
            if getattr(call.module, "mode", None) in ("binary", "multilabel"):
                options = {"task": call.module.mode, "class_dim": 1}
        elif call.scores.ndim > 2:
            options["class_dim"] = class_axis
        if any(getattr(call.module, name, None) is True for name in ("from_logits", "sigmoid", "softmax")):
            options["scores"] = "logits"
        if type(getattr(call.module, "ignore_index", None)) is int:
            options["ignore_index"] = call.module.ignore_index
        description = f"The step returned no predictions, so they are taken from its loss module: {call}."
        warning = _mask_argument_warning(call, batch) if check_values and self._looks_for_mask else None
        step = StepPredictions(call.scores, target, options, description, warning, original_target=call.original_target)
        return LossInputs(str(call), step, call.original_target, class_axis, mask_warning=warning)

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
            self._is_one_hot[cls] = call.activation == "softmax" or (call.activation is None and is_softmax_output)
        return self._is_one_hot[cls]


def _same_shapes(call: LossModuleCall) -> bool:
    return without_ones(call.scores.shape) == without_ones(call.target.shape)


def _class_axis(call: LossModuleCall) -> int | None:
    """The axis that the target lacks, as in (N, C, H, W) beside (N, H, W) or (N, 1, H, W). The second comes first."""
    shape = tuple(call.scores.shape)
    if len(shape) < 2 or _same_shapes(call):
        return None
    if without_ones((shape[0], *shape[2:])) == without_ones(call.target.shape):
        return 1
    return -1 if without_ones(shape[:-1]) == without_ones(call.target.shape) else None


def _same_arguments(call: LossModuleCall, other: LossModuleCall, check_values: bool) -> bool:
    if call.scores.numel() != other.scores.numel() or call.target.numel() != other.target.numel():
        return False
    return not check_values or (same_values(call.scores, other.scores) and same_values(call.target, other.target))


def _mask_argument_warning(call: LossModuleCall, batch: Any) -> str | None:
    """What a module does with a further argument cannot be seen: true may mean "counts" or "padding"."""
    for name, values in call.others.items():
        if values.numel() <= call.target.numel() and bool((values == 0).any()):
            cause = f"The step also passes {name!r} to {type(call.module).__name__}, and some of its values are zero."
            return unseen_mask_warning(cause, batch, values)
    return None
