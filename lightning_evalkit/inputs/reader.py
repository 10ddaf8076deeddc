"""Turns the arguments of `update` into rows. It looks at shapes and types only, so it never waits for the device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_evalkit import arrays
from lightning_evalkit.arrays import Array
from lightning_evalkit.inputs.conversion import (
    convert_groups,
    convert_ids,
    convert_mask,
    convert_preds_and_target,
    convert_weights,
)
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.mask import mask_as_rows
from lightning_evalkit.inputs.one_hot import Axis, possible_axes
from lightning_evalkit.inputs.shapes import infer_task
from lightning_evalkit.inputs.text_labels import holds_text, in_class_order, text_to_indices
from lightning_evalkit.options import Options

# preds, target, weights, ids, groups, mask and unit, as the user gave them. A named tuple would cost a twentieth of a
# small update.
UpdateArguments = tuple[Any, ...]


class BatchLayout(NamedTuple):
    """How batches of one shape become rows."""

    input_format: InputFormat
    # The axis of the classes, for predictions of more than two dimensions.
    class_axis: int | None
    rows_per_sample: int
    # Batches with equal keys can share a buffer.
    buffer_key: tuple[Any, ...]
    one_hot_axes: tuple[Axis, ...]
    device: torch.device


class RawBatch(NamedTuple):
    """Rows whose values are not checked yet. They can be views of the user's tensors."""

    layout: BatchLayout
    # `[rows, columns]`
    preds: Array
    target: Array
    weights: Array | None
    ids: Array | None
    groups: dict[str, Array]
    # Like `target`.
    mask: Array | None = None
    units: Array | None = None

    @property
    def num_samples(self) -> int:
        return len(self.target) // self.layout.rows_per_sample

    def keep_samples(self, positions: Sequence[int]) -> RawBatch:
        """Only the samples at these positions, with all their rows."""
        index = np.asarray(positions, np.int64)

        def select(array: Array, rows_per_sample: int) -> Array:
            row_shape = array.shape[1:]
            by_sample = array.reshape(-1, rows_per_sample, *row_shape)
            return by_sample[arrays.to_device_of(index, array)].reshape(-1, *row_shape)

        rows_per_sample = self.layout.rows_per_sample
        return RawBatch(
            self.layout,
            select(self.preds, rows_per_sample),
            select(self.target, rows_per_sample),
            None if self.weights is None else select(self.weights, rows_per_sample),
            None if self.ids is None else select(self.ids, 1),
            {name: select(values, 1) for name, values in self.groups.items()},
            None if self.mask is None else select(self.mask, rows_per_sample),
            None if self.units is None else select(self.units, 1),
        )

    def to_host(self) -> RawBatch:
        """For checking at once: its layout still names the device."""
        names = ("preds", "target", "weights", "ids", "mask", "units")
        parts = {name: arrays.to_numpy(getattr(self, name)) for name in names if getattr(self, name) is not None}
        groups = {name: arrays.to_numpy(values) for name, values in self.groups.items()}
        return self._replace(**parts, groups=groups)  # type: ignore[arg-type]


class InputReader:
    """With `integers_are_scores`, no metric could use labels, so integers beside a 0/1 target are read as scores."""

    def __init__(self, options: Options, integers_are_scores: bool) -> None:
        self._options = options
        self._integers_are_scores = integers_are_scores
        # Most batches look like the one before. These hold its shapes and types, and its layout.
        self._last_batch: tuple[Any, BatchLayout] | None = None
        self._last_tensors: tuple[Any, BatchLayout] | None = None

    def read(self, arguments: UpdateArguments, known_axis: int | None) -> RawBatch | None:
        """None for an empty batch. `known_axis` is the class axis of earlier batches."""
        preds, target, weights, ids, groups, mask, unit = arguments
        no_extras = weights is None and ids is None and groups is None and mask is None and unit is None
        plain_tensors = type(preds) is torch.Tensor and type(target) is torch.Tensor
        if not (no_extras and plain_tensors):
            return self._read_anything(arguments, known_axis)

        # The common case, which must cost microseconds.
        signature = (preds.shape, target.shape, preds.dtype, target.dtype, preds.device, target.device, known_axis)
        if self._last_tensors is not None and self._last_tensors[0] == signature and preds.layout is torch.strided:
            layout = self._last_tensors[1]
            return _as_rows(layout, arrays.from_tensor(preds), arrays.from_tensor(target), None, None, {})
        batch = self._read_anything(arguments, known_axis)
        needed_no_conversion = preds.ndim and target.ndim and preds.device == target.device
        if batch is not None and needed_no_conversion:
            self._last_tensors = signature, batch.layout
        return batch

    def _read_anything(self, arguments: UpdateArguments, known_axis: int | None) -> RawBatch | None:
        preds, target, weights, ids, groups, mask, unit = arguments
        preds = in_class_order(preds, self._options.class_names)
        target = in_class_order(target, self._options.class_names)
        preds_are_text = holds_text(preds)
        target_is_text = holds_text(target)
        if preds_are_text:
            preds = text_to_indices("preds", preds, mask, self._options)
        if target_is_text:
            target = text_to_indices("target", target, mask, self._options)
        preds, target = convert_preds_and_target(preds, target)
        if 0 in target.shape and 0 in preds.shape:
            return None
        groups = {} if groups is None else convert_groups(groups, len(target))

        has_text = preds_are_text or target_is_text
        extras = (weights is not None, ids is not None, unit is not None, tuple(groups), has_text)
        signature = (preds.shape, target.shape, preds.dtype, target.dtype, arrays.device_of(preds), extras, known_axis)
        if self._last_batch is None or self._last_batch[0] != signature:
            self._last_batch = signature, self._infer_layout(preds, target, *extras, known_axis)
        layout = self._last_batch[1]

        if weights is not None:
            weights = convert_weights(weights, preds, layout.rows_per_sample)
            layout = layout._replace(buffer_key=(*layout.buffer_key, weights.dtype))
        if ids is not None:
            ids = convert_ids("ids", ids, len(target))
        batch = _as_rows(layout, preds, target, weights, ids, groups)
        if unit is not None:
            batch = batch._replace(units=convert_ids("unit", unit, len(target)))
        if mask is None:
            return batch

        mask = convert_mask(mask, preds)
        mask = mask_as_rows(mask, preds, target, layout.input_format.task, layout.class_axis, len(batch.target))
        layout = layout._replace(buffer_key=(*layout.buffer_key, "mask", mask.dtype))
        return batch._replace(layout=layout, mask=mask)

    def _infer_layout(
        self,
        preds: Array,
        target: Array,
        has_weights: bool,
        has_ids: bool,
        has_units: bool,
        groups: tuple[str, ...],
        has_text: bool,
        known_axis: int | None,
    ) -> BatchLayout:
        options = self._options
        if has_text and options.task is None and target.ndim > 1 and prod(preds.shape) == prod(target.shape):
            # Several names for a sample are those of its tokens. Zeros and ones in this shape would be labels.
            options = replace(options, task="binary" if len(options.class_names or ()) == 2 else "multiclass")
        could_be_labels = not arrays.is_float(preds) and not options.scores
        task, columns, axis = infer_task(tuple(preds.shape), tuple(target.shape), could_be_labels, options, known_axis)
        options.check_against(task.name, task.num_classes)

        if task.uses_threshold:
            one_per_label = could_be_labels and columns == task.labels_per_row
            integer_scores = one_per_label and self._integers_are_scores
            are_labels = one_per_label and not integer_scores
        else:
            integer_scores = False
            are_labels = axis is None
        input_format = InputFormat(
            task,
            score_columns=0 if are_labels else columns,
            ignore_index=options.ignore_index,
            declared_score_type=options.scores,
            declared_class_names=options.class_names,
            has_weights=has_weights,
            has_ids=has_ids,
            has_units=has_units,
            groups=groups,
            integer_scores=integer_scores,
        )
        rows_per_sample = prod(preds.shape[1:]) // columns
        one_hot_axes = possible_axes(tuple(target.shape), input_format, options)
        device = arrays.device_of(preds)
        buffer_key = (rows_per_sample, preds.dtype, target.dtype, device, one_hot_axes)
        class_axis = axis if preds.ndim > 2 else None
        return BatchLayout(input_format, class_axis, rows_per_sample, buffer_key, one_hot_axes, device)


def _as_rows(
    layout: BatchLayout, preds: Array, target: Array, weights: Array | None, ids: Array | None, groups: dict[str, Array]
) -> RawBatch:
    num_rows = preds.shape[0] * layout.rows_per_sample
    target = layout.input_format.task.target_as_rows(target, preds, layout.class_axis, num_rows)
    if layout.class_axis == 1:
        preds = arrays.library(preds).moveaxis(preds, 1, -1)
    return RawBatch(layout, preds.reshape(num_rows, -1), target, weights, ids, groups)
