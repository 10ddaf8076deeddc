"""Follows a sample through a batch that is reordered after it was collated, as by `on_before_batch_transfer`."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lightning_evalkit.distributed.sampling.batch_contents import as_numbers, tensors_in

_VALUES_PER_ROW = 256


class TensorCopy(NamedTuple):
    """Enough of a tensor to recognize its rows."""

    shape: tuple[int, ...]
    rows: list[bytes]

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorCopy":
        rows = tensor.reshape(len(tensor), -1)
        rows = rows[:, :: 1 + rows.shape[1] // _VALUES_PER_ROW]
        return cls(tuple(tensor.shape), [row.tobytes() for row in as_numbers(rows).astype(np.float64)])


def copy_tensors(batch: Any, size: int) -> list[TensorCopy]:
    """Those that have a row for each sample."""
    return [TensorCopy.of(tensor) for tensor in tensors_in(batch) if len(tensor) == size and tensor.numel()]


def has_moved(before: list[TensorCopy], batch: Any) -> bool:
    """Whether the batch holds a tensor's rows in another order now."""
    rows_before, rows_now = _recognized_rows(before, batch)
    return rows_before != rows_now


def position_after_move(position: int, before: list[TensorCopy], batch: Any) -> int:
    """Where the sample is now. The position changes only if all recognized tensors agree on one other row."""
    rows_before, rows_now = _recognized_rows(before, batch)
    samples_before = list(zip(*rows_before, strict=True))
    samples_now = list(zip(*rows_now, strict=True))
    if not samples_now or sorted(samples_now) != sorted(samples_before):
        return position
    # Equal labels do not tell samples apart, and `1 - y` can look like another order of them.
    are_distinct = len(set(samples_before)) > max(len(samples_before) / 2, 2)
    has_inputs = any(len(rows[0]) > np.dtype(np.float64).itemsize for rows in rows_before)
    sample = samples_before[position]
    if samples_now.count(sample) == 1 and (are_distinct or has_inputs):
        return samples_now.index(sample)
    return position


def _recognized_rows(before: list[TensorCopy], batch: Any) -> tuple[list[list[bytes]], list[list[bytes]]]:
    """The rows, before and now, of each tensor that the batch still holds in some order."""
    now = copy_tensors(batch, len(before[0].rows)) if before else []
    rows_before = []
    rows_now = []
    for copy in before:
        same_shape = [other.rows for other in now if other.shape == copy.shape]
        same_rows = [rows for rows in same_shape if sorted(rows) == sorted(copy.rows)]
        if same_rows:
            rows_before.append(copy.rows)
            rows_now.append(copy.rows if copy.rows in same_rows else same_rows[0])
    return rows_before, rows_now
