"""Brings the `mask` of a batch to the shape of its target's rows."""

from math import prod

import numpy as np

from lightning_evalkit import arrays
from lightning_evalkit.arrays import Array
from lightning_evalkit.inputs.shapes import Shape, squeezed_sample_shape
from lightning_evalkit.inputs.tasks import Task


def mask_as_rows(mask: Array, preds: Array, target: Array, task: Task, class_axis: int | None, num_rows: int) -> Array:
    """One value for each of the target's, whether `mask` has one per sample, row or cell. The values are not read."""
    library = arrays.library(mask)
    shape = tuple(mask.shape)
    target_shape = tuple(target.shape)
    num_samples = len(target)
    row_shape = _row_shape(tuple(preds.shape), class_axis) if task.labels_per_row > 1 else target_shape

    if len(mask) != num_samples:
        raise _shape_error(shape, row_shape, target_shape)
    mask = _with_axes_of(mask, target_shape)
    if _broadcasts(tuple(mask.shape), target_shape):
        return task.target_as_rows(library.broadcast_to(mask, target_shape), preds, class_axis, num_rows)
    if squeezed_sample_shape(shape) == squeezed_sample_shape(row_shape):
        return library.broadcast_to(mask.reshape(num_rows, 1), (num_rows, task.labels_per_row))
    raise _shape_error(shape, row_shape, target_shape)


def mask_for_target(mask: np.ndarray, target_shape: Shape) -> np.ndarray:
    """`mask` in the shape of a target that has one class in each row."""
    if len(mask) == target_shape[0]:
        reshaped = _with_axes_of(mask, target_shape)
        if _broadcasts(reshaped.shape, target_shape):
            return np.broadcast_to(reshaped, target_shape)
    raise _shape_error(mask.shape, target_shape, target_shape)


def _with_axes_of(mask: Array, target_shape: Shape) -> Array:
    """Adds or removes axes of size 1, if the mask has one value for each sample or for each target."""
    shape = tuple(mask.shape)
    if prod(shape) == target_shape[0]:
        return mask.reshape(target_shape[0], *[1] * (len(target_shape) - 1))
    if squeezed_sample_shape(shape) == squeezed_sample_shape(target_shape):
        return mask.reshape(target_shape)
    return mask


def _row_shape(preds_shape: Shape, class_axis: int | None) -> Shape:
    """Of a multilabel task: the shape without the labels."""
    sizes = list(preds_shape)
    del sizes[class_axis or 1]
    return tuple(sizes)


def _broadcasts(shape: Shape, to: Shape) -> bool:
    return len(shape) == len(to) and all(size in (1, wanted) for size, wanted in zip(shape, to, strict=True))


def _shape_error(shape: Shape, row_shape: Shape, target_shape: Shape) -> ValueError:
    units = {target_shape[:1]: "sample"}
    units.setdefault(row_shape, "token or pixel")
    units.setdefault(target_shape, "target")
    choices = ", or ".join(f"one per {unit}, {fitting}" for fitting, unit in units.items())
    return ValueError(
        f"mask has shape {shape}, which does not fit the target's shape {target_shape}. Its values are true where "
        f"something counts: give {choices}."
    )
