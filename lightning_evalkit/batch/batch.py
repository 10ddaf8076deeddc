"""Checked predictions: the one shape that every state takes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from lightning_evalkit import arrays
from lightning_evalkit.arrays import Array

_BY_ROW = ("target", "scores", "predicted", "valid", "weights")


@dataclass(frozen=True, eq=False)
class Batch:
    """The fields of a report's `Predictions`, on any device.

    Multiclass: `target`, `predicted` and `valid` are `[rows]`. Otherwise `target` and `valid` are
    `[rows, labels]` booleans, and given labels are `predicted`. `sample_rows` is always on the host.
    """

    target: Array
    scores: Array | None = None
    predicted: Array | None = None
    valid: Array | None = None
    weights: Array | None = None
    sample_rows: np.ndarray | None = None
    ids: Array | None = None
    groups: dict[str, Array] = field(default_factory=dict)

    @property
    def num_samples(self) -> int:
        return len(self.target if self.sample_rows is None else self.sample_rows)

    @property
    def nbytes(self) -> int:
        parts = [*vars(self).values(), *self.groups.values()]
        return sum(getattr(part, "nbytes", 0) for part in parts)

    def sample_of_row(self) -> np.ndarray:
        samples = np.arange(self.num_samples)
        return samples if self.sample_rows is None else np.repeat(samples, self.sample_rows)

    def row_weights(self) -> Array | None:
        """For a multiclass batch, how much each row counts; None where all count once."""
        if self.weights is None or self.valid is None:
            return self.valid if self.weights is None else self.weights
        return self.weights * self.valid

    def decision(self, kind: str) -> Array:
        """For a binary or multilabel batch, the `[rows, labels]` scores that speak for the positive class."""
        assert self.scores is not None
        if self.scores.shape[1] == self.target.shape[1]:
            return self.scores
        return self.scores[:, 1:] - self.scores[:, :1] if kind == "logits" else self.scores[:, 1:]

    def copy(self) -> Batch:
        return self._mapped(arrays.copy, lambda keys: keys, self.sample_rows)

    def to(self, device: torch.device) -> Batch:
        def moved(array: Array) -> Array:
            return arrays.to_device(array, device)

        return self._mapped(moved, lambda keys: keys if arrays.on_host(keys) else moved(keys), self.sample_rows)

    def take(self, samples: np.ndarray) -> Batch:
        """The samples at these positions, in this order. On the host only."""
        rows, sizes = samples, None
        if self.sample_rows is not None:
            sizes = self.sample_rows[samples]
            shifts = np.cumsum(self.sample_rows)[samples] - np.cumsum(sizes)
            rows = np.repeat(shifts, sizes) + np.arange(sizes.sum())
        return self._mapped(lambda array: array[rows], lambda keys: keys[samples], sizes)

    def split(self, bounds: Sequence[int]) -> Iterator[Batch]:
        """Views of the samples between each two neighbouring bounds."""
        row_bounds = bounds if self.sample_rows is None else np.append(0, np.cumsum(self.sample_rows))[bounds].tolist()
        for index in range(len(bounds) - 1):
            yield self._between(slice(*row_bounds[index : index + 2]), slice(*bounds[index : index + 2]))

    def _between(self, rows: slice, samples: slice) -> Batch:
        sizes = None if self.sample_rows is None else self.sample_rows[samples]
        return self._mapped(lambda array: array[rows], lambda keys: keys[samples], sizes)

    def _mapped(self, by_row: Callable[[Array], Array], by_sample: Callable[[Array], Array], sizes: Array) -> Batch:
        return Batch(
            **{name: by_row(part) for name in _BY_ROW if (part := getattr(self, name)) is not None},
            sample_rows=sizes,
            ids=None if self.ids is None else by_sample(self.ids),
            groups={name: by_sample(keys) for name, keys in self.groups.items()},
        )

    @staticmethod
    def join(batches: Sequence[Batch]) -> Batch:
        """On the host only."""
        first = batches[0]
        parts = {
            name: arrays.join([getattr(batch, name) for batch in batches])
            for name in _BY_ROW
            if name != "valid" and getattr(first, name) is not None
        }
        if any(batch.valid is not None for batch in batches):
            parts["valid"] = arrays.join(
                [np.ones(b.target.shape, bool) if b.valid is None else b.valid for b in batches]
            )
        if any(batch.sample_rows is not None for batch in batches):
            sizes = [np.ones(b.num_samples, np.int64) if b.sample_rows is None else b.sample_rows for b in batches]
            parts["sample_rows"] = arrays.join(sizes)
        if first.ids is not None:
            parts["ids"] = arrays.join_keys([batch.ids for batch in batches])
        groups = {name: arrays.join_keys([batch.groups[name] for batch in batches]) for name in first.groups}
        return Batch(**parts, groups=groups)
