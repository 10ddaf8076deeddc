"""The few operations in which NumPy and torch differ.

Data on the CPU travels as zero-copy NumPy views, whose comparisons, argmax and sort are several times
quicker than torch's. Data on any other device stays there, and nothing here but `to_host` waits for it.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

Array = Any  # np.ndarray or torch.Tensor
CPU = torch.device("cpu")
_SEGMENT = 1024
_WIDENED = (torch.float16, torch.bfloat16)


def adopt(tensor: torch.Tensor) -> Array:
    """The same values without their graph, and in float32 where they were narrower."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.dtype in _WIDENED:
        tensor = tensor.float()
    return tensor.numpy() if tensor.is_cpu else tensor


def on_host(array: Array) -> bool:
    return not isinstance(array, torch.Tensor)


def device_of(array: Array) -> torch.device:
    return CPU if on_host(array) else array.device


def library(array: Array) -> Any:
    return np if on_host(array) else torch


def to_host(array: Array) -> np.ndarray:
    return np.asarray(array) if on_host(array) else array.cpu().numpy()


def to_device(array: Array, device: torch.device) -> Array:
    if device.type == "cpu":
        return to_host(array)
    # A tensor made in inference mode could not be added to after it.
    with torch.inference_mode(False):
        return torch.as_tensor(array).to(device, non_blocking=True)


def beside(array: Array, other: Array) -> Array:
    """`array` where `other` lives, and of its kind."""
    if on_host(other):
        return to_host(array)
    return torch.as_tensor(array).to(other.device, non_blocking=True)


@cache
def has_float64(device: torch.device) -> bool:
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def is_float(array: Array) -> bool:
    return array.dtype.kind == "f" if on_host(array) else array.is_floating_point()


def cast(array: Array, dtype: str) -> Array:
    return array.astype(dtype, copy=False) if on_host(array) else array.to(getattr(torch, dtype))


def copy(array: Array) -> Array:
    return array.copy() if on_host(array) else array.clone()


def join(arrays: Sequence[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else library(arrays[0]).concatenate(arrays)


def join_keys(parts: Sequence[Array]) -> Array:
    """Ids or group values. NumPy would join int64 and uint64 as floats, which can make two ids one."""
    if on_host(parts[0]) and len({part.dtype.kind for part in parts}) > 1:
        parts = [part.astype(str) for part in parts]
    return join(parts)


def empty(rows: int, like: Array) -> Array:
    if on_host(like):
        return np.empty((rows, *like.shape[1:]), like.dtype)
    with torch.inference_mode(False):
        return torch.empty((rows, *like.shape[1:]), dtype=like.dtype, device=like.device)


def zeros(shape: tuple[int, ...], dtype: str, like: Array) -> Array:
    if on_host(like):
        return np.zeros(shape, dtype)
    with torch.inference_mode(False):
        return torch.zeros(shape, dtype=getattr(torch, dtype), device=like.device)


def positions(count: int, like: Array) -> Array:
    return np.arange(count) if on_host(like) else torch.arange(count, device=like.device)


def argmax(scores: Array) -> Array:
    """Of each row: the first highest score, or the first NaN."""
    if not on_host(scores) or scores.shape[1] < 8 * _SEGMENT or torch.get_num_threads() == 1:
        return scores.argmax(1)
    # Wide rows are bound by memory. torch finds each segment's maximum on all threads; NumPy searches the winner.
    (rows, columns), tensor = scores.shape, torch.from_numpy(np.ascontiguousarray(scores))
    peaks = [tensor.unfold(1, _SEGMENT, _SEGMENT).amax(2), tensor[:, -_SEGMENT:].amax(1, keepdim=True)]
    starts = np.minimum(torch.cat(peaks, 1).numpy().argmax(1) * _SEGMENT, columns - _SEGMENT)
    windows = np.lib.stride_tricks.sliding_window_view(scores, _SEGMENT, 1)
    return starts + windows[np.arange(rows), starts].argmax(1)


def pick(matrix: Array, columns: Array) -> Array:
    """`matrix[i, columns[i]]` for each row."""
    if on_host(matrix):
        return matrix[np.arange(len(matrix)), columns]
    return matrix.gather(1, columns[:, None])[:, 0]


def add_at(total: Array, index: Array, amounts: Array | None = None) -> None:
    """`total[index] += amounts`, or 1, with repeated indices adding up."""
    if on_host(total):
        np.add.at(total, index, total.dtype.type(1) if amounts is None else amounts.astype(total.dtype, copy=False))
    else:
        total.index_add_(0, index, (torch.ones_like(index) if amounts is None else amounts).to(total.dtype))


def column_sums(mask: Array, weights: Array | None) -> Array:
    """How many rows, or how much weight, are True in each column."""
    if weights is not None:
        return (mask * weights[:, None]).sum(0)
    if not on_host(mask):
        return mask.sum(0)
    if mask.shape[1] == 1:
        return np.count_nonzero(mask)
    # The narrowest sum that cannot overflow is the quickest.
    return mask.view(np.uint8).sum(0, dtype=np.min_scalar_type(len(mask))).astype(np.int64)
