"""Deals the samples of a dataset into folds."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset
from tqdm.auto import tqdm

from lightning_evalkit.messages import counted, warn

LABEL_KEYS = ("target", "targets", "labels", "label", "y")


def read_strata(dataset: Any, stratify: Any) -> np.ndarray | None:
    """One small integer per sample, to be spread evenly over the folds; None if there is none."""
    if stratify is False or stratify is None:
        return None
    labels = _labels_of(dataset) if stratify is True else _array(stratify)
    if labels is None:
        return None
    if labels.ndim == 2 and labels.shape[1] > 1 and np.isin(labels, (0, 1)).all():
        # One-hot or multilabel: a sample goes by its rarest label, the one that a fold could lack.
        positive = labels == 1
        rarity = np.where(positive, positive.sum(0), len(labels) + 1)
        labels = np.where(positive.any(1), rarity.argmin(1), -1)
    if stratify is True and labels.size != len(labels):
        return None
    return encode(labels, len(dataset), "stratify")


def encode(values: Any, size: int, option: str) -> np.ndarray:
    """Any labels or names as 0, 1, 2 and so on."""
    array = _array(values)
    if array.shape not in ((size,), (size, 1)):
        raise ValueError(
            f"`{option}` has shape {array.shape}, and the dataset has {counted(size, 'sample')}. "
            "Give one value per sample."
        )
    if array.dtype.kind == "f" and (array != np.round(array)).any():
        raise ValueError(
            f"`{option}` got fractions or NaN. Give one integer or string per sample, or leave it out (stratify=False)."
        )
    return np.unique(array.astype(str) if array.dtype == object else array, return_inverse=True)[1].ravel()


def deal_folds(size: int, k: int, strata: np.ndarray | None, groups: np.ndarray | None, seed: int) -> np.ndarray:
    """The fold of each sample."""
    units, noun = (size, "sample") if groups is None else (int(groups.max()) + 1, "group")
    if units < k:
        raise ValueError(f"{counted(units, noun)} cannot fill {k} folds. Lower k.")
    fold_of = _deal(size, k, strata, groups, seed)
    if strata is not None:
        present = np.bincount(np.unique(strata * k + fold_of) // k)
        if scarce := int((present < k).sum()):
            warn(
                f"{counted(scarce, 'class')} of {len(present):,} cannot be placed in each of the {k} folds. "
                "The folds' averages then cover different classes: rely on the pooled report, or lower k."
            )
    return fold_of


def _deal(size: int, parts: int, strata: np.ndarray | None, groups: np.ndarray | None, seed: int) -> np.ndarray:
    """The part of each sample. No part is empty if there are at least as many samples and groups as parts."""
    # NumPy promises this generator's stream for ever, so a folder can be resumed after an upgrade.
    random = np.random.RandomState(seed)
    strata = np.zeros(size, int) if strata is None else strata
    if groups is None:
        order = random.permutation(size)
        part = np.empty(size, int)
        part[order[np.argsort(strata[order], kind="stable")]] = np.arange(size) % parts
        return part

    groups = np.unique(groups, return_inverse=True)[1]
    sizes = np.bincount(groups)
    members = np.split(strata[np.argsort(groups, kind="stable")], sizes.cumsum()[:-1])
    totals = np.bincount(strata)
    shares, filled = np.zeros((parts, len(totals))), np.zeros(parts, int)
    part_of_group = np.empty(len(sizes), int)
    order = random.permutation(len(sizes))
    # Largest group first, each to the part that has the least of its classes.
    for group in order[np.argsort(-sizes[order], kind="stable")]:
        classes, counts = np.unique(members[group], return_counts=True)
        share = counts / totals[classes]
        best = np.lexsort((filled, (shares[:, classes] * share).sum(1)))[0]
        part_of_group[group] = best
        shares[best, classes] += share
        filled[best] += sizes[group]
    return part_of_group[groups]


def set_aside(
    indices: np.ndarray, fraction: float, strata: np.ndarray | None, groups: np.ndarray | None, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """`indices` as training and validation samples, stratified and grouped like the folds."""
    strata, groups = (None if values is None else values[indices] for values in (strata, groups))
    parts = min(round(1 / fraction), len(indices if groups is None else np.unique(groups)))
    if parts < 2:
        raise ValueError(
            "A fold has one sample or group to train on, so none can be set aside for validation. "
            "Pass val_fraction=0, or a larger k."
        )
    part = _deal(len(indices), parts, strata, groups, seed)
    chosen = part == np.abs(np.bincount(part) - fraction * len(indices)).argmin()
    return indices[~chosen], indices[chosen]


def _array(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        return (values.double() if values.is_floating_point() else values).numpy()
    return np.asarray(values)


def _labels_of(dataset: Any) -> np.ndarray | None:
    """None where a label is no single class or vector of flags: a mask, a row of tokens."""
    if type(dataset) is TensorDataset and len(dataset.tensors) == 2:
        return _array(dataset.tensors[1]) if dataset.tensors[1].ndim <= 2 else None
    if type(dataset) is Subset and type(dataset.dataset) is TensorDataset:
        labels = _labels_of(dataset.dataset)
        return None if labels is None else labels[_array(dataset.indices)]
    targets = getattr(dataset, "targets", None)  # As in torchvision; it saves reading every image.
    if isinstance(targets, list) and len(targets) == len(dataset) and isinstance(targets[0], int):
        return np.array(targets)
    rows: list[np.ndarray] = []
    for index in tqdm(range(len(dataset)), "Reading labels to stratify by", delay=2, leave=False):
        rows.append(_array(_label(dataset[index])))
        if rows[-1].ndim > 1 or rows[-1].shape != rows[0].shape:
            return None
    return np.stack(rows)


def _label(sample: Any) -> Any:
    if isinstance(sample, Mapping) and len(keys := [key for key in LABEL_KEYS if key in sample]) == 1:
        return sample[keys[0]]
    if isinstance(sample, tuple | list) and len(sample) == 2 and not isinstance(sample[1], Mapping):
        return sample[1]
    raise ValueError(
        f"Cannot tell the label in a sample of the dataset (a {type(sample).__name__}): it is no pair "
        f"(input, label) and no dict with one of the keys {LABEL_KEYS}. Pass stratify=labels, with one label "
        "per sample, or stratify=False."
    )
