"""Compares the tensors of a step. Reading their values waits for the device."""

import torch
from torch import Tensor

from lightning_evalkit.internals.tensors import plain

# A sample is evidence enough, and a language model's scores are too large to copy.
_MAX_VALUES_COMPARED = 65_536


def is_reading_step(number: int) -> bool:
    """Values are read on steps 1 to 4, 8, 16, 32 and so on."""
    return number <= 4 or number.bit_count() == 1


def same_values(first: Tensor, second: Tensor) -> bool:
    """Whether they are equal, apart from shape, dtype and device. NaN equals NaN."""
    if first.numel() != second.numel():
        return False
    first = first.flatten()
    second = second.flatten().to(first.device)
    matches = (first == second) | (first.isnan() & second.isnan())
    return bool(matches.all())


def nearly_same_values(first: Tensor, second: Tensor) -> bool:
    """Whether they are equal, apart from shape, device and a pass through 16 bits."""
    if first.numel() != second.numel() or not first.is_floating_point():
        return False
    return torch.allclose(value_sample(first), value_sample(second), rtol=0.01, atol=1e-5)


def is_transposed_from(target: Tensor, sources: list[Tensor]) -> bool:
    """Whether `target` holds one of these with its first two axes swapped, and none as it is."""
    if any(same_values(source, target) for source in sources):
        return False
    return any(source.ndim > 1 and same_values(source.transpose(0, 1), target) for source in sources)


def shares_memory(first: Tensor, second: Tensor) -> bool:
    return first.device == second.device and first.data_ptr() == second.data_ptr()


def value_sample(tensor: Tensor) -> Tensor:
    """Evenly spaced values, as float32 on the CPU."""
    stride = tensor.numel() // _MAX_VALUES_COMPARED | 1
    return plain(tensor).flatten()[::stride].float().cpu()


def are_whole_numbers(values: Tensor) -> bool:
    """NaN counts as one, because it stands for an unknown label."""
    return not values.is_floating_point() or not bool(values.frac().nan_to_num().any())
