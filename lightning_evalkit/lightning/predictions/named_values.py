"""Lines up what the user names in the batch with the rows of a step that flattens, transposes or selects them."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lightning_evalkit.batches.contents import tensors_in
from lightning_evalkit.lightning.predictions.beside_loss.loss_match import is_source_of
from lightning_evalkit.lightning.predictions.beside_loss.loss_selection import find_selection
from lightning_evalkit.lightning.predictions.same_tensors import same_values, shares_memory
from lightning_evalkit.lightning.predictions.step_predictions import LossInputs, StepPredictions

REORDERED = (
    "The step's rows are those of its batch in another order, so the mask, weights, ids or groups that EvalCallback "
    "takes from the batch belong to other rows. Let the step return them, in the order of its predictions."
)


def with_named_target(step: StepPredictions, named: Tensor | None, batch: Any) -> StepPredictions:
    """`named` in place of the source's target, unless that is `named` in the step's order."""
    own = step.target
    if named is None or named is own:
        return step
    if named.numel() != own.numel():
        if find_selection(named, own, batch, is_expected=True) is not None:
            return step
        # What the source's own target said about the task does not hold for this one.
        options = {name: value for name, value in step.inferred_options.items() if name != "task"}
        return step._replace(target=named, inferred_options=options)
    is_view = step.original_target is not None and shares_memory(step.original_target, named)
    if is_view or (_is_permutation(own, named) and not _is_in_batch(own, batch)):
        return step
    return step._replace(target=like_target(named, own, batch).reshape(own.shape))


def like_target(values: Any, target: Tensor, batch: Any) -> Any:
    """A value for each token, flattened or transposed as the step did with its target."""
    if not isinstance(values, Tensor) or values.numel() != target.numel() or values.ndim < 2:
        return values
    if len(values) == len(target) != values.shape[1]:
        return values
    sources = [tensor for tensor in tensors_in(batch) if tensor.shape[:2] == values.shape[:2]]
    is_in_order = any(same_values(tensor, target) for tensor in sources)
    is_transposed = any(same_values(tensor.transpose(0, 1), target) for tensor in sources)
    if is_in_order == is_transposed:  # The values do not tell.
        is_transposed = len(values) != len(target) and target.shape[:2] == values.transpose(0, 1).shape[:2]
    return (values.transpose(0, 1) if is_transposed else values).reshape(target.shape)


def without_applied_mask(extras: Mapping[str, Any], target: Tensor) -> Mapping[str, Any]:
    """Where the step has selected its rows with the user's mask, the same selection of the other extras."""
    mask = extras.get("mask")
    if not isinstance(mask, Tensor) or len(mask) == len(target) or mask.numel() == target.numel():
        return extras
    mask = mask != 0
    if int(mask.sum()) != len(target):
        return extras

    def select(values: Any) -> Any:
        if isinstance(values, Mapping):
            return {name: select(group) for name, group in values.items()}
        if isinstance(values, Tensor):
            return values[mask.to(values.device)] if values.shape[: mask.ndim] == mask.shape else values
        is_per_sample = isinstance(values, list | tuple) and (len(values),) == mask.shape
        return [value for value, kept in zip(values, mask.tolist(), strict=True) if kept] if is_per_sample else values

    return {name: select(values) for name, values in extras.items() if name != "mask"}


def is_reordered(target: Tensor, batch: Any) -> bool:
    """Whether the step's target is one of the batch's tensors with its samples in another order."""
    same_shape = [tensor for tensor in tensors_in(batch) if tensor.shape == target.shape]
    if _is_in_batch(target, batch) or any(
        target.ndim > 1 and same_values(t.transpose(0, 1), target) for t in same_shape
    ):
        return False
    return any(_is_permutation(target, tensor) for tensor in same_shape)


def order_of_scores(preds: Tensor, call: LossInputs) -> str | None:
    """ "same" or "transposed" if the call got these scores, perhaps flattened. None if it got others."""
    if is_source_of(call, preds):
        return "same"
    return "transposed" if preds.ndim > 1 and is_source_of(call, preds.transpose(0, 1)) else None


def target_for(preds: Tensor, target: Tensor, order: str | None) -> Tensor | None:
    """A call's target in the shape and order of the named predictions. None if it does not fit them."""
    if order == "transposed":
        transposed = target_for(preds.transpose(0, 1), target, "same")
        return None if transposed is None or transposed.ndim < 2 else transposed.transpose(0, 1)
    if len(target) == len(preds):
        return target
    if order is None or target.ndim > 1:
        return None
    shapes = [preds.shape, preds.shape[:-1]]
    if preds.ndim > 3:
        shapes.insert(1, preds[:, 0].shape)
    return next((target.reshape(shape) for shape in shapes if shape.numel() == target.numel()), None)


def _is_in_batch(target: Tensor, batch: Any) -> bool:
    return any(same_values(tensor, target) for tensor in tensors_in(batch))


def _is_permutation(first: Tensor, second: Tensor) -> bool:
    return same_values(first.flatten().float().sort().values, second.flatten().float().sort().values)
