"""Private parts of torch that help to read a step's tensors."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


def plain(tensor: Tensor) -> Tensor:
    """Without its gradient, and without a subclass such as MONAI's `MetaTensor`. The result is not followed."""
    with torch._C.DisableTorchFunction():
        tensor = tensor.detach()
    # On torch 2.4, converting a tensor that is plain already raises under a dispatch mode.
    return tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)


def is_inside_a_transform() -> bool:
    """Whether `vmap` or `torch.func.grad` is running. Its tensors cannot be read afterwards."""
    return torch._C._are_functorch_transforms_active()


def wraps_other_tensors(tensor: Tensor) -> bool:
    """As a `DTensor` or a fake tensor does."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def on_host(nested: Any) -> Any:
    """A copy of tuples, lists and dicts with their tensors on the CPU."""
    return tree_map_only(Tensor, lambda tensor: tensor.cpu(), nested)


def write_count(tensor: Tensor) -> int | None:
    """How often the tensor was changed in place. None for an inference tensor, which does not count."""
    return None if tensor.is_inference() else tensor._version
