"""Notices one-hot targets. Their shape also fits other tasks, in which each of their cells would be scored by itself.

A *vector* is the values along one axis, such as the channels of a pixel. One that is not one-hot clears its axis.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import torch

from lightning_evalkit import arrays
from lightning_evalkit.arrays import Array
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.invalid_values import UnusableScoresError
from lightning_evalkit.inputs.row_sums import SUM_TOLERANCE
from lightning_evalkit.inputs.shapes import Shape
from lightning_evalkit.options import Options
from lightning_evalkit.report import codes

# The check ends after this many targets, but it takes at least one whole sample.
_MAX_CELLS = 2**20
# Fewer vectors than this are often one-hot by chance.
_MIN_VECTORS = 4
# This many hardly ever are, so the predictions need not confirm it.
_SURE_VECTORS = 16


class Axis(NamedTuple):
    """An axis of the target along which it could be one-hot."""

    dim: int
    size: int
    # The number of values in the axes after it.
    stride: int


def possible_axes(target: Shape, input_format: InputFormat, options: Options) -> tuple[Axis, ...]:
    """The first and the last axis of a sample that have several values.

    There are none if the predictions have a class axis that the target lacks, or if the user said "multilabel".
    """
    declared_multilabel = options.task == "multilabel" or options.num_labels
    if declared_multilabel or input_format.score_columns > input_format.task.labels_per_row:
        return ()
    dims = [dim for dim in range(1, len(target)) if target[dim] > 1]
    axes = [Axis(dim, target[dim], prod(target[dim + 1 :])) for dim in dims[:1]]
    axes += [Axis(dim - len(target), target[dim], 1) for dim in dims[1:][-1:]]
    return tuple(axes)


class VectorCounts(NamedTuple):
    """Of the vectors that count: all, those whose target is not one-hot, and those whose prediction is not."""

    vectors: Array
    other_targets: Array
    other_preds: Array

    def plus(self, other: VectorCounts) -> VectorCounts:
        return VectorCounts(*(arrays.to_device_of(a, b) + b for a, b in zip(self, other, strict=True)))


@dataclass
class OneHotCheck:
    """Counts on the device, without waiting for it."""

    # By the dimension and size of each axis that all batches so far have had. None before the first batch.
    counts: dict[tuple[int, int], VectorCounts] | None = None
    num_cells: int = 0

    def add(self, batch: Batch, axes: Sequence[Axis], input_format: InputFormat) -> None:
        if self.counts == {} or self.num_cells >= _MAX_CELLS:
            return
        if self.counts is not None:
            axes = [axis for axis in axes if (axis.dim, axis.size) in self.counts]
        cells_per_sample = prod(batch.target.shape) // batch.num_samples
        num_samples = min(batch.num_samples, max(1, _MAX_CELLS // cells_per_sample))
        self.num_cells += num_samples * cells_per_sample

        found = {}
        for axis in axes:
            if not _is_cleared_at_a_glance(batch, axis):
                found[axis.dim, axis.size] = _count(batch, num_samples * cells_per_sample, axis, input_format)
        self._merge(found)

    def to(self, device: torch.device) -> OneHotCheck:
        if self.counts is None:
            return OneHotCheck()
        counts = {
            key: VectorCounts(*(arrays.to_device(count, device) for count in found))
            for key, found in self.counts.items()
        }
        return OneHotCheck(counts, self.num_cells)

    @classmethod
    def sum_on_cpu(cls, parts: Iterable[OneHotCheck]) -> OneHotCheck:
        """This waits for the device."""
        total = cls()
        for part in parts:
            counts = part.to(arrays.CPU).counts
            if counts is not None:
                total._merge(counts)
        return total

    def notes(self, input_format: InputFormat, one_hot_matters: bool) -> dict[str, str]:
        """A warning where the targets may be one-hot, and an error where they plainly are.

        Call it on the result of `sum_on_cpu`. `one_hot_matters` is as in `PipelineConfig`.
        """
        task = input_format.task
        notes = {}
        for (dim, size), found in (self.counts or {}).items():
            if found.other_targets:
                continue
            on_both_sides = not found.other_preds and found.vectors * (size - 1) >= _MIN_VECTORS
            is_class_axis = _is_class_axis(size, input_format)
            text = _message(dim, size, on_both_sides, input_format)
            if is_class_axis and (on_both_sides or found.vectors >= _SURE_VECTORS):
                raise ValueError(text)
            if found.vectors < _MIN_VECTORS:
                continue
            if on_both_sides and one_hot_matters:
                # Later batches can still clear the axis, so this must not end a fit in its sanity check.
                raise UnusableScoresError(text)
            if on_both_sides or is_class_axis or task.labels_per_row > 1:
                notes[codes.LOOKS_ONE_HOT] = text
        return notes

    def _merge(self, found: dict[tuple[int, int], VectorCounts]) -> None:
        known = self.counts
        self.counts = found if known is None else {key: known[key].plus(found[key]) for key in known if key in found}


def _is_class_axis(size: int, input_format: InputFormat) -> bool:
    """Whether a binary or multiclass task has as many classes as the axis has values."""
    return input_format.task.labels_per_row == 1 and size == input_format.task.num_classes


def _is_cleared_at_a_glance(batch: Batch, axis: Axis) -> bool:
    """On the CPU the first few vectors usually clear an axis, which spares a pass over all of them."""
    if not arrays.is_numpy(batch.target):
        return False
    first = (slice(_SURE_VECTORS), slice(None), slice(_SURE_VECTORS))
    is_other = batch.target.reshape(-1, axis.size, axis.stride)[first].sum(1) != 1
    if batch.valid is not None:
        is_other &= batch.valid.reshape(-1, axis.size, axis.stride)[first].any(1)
    return bool(is_other.any())


def _count(batch: Batch, num_cells: int, axis: Axis, input_format: InputFormat) -> VectorCounts:
    """In the first `num_cells` targets."""

    def as_vectors(values: Array) -> Array:
        return values.reshape(-1)[:num_cells].reshape(-1, axis.size, axis.stride)

    is_one_hot = as_vectors(batch.target).sum(1) == 1
    preds = arrays.at_least_float32(as_vectors(batch.predicted if batch.scores is None else batch.scores))
    preds_match = abs(preds.sum(1) - 1) <= SUM_TOLERANCE
    if batch.scores is not None and not _is_class_axis(axis.size, input_format):
        # A softmax over labels or over candidates is common, and right.
        preds_match = preds_match & ((preds == 0) | (preds == 1)).all(1)

    # With ignore_index=0, all but the 1 of a one-hot vector would be ignored.
    if batch.valid is None or input_format.ignore_index == 0:
        counted = arrays.library(is_one_hot).ones_like(is_one_hot)
    else:
        valid = as_vectors(batch.valid)
        counted = valid.any(1)
        is_one_hot = is_one_hot & valid.all(1)
    return VectorCounts(counted.sum(), (counted & ~is_one_hot).sum(), (counted & ~preds_match).sum())


def _message(dim: int, size: int, on_both_sides: bool, input_format: InputFormat) -> str:
    fix = f"target.argmax(dim={dim})"
    if on_both_sides and not input_format.has_scores:
        fix = f"preds.argmax(dim={dim}) and {fix}, with num_classes={size}"
    start = f"Each target has a single 1 among the {size} values of dimension {dim}, so it looks one-hot"
    if input_format.task.labels_per_row > 1:
        return (
            f"{start}. The shapes were read as a multilabel task, whose accuracy is too high for one-hot classes. "
            f"Pass {fix}. If a sample can have several labels or none, set task='multilabel'."
        )
    if input_format.task.uses_threshold and size > 2:
        fix += ", and without task='binary'"
    return (
        f"{start}. Each 0 and 1 would count as a prediction of its own. Pass {fix}. If they really are separate "
        "predictions, flatten preds and target."
    )
