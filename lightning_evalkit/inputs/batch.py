"""Checked predictions: the one shape that every state takes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TypeVar

import numpy as np
import torch

from lightning_evalkit import arrays
from lightning_evalkit.arrays import Array

T = TypeVar("T")
_ROW_FIELDS = ("target", "scores", "predicted", "valid", "weights")


@dataclass(frozen=True, eq=False)
class Batch:
    """Predictions as rows, on any device. A sample is one row, or one row for each of its tokens or pixels.

    The fields are those of a report's `Predictions`.
    """

    # `[rows]` class indices for a multiclass task, otherwise `[rows, labels]` booleans.
    target: Array
    # `[rows, columns]` logits or probabilities. None if the user passed labels.
    scores: Array | None = None
    # Like `target`: the labels that the user passed, or the argmax of multiclass scores.
    predicted: Array | None = None
    # Like `target`: False where the target was masked or `ignore_index`. None if all count.
    valid: Array | None = None
    # One for each row.
    weights: Array | None = None
    # How many rows each sample has, always in NumPy. None if each has one.
    sample_rows: np.ndarray | None = None
    # One for each sample.
    ids: Array | None = None
    groups: dict[str, Array] = field(default_factory=dict)
    units: Array | None = None

    @property
    def num_rows(self) -> int:
        return len(self.target)

    @property
    def num_samples(self) -> int:
        return self.num_rows if self.sample_rows is None else len(self.sample_rows)

    @property
    def nbytes(self) -> int:
        parts = [*vars(self).values(), *self.groups.values()]
        return sum(getattr(part, "nbytes", 0) for part in parts)

    def rows_per_sample(self) -> np.ndarray:
        return np.ones(self.num_samples, np.int64) if self.sample_rows is None else self.sample_rows

    def first_rows(self) -> np.ndarray:
        """The first row of each sample."""
        sizes = self.rows_per_sample()
        return np.cumsum(sizes) - sizes

    def sample_of_row(self) -> np.ndarray:
        samples = np.arange(self.num_samples)
        return samples if self.sample_rows is None else np.repeat(samples, self.sample_rows)

    def rows_of(self, samples: np.ndarray) -> np.ndarray:
        """The rows of the samples at these positions, in this order."""
        if self.sample_rows is None:
            return samples
        sizes = self.sample_rows[samples]
        shifts = np.cumsum(self.sample_rows)[samples] - np.cumsum(sizes)
        return np.repeat(shifts, sizes) + np.arange(sizes.sum())

    def valid_mask(self) -> np.ndarray:
        """`valid`, also where it is None. For a batch on the CPU."""
        return np.ones(self.target.shape, bool) if self.valid is None else self.valid

    def has_valid_target(self) -> Array:
        """For each sample, whether anything of it is neither masked nor ignored."""
        if self.valid is None:
            return np.ones(self.num_samples, bool)
        if not arrays.is_numpy(self.valid) and len(set(self.rows_per_sample().tolist())) == 1:
            return self.valid.reshape(self.num_samples, -1).any(1)
        by_row = arrays.any_in_row(arrays.to_numpy(self.valid))
        return by_row if self.sample_rows is None else np.logical_or.reduceat(by_row, self.first_rows())

    def row_weights(self) -> Array | None:
        """For a multiclass batch, how much each row counts. None if all count once."""
        if self.weights is None:
            return self.valid
        if self.valid is None:
            return self.weights
        return self.weights * self.valid

    def copy(self) -> Batch:
        """Ids, groups and units are not copied: they never are views of the user's tensors."""
        return self._map(arrays.copy, lambda values: values, self.sample_rows)

    def to(self, device: torch.device) -> Batch:
        """It goes to the host if the device cannot hold it."""

        def move(array: Array) -> Array:
            return arrays.to_device(array, device)

        def move_tensors(values: Array) -> Array:
            # Ids and groups can be strings, which no device holds.
            return values if arrays.is_numpy(values) else move(values)

        def move_all() -> Batch:
            return self._map(move, move_tensors, self.sample_rows)

        return move_all() if device.type == "cpu" else arrays.with_fallback(move_all, lambda: self.to(arrays.CPU))

    def take(self, samples: np.ndarray) -> Batch:
        """The samples at these positions, in this order. They go to the host if their device has no room."""
        if arrays.is_numpy(self.target):
            return self._select(self.rows_of(samples), samples)
        return arrays.with_fallback(lambda: self._take_on_device(samples), lambda: self.to(arrays.CPU).take(samples))

    def on_device_or_host(self, function: Callable[[Batch], T]) -> T:
        """`function` of this batch, or of its copy on the host if the device cannot do it."""
        if arrays.is_numpy(self.target):
            return function(self)
        return arrays.with_fallback(lambda: function(self), lambda: function(self.to(arrays.CPU)))

    def row_range(self, rows: slice) -> Batch:
        """A view of these rows, each as a sample of its own and without ids or groups."""
        row_fields = {name: getattr(self, name) for name in _ROW_FIELDS}
        return Batch(**{name: array[rows] for name, array in row_fields.items() if array is not None})

    def in_row_parts(self) -> list[Batch]:
        """For work on single rows that needs much temporary memory. A batch on the CPU stays whole."""
        parts = arrays.row_parts(self.target if self.scores is None else self.scores)
        return [self] if len(parts) == 1 else [self.row_range(rows) for rows in parts]

    def split(self, bounds: Sequence[int]) -> Iterator[Batch]:
        """Views of the samples between each two neighbouring bounds."""
        row_bounds = bounds
        if self.sample_rows is not None:
            row_bounds = np.append([0], np.cumsum(self.sample_rows))[bounds].tolist()
        for rows, samples in zip(pairwise(row_bounds), pairwise(bounds), strict=True):
            yield self._select(slice(*rows), slice(*samples))

    @staticmethod
    def concatenate(batches: Sequence[Batch]) -> Batch:
        """For batches on the CPU."""
        first = batches[0]
        parts = {}
        for name in ("target", "scores", "predicted", "weights"):
            if getattr(first, name) is not None:
                parts[name] = arrays.concatenate([getattr(batch, name) for batch in batches])
        if any(batch.valid is not None for batch in batches):
            parts["valid"] = arrays.concatenate([batch.valid_mask() for batch in batches])
        if any(batch.sample_rows is not None for batch in batches):
            parts["sample_rows"] = arrays.concatenate([batch.rows_per_sample() for batch in batches])
        for name in ("ids", "units"):
            if getattr(first, name) is not None:
                parts[name] = arrays.concatenate_ids([getattr(batch, name) for batch in batches])
        groups = {name: arrays.concatenate_ids([batch.groups[name] for batch in batches]) for name in first.groups}
        return Batch(**parts, groups=groups)

    def _take_on_device(self, samples: np.ndarray) -> Batch:
        rows = arrays.to_device_of(self.rows_of(samples), self.target)
        sample_rows = None if self.sample_rows is None else self.sample_rows[samples]
        return self._map(
            lambda array: array[rows], lambda values: values[arrays.to_device_of(samples, values)], sample_rows
        )

    def _select(self, rows: slice | np.ndarray, samples: slice | np.ndarray) -> Batch:
        sample_rows = None if self.sample_rows is None else self.sample_rows[samples]
        return self._map(lambda array: array[rows], lambda values: values[samples], sample_rows)

    def _map(
        self, on_rows: Callable[[Array], Array], on_samples: Callable[[Array], Array], sample_rows: np.ndarray | None
    ) -> Batch:
        row_fields = {name: getattr(self, name) for name in _ROW_FIELDS}
        return Batch(
            **{name: on_rows(array) for name, array in row_fields.items() if array is not None},
            sample_rows=sample_rows,
            ids=None if self.ids is None else on_samples(self.ids),
            groups={name: on_samples(values) for name, values in self.groups.items()},
            units=None if self.units is None else on_samples(self.units),
        )
