"""The quick way into the histograms: count the leading bits of float32 negatives in a table, without sorting them.

A sample of the scores tells how many bits each class will drop at least, and which range of bins is worth a place in
the table. The few scores outside it are handed back, so the histograms come out as they would by sorting.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
import torch

from lightning_evalkit import arrays
from lightning_evalkit.states import histograms as limits
from lightning_evalkit.states.cpu_store.blocks import ScoreBlock
from lightning_evalkit.states.cpu_store.histograms import NEGATIVES, POSITIVES, bits_to_drop, codes_of
from lightning_evalkit.states.cpu_store.threads import map_in_threads
from lightning_evalkit.states.histograms import NO_SCORE, Histograms
from lightning_evalkit.states.positives import Positives
from lightning_evalkit.states.sorted_scores import to_codes

_MANTISSA_BITS = 23
# The bits that a float64 has beyond those of a float32. Histograms count their dropped bits in float64.
_EXTRA_BITS = 29
_ALL_BUT_SIGN = np.uint32(2**31 - 1)
# The table covers normal numbers only.
_SMALLEST = 1 << _MANTISSA_BITS
_INFINITY = 255 << _MANTISSA_BITS
# Both are multiples of the bins that a class may have.
_SAMPLE_ROWS = 3
_MAX_WIDTH = 8
_MIN_SAMPLE_ROWS = 2048
_MAX_CELLS = 2**25
_TILE_SIZE = 2**17
# With more scores outside the table than this, sorting them all is no slower.
_MAX_SHARE_OUTSIDE = 1 / 8
# With more classes, too few of the scores are positives for a table of their own.
_MAX_CLASSES_TO_COUNT_POSITIVES = 128


class BinCounter:
    """Each class has `width` bins of absolute values from `first_bins` on, and as many again if scores `are_signed`."""

    def __init__(
        self, shifts: np.ndarray, first_bins: np.ndarray, width: int, are_signed: bool, weighted: bool
    ) -> None:
        self._shifts = shifts.astype(np.uint32)[:, None]
        self._first_bins = first_bins.astype(np.uint32)[:, None]
        self._width = width
        self._are_signed = are_signed
        # The last column takes what is outside, and the NaN of positive and ignored cells.
        self._last_column = width * (1 + are_signed)
        self._table = np.zeros((len(shifts), self._last_column + 1), float if weighted else np.int32)
        self._positives_table = np.zeros_like(self._table) if len(shifts) <= _MAX_CLASSES_TO_COUNT_POSITIVES else None
        self._num_rows = 0
        self._num_outside = 0

    @classmethod
    def suited_to(cls, blocks: Sequence[ScoreBlock], dropped_bits: np.ndarray) -> BinCounter | None:
        """None if the scores are too few, too heavily tied or too widely spread for a table."""
        num_classes = len(dropped_bits)
        max_bins = limits.bins_per_class(num_classes)
        num_rows = sum(block.num_rows for block in blocks)
        if not num_rows or (num_rows <= max_bins and not dropped_bits.all()):
            return None
        stride = max(1, num_rows // max(_SAMPLE_ROWS * max_bins, _MIN_SAMPLE_ROWS))
        max_width = min(_MAX_WIDTH * max_bins, max(_MAX_CELLS // num_classes, 2 * max_bins))

        def inspect(first_class: int) -> np.ndarray:
            classes = slice(first_class, first_class + step)
            # Each block starts elsewhere, as rows at equal places can be alike.
            columns = [block.negatives[classes, index % stride :: stride] for index, block in enumerate(blocks)]
            sample = np.sort(np.concatenate(columns, 1))
            needed_bits = np.maximum(dropped_bits[classes], bits_to_drop(codes_of(sample), max_bins))
            return np.stack([needed_bits, (sample < 0).mean(1) * 100, *_range_of_magnitudes(sample)]).astype(np.int64)

        step = max(1, _TILE_SIZE * stride // num_rows)
        found = map_in_threads(
            inspect, range(0, num_classes, step), num_classes * num_rows // stride, "Sampling scores"
        )
        needed_bits, percent_negative, *magnitudes = np.concatenate(found, 1)
        shifts = np.clip(needed_bits - _EXTRA_BITS, 0, _MANTISSA_BITS)
        lowest, middle, highest = (magnitude >> shifts for magnitude in magnitudes)
        if np.median(needed_bits) <= _EXTRA_BITS:
            return None

        # Later scores reach further than the sample.
        width = int(
            min(np.quantile(highest - lowest, 0.9) * 1.5 + 1, max_width, (_INFINITY - _SMALLEST) >> shifts.max())
        )
        centred = (lowest + highest - width) // 2
        first_bins = np.clip(centred, middle - width * 3 // 4, middle - width // 4)
        first_bins = np.clip(first_bins, _SMALLEST >> shifts, (_INFINITY >> shifts) - width)
        return cls(shifts, first_bins, width, bool(percent_negative.mean() >= 1), blocks[0].weights is not None)

    @property
    def size(self) -> int:
        return self._table.size

    def takes(self, num_rows: int) -> bool:
        """Whether the table still fits the scores, and its counts cannot overflow."""
        fits = self._num_outside <= _MAX_SHARE_OUTSIDE * self._num_rows * len(self._table)
        return fits and self._num_rows + num_rows < 2**31

    def add(self, block: ScoreBlock) -> Positives:
        """Count the block's negatives, which must be float32. Returns those that lie outside the table."""
        num_classes = len(self._table)
        rows_at_once = max(1, min(block.num_rows, _TILE_SIZE))
        step = max(1, _TILE_SIZE // rows_at_once)

        def add_classes(first_class: int) -> Positives:
            classes = slice(first_class, min(first_class + step, num_classes))
            starts = range(0, block.num_rows, rows_at_once)
            return Positives.concatenate([self._add(block, classes, slice(row, row + rows_at_once)) for row in starts])

        parts = map_in_threads(add_classes, range(0, num_classes, step), block.negatives.size, "Making histograms")
        outside = Positives.concatenate(parts)
        self._num_rows += block.num_rows
        self._num_outside += len(outside.scores)
        return outside

    def add_positives(self, found: Positives) -> Positives:
        """Count the float32 positives of a block that was added. Returns those that lie outside the table."""
        if self._positives_table is None:
            return found
        classes = found.classes.astype(np.intp)
        columns, is_outside = self._columns(found.scores, self._shifts.take(classes), self._first_bins.take(classes))
        outside = np.flatnonzero(is_outside)
        columns[outside] = self._last_column
        arrays.index_add(self._positives_table.reshape(-1), classes * (self._last_column + 1) + columns, found.weights)
        weights = None if found.weights is None else found.weights[outside]
        return Positives(found.scores[outside], found.classes[outside], weights)

    def histograms(self, classes: slice) -> Iterator[Histograms]:
        """A `HistogramSource` of what was counted."""
        yield from self._histograms_of(self._table, NEGATIVES, classes)
        if self._positives_table is not None:
            yield from self._histograms_of(self._positives_table, POSITIVES, classes)

    def _histograms_of(self, table: np.ndarray, side: int, classes: slice) -> Iterator[Histograms]:
        shifts = self._shifts[classes]
        counts = table[classes, :-1]
        class_of_bin, columns = np.nonzero(counts)
        if not len(columns):
            return
        is_negative, bins = np.divmod(columns.astype(np.uint32), np.uint32(self._width))
        bits = (bins + self._first_bins[classes][class_of_bin, 0]) << shifts[class_of_bin, 0] | is_negative << 31
        sizes = np.bincount(class_of_bin, minlength=len(counts))
        is_used = np.arange(sizes.max()) < sizes[:, None]
        # A score of each bin stands for it until the histograms are joined, which also puts them in order.
        codes = np.full(is_used.shape, NO_SCORE)
        codes[is_used] = to_codes(bits.view(np.float32))
        weights = np.zeros((2, *is_used.shape))
        weights[side][is_used] = counts[class_of_bin, columns]
        yield Histograms(codes, weights, np.where(shifts[:, 0], shifts[:, 0] + _EXTRA_BITS, 0).astype(np.int64))

    def _columns(self, scores: np.ndarray, shifts: np.ndarray, first_bins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each score's column in the table, and whether it lies outside instead."""
        bits = scores.view(np.uint32)
        # Unsigned, a bin below the first wraps around to a large number, and so does a sign that is left in.
        columns = (bits & _ALL_BUT_SIGN if self._are_signed else bits) >> shifts
        columns -= first_bins
        is_outside = columns >= self._width
        if self._are_signed:
            columns += (bits >> 31) * np.uint32(self._width)
        return columns, is_outside

    def _add(self, block: ScoreBlock, classes: slice, rows: slice) -> Positives:
        scores = block.negatives[classes, rows]
        columns, is_outside = self._columns(scores, self._shifts[classes], self._first_bins[classes])

        # The arrays lie in memory as the scores do, and are flattened in that order.
        order: Literal["C", "F"] = "C" if columns.flags.c_contiguous else "F"
        cells = columns.ravel(order)
        has_many_positives = self._positives_table is not None and not self._are_signed
        if has_many_positives and np.count_nonzero(is_outside) == np.count_nonzero(np.isnan(scores)):
            # No score is outside, as usual, which spares the search for their places.
            outside = np.empty(0, np.int64)
            np.minimum(cells, self._last_column, out=cells)
        else:
            outside = np.flatnonzero(is_outside.ravel(order))
            cells[outside] = self._last_column
        if len(columns) > 1:
            columns += np.arange(len(columns), dtype=np.uint32)[:, None] * np.uint32(self._last_column + 1)
        weights = None if block.weights is None else np.broadcast_to(block.weights[rows], scores.shape)
        self._count(classes, cells, None if weights is None else weights.flatten(order))

        if order == "C":
            class_in_tile, row_in_tile = np.divmod(outside, scores.shape[1])
        else:
            row_in_tile, class_in_tile = np.divmod(outside, scores.shape[0])
        is_score = ~np.isnan(scores[class_in_tile, row_in_tile])
        found = class_in_tile[is_score], row_in_tile[is_score]
        found_classes = (found[0] + classes.start).astype(np.min_scalar_type(len(self._table)))
        return Positives(scores[found], found_classes, None if weights is None else weights[found])

    def _count(self, classes: slice, cells: np.ndarray, weights: np.ndarray | None) -> None:
        """In torch, which frees the GIL for it."""
        table = torch.from_numpy(self._table[classes].reshape(-1))
        if len(table) <= 4 * len(cells):
            # Read in order, the table reaches the cache much sooner than by the scattered additions.
            self._table[classes].max()
        amounts = table.new_ones(1).expand(len(cells)) if weights is None else torch.from_numpy(weights)
        table.index_add_(0, torch.from_numpy(cells.view(np.int32)), amounts)


def _range_of_magnitudes(scores: np.ndarray) -> list[np.ndarray]:
    """For each row, the bits of the lowest, the median and the highest absolute value among its normal numbers."""
    magnitudes = scores.view(np.uint32) & _ALL_BUT_SIGN
    is_normal = (magnitudes >= _SMALLEST) & (magnitudes < _INFINITY)
    magnitudes = np.sort(np.where(is_normal, magnitudes, _INFINITY))
    last = np.maximum(is_normal.sum(1) - 1, 0)
    rows = np.arange(len(scores))
    return [magnitudes[:, 0], magnitudes[rows, last // 2], magnitudes[rows, last]]
