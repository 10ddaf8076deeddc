"""Finds the positives, and counts the negatives at and above given thresholds, for many classes at once."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from lightning_evalkit import arrays
from lightning_evalkit.states.device_store.tiles import Tile
from lightning_evalkit.states.positives import ClassThresholds, Positives

# Classes with few thresholds may always be padded to this many in all.
FREE_PADDING = 2**18


def narrowest_for_classes(num_classes: int) -> torch.dtype:
    if num_classes <= 2**8:
        return torch.uint8
    return torch.int16 if num_classes <= 2**15 else torch.int32


def find_positives(tiles: Iterable[Tile], num_classes: int) -> Positives:
    class_dtype = np.min_scalar_type(num_classes)
    parts = []
    for tile in tiles:
        rows, classes = torch.where(tile.is_positive)
        scores = arrays.to_numpy(tile.scores[rows, classes])
        classes_on_host = arrays.to_numpy(classes.to(narrowest_for_classes(num_classes))).astype(class_dtype)
        weights = None if tile.weights is None else arrays.to_numpy(tile.weights[rows])
        parts.append(Positives(scores, classes_on_host, weights))
    return Positives.concatenate(parts)


def count_negatives(tiles: Iterable[Tile], thresholds: ClassThresholds, view: str, device: torch.device) -> np.ndarray:
    """`[2, thresholds]`: the negatives at or above each, and those above it. `view` is that of a `Ranking`."""
    groups = [_ClassGroup(classes, thresholds, device) for classes in _classes_of_similar_size(thresholds.bounds)]
    class_weights = None
    if view == "balanced":
        support = thresholds.support()
        inverse = np.divide(1, support, out=np.zeros(len(support)), where=support > 0)
        class_weights = torch.from_numpy(inverse).to(device)

    for tile in tiles:
        weights = tile.weights
        if class_weights is not None:
            balancing = class_weights[tile.target.long()]
            weights = balancing if weights is None else balancing * weights
        scores, is_negative = tile.scores, tile.is_negative
        if view == "pooled":
            weights = None if weights is None else weights[:, None].expand(scores.shape).reshape(-1)
            scores, is_negative = scores.reshape(-1, 1), is_negative.reshape(-1, 1)
        for group in groups:
            group.add(scores, is_negative, weights)

    results = [group.result() for group in groups]
    counts = np.empty((2, len(thresholds.values)), results[0].dtype)
    for group, result in zip(groups, results, strict=True):
        counts[:, group.places] = result
    return counts


def _classes_of_similar_size(bounds: np.ndarray) -> Iterator[np.ndarray]:
    """Groups in which padding each class's thresholds to the longest at most doubles them. They are few."""
    sizes = np.diff(bounds)
    remaining = np.argsort(-sizes, kind="stable")
    while len(remaining):
        padded = sizes[remaining[0]] * np.arange(1, len(remaining) + 1)
        allowed = np.maximum(2 * np.cumsum(sizes[remaining]), FREE_PADDING)
        size = np.flatnonzero(padded <= allowed)[-1] + 1
        yield np.sort(remaining[:size])
        remaining = remaining[size:]


class _ClassGroup:
    """The counts of some classes, whose thresholds are the rows of one matrix."""

    def __init__(self, classes: np.ndarray, thresholds: ClassThresholds, device: torch.device) -> None:
        starts = thresholds.bounds[classes, None]
        sizes = thresholds.bounds[classes + 1, None] - starts
        columns = np.arange(sizes.max())
        self._is_real = columns < sizes
        # Of its thresholds among those of all classes.
        self.places = (starts + columns)[self._is_real]
        padded = np.full(self._is_real.shape, np.inf, thresholds.values.dtype)
        padded[self._is_real] = thresholds.values[self.places]
        self._thresholds = torch.from_numpy(padded).to(device)
        has_all_classes = len(classes) == len(thresholds.bounds) - 1
        self._classes = None if has_all_classes else torch.from_numpy(classes).to(device)
        self._num_rows = 0
        self._counts: Tensor | None = None

    def add(self, scores: Tensor, is_negative: Tensor, weights: Tensor | None) -> None:
        """For a tile of all classes."""
        scores, is_negative = scores.T, is_negative.T
        if self._classes is not None:
            scores, is_negative = scores[self._classes], is_negative[self._classes]
        negatives = scores.to(self._thresholds.dtype).masked_fill(~is_negative, torch.inf).contiguous()
        self._num_rows += scores.shape[1]
        if weights is None:
            self._add_sorted(negatives.sort().values, is_negative.sum(1, keepdim=True))
        else:
            self._add_weighted(negatives, (is_negative * weights).reshape(-1))

    def result(self) -> np.ndarray:
        """`[2, places]`"""
        assert self._counts is not None
        if not self._counts.is_floating_point():
            counts = self._counts.int() if self._num_rows < 2**31 else self._counts
            return arrays.to_numpy(counts[:, torch.from_numpy(self._is_real).to(counts.device)])
        # Deterministic mode forbids a cumulative sum of floats on CUDA, so the host makes it.
        reaching = arrays.to_numpy(self._counts)[:, :, 1:]
        return np.cumsum(reaching[:, :, ::-1], 2)[:, :, ::-1][:, self._is_real]

    def _add_sorted(self, negatives: Tensor, num_negatives: Tensor) -> None:
        if self._counts is None:
            self._counts = negatives.new_zeros((2, *self._thresholds.shape), dtype=torch.int64)
        for counts, is_right in zip(self._counts, (False, True), strict=True):
            below = torch.searchsorted(negatives, self._thresholds, right=is_right)
            # The other cells are +inf, and so are below no threshold unless it is +inf too.
            counts += (num_negatives - below).clamp(min=0)

    def _add_weighted(self, negatives: Tensor, weights: Tensor) -> None:
        """Sums the weights by how many thresholds their scores reach, and by how many they exceed."""
        num_classes, width = self._thresholds.shape
        if self._counts is None:
            self._counts = weights.new_zeros((2, num_classes, width + 1))
        first_cells = torch.arange(num_classes, device=negatives.device)[:, None] * (width + 1)
        for sums, is_right in zip(self._counts, (True, False), strict=True):
            cells = torch.searchsorted(self._thresholds, negatives, right=is_right) + first_cells
            sums.view(-1).index_add_(0, cells.view(-1), weights)
