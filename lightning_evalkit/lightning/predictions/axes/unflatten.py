"""Gives flattened tokens their sample axis back, and selected labels their matrix, where the batch shows how."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from lightning_evalkit.batches.contents import as_tensor, is_readable, named_tensors, named_values
from lightning_evalkit.batches.masks import is_surely_padding
from lightning_evalkit.batches.row_layouts import RowLayout, RowLayoutFinder, Tensors, has_row_for_each_sample
from lightning_evalkit.lightning.predictions.axes.label_matrix import LabelMatrixRestorer
from lightning_evalkit.lightning.predictions.axes.labels_or_tokens import Cells
from lightning_evalkit.lightning.predictions.axes.last_layers import LastLayers
from lightning_evalkit.lightning.predictions.axes.rows_by_sample import group_rows, has_ids_for_rows
from lightning_evalkit.lightning.predictions.step_predictions import StepPredictions

_MAX_FAILED_SEARCHES = 4
# With more classes than this, the scores are too large to copy into another order.
_MAX_CLASSES_COPIED = 1024
# With more tokens or pixels in a batch than this, putting masked ones back would slow the step down.
_MAX_MASKED_ROWS = 2**16

_WRONG_GUESS = (
    "The step flattens its predictions, and an early batch did not show where each row came from. Some of its rows "
    "counted for another sample or label. Return the predictions and the target before they are flattened."
)
_UNCLEAR_AXIS = (
    "The step flattens its predictions, and neither the loader nor the batch shows which axis of the labels {shape} "
    "has the samples. The first is assumed. If that is time, the number of samples and the intervals are wrong, and "
    "the values are right. To be sure, give the DataLoader a batch_size, or put the samples' lengths into the batch."
)


class Unflattener:
    """Serves one loader. It learns from the first batches how the step flattens, and leaves alone what it cannot undo.

    `given` are the options that the user set.
    """

    def __init__(self, given: Mapping[str, Any], last_layers: LastLayers) -> None:
        self._given = given
        self._finder = RowLayoutFinder()
        self._labels = LabelMatrixRestorer(given, self._finder, last_layers)
        self._is_first_batch = True
        self._is_off = False
        self._has_restored = False
        self._has_square_labels = False
        self._failed_searches = 0
        self.task_evidence = self._labels.evidence
        self._stream_batch_size: int | None = None
        # Where no sampler gives the batch's size: the labels' axis that a batch has shown to have the samples.
        self._stream_axis: int | None = None
        self._axis_warning: str | None = None

    @property
    def warning(self) -> str | None:
        return _WRONG_GUESS if self._finder.has_guessed_wrong else self._axis_warning

    @property
    def has_guessed_the_axis(self) -> bool:
        """Whether the labels of all batches were square, and their first axis was taken for the samples."""
        are_labels = self.task_evidence.is_declared or self.task_evidence.cells is Cells.LABELS
        return self._has_square_labels and self._finder.is_time_first is None and not are_labels

    def begin_pass(self, stream_batch_size: int | None) -> None:
        """`stream_batch_size` is that of a loader over an `IterableDataset`."""
        self._stream_batch_size = stream_batch_size
        self.task_evidence.batches = self.task_evidence.restored_batches = 0

    def unflatten(self, step: StepPredictions, batch: Any, num_samples: int | None) -> StepPredictions:
        """`step` with one entry for each sample on the first axis, or else as it is."""
        is_plain = step.target.shape[:1] == (num_samples,) and not (self._is_first_batch or self._finder.layouts)
        evidence = self.task_evidence
        evidence.batches += step.target.numel() > 0 and (step.preds.ndim == 1 or not evidence.is_declared)
        if not (is_plain or self._is_off) and self._can_be_rows(step):
            # Batches can hold anything. A target that is really wrong gets its error from the reader.
            with suppress(RuntimeError, IndexError, TypeError):
                step = self._unflatten(step, batch, num_samples)
        self._is_first_batch = False
        return step

    def _can_be_rows(self, step: StepPredictions) -> bool:
        preds, target = step.preds, step.target
        if not (0 < target.ndim <= preds.ndim <= 2 and is_readable(preds) and is_readable(target)):
            return False
        # The restored shapes have their classes last, and a single score on no class axis at all.
        other_class_dim = 1 if _num_columns(preds) > 1 else -1
        has_same_rows = len(preds) == len(target) and _num_columns(target) in (1, _num_columns(preds))
        return has_same_rows and self._given.get("class_dim") != other_class_dim

    def _unflatten(self, step: StepPredictions, batch: Any, num_samples: int | None) -> StepPredictions:
        target = as_tensor(step.target)
        tensors = {path: as_tensor(tensor) for path, tensor in named_tensors(batch) if not tensor.is_complex()}
        sizes = {num_samples} if num_samples else {len(tensor) for tensor in tensors.values() if tensor.ndim}
        has_row_each = len(target) in sizes
        if has_row_each and not self._finder.layouts and not self._is_masked_by_chance(step, tensors):
            # Only a first batch can say that later ones are multilabel. A stream would be searched at every step.
            self._is_off = _num_columns(target) > 1 or (self._is_first_batch and not num_samples)
            return step

        if _num_columns(step.preds) > 1:
            step = self._with_classes_last(step)
        has_matrix = any(tensor.ndim == 2 and tensor.numel() >= len(target) for tensor in tensors.values())
        may_be_labels = step.preds.ndim == 1 and has_matrix and self.task_evidence.cells is not Cells.TOKENS
        is_large = len(target) > _MAX_MASKED_ROWS and not may_be_labels
        layouts = self._finder.update(target, tensors, trusts_shapes=True, allows_masks=not is_large)
        has_row_ids = not has_row_each and has_ids_for_rows(step)
        num_samples = num_samples or self._count_samples(layouts, tensors, batch)
        if layouts and num_samples and num_samples > 1:
            self._has_square_labels |= _is_square(tensors[layouts[0].path], num_samples)
        if step.preds.ndim == 1:
            matrix = self._labels.restore(step, layouts, tensors, None if has_row_ids else num_samples)
            if matrix is not None:
                self._has_restored = True
                if self.task_evidence.cells is Cells.LABELS:
                    self._axis_warning = None
                return matrix

        is_masked = bool(layouts and layouts[0].masks)
        if (is_large and not layouts) or (is_masked and tensors[layouts[0].path].numel() > _MAX_MASKED_ROWS):
            self._is_off = self.task_evidence.cells is not Cells.LABELS
            return step
        restored = None
        if layouts and num_samples and not has_row_ids:
            restored = self._as_tokens(step, layouts, tensors, num_samples)
        self._has_restored |= restored is not None
        self._failed_searches += restored is None
        self._is_off = has_row_ids or (self._failed_searches >= _MAX_FAILED_SEARCHES and not self._has_restored)
        return restored or step

    def _count_samples(self, layouts: list[RowLayout], tensors: Tensors, batch: Any) -> int | None:
        """Without a sampler: the size of the labels on their axis of samples."""
        path = layouts[0].path if layouts else self.task_evidence.path
        if path is None or path not in tensors:
            return None
        shape = tensors[path].shape
        if self._stream_axis is None and layouts:
            self._stream_axis = _sample_axis_of_stream(layouts[0], tensors, batch, self._stream_batch_size)
            is_in_doubt = self._stream_axis is None and not (shape[0] == shape[1] == self._stream_batch_size)
            if is_in_doubt or self._stream_axis == 0:
                self._axis_warning = _UNCLEAR_AXIS.format(shape=tuple(shape)) if is_in_doubt else None
        return shape[self._stream_axis or 0]

    def _is_masked_by_chance(self, step: StepPredictions, tensors: Tensors) -> bool:
        """Whether a mask of the first batch happens to leave as many rows as there are samples."""
        target = as_tensor(step.target)
        if not self._is_first_batch or step.extras or has_row_for_each_sample(target, tensors, columns_count=False):
            return False
        layouts = self._finder.update(target, tensors)
        masked = [layout for layout in layouts if layout.masks and not layout.selects_by_label]
        self._finder.layouts = [layout for layout in masked if not (layout.renames or layout.is_far_fetched)]
        return bool(self._finder.layouts)

    def _with_classes_last(self, step: StepPredictions) -> StepPredictions:
        """With the options that say of the restored shapes what is plain for the rows."""
        inferred = {**step.inferred_options, "class_dim": -1}
        if step.preds.shape == step.target.shape and "num_classes" not in self._given:
            inferred.setdefault("task", "multilabel")
        return step._replace(inferred_options=inferred)

    def _as_tokens(
        self, step: StepPredictions, layouts: list[RowLayout], tensors: Tensors, num_samples: int
    ) -> StepPredictions | None:
        """None for rows that are whole samples or the nodes of graphs, and where the samples are in doubt."""
        target = as_tensor(step.target)
        layout = layouts[0]
        axis = self._finder.sample_axis(layout, target, tensors, num_samples)
        is_in_order = not layout.masks and axis == (0 if layout.order == "rows" else 1)
        are_samples = layout.labels(tensors).numel() == num_samples * _num_columns(target) and not self._has_restored
        is_too_large = not is_in_order and _num_columns(step.preds) > _MAX_CLASSES_COPIED
        is_multilabel = self._given.get("task") == "multilabel" or "num_labels" in self._given
        is_single_label = is_multilabel and _num_columns(step.preds) == 1
        if axis is None or are_samples or is_too_large or is_single_label or self._finder.may_be_chance:
            return None

        def samples_of(layout: RowLayout) -> Tensor | None:
            return next(self._finder.samples_of_rows(layout, target, tensors, num_samples), None)

        # Labels that are all equal fit any order, and the usual one is taken. Between masks there is no usual one.
        may_guess = not layout.masks and (layout.view == "whole" or not any(other.masks for other in layouts))
        if layout.masks and layout.order == "rows" and any(other.order != "rows" for other in layouts):
            in_usual_order = [samples_of(other) for other in layouts if other.order == "rows"]
            known = [samples.cpu() for samples in in_usual_order if samples is not None]
            may_guess = all(torch.equal(samples, known[0]) for samples in known)
        if not self._finder.settle(samples_of, len(target) if num_samples > 1 else 0, may_guess) and not may_guess:
            return None
        positions = None if is_in_order else torch.arange(num_samples, device=target.device)
        samples = None if positions is None else layout.samples_along(axis, positions, target, tensors)
        return group_rows(step, layout, tensors, num_samples, samples)


def _is_square(labels: Tensor, num_samples: int) -> bool:
    return labels.shape[:2] == (num_samples, num_samples) and labels.numel() == num_samples**2


def _num_columns(rows: Tensor) -> int:
    return rows.shape[1:].numel()


def _sample_axis_of_stream(layout: RowLayout, tensors: Tensors, batch: Any, batch_size: int | None) -> int | None:
    """The axis of the labels that has the loader's batch size, that of a vector in the batch, or no padding."""
    labels = tensors[layout.path]
    if labels.ndim == 1 or (labels.ndim > 2 and labels.shape[1] == 1 and batch_size != 1):
        return 0
    sizes = labels.shape[:2]
    values = [value for _, value in named_values(batch)]
    lengths = {len(value) for value in values if isinstance(value, list) or getattr(value, "ndim", 0) == 1}
    signs = [[size in lengths for size in sizes]]
    if batch_size:
        signs.insert(0, [size == batch_size for size in sizes])
        signs.append([size < batch_size for size in sizes])
    if labels.ndim == 2:
        is_real = (
            layout.mask(labels.shape, tensors) if layout.mask_axes == 2 and layout.view == "whole" else labels >= 0
        )
        signs.append([is_surely_padding(is_real), is_surely_padding(is_real.T)])
    else:  # Images have their samples first.
        signs.append([True, False])
    return next((fits.index(True) for fits in signs if fits[0] != fits[1]), None)
