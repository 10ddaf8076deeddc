"""The few operations in which NumPy and torch differ.

Data on the CPU travels as zero-copy NumPy views, whose comparisons, argmax and sort are several times
quicker than torch's. Data on any other device stays there, and nothing here but `to_numpy` waits for it.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch

Array = Any  # np.ndarray or torch.Tensor
T = TypeVar("T")
CPU = torch.device("cpu")
# On a device, work that needs large temporary tensors takes a batch in parts: of at least this many values, so that
# each kernel is worth its launch, and at most this many, so that they need less memory than the batch itself.
MIN_PART_SIZE = 2**21
_MAX_PARTS = 24
_SEGMENT = 1024
# Below this many columns, NumPy's argmax spends more time on starting each row than on its values.
_NARROW_ROW = 32
_MANY_ROWS = 4096
_STRIP_SIZE = 2**16
_HALF_PRECISION = (torch.float16, torch.bfloat16)


class NoFloat64Error(RuntimeError):
    """The device cannot hold these values without rounding them."""


def from_tensor(tensor: torch.Tensor) -> Array:
    """The same values without their autograd graph or subclass. 16-bit floats become float32 on the CPU only."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.is_cpu:
        return (tensor.float() if tensor.dtype in _HALF_PRECISION else tensor).numpy()
    return tensor if type(tensor) is torch.Tensor else tensor.as_subclass(torch.Tensor)


def at_least_float32(array: Array) -> Array:
    """16-bit floats as float32, and anything else as it is. Arithmetic and comparisons with numbers need that."""
    return array.float() if isinstance(array, torch.Tensor) and array.dtype in _HALF_PRECISION else array


def is_device_limit(error: BaseException) -> bool:
    """Whether the device ran out of memory or lacks float64, so that the host can do what it could not."""
    # Only CUDA has a class for it.
    says_out_of_memory = isinstance(error, RuntimeError) and "out of memory" in str(error).lower()
    return says_out_of_memory or isinstance(error, torch.cuda.OutOfMemoryError | NoFloat64Error)


def with_fallback(on_device: Callable[[], T], fallback: Callable[[], T]) -> T:
    """`on_device()`, or `fallback()` if it meets a limit of the device. Until then it must have changed nothing."""
    try:
        return on_device()
    except RuntimeError as error:
        if not is_device_limit(error):
            raise
    # Outside the handler, whose traceback would keep the temporary tensors alive.
    return fallback()


def row_parts(array: Array) -> list[slice]:
    """The rows to take at a time where temporary memory matters. On the CPU that is all of them."""
    if is_numpy(array):
        return [slice(None)]
    num_parts = min(_MAX_PARTS, max(1, array.numel() // MIN_PART_SIZE))
    step = max(1, -(-len(array) // num_parts))
    return [slice(start, start + step) for start in range(0, len(array), step)]


def is_numpy(array: Array) -> bool:
    return not isinstance(array, torch.Tensor)


def device_of(array: Array) -> torch.device:
    return CPU if is_numpy(array) else array.device


def library(array: Array) -> Any:
    """`numpy` or `torch`, for the functions that both have."""
    return np if is_numpy(array) else torch


def to_numpy(array: Array) -> np.ndarray:
    return np.asarray(array) if is_numpy(array) else at_least_float32(array.cpu()).numpy()


def sparse_to_numpy(array: Array) -> np.ndarray:
    """`to_numpy` for an array that is mostly 0. Only the other cells leave the device."""
    if is_numpy(array):
        return np.asarray(array)
    flat = array.reshape(-1)
    cells = flat.nonzero()[:, 0]
    values = to_numpy(flat[cells])
    result = np.zeros(array.shape, values.dtype)
    result.reshape(-1)[to_numpy(cells)] = values
    return result


def to_device(array: Array, device: torch.device) -> Array:
    if device.type == "cpu":
        return to_numpy(array)
    # A tensor made in inference mode could not be added to after it.
    with torch.inference_mode(False):
        return _send(array, device)


def to_device_of(array: Array, other: Array) -> Array:
    """`array` as a NumPy array if `other` is one, and otherwise as a tensor on the device of `other`."""
    if is_numpy(other):
        return to_numpy(array)
    return _send(array, other.device)


def _send(array: Array, device: torch.device) -> torch.Tensor:
    tensor = torch.as_tensor(array)
    if tensor.dtype == torch.float64 and not has_float64(device):
        raise NoFloat64Error(f"{device} has no float64")
    # A copy that does not block could be read before it is there on the CPU, and after its source is freed on MPS.
    return tensor.to(device, non_blocking=device.type not in ("cpu", "mps"))


@cache
def has_float64(device: torch.device) -> bool:
    """False for MPS."""
    try:
        torch.empty(0, dtype=torch.float64, device=device)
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
    if is_numpy(scores) and num_columns < _NARROW_ROW and num_rows >= _MANY_ROWS:
        return _argmax_of_narrow_rows(scores)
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


def _argmax_of_narrow_rows(scores: np.ndarray) -> np.ndarray:
    """It compares whole columns, in strips of rows that stay in the cache."""
    num_rows, num_columns = scores.shape
    # Counted from the end, the first of several highest scores has the largest number.
    from_end = np.arange(num_columns, 0, -1, dtype=np.uint8)[:, None]
    highest_from_end = np.empty(num_rows, np.uint8)
    step = _STRIP_SIZE // num_columns
    for start in range(0, num_rows, step):
        columns = np.ascontiguousarray(scores[start : start + step].T)
        is_highest = (columns == columns.max(0)).view(np.uint8)
        highest_from_end[start : start + step] = (is_highest * from_end).max(0)
    result = (num_columns - highest_from_end).astype(np.int64)
    # The maximum of a row with a NaN equals none of its scores.
    has_nan = np.flatnonzero(highest_from_end == 0)
    result[has_nan] = scores[has_nan].argmax(1)
    return result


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
        return
    amounts = torch.ones_like(index) if amounts is None else amounts
    if has_float64(total.device):
        total.index_add_(0, index, amounts.to(total.dtype))
    else:
        # Before torch 2.9, MPS cannot do this in int64. One batch's counts fit in int32.
        counts = torch.zeros_like(total, dtype=torch.int32).index_add_(0, index, amounts.int())
        total += counts.long()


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
