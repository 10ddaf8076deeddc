"""Finds the tensors in a batch, and compares them with those of the step."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_evalkit.internals.tensors import nested_values


def tensors_in(batch: Any) -> list[Tensor]:
    """The readable tensors of a batch, however it nests them."""
    tensors = []
    for value in nested_values(batch):
        if isinstance(value, Mapping):  # One that torch does not know, such as a tokenizer's result.
            tensors += tensors_in(list(value.values()))
        elif isinstance(value, Tensor) and is_readable(value):
            tensors.append(value)
    return tensors


def is_readable(tensor: Tensor) -> bool:
    """Whether it is dense, and all its values are on this rank."""
    is_special = tensor.is_meta or tensor.is_nested or tensor.is_quantized or hasattr(tensor, "full_tensor")
    return tensor.layout is torch.strided and not is_special


def has_one_sample(batch: Any, num_samples: int | None) -> bool:
    """`num_samples` is the batch's size according to its sampler. Without it, the first tensor decides."""
    if num_samples:
        return num_samples == 1
    lengths = (len(tensor) for tensor in tensors_in(batch) if tensor.ndim)
    return next(lengths, None) == 1


def same_values(first: Tensor, second: Tensor) -> bool:
    """Whether they are equal, apart from shape, dtype and device."""
    if first.numel() != second.numel():
        return False
    matches = first.flatten().cpu() == second.flatten().cpu()
    return bool(matches.all())


def count_copies(batch: Any, values: Tensor) -> int:
    """How many of the batch's tensors have these values."""
    return sum(same_values(tensor, values) for tensor in tensors_in(batch))


def shares_memory(first: Tensor, second: Tensor) -> bool:
    return first.device == second.device and first.data_ptr() == second.data_ptr()
