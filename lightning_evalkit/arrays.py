"""The few operations in which NumPy and torch differ.

Data on the CPU travels as zero-copy NumPy views, whose comparisons, argmax and sort are several times
quicker than torch's. Data on any other device stays there, and nothing here but `to_numpy` waits for it.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

Array = Any  # np.ndarray or torch.Tensor
CPU = torch.device("cpu")
_SEGMENT = 1024
_HALF_PRECISION = (torch.float16, torch.bfloat16)


def from_tensor(tensor: torch.Tensor) -> Array:
    """The same values without their autograd graph, and in float32 if they were 16-bit floats."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.dtype in _HALF_PRECISION:
        tensor = tensor.float()
    return tensor.numpy() if tensor.is_cpu else tensor


def is_numpy(array: Array) -> bool:
    return not isinstance(array, torch.Tensor)


def device_of(array: Array) -> torch.device:
    return CPU if is_numpy(array) else array.device


def library(array: Array) -> Any:
    """`numpy` or `torch`, for the functions that both have."""
    return np if is_numpy(array) else torch


def to_numpy(array: Array) -> np.ndarray:
    return np.asarray(array) if is_numpy(array) else array.cpu().numpy()


def to_device(array: Array, device: torch.device) -> Array:
    if device.type == "cpu":
        return to_numpy(array)
    # A tensor made in inference mode could not be added to after it.
    with torch.inference_mode(False):
        return torch.as_tensor(array).to(device, non_blocking=True)


def to_device_of(array: Array, other: Array) -> Array:
    """`array` as a NumPy array if `other` is one, and otherwise as a tensor on the device of `other`."""
    if is_numpy(other):
        return to_numpy(array)
    return torch.as_tensor(array).to(other.device, non_blocking=True)


@cache
def has_float64(device: torch.device) -> bool:
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def is_float(array: Array) -> bool:
    return array.dtype.kind == "f" if is_numpy(array) else array.is_floating_point()


def is_bool(array: Array) -> bool:
    return bool(array.dtype == (np.bool_ if is_numpy(array) else torch.bool))


def cast(array: Array, dtype: str) -> Array:
    return array.astype(dtype, copy=False) if is_numpy(array) else array.to(getattr(torch, dtype))


def copy(array: Array) -> Array:
    return array.copy() if is_numpy(array) else array.clone()


def concatenate(parts: Sequence[Array]) -> Array:
    return parts[0] if len(parts) == 1 else library(parts[0]).concatenate(parts)


def concatenate_ids(parts: Sequence[Array]) -> Array:
    """For ids and group values. NumPy would join int64 and uint64 as floats, which can make two ids equal."""
    if is_numpy(parts[0]) and len({part.dtype.kind for part in parts}) > 1:
        parts = [part.astype(str) for part in parts]
    return concatenate(parts)


def empty(num_rows: int, like: Array) -> Array:
    shape = (num_rows, *like.shape[1:])
    if is_numpy(like):
        return np.empty(shape, like.dtype)
    with torch.inference_mode(False):
        return torch.empty(shape, dtype=like.dtype, device=like.device)


def zeros(shape: tuple[int, ...], dtype: str, like: Array) -> Array:
    if is_numpy(like):
        return np.zeros(shape, dtype)
    with torch.inference_mode(False):
        return torch.zeros(shape, dtype=getattr(torch, dtype), device=like.device)


def arange(stop: int, like: Array) -> Array:
    return np.arange(stop) if is_numpy(like) else torch.arange(stop, device=like.device)


def argmax(scores: Array) -> Array:
    """For each row, the column of the first highest score, or of the first NaN."""
    num_rows, num_columns = scores.shape
    if not is_numpy(scores) or num_columns < 8 * _SEGMENT or torch.get_num_threads() == 1:
        return scores.argmax(1)
    # Wide rows are bound by memory. torch finds each segment's maximum on all threads; NumPy searches the best one.
    tensor = torch.from_numpy(np.ascontiguousarray(scores))
    whole_segments = tensor.unfold(1, _SEGMENT, _SEGMENT).amax(2)
    last_segment = tensor[:, -_SEGMENT:].amax(1, keepdim=True)
    best_segment = torch.cat([whole_segments, last_segment], 1).numpy().argmax(1)
    starts = np.minimum(best_segment * _SEGMENT, num_columns - _SEGMENT)
    windows = np.lib.stride_tricks.sliding_window_view(scores, _SEGMENT, 1)
    return starts + windows[np.arange(num_rows), starts].argmax(1)


def gather(matrix: Array, columns: Array) -> Array:
    """`matrix[i, columns[i]]` for each row."""
    if is_numpy(matrix):
        return matrix[np.arange(len(matrix)), columns]
    return matrix.gather(1, columns[:, None])[:, 0]


def index_add(total: Array, index: Array, amounts: Array | None = None) -> None:
    """`total[index] += amounts`, or 1, with repeated indices adding up."""
    if is_numpy(total):
        amounts = total.dtype.type(1) if amounts is None else amounts.astype(total.dtype, copy=False)
        np.add.at(total, index, amounts)
    else:
        amounts = torch.ones_like(index) if amounts is None else amounts
        total.index_add_(0, index, amounts.to(total.dtype))


def column_sums(mask: Array, weights: Array | None) -> Array:
    """How many rows, or how much weight, are True in each column."""
    if weights is not None:
        return (mask * weights[:, None]).sum(0)
    if not is_numpy(mask):
        return mask.sum(0)
    if mask.shape[1] == 1:
        return np.count_nonzero(mask)
    # The narrowest type that cannot overflow is the quickest.
    narrowest = np.min_scalar_type(len(mask))
    return mask.view(np.uint8).sum(0, dtype=narrowest).astype(np.int64)


def any_in_row(mask: Array) -> Array:
    """For a `[rows]` or `[rows, labels]` mask, whether each row has a True."""
    return mask.reshape(len(mask), -1).any(1)
