"""Memory for the stored scores, cut from a few large allocations.

NumPy backs those with huge pages, which fill faster, and neighbouring parts can be copied out in one call.
docs/performance.md has what that saves.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

_MIB = 2**20
_ALIGNMENT = 64


class MemoryPool:
    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)
        self._bytes_in_use = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty, as free memory is not worth copying."""
        return MemoryPool, ()

    def empty(self, shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
        size = shape[0] * shape[1] * dtype.itemsize
        aligned_size = _aligned(size)
        if len(self._free) < aligned_size:
            num_parts = max(1, self._next_allocation() // aligned_size)
            self._free = np.empty(aligned_size * num_parts, np.uint8)
        part = self._free[:size]
        self._free = self._free[aligned_size:]
        self._bytes_in_use += size
        return part.view(dtype).reshape(shape)

    def _next_allocation(self) -> int:
        """Nothing extra for a small dataset, and then about an eighth of what is in use."""
        if self._bytes_in_use < 2 * _MIB:
            return 0
        return min(max(8 * _MIB, self._bytes_in_use // 8), 64 * _MIB)


def stack_neighbours(matrices: Iterable[np.ndarray]) -> list[np.ndarray]:
    """`[classes, rows]` matrices as few `[classes, matrices, rows]` views, joining those that lie side by side."""
    groups: list[list[np.ndarray]] = []
    for matrix in matrices:
        if groups and _follows(matrix, groups[-1][-1]):
            groups[-1].append(matrix)
        else:
            groups.append([matrix])
    views = []
    for group in groups:
        first = group[0]
        shape = (first.shape[0], len(group), first.shape[1])
        strides = (first.strides[0], _aligned(first.nbytes), first.strides[1])
        views.append(as_strided(first, shape, strides, writeable=False))
    return views


def _follows(matrix: np.ndarray, previous: np.ndarray) -> bool:
    same_allocation = matrix.base is not None and matrix.base is previous.base
    same_form = (matrix.shape, matrix.dtype) == (previous.shape, previous.dtype)
    return same_allocation and same_form and matrix.ctypes.data - previous.ctypes.data == _aligned(matrix.nbytes)


def _aligned(size: int) -> int:
    return max(1, (size + _ALIGNMENT - 1) // _ALIGNMENT) * _ALIGNMENT
