"""Reads the labels to stratify by and the groups, and numbers them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from lightning_evalkit.messages import counted, listed
from lightning_evalkit.progress import progress

LABEL_KEYS = ("target", "targets", "labels", "label", "y")


@dataclass(frozen=True)
class SampleLabels:
    """The labels to stratify by."""

    # The class of each sample as 0, 1, 2 and so on. For a multilabel sample, it stands for the rarest label.
    classes: np.ndarray
    # Only in a multilabel task: a bool for each sample and label.
    multi_hot: np.ndarray | None = None


def read_labels(dataset: Any, stratify: Any, nan_is_unknown: bool = False) -> SampleLabels | None:
    """The labels that `stratify` asks for, or None if the folds are not stratified."""
    if stratify is False or stratify is None:
        return None
    labels = _dataset_labels(dataset) if stratify is True else _as_array(stratify)
    if labels is None:
        return None
    if nan_is_unknown and labels.dtype.kind == "f":
        # An unknown label of several is not a positive. Samples of unknown class are spread like a class.
        has_several_labels = labels.size > len(labels)
        labels = np.where(np.isnan(labels), 0 if has_several_labels else -1, labels)
    if _is_multi_hot(labels):
        multi_hot = labels == 1
        classes = _as_integers(_rarest_label(multi_hot), len(dataset), "stratify")
        is_one_hot = (multi_hot.sum(axis=1) == 1).all()
        return SampleLabels(classes, None if is_one_hot else multi_hot)
    if stratify is True and labels.size != len(labels):
        return None
    return SampleLabels(_as_integers(labels, len(dataset), "stratify"))


def read_units(groups: Any, group_numbers: np.ndarray) -> np.ndarray:
    """The user's own names for the groups where they are integers or strings, and otherwise their numbers."""
    names = _as_array(groups).reshape(-1)
    if names.dtype.kind == "O" and all(isinstance(name, str) for name in names):
        names = names.astype(str)
    return names if names.dtype.kind in "iuU" and len(names) == len(group_numbers) else group_numbers


def read_groups(groups: Any, num_samples: int) -> np.ndarray | None:
    """The group of each sample as 0, 1, 2 and so on, or None without groups."""
    if groups is None:
        return None
    return _as_integers(_as_array(groups), num_samples, "groups")


def _is_multi_hot(labels: np.ndarray) -> bool:
    """Whether each sample has a row of zeros and ones, as one-hot and multilabel targets do."""
    return labels.ndim == 2 and labels.shape[1] > 1 and bool(np.isin(labels, (0, 1)).all())


def _rarest_label(multi_hot: np.ndarray) -> np.ndarray:
    """Each sample's rarest label, which is the one that a fold could lack. -1 for a sample without labels."""
    label_counts = multi_hot.sum(axis=0)
    above_any_count = len(multi_hot) + 1
    rarest = np.where(multi_hot, label_counts, above_any_count).argmin(axis=1)
    return np.where(multi_hot.any(axis=1), rarest, -1)


def _as_integers(values: np.ndarray, num_samples: int, option: str) -> np.ndarray:
    """Number the distinct values in sorted order. `option` names the argument in errors."""
    if values.shape not in ((num_samples,), (num_samples, 1)):
        raise ValueError(
            f"`{option}` has shape {values.shape}, but the dataset has {counted(num_samples, 'sample')}. "
            "Give one value per sample."
        )
    if values.dtype.kind == "f" and (values != np.round(values)).any():
        alternative = "pass stratify=False" if option == "stratify" else "leave it out"
        raise ValueError(
            f"The values for `{option}` include fractions or NaN, which are not categories. "
            f"Give one integer or string per sample, or {alternative}."
        )
    if values.dtype == object:
        values = values.astype(str)
    _, integers = np.unique(values, return_inverse=True)
    return integers.ravel()


def _as_array(values: Any) -> np.ndarray:
    if not isinstance(values, torch.Tensor):
        return np.asarray(values)
    values = values.detach().cpu()
    if values.is_floating_point():
        # NumPy has no bfloat16.
        values = values.double()
    return values.numpy()


def _dataset_labels(dataset: Any) -> np.ndarray | None:
    """The labels of all samples. None if they are masks, or rows of different lengths."""
    if type(dataset) is TensorDataset and len(dataset.tensors) == 2:
        target_tensor = dataset.tensors[1]
        return _as_array(target_tensor) if target_tensor.ndim <= 2 else None
    if type(dataset) is Subset and type(dataset.dataset) is TensorDataset:
        labels = _dataset_labels(dataset.dataset)
        return None if labels is None else labels[_as_array(dataset.indices)]
    # torchvision's datasets have `targets`, which saves reading every image.
    targets = getattr(dataset, "targets", None)
    if isinstance(targets, list) and len(targets) == len(dataset) and isinstance(targets[0], int):
        return np.array(targets)
    return _read_each_label(dataset)


def _read_each_label(dataset: Any) -> np.ndarray | None:
    labels: list[np.ndarray] = []
    for index in progress(range(len(dataset)), len(dataset), "Reading labels to stratify by"):
        label = _as_array(_label_in(dataset[index]))
        labels.append(label)
        if label.ndim > 1 or label.shape != labels[0].shape:
            return None
    return np.stack(labels)


def _label_in(sample: Any) -> Any:
    if isinstance(sample, Mapping):
        keys = [key for key in LABEL_KEYS if key in sample]
        if len(keys) == 1:
            return sample[keys[0]]
    elif isinstance(sample, tuple | list) and len(sample) == 2 and not isinstance(sample[1], Mapping):
        return sample[1]
    raise ValueError(
        f"Cannot find the label to stratify by in a sample of the dataset, which is a {type(sample).__name__}. "
        f"A sample must be a pair (input, label), or a dict with exactly one of the keys {listed(LABEL_KEYS)}. "
        "For other samples, pass stratify=labels with one label per sample, or stratify=False."
    )
