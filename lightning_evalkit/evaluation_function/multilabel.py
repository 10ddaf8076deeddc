"""Tells a multilabel task from the others, and pairs its columns by name."""

import math
from typing import Any

import numpy as np

from lightning_evalkit.evaluation_function.classes import PADDING
from lightning_evalkit.evaluation_function.column_names import (
    column_names,
    match_columns,
    shuffled_indices,
    without_common_parts,
)
from lightning_evalkit.evaluation_function.encoding import (
    MISSING_PREDS_ADVICE,
    MISSING_TARGET_ADVICE,
    Encoded,
    Request,
)
from lightning_evalkit.evaluation_function.values import InputValues
from lightning_evalkit.messages import listed


def is_multilabel(preds: InputValues, target: InputValues, request: Request) -> bool:
    """Two tables of one shape are, unless their values show that they hold the classes of tokens."""
    options = request.options
    if options.task or options.num_labels:
        return options.task in (None, "multilabel")
    shape = target.array.shape
    are_tables = preds.array.shape == shape and len(shape) == 2 and shape[1] > 1 and target.lengths is None
    if not are_tables or preds.is_text or target.is_text or options.num_classes or request.pos_label is not None:
        return False
    if preds.names or target.names:
        return True
    is_padding = target.array == PADDING
    if not options.scores and preds.are_whole(~preds.missing):
        is_given = ~(preds.missing | target.missing | is_padding)
        if isinstance(request.ignored, int):
            is_given &= target.array != request.ignored
        predicted = [] if request.only_ranks_scores else preds.distinct(~preds.missing & (preds.array != PADDING))
        labels = {*target.distinct(is_given), *predicted} - {request.ignored}
        if not (labels <= {0, 1} or labels <= {-1, 1}):
            return False
    if is_padding.any():
        raise ValueError(
            f"preds and target have the shape {shape}, and target has {PADDING}, so its columns could be padded "
            f"tokens or labels. Set task='binary' or task='multilabel', with ignore_index={PADDING}."
        )
    return True


def encode_multilabel(preds: InputValues, target: InputValues, mask: np.ndarray | None, request: Request) -> Encoded:
    """The pipeline checks the shapes and the values."""
    if preds.is_text or target.is_text or target.lengths is not None:
        raise ValueError(
            "A multilabel task takes a column of 0 and 1 for each label, and not lists of labels. scikit-learn's "
            "MultiLabelBinarizer makes such columns."
        )
    if request.pos_label not in (None, 1) or isinstance(request.ignored, str):
        raise ValueError(
            "In a multilabel task each label is positive where it is 1, so pos_label and an ignore_index by name "
            "have no meaning. To choose some of the labels, pass labels=[...]."
        )
    if mask is None and request.ignored is None and not request.ignores_missing:
        target.check_nothing_is_missing(True, MISSING_TARGET_ADVICE)
        preds.check_nothing_is_missing(True, MISSING_PREDS_ADVICE)

    scores, names = _in_order_of_target(preds, target, request)
    truth = target.array
    uses_signs = request.ignored != -1 and mask is None and bool((np.abs(truth) == 1).all() and (truth == -1).any())
    if uses_signs:
        truth = truth > 0
        if not request.options.scores and (np.abs(scores) == 1).all():
            scores = scores > 0

    options: dict[str, Any] = {"ignore_index": math.nan if request.ignores_missing else request.ignored}
    class_names = request.options.class_names
    order = match_columns(names, class_names) if class_names and names else None
    if order not in (None, sorted(order or ())) and not (preds.names and target.names):
        named, other = ("preds", "target") if preds.names else ("target", "preds")
        raise ValueError(
            f"The columns of {named} are in another order than class_names, and those of {other} have no names, so "
            f"they could be in either. Give {other} as a DataFrame too, or put all in one order."
        )
    if order is not None and scores.shape == truth.shape:
        scores = scores[:, order]
        truth = truth[:, order]
        mask = mask[:, order] if mask is not None and mask.shape == truth.shape else mask
    elif names and not class_names:
        options["class_names"] = names
    has_scores = scores.dtype.kind == "f" or bool(request.options.scores) or request.only_ranks_scores
    return Encoded(scores, truth, mask, options, has_scores)


def _in_order_of_target(preds: InputValues, target: InputValues, request: Request) -> tuple[np.ndarray, list[str]]:
    """The predictions, and the names of the labels if any column has one."""
    if preds.array.ndim == 1:
        return preds.array, []
    of_preds = column_names(preds)
    of_target = column_names(target)
    if shuffled_indices(of_preds or of_target) and not (of_preds and of_target):
        # Columns without names count as 0, 1, 2 and so on.
        numbered = [str(index) for index in range(len(of_preds or of_target))]
        of_preds = of_preds or numbered
        of_target = of_target or numbered
    if not (of_preds and of_target):
        return preds.array, of_target or of_preds
    columns = match_columns(of_preds, of_target)
    if columns is None:
        raise ValueError(
            f"The columns of preds are {listed(of_preds, 10)}, but those of target are {listed(of_target, 10)}. They "
            "are matched by name, so give both the same names. To pair them by position, pass preds.to_numpy()."
        )
    if columns != sorted(columns) and request.has_threshold_per_label and not request.options.class_names:
        raise ValueError(
            "preds and target have their columns in different orders, so it is not clear which threshold belongs to "
            "which label. List the labels in the order of the thresholds: class_names=[...]."
        )
    in_order = [of_preds[position] for position in columns]
    if in_order == of_target or without_common_parts(in_order) == of_target:
        return preds.array[:, columns], of_target
    return preds.array[:, columns], without_common_parts(of_target)
