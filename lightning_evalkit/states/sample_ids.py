"""What is kept of each sample that has an id, and which samples are the first with theirs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightning_evalkit import arrays
from lightning_evalkit.arrays import Array
from lightning_evalkit.inputs.batch import Batch


class SampleIds(NamedTuple):
    """One value for each sample, on any device."""

    ids: Array
    # False for a sample that is wholly masked or ignored.
    has_valid_target: Array
    # These two tell a repeated sample from a reused id.
    target_checksums: Array
    first_scores: Array

    @classmethod
    def of(cls, batch: Batch) -> SampleIds:
        """It waits for the device only if the samples differ in their number of rows."""
        if batch.sample_rows is not None and (batch.sample_rows != batch.sample_rows[0]).any():
            batch = batch.to(arrays.CPU)
        return batch.on_device_or_host(
            lambda part: cls(part.ids, part.has_valid_target(), _target_checksums(part), _first_scores(part))
        )

    @classmethod
    def concatenate(cls, parts: Sequence[SampleIds]) -> SampleIds:
        """On the CPU. This waits for parts on a device."""
        ids, *others = ([arrays.to_numpy(values) for values in field] for field in zip(*parts, strict=True))
        return cls(arrays.concatenate_ids(ids), *map(np.concatenate, others))

    def first_occurrences(self) -> np.ndarray:
        """For each sample on the CPU, the position of the one that counts for its id."""
        # A masked copy, as a user's own padding is, must not take the place of the sample that counts.
        order = np.argsort(~self.has_valid_target, kind="stable")
        _, first_of_id, id_in_order = np.unique(self.ids[order], return_index=True, return_inverse=True)
        first_occurrences = np.empty_like(order)
        first_occurrences[order] = order[first_of_id[id_in_order]]
        return first_occurrences


class CountedIds:
    """The samples that were taken out of the held batches for lack of memory."""

    def __init__(self) -> None:
        self.parts: list[SampleIds] = []
        # For each part, which samples went into the states. The others were repeats.
        self.were_counted: list[np.ndarray] = []
        self._valid_ids = _IdSet()
        self._masked_ids = _IdSet()

    def add(self, samples: SampleIds) -> np.ndarray:
        """Which of these samples on the CPU to count: the first with each id that has not been counted before."""
        ids = samples.ids
        is_valid = samples.has_valid_target
        is_new = samples.first_occurrences() == np.arange(len(ids))
        is_new &= ~self._valid_ids.contains(ids)
        is_new &= is_valid | ~self._masked_ids.contains(ids)
        self._valid_ids.add(ids[is_new & is_valid])
        self._masked_ids.add(ids[is_new & ~is_valid])
        self.parts.append(samples)
        self.were_counted.append(is_new)
        return is_new


class _IdSet:
    """A sorted array, which takes a tenth of a Python set's memory."""

    def __init__(self) -> None:
        self._ids: np.ndarray | None = None

    def add(self, ids: np.ndarray) -> None:
        if len(ids):
            # A stable sort is quick on what is in order already.
            self._ids = np.sort(ids if self._ids is None else arrays.concatenate_ids([self._ids, ids]), kind="stable")

    def contains(self, ids: np.ndarray) -> np.ndarray:
        if self._ids is None:
            return np.zeros(len(ids), bool)
        known = self._ids
        if known.dtype.kind != ids.dtype.kind:
            known = np.sort(known.astype(str))
            ids = ids.astype(str)
        return known.take(known.searchsorted(ids), mode="clip") == ids


def _target_checksums(batch: Batch) -> Array:
    """Sums that wrap around at 32 bits, which gives the same on every device."""
    by_row = batch.target
    if by_row.ndim == 2:
        factors = np.random.default_rng(0).integers(-(2**31), 2**31, size=by_row.shape[1], dtype=np.int32)
        factors = arrays.to_device_of(factors, by_row)
        by_row = arrays.concatenate([(by_row[rows] * factors).sum(1) for rows in arrays.row_parts(by_row)])
    if arrays.is_numpy(by_row) and batch.sample_rows is not None:
        return np.add.reduceat(by_row, batch.first_rows(), dtype=np.int64).astype(np.int32)
    return arrays.cast(by_row.reshape(batch.num_samples, -1).sum(1), "int32")


def _first_scores(batch: Batch) -> Array:
    """The first value of each sample's first row, or 0 if that is masked."""

    def first_values(array: Array) -> Array:
        column = array.reshape(batch.num_rows, -1)[:, 0]
        return column[arrays.to_device_of(batch.first_rows(), column)]

    scores = arrays.cast(first_values(batch.predicted if batch.scores is None else batch.scores), "float32")
    if batch.valid is None:
        return scores
    return arrays.library(scores).where(first_values(batch.valid), scores, 0)
