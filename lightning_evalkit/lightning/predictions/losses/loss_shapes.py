"""What the shapes of a loss's arguments say about the task."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# Not a valid label. So soft targets are refused at the end of the pass, and no step has to wait for the device.
_SOFT_TARGET = 0.5


def labels_of_one_hot(target: Tensor, class_axis: int = 1) -> Tensor:
    """The class of each row, or `_SOFT_TARGET` for a row that is not one-hot."""
    if target.dtype == torch.bool:
        target = target.to(torch.uint8)
    largest, labels = target.max(class_axis)
    num_nonzero = (target != 0).sum(class_axis)
    is_one_hot = (largest == 1) & (num_nonzero == 1)
    return torch.where(is_one_hot, labels.float(), _SOFT_TARGET)


def options_of_independent_scores(shape: Sequence[int]) -> dict[str, Any]:
    """For a loss such as BCE, which has one target for each score."""
    if len(shape) == 1 or shape[1] == 1:
        return {"task": "binary"}
    if len(shape) == 2:
        return {"task": "multilabel"}
    if shape[-1] == 1:
        return {"task": "binary"}
    if len(shape) > 3:
        return {"task": "multilabel", "class_dim": 1}
    # Three axes may be (N, H, W), (N, labels, T) or (N, T, labels), so the user has to say.
    return {}
