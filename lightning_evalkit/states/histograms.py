"""Rank keys folded into a bounded number of cells.

A cell is the keys that share their leading bits, so no range has to be known, and a coarser histogram's
cells are unions of a finer one's: any two add up. Only cells that hold a key take up room.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from lightning_evalkit.progress import in_threads
from lightning_evalkit.states.positives import Positives, sum_equal
from lightning_evalkit.states.runs import Run

_MAGNITUDE = np.int64(2**63 - 1)
_MOST_BITS = 52  # float64's mantissa: at worst one cell for each power of two
_ROWS_AT_ONCE = 2**20


def cells_per_class(width: int) -> int:
    return min(max(2**22 // width, 256), 2**15)


def _reordered(bits: np.ndarray) -> np.ndarray:
    """Between a float's bits and an integer that sorts as the float does, either way."""
    return bits ^ ((bits >> 63) & _MAGNITUDE)


def cell_edges(keys: np.ndarray, dropped_bits: int | np.ndarray) -> np.ndarray:
    """The lower edge of each key's cell."""
    values = np.add(keys, 0.0, dtype=float)  # -0.0 becomes 0.0
    codes = _reordered(values.view(np.int64))
    codes &= np.left_shift(-1, np.asarray(dropped_bits, np.int64), dtype=np.int64)
    return np.where(np.isfinite(values), _reordered(codes).view(float), values)


def sort_keys(keys: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray | None]:
    """Ascending and without NaN."""
    if weights is None:
        keys = np.sort(keys)
    else:
        order = np.argsort(keys)
        keys, weights = keys[order], weights[..., order]
    count = keys.searchsorted(keys.dtype.type(np.nan))
    return keys[:count], None if weights is None else weights[..., :count]


@dataclass(frozen=True, eq=False)
class Histogram:
    """Of one class: ascending cell edges, and the weight of negatives and positives in each, `[2, cells]`."""

    edges: np.ndarray = field(default_factory=lambda: np.empty(0))
    weights: np.ndarray = field(default_factory=lambda: np.empty((2, 0)))
    dropped_bits: int = 0

    def plus(self, keys: np.ndarray, weights: np.ndarray | None, positive: bool, most_cells: int) -> Histogram:
        keys, weights = sort_keys(keys, weights)
        edges, amounts, _ = sum_equal(cell_edges(keys, self.dropped_bits), weights)
        sides = np.zeros((2, len(edges)))
        sides[int(positive)] = amounts
        edges, joined, _ = sum_equal(*sort_keys(np.append(self.edges, edges), np.hstack([self.weights, sides])))
        bits = self.dropped_bits
        if len(edges) > most_cells:
            codes = _reordered(edges.view(np.int64)).view(np.uint64)
            # Neighbours share a cell once all bits in which they differ are dropped.
            difference = np.partition(codes[1:] ^ codes[:-1], -most_cells)[-most_cells]
            bits = max(bits, min(int(difference).bit_length(), _MOST_BITS))
            edges, joined, _ = sum_equal(cell_edges(edges, bits), joined)
        return Histogram(edges, joined, bits)


def fold(histograms: Sequence[Histogram] | None, runs: Sequence[Run], width: int) -> list[Histogram]:
    """New histograms that hold the runs' keys too."""
    most_cells = cells_per_class(width)
    batches = [(group, Positives.join([run.positives for run in group]).by_class(width)) for group in _grouped(runs)]

    def fold_class(index: int) -> Histogram:
        histogram = histograms[index] if histograms else Histogram()
        for group, (keys, amounts, bounds) in batches:
            weights = None if group[0].weights is None else np.concatenate([run.weights for run in group])
            histogram = histogram.plus(
                np.concatenate([run.negatives[index] for run in group]), weights, False, most_cells
            )
            own = slice(*bounds[index : index + 2])
            histogram = histogram.plus(keys[own], None if amounts is None else amounts[own], True, most_cells)
        return histogram

    return in_threads(fold_class, range(width), sum(run.negatives.size for run in runs), "Folding scores")


def _grouped(runs: Sequence[Run]) -> Iterator[list[Run]]:
    group: list[Run] = []
    rows = 0
    for run in runs:
        group.append(run)
        rows += run.negatives.shape[1]
        if rows >= _ROWS_AT_ONCE:
            yield group
            group, rows = [], 0
    if group:
        yield group
