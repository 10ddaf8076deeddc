"""Puts a step's flattened rows into one block for each sample."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_evalkit.batches.contents import as_tensor
from lightning_evalkit.batches.row_layouts import RowLayout, Tensors
from lightning_evalkit.lightning.predictions.step_predictions import StepPredictions


def group_rows(
    step: StepPredictions, layout: RowLayout, tensors: Tensors, num_samples: int, samples: Tensor | None
) -> StepPredictions:
    """The step in the shape `(samples, 1, rows, columns)`. Samples with fewer rows are filled up and masked.

    `samples` holds each row's sample. None if the rows come sample by sample, and then nothing is copied.
    The axis of size 1 keeps the rows from being read as classes or labels.
    """
    num_rows = len(step.target)
    width = num_rows // num_samples
    slots = None
    if samples is not None and layout.masks:
        counts = samples.bincount(minlength=num_samples)
        width = max(int(counts.max()), 1)
        slots = (torch.arange(width, device=samples.device) < counts[:, None]).flatten().nonzero().flatten()
        if (samples.diff() < 0).any():
            slots = slots[samples.argsort(stable=True).argsort()]
    elif samples is not None:
        slots = samples.argsort(stable=True).argsort()

    def grouped(rows: Tensor) -> Tensor:
        num_columns = rows.shape[1:].numel()
        if slots is not None:
            rows = scatter_rows(rows, slots, num_samples * width)
        return rows.reshape(num_samples, 1, width, num_columns)

    extras = dict(step.extras)
    for name in ("weights", "mask"):
        rows = as_rows(extras.get(name), step, layout, tensors, num_samples)
        if rows is not None:
            extras[name] = grouped(rows)
    if layout.masks:
        is_filled = grouped(torch.ones(num_rows, dtype=torch.bool, device=step.target.device))
        extras["mask"] = both_masks(is_filled, extras.get("mask"))
    return step._replace(preds=grouped(step.preds), target=grouped(step.target), extras=extras)


def scatter_rows(rows: Tensor, slots: Tensor, num_slots: int) -> Tensor:
    """The rows at these positions among zeros."""
    rows = as_tensor(rows)
    return rows.new_zeros(num_slots, *rows.shape[1:]).index_copy_(0, slots.to(rows.device), rows)


def as_rows(values: Any, step: StepPredictions, layout: RowLayout, tensors: Tensors, num_samples: int) -> Tensor | None:
    """Weights or a mask with one entry for each row, if they have one already or are shaped like the labels."""
    if values is None:
        return None
    values = as_tensor(values)
    num_rows = len(step.target)
    if values.ndim > 1 and values.shape == tensors[layout.path].shape:
        return layout.flatten(layout.view_like_labels(values), tensors).reshape(num_rows, *step.target.shape[1:])
    if values.shape[:1] == (num_rows,) and num_rows != num_samples:
        return values
    grid = layout.grid(step.target, tensors)
    is_for_tokens = values.ndim > 1 and values.shape[:2] == grid[:2] and values.numel() == torch.Size(grid).numel()
    return layout.flatten(values.reshape(grid), tensors) if is_for_tokens else None


def both_masks(is_filled: Tensor, mask: Any) -> Tensor:
    """`mask` is the user's: None, one value for each sample, or in the restored shape. Its values stay as they are."""
    if mask is None:
        return is_filled
    mask = as_tensor(mask).to(is_filled.device)
    if mask.ndim < is_filled.ndim:
        if mask.numel() != len(is_filled):
            return mask  # It fits nothing, and the reader says so.
        mask = mask.reshape(-1, *[1] * (is_filled.ndim - 1))
    return mask * is_filled


def has_ids_for_rows(step: StepPredictions) -> bool:
    """Whether the ids or a group name each row, which makes the rows the samples."""
    groups = step.extras.get("groups")
    columns = [step.extras.get("ids"), *(groups.values() if isinstance(groups, Mapping) else ())]
    return any(has_one_for_each_row(values, step) for values in columns)


def has_one_for_each_row(values: Any, step: StepPredictions) -> bool:
    shape = getattr(values, "shape", (len(values),) if isinstance(values, list | tuple) else ())
    return shape[:1] == step.target.shape[:1]
