"""Puts the scores of `logits[known]` back into their matrix `(N, L)`, so that each label can be evaluated by itself."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_evalkit.batches.contents import as_tensor
from lightning_evalkit.batches.masks import looks_like_padding
from lightning_evalkit.batches.row_layouts import RowLayout, RowLayoutFinder, Tensors
from lightning_evalkit.lightning.predictions.axes.labels_or_tokens import Cells, find_label_tensor, meaning_of_cells
from lightning_evalkit.lightning.predictions.axes.last_layers import LastLayers
from lightning_evalkit.lightning.predictions.axes.rows_by_sample import as_rows, both_masks, scatter_rows
from lightning_evalkit.lightning.predictions.axes.task_choice import TaskEvidence
from lightning_evalkit.lightning.predictions.step_predictions import StepPredictions


class LabelMatrixRestorer:
    """Serves one loader whose step gives a vector of scores.

    Unless the user has named the task, a restored step is a binary one of shape `(N, 1, L, 1)`, which `as_multilabel`
    turns into the other task. Both are evaluated, and `choose_task` picks one at the end of the pass.
    """

    def __init__(self, given: Mapping[str, Any], finder: RowLayoutFinder, last_layers: LastLayers) -> None:
        self._last_layers = last_layers
        self._given = given
        self._finder = finder
        self.evidence = TaskEvidence(is_declared=given.get("task") == "multilabel" or "num_labels" in given)
        # Whether no later batch can change what the cells mean.
        self._is_decided = False
        self._has_looked_for_labels = False

    def restore(
        self, step: StepPredictions, layouts: list[RowLayout], tensors: Tensors, num_samples: int | None
    ) -> StepPredictions | None:
        """None for tokens, and where the batch does not show the matrix. `num_samples` is None to only look."""
        evidence = self.evidence
        of_matrix = _of_matrix(layouts, tensors)
        if of_matrix:
            self._look_at_cells(step, of_matrix[0], tensors, num_samples)
        elif evidence.path is None and not self._has_looked_for_labels:
            path = find_label_tensor(step, layouts, tensors, self._given)
            self._has_looked_for_labels = path is not None or any(layout.masks for layout in layouts)
            if path is not None:
                evidence.path, evidence.shape, evidence.has_hidden_mask = path, tuple(tensors[path].shape), True
        are_tokens = evidence.cells is Cells.TOKENS and not evidence.is_declared
        if evidence.cells is None or are_tokens or num_samples is None:
            return None

        # A step may change some labels, and still select them as in the earlier batches.
        candidates = of_matrix or self._with_as_many_cells(self._finder.layouts, step, tensors)
        if candidates:
            self._finder.layouts = candidates
            evidence.mask_is_unclear = not self._settle_mask(step, tensors)
            evidence.has_guessed_mask |= not of_matrix
            evidence.restored_batches += bool(len(step.target))
            step = _as_matrix(step, candidates[0], tensors)
            return as_multilabel(step) if evidence.is_declared else step
        return _without_cells(step, num_samples, evidence.shape[1]) if evidence.is_declared else None

    def _look_at_cells(
        self, step: StepPredictions, layout: RowLayout, tensors: Tensors, num_samples: int | None
    ) -> None:
        """In the first batch, and in those with a mask until one leaves no doubt. This waits for the device."""
        evidence = self.evidence
        shape = tuple(tensors[layout.path].shape)
        if evidence.cells is not None and shape[1] != evidence.shape[1] and not evidence.is_declared:
            # Only tokens vary in number.
            evidence.cells, evidence.is_clear, self._is_decided = Cells.TOKENS, True, True
        is_time_first = num_samples and self._finder.sample_axis(layout, step.target, tensors, num_samples) == 1
        may_change = is_time_first and evidence.cells is not Cells.TOKENS and not evidence.is_declared
        if not may_change and (self._is_decided or (evidence.cells is not None and not layout.masks)):
            return
        cells, is_clear = meaning_of_cells(step, layout, tensors, self._given, self._last_layers)
        if is_time_first and cells is not Cells.TOKENS and not evidence.is_declared:
            # The rows may also be the nodes of as many graphs as there are labels.
            cells, is_clear = Cells.TOKENS, layout.mask_axes < 2 or looks_like_padding(layout.mask(shape, tensors).T)
        if evidence.cells is Cells.TOKENS and cells is not Cells.TOKENS:
            cells, is_clear = Cells.TOKENS, is_clear and cells is not Cells.LABELS
        evidence.path, evidence.shape, evidence.cells, evidence.is_clear = layout.path, shape, cells, is_clear
        self._is_decided = bool(layout.masks) and cells is not Cells.EITHER

    def _with_as_many_cells(self, layouts: list[RowLayout], step: StepPredictions, tensors: Tensors) -> list[RowLayout]:
        if self.evidence.cells is not Cells.LABELS or not all(layout.path in tensors for layout in layouts):
            return []
        return [layout for layout in _of_matrix(layouts, tensors) if len(_cells_of(layout, tensors)) == len(step.preds)]

    def _settle_mask(self, step: StepPredictions, tensors: Tensors) -> bool:
        finder = self._finder
        is_settled = finder.settle(lambda layout: _cells_of(layout, tensors), len(step.target), may_guess=True)
        return is_settled and not finder.may_be_chance


def as_multilabel(step: StepPredictions) -> StepPredictions:
    """A step that `is_label_matrix`, as a multilabel task. Nothing is copied."""
    extras = dict(step.extras)
    for name in ("mask", "weights"):
        if getattr(extras.get(name), "shape", None) == step.target.shape:
            extras[name] = extras[name][:, 0, :, 0]
    return step._replace(
        preds=step.preds[:, 0, :, 0],
        target=step.target[:, 0, :, 0],
        inferred_options={**step.inferred_options, "task": "multilabel"},
        extras=extras,
        is_label_matrix=False,
    )


def _of_matrix(layouts: list[RowLayout], tensors: Tensors) -> list[RowLayout]:
    """Those that take cells of a matrix row by row, and do not select them for being 0 or for being 1."""
    return [
        layout
        for layout in layouts
        if (layout.view, layout.order, tensors[layout.path].ndim) == ("whole", "rows", 2)
        and tensors[layout.path].shape[1] > 1
        and not layout.selects_by_label
    ]


def _cells_of(layout: RowLayout, tensors: Tensors) -> Tensor:
    """For each row of the step, its position in the flattened matrix."""
    labels = tensors[layout.path]
    return layout.flatten(torch.arange(labels.numel(), device=labels.device).view(labels.shape), tensors)


def _as_matrix(step: StepPredictions, layout: RowLayout, tensors: Tensors) -> StepPredictions:
    labels = tensors[layout.path]
    shape = (len(labels), 1, labels.shape[1], 1)
    cells = _cells_of(layout, tensors) if layout.masks else None

    def in_place(values: Tensor) -> Tensor:
        return (values if cells is None else scatter_rows(values, cells, labels.numel())).reshape(shape)

    extras = dict(step.extras)
    for name in ("mask", "weights"):
        rows = as_rows(extras.get(name), step, layout, tensors, len(labels))
        if rows is not None:
            extras[name] = in_place(rows)
    target = in_place(step.target)
    if layout.masks:
        is_known = layout.mask(labels.shape, tensors).reshape(len(labels), 1, -1, 1).expand(shape).to(target.device)
        extras["mask"] = both_masks(is_known, extras.get("mask"))
        if not layout.renames:  # The unknown labels help to find a sampler's padding.
            target = torch.where(is_known, target, labels.to(target).reshape(shape))
    return step._replace(preds=in_place(step.preds), target=target, extras=extras, is_label_matrix=True)


def _without_cells(step: StepPredictions, num_samples: int, num_labels: int) -> StepPredictions:
    """A batch in the form of the others, of which nothing counts."""
    preds = as_tensor(step.preds).new_zeros(num_samples, num_labels)
    extras = {**step.extras, "mask": torch.zeros_like(preds, dtype=torch.bool)}
    return step._replace(preds=preds, target=preds.to(step.target.dtype), extras=extras)
