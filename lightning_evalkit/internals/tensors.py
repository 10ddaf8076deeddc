"""Private parts of torch that help to read a step's tensors."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lightning_evalkit.internals.followed_tensors import note_copy

# Scores with at least this many values are copied only when they are written to.
MIN_VALUES_FOR_LAZY_COPY = 1 << 18


def plain(tensor: Tensor) -> Tensor:
    """Without its gradient, and without a subclass such as MONAI's `MetaTensor`."""
    tensor = tensor.detach()
    # On torch 2.4, converting a tensor that is plain already raises under a dispatch mode.
    return tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)


def is_inside_a_transform() -> bool:
    """Whether `vmap` or `torch.func.grad` is running. Its tensors cannot be read afterwards."""
    return torch._C._are_functorch_transforms_active()


def on_host(nested: Any) -> Any:
    """A copy of tuples, lists and dicts with their tensors on the CPU."""
    return tree_map_only(Tensor, lambda tensor: tensor.cpu(), nested)


def write_count(tensor: Tensor) -> int | None:
    """How often the tensor was changed in place. None for an inference tensor, which does not count."""
    return None if tensor.is_inference() else tensor._version


def copy_on_write(scores: Tensor) -> Tensor:
    """A copy, put off where possible. Copying a language model's scores takes a tenth of its step on the CPU."""
    copy = _copy(scores)
    note_copy(copy, scores)
    return copy


def _copy(scores: Tensor) -> Tensor:
    if scores.numel() >= MIN_VALUES_FOR_LAZY_COPY and scores.is_cpu and type(scores) is Tensor:
        storage = scores.untyped_storage()
        # Memory that NumPy shares is not resizable, and a write through NumPy would go unnoticed.
        if storage.resizable() and storage.nbytes() <= 2 * scores.nbytes:
            with suppress(AttributeError, RuntimeError):
                return torch._lazy_clone(scores)
    try:
        return scores.clone()
    except torch.cuda.OutOfMemoryError:  # The step itself may just fit. Its memory is free again when it has ended.
        return scores.cpu()
