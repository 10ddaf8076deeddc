"""Whether the flattened cells of a matrix `(N, L)` are the L labels of each sample, or its L tokens.

Labels make a multilabel task, and tokens a binary one. This reads one batch, and `task_choice.py` decides.
"""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

from torch import Tensor

from lightning_evalkit.batches.masks import is_surely_padding, looks_like_padding, without_ones
from lightning_evalkit.batches.row_layouts import RowLayout, Tensors
from lightning_evalkit.lightning.predictions.axes.last_layers import LastLayers
from lightning_evalkit.lightning.predictions.label_samples import is_zero_or_one
from lightning_evalkit.lightning.predictions.step_predictions import StepPredictions

# With no more columns than this, an input can have the same size by chance.
_FEW_COLUMNS = 16


class Cells(Enum):
    LABELS = auto()
    TOKENS = auto()
    # Nothing is missing but the ends of rows. Another batch may show more.
    EITHER = auto()
    # Nothing is missing, but the step seems to select its labels with a mask of the batch.
    ALL_KNOWN = auto()


def meaning_of_cells(
    step: StepPredictions, layout: RowLayout, tensors: Tensors, given: Mapping[str, Any], last_layers: LastLayers
) -> tuple[Cells, bool]:
    """For a vector of predictions whose target `layout` makes from a matrix.

    Also returns whether that is clear enough not to ask the user.
    """
    labels = tensors[layout.path]
    num_columns = labels.shape[1]
    if given.keys() & {"task", "num_labels"}:
        return (Cells.LABELS, False) if given.get("task", "multilabel") == "multilabel" else (Cells.TOKENS, True)
    num_classes = given.get("num_classes") or len(given.get("class_names") or ()) or None
    may_be_labels = layout.masks or (len(labels) > 1 and is_zero_or_one(labels))
    are_classes = not step.preds.is_floating_point() and (num_classes or not may_be_labels)
    if are_classes or num_classes not in (None, num_columns) or "num_classes" in step.inferred_options:
        return Cells.TOKENS, True

    inputs = [tensor for tensor in tensors.values() if tensor is not labels and tensor.shape[:1] == labels.shape[:1]]
    cells, is_clear = _meaning_by_batch(step, layout, tensors, inputs)
    has_output_for_each = last_layers.have_an_output_for_each(num_columns)
    if has_output_for_each is None:
        return cells, is_clear
    if not has_output_for_each:
        # Positions that no input has may also be a learned query for each label.
        has_positions = any(num_columns in tensor.shape[1:] and not is_zero_or_one(tensor) for tensor in inputs)
        return Cells.TOKENS, has_positions or (cells is Cells.TOKENS and is_clear)
    if cells is Cells.EITHER and not layout.masks and last_layers.are_selected_from:
        return Cells.ALL_KNOWN, True
    if cells in (Cells.LABELS, Cells.ALL_KNOWN):
        return cells, True
    # The batch looks like tokens, and the layer like labels. Without a selection, the step has flattened on purpose.
    return cells, is_clear and not (layout.masks and cells is Cells.TOKENS)


def _meaning_by_batch(
    step: StepPredictions, layout: RowLayout, tensors: Tensors, inputs: list[Tensor]
) -> tuple[Cells, bool]:
    """`inputs` are the batch's other tensors that have a row for each sample."""
    labels = tensors[layout.path]
    num_columns = labels.shape[1]
    has_token_ids = any(tensor.shape == labels.shape and _holds_token_ids(tensor) for tensor in inputs)
    has_embeddings = any(tensor.ndim in (3, 5) and tensor.shape[1] == num_columns for tensor in inputs)
    # A signal `(N, L)` or `(N, channels, L)` may have a label for each step, or as many values as there are labels.
    signals = [tensor for tensor in inputs if tensor.ndim in (2, 3) and tensor.shape[-1] == num_columns]
    signals = [tensor for tensor in signals if tensor.is_floating_point() and not is_zero_or_one(tensor)]
    is_long = num_columns > _FEW_COLUMNS

    if not layout.masks:
        # Flattening gives a view. Selecting or a cast gives a copy.
        target = step.uncopied_target
        is_view = target.device == labels.device and target.data_ptr() == labels.data_ptr()
        may_select = _has_mask_of_ones(labels, tensors)
        is_cast = target.dtype != labels.dtype
        if has_token_ids or (is_view and len(labels) > 1):
            return Cells.TOKENS, True
        if has_embeddings:
            return Cells.TOKENS, is_long or is_view or not may_select
        if len(labels) == 1:  # This is what `squeeze()` makes of one sample's labels.
            return Cells.LABELS, is_view or is_cast
        if signals and is_long:
            return Cells.TOKENS, is_cast and not may_select
        has_channels = any(tensor.ndim == 3 for tensor in signals)
        is_selected = may_select and not is_cast and is_zero_or_one(labels) and not has_channels
        return Cells.ALL_KNOWN if is_selected else Cells.EITHER, False
    selected = layout.mask(labels.shape, tensors).reshape(len(labels), -1).expand(labels.shape)
    is_padded = looks_like_padding(selected)
    if has_token_ids:
        return Cells.TOKENS, is_padded or not bool(labels.isnan().any())
    if has_embeddings:
        return Cells.TOKENS, is_padded or is_long or _ignores(labels)
    if signals and is_long:
        return Cells.TOKENS, is_padded
    if is_padded:
        return Cells.EITHER, bool(signals) and is_surely_padding(selected)
    if signals and (_ignores(labels) or any(tensor.ndim == 3 for tensor in signals)):
        return Cells.TOKENS, False
    return Cells.LABELS, False


def find_label_tensor(
    step: StepPredictions, layouts: list[RowLayout], tensors: Tensors, given: Mapping[str, Any]
) -> str | None:
    """For scores that come from no matrix: the path of a tensor that may hold several labels for them all the same."""
    if given.get("task") in ("binary", "multiclass") or not step.preds.is_floating_point():
        return None
    if layouts:
        paths = [layout.path for layout in layouts[:1] if layout.mask_axes > 1]
    else:
        is_selection = all(tensor.shape[:1] != step.target.shape for tensor in tensors.values())
        matrices = [path for path, tensor in tensors.items() if tensor.ndim == 2 and tensor.numel() > len(step.target)]
        # Zeros, ones, and a mark for unknown.
        paths = [path for path in matrices if is_selection and len(tensors[path].float().nan_to_num().unique()) <= 3]
    return next((path for path in paths if not _has_input_for_each_cell(path, tensors)), None)


def _has_input_for_each_cell(path: str, tensors: Tensors) -> bool:
    """As tokens have their ids or embeddings, and pixels their image."""
    labels = tensors[path]
    cells = without_ones(labels.shape[1:])
    for tensor in tensors.values():
        shape = without_ones(tensor.shape[1:])
        if tensor is labels or tensor.shape[:1] != labels.shape[:1]:
            continue
        if len(shape) > len(cells) and cells in (shape[: len(cells)], shape[-len(cells) :]):
            return True
        if shape == cells and (_holds_token_ids(tensor) or (len(cells) > 1 and not is_zero_or_one(tensor))):
            return True
    return not cells


def _has_mask_of_ones(labels: Tensor, tensors: Tensors) -> bool:
    return any(other is not labels and other.shape == labels.shape and (other == 1).all() for other in tensors.values())


def _holds_token_ids(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() and bool((tensor > 1).any())


def _ignores(labels: Tensor) -> bool:
    """Whether it has the filler that is usual for tokens."""
    return labels.dtype.is_signed and bool((labels == -100).any())
