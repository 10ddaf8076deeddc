"""The independent things behind an evaluation, here called clusters: the units if there are any, else the samples."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lightning_evalkit import arrays
from lightning_evalkit.counts import Counts
from lightning_evalkit.distributed.result import MergedState
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.tasks import Binary, Task
from lightning_evalkit.inputs.units import factorize

_MAX_FLAGS = 2**27


def with_numbered_units(samples: Batch) -> Batch:
    """Numbers are much quicker to work with than names."""
    return samples if samples.units is None else replace(samples, units=factorize(samples.units)[1])


def cluster_of_row(samples: Batch) -> tuple[np.ndarray, int]:
    """The index of each row's cluster, and the number of clusters."""
    if samples.units is None:
        return samples.sample_of_row(), samples.num_samples
    names, unit_of_sample = factorize(samples.units)
    return unit_of_sample if samples.sample_rows is None else unit_of_sample[samples.sample_of_row()], len(names)


@dataclass(frozen=True, eq=False)
class ClusterCounts:
    """How many clusters have any row that counts, and for each class, how many have a positive and a negative."""

    total: int
    positives: np.ndarray
    negatives: np.ndarray

    @classmethod
    def of_rows(cls, counts: Counts, num_rows: int) -> ClusterCounts:
        """Where each row is a sample of its own, with no weight and no unit."""
        return cls(num_rows, counts.support, counts.negatives)

    @classmethod
    def at_most(cls, counts: Counts, merged: MergedState) -> ClusterCounts:
        """Without the samples at hand: as if each of a class's rows were in another sample."""
        rows_per_weight = merged.num_rows / counts.total.max()
        positives, negatives = np.minimum(
            np.array([counts.support, counts.negatives]) * rows_per_weight, merged.num_samples
        )
        return cls(merged.num_samples, positives, negatives)

    @classmethod
    def of_samples(cls, samples: Batch, task: Task) -> ClusterCounts:
        cluster, num_clusters = cluster_of_row(samples)
        counted = samples.valid_mask()
        if samples.weights is not None:
            has_weight = samples.weights > 0
            counted = counted & (has_weight if counted.ndim == 1 else has_weight[:, None])
        total = np.count_nonzero(np.bincount(cluster[arrays.any_in_row(counted)]))

        def distinct_pairs(rows: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            pairs = _distinct(cluster[rows] * task.num_classes + classes, num_clusters * task.num_classes)
            return np.divmod(pairs, task.num_classes)

        def per_class(classes: np.ndarray) -> np.ndarray:
            return np.bincount(classes, minlength=task.num_classes)

        if task.uses_threshold and not isinstance(task, Binary):
            _, with_positive = distinct_pairs(*np.nonzero(counted & samples.target))
            _, with_negative = distinct_pairs(*np.nonzero(counted & ~samples.target))
            return cls(total, per_class(with_positive), per_class(with_negative))
        rows = np.flatnonzero(counted)
        clusters, classes = distinct_pairs(rows, samples.target.ravel()[rows])
        is_only_class = np.bincount(clusters)[clusters] == 1
        return cls(total, per_class(classes), total - per_class(classes[is_only_class]))


def _distinct(values: np.ndarray, stop: int) -> np.ndarray:
    """Of whole numbers from 0 to below `stop`."""
    if stop > _MAX_FLAGS:
        return np.unique(values)
    occurs = np.zeros(stop, bool)
    occurs[values] = True
    return np.flatnonzero(occurs)


class Blocks(NamedTuple):
    """Clusters that were split at random into blocks, which a bootstrap draws or a jackknife leaves out."""

    # The positions of the samples, block after block.
    samples: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of_samples(cls, order: np.ndarray, max_blocks: int, rng: np.random.Generator) -> Blocks:
        """`order` has the positions of the samples, in an order that does not depend on batches or ranks."""
        return cls(order[rng.permutation(len(order))], _equal_parts(len(order), max_blocks))

    @classmethod
    def of_units(cls, units: np.ndarray, max_blocks: int, rng: np.random.Generator) -> Blocks:
        names, unit_of_sample = factorize(units)
        units_per_block = _equal_parts(len(names), max_blocks)
        # NumPy sorts 16-bit numbers in linear time.
        block_of_unit = rng.permutation(np.repeat(np.arange(len(units_per_block), dtype=np.uint16), units_per_block))
        block_of_sample = block_of_unit[unit_of_sample]
        return cls(np.argsort(block_of_sample, kind="stable"), np.bincount(block_of_sample))

    @property
    def bounds(self) -> list[int]:
        return [0, *np.cumsum(self.sizes).tolist()]


def _equal_parts(total: int, max_parts: int) -> np.ndarray:
    num_parts = min(total, max_parts)
    size, num_larger = divmod(total, num_parts)
    return size + (np.arange(num_parts) < num_larger)
