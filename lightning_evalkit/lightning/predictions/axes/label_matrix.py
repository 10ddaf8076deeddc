"""Puts the scores of `logits[known]` back into their matrix `(N, L)`, so that each label is evaluated by itself."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_evalkit.batches.contents import as_tensor
from lightning_evalkit.batches.row_layouts import RowLayout, RowLayoutFinder, Tensors
from lightning_evalkit.lightning.predictions.axes.labels_or_tokens import find_label_tensor, meaning_of_cells
from lightning_evalkit.lightning.predictions.axes.rows_by_sample import (
    as_rows,
    both_masks,
    has_one_for_each_row,
    scatter_rows,
)
from lightning_evalkit.lightning.predictions.step_predictions import StepPredictions

_SAY_WHERE = 'name the whole tensors: EvalCallback(preds="<submodule>", target={key}, mask="<key>")'
_VECTOR = "The step's scores are a vector, and its target seems to be taken from batch[{key}] of shape {shape}. "
_READ_AS_LABELS = (
    f"{_VECTOR}They are read as a multilabel task. If each score is a separate prediction, as for a token, set "
    'task="binary".'
)
_READ_AS_TOKENS = (
    f'{_VECTOR}They are read as one binary task, as for tokens. If that is right, set task="binary". If each column '
    'is a label of its own, set task="multilabel".'
)
_NOT_RESTORED = (
    f"{_VECTOR}They are read as one binary task, because it is unclear which label each belongs to. If there is only "
    f'one, set task="binary". Otherwise {_SAY_WHERE}.'
)
_BATCH_LEFT_OUT = (
    f"{_VECTOR}They are read as a multilabel task, but in some batches it is unclear which label each belongs to, and "
    f'those batches do not count. If they are the scores of tokens, set task="binary". Otherwise {_SAY_WHERE}.'
)
_MASK_UNCLEAR = (
    f"{_VECTOR}Several masks of the batch would select that target, so some scores may count for another label. To be "
    f"sure, {_SAY_WHERE}."
)


class LabelMatrixRestorer:
    """Serves one loader whose step gives a vector of scores. Its first batch decides the task for all others."""

    def __init__(self, given: Mapping[str, Any], finder: RowLayoutFinder) -> None:
        self._given = given
        self._finder = finder
        # The path and the shape of the first batch's labels, if they are read as a multilabel task.
        self._matrix: tuple[str, torch.Size] | None = None
        self._is_decided = False
        self._lasting_warning: str | None = None
        # A later batch may clear these.
        self._task_warning: str | None = None
        self._mask_warning: str | None = None

    @property
    def is_multilabel(self) -> bool:
        return self._matrix is not None

    @property
    def warning(self) -> str | None:
        return self._lasting_warning or self._task_warning or self._mask_warning

    def decide(
        self, step: StepPredictions, layouts: list[RowLayout], tensors: Tensors, may_restore: bool
    ) -> StepPredictions:
        """Choose the task in the first batch, and check it in the first that has a mask. Adds the description."""
        layout = next(iter(_of_matrix(layouts, tensors)), None)
        if self._is_decided or (layout is not None and not (may_restore or layout.masks)):
            return step
        if layout is None:
            path = find_label_tensor(step, layouts, tensors, self._given)
            if path is not None and not self.is_multilabel:
                self._lasting_warning = _message(_NOT_RESTORED, path, tensors[path].shape)
            self._is_decided = path is not None or any(layout.masks for layout in layouts)
            return step

        shape = tensors[layout.path].shape
        meaning = meaning_of_cells(step, layout, tensors, self._given)
        # A weight for each score fits no multilabel task, whose labels share one.
        may_restore &= not has_one_for_each_row(step.extras.get("weights"), step) or len(step.target) == shape[0]
        if may_restore and meaning.are_labels:
            self._matrix = layout.path, shape
            if not self._given.keys() & {"task", "num_labels"}:
                sentences = [step.description, _message(_READ_AS_LABELS, layout.path, shape)]
                step = step._replace(description=" ".join(filter(None, sentences)))
        self._task_warning = None
        if meaning.are_labels and not self.is_multilabel:
            self._lasting_warning = _message(_NOT_RESTORED, layout.path, shape)
        elif meaning.are_labels != self.is_multilabel or not meaning.is_clear:
            self._task_warning = _message(
                _READ_AS_LABELS if self.is_multilabel else _READ_AS_TOKENS, layout.path, shape
            )
        self._is_decided = bool(layout.masks) and (meaning.is_clear or not self.is_multilabel)
        return step

    def restore(self, step: StepPredictions, layouts: list[RowLayout], tensors: Tensors) -> StepPredictions:
        """The step as two matrices and a mask."""
        assert self._matrix is not None
        path, first_shape = self._matrix
        step = step._replace(inferred_options={**step.inferred_options, "task": "multilabel"})
        layouts = [layout for layout in _of_matrix(layouts, tensors) if tensors[layout.path].shape[1] == first_shape[1]]
        if not layouts:
            self._lasting_warning = _message(_BATCH_LEFT_OUT, path, first_shape)
            return _without_cells(step, len(tensors.get(path, step.target)), first_shape[1])

        def cells_of(layout: RowLayout) -> Tensor:
            labels = tensors[layout.path]
            return layout.flatten(torch.arange(labels.numel(), device=labels.device).view(labels.shape), tensors)

        self._finder.layouts = layouts
        is_settled = self._finder.settle(cells_of, len(step.target), may_guess=True)
        self._mask_warning = (
            None if is_settled and not self._finder.may_be_chance else _message(_MASK_UNCLEAR, path, first_shape)
        )
        layout = layouts[0]
        shape = tensors[layout.path].shape
        cells = cells_of(layout) if layout.masks else None

        def as_matrix(values: Tensor) -> Tensor:
            return (values if cells is None else scatter_rows(values, cells, shape.numel())).reshape(shape)

        extras = dict(step.extras)
        mask = as_rows(extras.get("mask"), step, layout, tensors, shape[0])
        if mask is not None:
            extras["mask"] = as_matrix(mask)
        target = as_matrix(step.target)
        if layout.masks:
            is_known = layout.mask(shape, tensors).reshape(len(target), -1).expand(shape).to(target.device)
            extras["mask"] = both_masks(is_known, extras.get("mask"))
            if not layout.renames:  # The unknown labels help to find a sampler's padding.
                target = torch.where(is_known, target, tensors[layout.path].to(target))
        return step._replace(preds=as_matrix(step.preds), target=target, extras=extras)


def _of_matrix(layouts: list[RowLayout], tensors: Tensors) -> list[RowLayout]:
    """Those that take cells of a matrix row by row, and do not select them for being 0 or for being 1."""
    return [
        layout
        for layout in layouts
        if (layout.view, layout.order, tensors[layout.path].ndim) == ("whole", "rows", 2)
        and tensors[layout.path].shape[1] > 1
        and not layout.selects_by_label
    ]


def _without_cells(step: StepPredictions, num_samples: int, num_labels: int) -> StepPredictions:
    """A batch in the form of the others, of which nothing counts."""
    preds = as_tensor(step.preds).new_zeros(num_samples, num_labels)
    extras = {**step.extras, "mask": torch.zeros_like(preds, dtype=torch.bool)}
    return step._replace(preds=preds, target=preds.to(step.target.dtype), extras=extras)


def _message(template: str, path: str, shape: torch.Size) -> str:
    return template.format(key=path if path.isdigit() else f'"{path}"', shape=tuple(shape))
