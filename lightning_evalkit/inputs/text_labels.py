"""Turns labels that are given by name, such as "cat", into the indices of `class_names`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lightning_evalkit import arrays
from lightning_evalkit.inputs.conversion import convert_mask
from lightning_evalkit.inputs.mask import mask_for_target
from lightning_evalkit.messages import counted, listed
from lightning_evalkit.options import Options


def holds_text(value: Any) -> bool:
    """Whether an argument of `update` has any string. It costs a tensor, or a list of numbers, next to nothing."""
    if isinstance(value, torch.Tensor):
        return False
    while isinstance(value, list | tuple) and value:
        value = value[0]
    if isinstance(value, str):
        return True
    if not hasattr(value, "dtype") or isinstance(value, torch.Tensor):
        return False
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        return False
    return array.dtype.kind in "UT" or (array.dtype.kind == "O" and any(isinstance(item, str) for item in array.flat))


def in_class_order(value: Any, class_names: Sequence[str] | None) -> Any:
    """A DataFrame whose columns are the classes, in the order of `class_names`. Anything else as it is."""
    if class_names is None or not hasattr(value, "columns"):
        return value
    by_name = {str(column): column for column in value.columns}
    return value[[by_name[name] for name in class_names]] if by_name.keys() == set(class_names) else value


def text_to_indices(argument: str, value: Any, mask: Any, options: Options) -> np.ndarray:
    """`argument` is "preds" or "target". Where `mask` is false, anything can stand."""
    class_names = _class_names(argument, options)
    items = np.asarray(value, dtype=object)
    index_of = {name: index for index, name in enumerate(class_names)}
    indices = np.array([index_of.get(item, -1) if isinstance(item, str) else -1 for item in items.flat], np.int64)
    indices = indices.reshape(items.shape)

    is_unknown = indices < 0
    if mask is not None and is_unknown.any():
        on_host = arrays.to_numpy(convert_mask(mask, indices))
        is_unknown = is_unknown & (mask_for_target(on_host, items.shape or (1,)) != 0).reshape(items.shape)
    if is_unknown.any():
        raise ValueError(_unknown_message(argument, items[is_unknown].tolist(), class_names))
    return np.where(indices < 0, 0, indices)


def _class_names(argument: str, options: Options) -> Sequence[str]:
    if options.task == "multilabel" or options.num_labels:
        raise ValueError(f"{argument} holds text, but a multilabel task takes a column of 0 and 1 for each label.")
    if argument == "preds" and options.scores:
        raise ValueError(f"scores={options.scores!r}, but preds holds text. Pass the scores, or remove the option.")
    if options.class_names is None or len(options.class_names) < 2:
        raise ValueError(
            f"{argument} must hold real numbers, but holds text. For labels by name, list all classes in the order "
            "of the model's outputs, as in class_names=['cat', 'dog']. evaluate(preds, target) finds them by itself."
        )
    return options.class_names


def _unknown_message(argument: str, unknown: list[Any], class_names: Sequence[str]) -> str:
    if any(isinstance(item, list | tuple | np.ndarray) for item in unknown):
        return f"{argument} has sequences of different lengths. Pad them and give a mask, or use evaluate()."
    texts = sorted({str(item) for item in unknown if isinstance(item, str)})
    if texts:
        return (
            f"{argument} has {listed(texts)}, but class_names has {listed(class_names, 10)}. Correct one of them, or "
            "leave these places out with a mask."
        )
    return (
        f"{argument} holds text, and {counted(len(unknown), 'value')} that are missing or no text, such as "
        f"{unknown[0]!r}. Give each a name from class_names, or leave these places out with a mask."
    )
