"""For the checks of masks: a few of a step's labels, and what stands at their places."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lightning_evalkit.batches.contents import as_tensor
from lightning_evalkit.lightning.predictions.step_predictions import StepPredictions

# Of a loader's first pass.
MAX_STEPS = 512
_MAX_VALUES_OF_A_STEP = 2048


def counted_labels(step: StepPredictions, given: Mapping[str, Any], weights: Any) -> Tensor:
    """Where a label counts: it is not ignored or masked, and has a weight. `given` are the user's options."""
    target = as_tensor(step.target)
    counts = target == target
    ignore_index = given.get("ignore_index", step.inferred_options.get("ignore_index"))
    if ignore_index is not None:
        counts &= target.float() != ignore_index
    for values in (weights, step.extras.get("mask")):
        fitted = lined_up(as_tensor(values), target) if isinstance(values, Tensor) else None
        if fitted is not None:
            counts &= fitted.to(counts.device) != 0
    return counts


def is_one_longer(values: Tensor, target: Tensor) -> bool:
    return values.ndim == 2 and values.shape[1] > 2 and values.numel() - len(values) == target.numel()


def lined_up(values: Tensor, target: Tensor) -> Tensor | None:
    """`values` for each sample, token or cell, in the shape of a target that may be flattened or transposed."""
    if not values.ndim:
        return None
    if is_one_longer(values, target):
        values = values[:, 1:]
    if values.shape[:2] != target.shape[:2] and values.shape[1::-1] == target.shape[:2]:
        values = values.transpose(0, 1)
    is_for_all_channels = target.ndim > 2 and values.shape == target[:, :1].shape
    if is_for_all_channels:
        return values.expand(target.shape)
    for num_axes in range(target.ndim, 0, -1):
        if target.shape[:num_axes].numel() == values.numel():
            return values.reshape(*target.shape[:num_axes], *[1] * (target.ndim - num_axes)).expand(target.shape)
    return None


def some_values(tensor: Tensor) -> Tensor:
    """A copy of evenly spaced values, on their device."""
    stride = tensor.numel() // _MAX_VALUES_OF_A_STEP + 1 | 1
    return as_tensor(tensor).flatten()[::stride].clone()


def is_zero_or_one(values: Tensor) -> bool:
    """This waits for the device."""
    return bool(((values == 0) | (values == 1)).all())
