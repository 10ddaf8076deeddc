"""Sums and counts within each sample of a batch, on the batch's device and without waiting for it."""

from typing import NamedTuple

import numpy as np

from lightning_evalkit import arrays
from lightning_evalkit.arrays import Array
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.tasks import Binary, Task


class CountsBySample(NamedTuple):
    """Each is `[samples, classes]`. The counts are float64, and weighted if the rows are."""

    tp: Array
    fp: Array
    fn: Array
    # False where every row is masked or ignored.
    has_rows: Array


def sample_of_row(batch: Batch) -> Array:
    """`Batch.sample_of_row` on the batch's device."""
    rows_per_sample = _equal_length(batch)
    if rows_per_sample is None or arrays.is_numpy(batch.target):
        return arrays.to_device_of(batch.sample_of_row(), batch.target)
    # Made on the device, as the copy would be as large as the target.
    return arrays.arange(batch.num_rows, batch.target) // rows_per_sample


def sum_by_sample(values: Array, batch: Batch) -> Array:
    """From `[rows, ...]` to `[samples, ...]`. Booleans add up in int64, and floats in float64."""
    dtype = "float64" if arrays.is_float(values) else "int64"
    if batch.sample_rows is None:
        return arrays.cast(values, dtype)
    if arrays.is_numpy(values):
        return np.add.reduceat(values, batch.first_rows(), axis=0, dtype=dtype)
    values = arrays.cast(values, dtype)
    if _equal_length(batch) is not None:
        return values.reshape(batch.num_samples, -1, *values.shape[1:]).sum(1)
    sums = arrays.zeros((batch.num_samples, *values.shape[1:]), dtype, values)
    arrays.index_add(sums, sample_of_row(batch), values)
    return sums


def weights_by_sample(batch: Batch) -> Array:
    """A sample weighs the mean of its counted rows. Without weights that is True, or False if no row counts."""
    library = arrays.library(batch.target)
    if batch.valid is None and batch.weights is None:
        return ~arrays.zeros((batch.num_samples,), "bool", batch.target)
    counted = library.ones_like(batch.weights, dtype=bool) if batch.valid is None else arrays.any_in_row(batch.valid)
    num_counted = sum_by_sample(counted, batch)
    if batch.weights is None:
        return num_counted > 0
    return sum_by_sample(counted * batch.weights, batch) / num_counted.clip(1)


def count_by_sample(batch: Batch, predicted: Array, task: Task) -> CountsBySample:
    """The true and false positives and the false negatives of each class in each sample."""
    if task.uses_threshold:
        return _count_labels(batch, predicted, task)
    return _count_classes(batch, predicted, task.num_classes)


def _count_classes(batch: Batch, predicted: Array, num_classes: int) -> CountsBySample:
    first_cell = sample_of_row(batch) * num_classes
    weights = batch.row_weights()
    is_wrong = predicted != batch.target

    def by_class(classes: Array) -> Array:
        """`[samples, classes, 2]`: the right rows and the wrong ones."""
        counts = arrays.zeros((batch.num_samples * num_classes * 2,), "float64", batch.target)
        arrays.index_add(counts, (first_cell + classes) * 2 + is_wrong, weights)
        return counts.reshape(batch.num_samples, num_classes, 2)

    by_target = by_class(batch.target)
    tp = by_target[..., 0]
    fn = by_target[..., 1]
    fp = by_class(predicted)[..., 1]
    has_rows = (tp + fn).sum(1)[:, None] > 0
    return CountsBySample(tp, fp, fn, arrays.library(tp).broadcast_to(has_rows, tp.shape))


def _count_labels(batch: Batch, predicted: Array, task: Task) -> CountsBySample:
    def count(cells: Array) -> Array:
        weighted = cells if batch.weights is None else cells * batch.weights[:, None]
        return arrays.cast(sum_by_sample(weighted, batch), "float64")

    # Both are False where a row does not count.
    target = batch.target
    is_negative = ~(predicted | target)
    tp = count(predicted & target)
    fp = count(predicted & ~target)
    fn = count(target & ~predicted)
    tn = count(is_negative if batch.valid is None else is_negative & batch.valid)
    if isinstance(task, Binary):
        join = arrays.library(tp).concatenate
        tp, fp, fn, tn = (join(pair, 1) for pair in ((tn, tp), (fn, fp), (fp, fn), (tp, tn)))
    return CountsBySample(tp, fp, fn, has_rows=tp + fp + fn + tn > 0)


def _equal_length(batch: Batch) -> int | None:
    """The rows of each sample, if all have as many."""
    if batch.sample_rows is None:
        return 1
    length = int(batch.sample_rows[0])
    return length if (batch.sample_rows == length).all() else None
