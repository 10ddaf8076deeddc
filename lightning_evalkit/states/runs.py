"""Rank keys on the host, one class to a row, ready to be sorted."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from lightning_evalkit.batch.batch import Batch
from lightning_evalkit.batch.layout import Layout
from lightning_evalkit.states.keys import rank_keys
from lightning_evalkit.states.positives import Positives

_MIB = 2**20


@dataclass(frozen=True, eq=False)
class Run:
    """`negatives` is `[width, rows]`, with NaN, which sorts last, for positive and ignored cells."""

    negatives: np.ndarray
    weights: np.ndarray | None
    # For a multiclass task, one for each row and in their order.
    positives: Positives
    kind: str

    @property
    def nbytes(self) -> int:
        parts = (self.negatives, self.weights, *vars(self.positives).values())
        return sum(part.nbytes for part in parts if part is not None)

    def as_batch(self) -> Batch:
        """The multiclass scores that this run took for probabilities."""
        scores, target = self.negatives.T.copy(), self.positives.classes.astype(np.int64)
        scores[np.arange(len(target)), target] = self.positives.keys
        return Batch(target, scores, scores.argmax(1), weights=self.weights)

    def pooled(self) -> Run:
        weights = None if self.weights is None else np.tile(self.weights, len(self.negatives))
        return replace(self, negatives=self.negatives.reshape(1, -1).copy(), weights=weights)

    def balanced(self, support: np.ndarray) -> Run:
        """Multiclass rows, weighted so that every class weighs the same."""
        per_class = np.divide(1, support, out=np.zeros(len(support)), where=support > 0)
        return replace(self, weights=per_class[self.positives.classes] * (1 if self.weights is None else self.weights))


class Arena:
    """Hands out parts of large allocations: NumPy backs those with huge pages, which fill several times faster."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)
        self._handed_out = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Arena, ()

    def empty(self, shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
        size = shape[0] * shape[1] * dtype.itemsize
        padded = _padded(size)
        if len(self._free) < padded:
            slab = 0 if self._handed_out < 2 * _MIB else min(max(8 * _MIB, self._handed_out // 8), 64 * _MIB)
            self._free = np.empty(padded * max(1, slab // padded), np.uint8)
        part, self._free = self._free[:size], self._free[padded:]
        self._handed_out += size
        return part.view(dtype).reshape(shape)


def stacked(runs: Sequence[Run]) -> list[np.ndarray]:
    """The negatives as few `[width, runs, rows]` views: each copy out of them costs threads a wait for the GIL."""
    groups: list[list[np.ndarray]] = []
    for keys in (run.negatives for run in runs):
        if groups and _follows(keys, groups[-1][-1]):
            groups[-1].append(keys)
        else:
            groups.append([keys])
    views = []
    for first, *rest in groups:
        shape, strides = (len(first), 1 + len(rest), first.shape[1]), first.strides
        views.append(as_strided(first, shape, (strides[0], _padded(first.nbytes), strides[1]), writeable=False))
    return views


def _follows(keys: np.ndarray, last: np.ndarray) -> bool:
    alike = last.base is keys.base is not None and (last.shape, last.dtype) == (keys.shape, keys.dtype)
    return alike and keys.ctypes.data - last.ctypes.data == _padded(keys.nbytes)


def _padded(size: int) -> int:
    return -(-size // 64) * 64 or 64


def make_run(batch: Batch, layout: Layout, kind: str, arena: Arena) -> Run:
    """Copies what it keeps of a batch on the host."""
    if batch.valid is not None and layout.task != "multilabel":
        rows = Batch(batch.target, batch.scores, batch.predicted, weights=batch.weights)
        batch = rows.take(np.flatnonzero(batch.valid))
    rows_count = len(batch.target)
    keys = rank_keys(batch, layout, kind) if rows_count else np.empty((0, layout.width), np.float32)
    negatives = arena.empty((layout.width, rows_count), keys.dtype)
    _transpose(keys, negatives)
    if layout.task == "multiclass":
        at_rows, classes = np.arange(rows_count), batch.target
    elif layout.width == 1:
        at_rows = np.flatnonzero(batch.target)
        classes = np.zeros(len(at_rows), np.uint8)
    else:
        at_rows, classes = np.divmod(np.flatnonzero(batch.target), layout.width)
    cells, flat = at_rows if layout.width == 1 else classes * rows_count + at_rows, negatives.reshape(-1)
    weights = None if batch.weights is None else batch.weights.astype(float)
    positives = Positives(
        flat[cells], classes.astype(np.min_scalar_type(layout.width)), None if weights is None else weights[at_rows]
    )
    flat[cells] = np.nan
    if batch.valid is not None:
        negatives[~batch.valid.T] = np.nan
    return Run(negatives, weights, positives, kind)


def _transpose(source: np.ndarray, into: np.ndarray) -> None:
    # In strips that stay in the cache.
    step = len(source) if source.shape[1] == 1 else max(64, min(4096, 2**17 // source.shape[1]))
    for start in range(0, len(source), step or 1):
        into[:, start : start + step] = source[start : start + step].T
