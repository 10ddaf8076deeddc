"""The ranking scores of one batch, laid out for sorting: one class to a row."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.tasks import Task
from lightning_evalkit.states.cpu_store.memory_pool import MemoryPool
from lightning_evalkit.states.positives import Positives

# With this many classes, NumPy is as quick along a row as along a class.
_WIDE_ROW = 128
# Rows that lie a multiple of this many bytes apart compete for the same few places in the cache.
_CLASHING_STRIDE = 1024
_TILE_ROWS, _TILE_COLUMNS = 256, 512


@dataclass(frozen=True, eq=False)
class ScoreBlock:
    # `[classes, rows]`. Positive and ignored cells hold NaN, which sorts last.
    negatives: np.ndarray
    weights: np.ndarray | None
    # For a multiclass task, one for each row and in their order.
    positives: Positives
    score_type: str

    @classmethod
    def from_batch(cls, batch: Batch, task: Task, score_type: str, pool: MemoryPool | None) -> ScoreBlock:
        """Copies what it keeps of a batch on the CPU.

        A block without a `pool` will not be sorted, so its `negatives` may lie in memory row by row.
        """
        if batch.valid is not None and task.labels_per_row == 1:
            rows = Batch(batch.target, batch.scores, batch.predicted, weights=batch.weights)
            batch = rows.take(np.flatnonzero(batch.valid))
        num_rows = batch.num_rows
        num_classes = task.num_ranked_classes
        scores = task.ranking_scores(batch, score_type) if num_rows else np.empty((0, num_classes), np.float32)
        weights = None if batch.weights is None else batch.weights.astype(float)
        positive_rows, classes = task.positive_cells(batch.target)

        if pool is None and num_classes >= _WIDE_ROW:
            is_a_view = np.may_share_memory(scores, batch.scores)  # type: ignore[arg-type]
            negatives = (scores.copy() if is_a_view else scores).T
            flat = negatives.T.reshape(-1)
            cells = positive_rows * num_classes + classes
        else:
            shape = (num_classes, num_rows)
            negatives = np.empty(shape, scores.dtype) if pool is None else pool.empty(shape, scores.dtype)
            _transpose(scores, out=negatives)
            flat = negatives.reshape(-1)
            cells = positive_rows if num_classes == 1 else classes * num_rows + positive_rows

        positives = Positives(
            flat[cells],
            classes.astype(np.min_scalar_type(num_classes)),
            None if weights is None else weights[positive_rows],
        )
        flat[cells] = np.nan
        if batch.valid is not None:
            negatives[~batch.valid.T] = np.nan
        return cls(negatives, weights, positives, score_type)

    @property
    def num_rows(self) -> int:
        return self.negatives.shape[1]

    @property
    def nbytes(self) -> int:
        return self.negatives.nbytes + self.positives.nbytes + (0 if self.weights is None else self.weights.nbytes)

    def to_batch(self) -> Batch:
        """The multiclass batch that this block came from, if its scores were taken for probabilities."""
        scores = self.negatives.T.copy()
        target = self.positives.classes.astype(np.int64)
        scores[np.arange(len(target)), target] = self.positives.scores
        return Batch(target, scores, scores.argmax(1), weights=self.weights)

    def pooled(self) -> ScoreBlock:
        """The negatives of all classes as those of one."""
        weights = None if self.weights is None else np.tile(self.weights, len(self.negatives))
        return replace(self, negatives=self.negatives.reshape(1, -1).copy(), weights=weights)

    def balanced(self, support: np.ndarray) -> ScoreBlock:
        """Multiclass rows, weighted so that every class weighs the same."""
        class_weights = np.divide(1, support, out=np.zeros(len(support)), where=support > 0)
        weights = class_weights[self.positives.classes]
        return replace(self, weights=weights if self.weights is None else weights * self.weights)


def concatenate_weights(blocks: Sequence[ScoreBlock]) -> np.ndarray | None:
    return None if blocks[0].weights is None else np.concatenate([block.weights for block in blocks])


def _transpose(source: np.ndarray, out: np.ndarray) -> None:
    """In strips that stay in the cache."""
    num_rows, num_columns = source.shape
    if source.strides[0] % _CLASHING_STRIDE == 0:
        _transpose_through_padding(source, out)
        return
    step = max(num_rows, 1) if num_columns == 1 else max(64, min(4096, 2**17 // num_columns))
    for start in range(0, num_rows, step):
        out[:, start : start + step] = source[start : start + step].T


def _transpose_through_padding(source: np.ndarray, out: np.ndarray) -> None:
    """Each tile is first copied into slightly longer rows. With 1,024 classes that is three times as quick."""
    padded = np.empty((_TILE_ROWS, _TILE_COLUMNS + 16), source.dtype)
    for first_row in range(0, source.shape[0], _TILE_ROWS):
        for first_column in range(0, source.shape[1], _TILE_COLUMNS):
            rows = slice(first_row, first_row + _TILE_ROWS)
            columns = slice(first_column, first_column + _TILE_COLUMNS)
            tile = source[rows, columns]
            copy = padded[: tile.shape[0], : tile.shape[1]]
            copy[...] = tile
            out[columns, rows] = copy.T
