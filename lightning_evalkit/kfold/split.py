"""Splits a dataset into folds."""

from dataclasses import dataclass

import numpy as np

from lightning_evalkit.kfold.labels import SampleLabels
from lightning_evalkit.messages import counted, warn


@dataclass(frozen=True)
class Folds:
    """The fold of each sample, with the labels and groups that decided it. Each array has one entry per sample."""

    fold_of_sample: np.ndarray
    labels: SampleLabels | None
    groups: np.ndarray | None
    # The groups as the user named them.
    units: np.ndarray | None = None

    def test_indices(self, fold: int) -> np.ndarray:
        return np.flatnonzero(self.fold_of_sample == fold)

    def other_indices(self, fold: int) -> np.ndarray:
        """The samples of all other folds, which this fold's model trains and validates on."""
        return np.flatnonzero(self.fold_of_sample != fold)


def make_folds(num_samples: int, k: int, labels: SampleLabels | None, groups: np.ndarray | None, seed: int) -> Folds:
    """`k` folds that keep each group whole and spread each class evenly."""
    noun = "sample" if groups is None else "group"
    available = count_groups(num_samples, groups)
    if available < k:
        raise ValueError(f"{counted(available, noun)} cannot fill {k} folds, because each fold needs one. Lower k.")
    classes = None if labels is None else labels.classes
    fold_of_sample = partition(num_samples, k, classes, groups, seed)
    if classes is not None:
        _warn_if_folds_lack_classes(fold_of_sample, classes, k)
    return Folds(fold_of_sample, labels, groups)


def count_groups(num_samples: int, groups: np.ndarray | None) -> int:
    """Without groups, each sample counts as one."""
    return num_samples if groups is None else len(np.unique(groups))


def partition(
    num_samples: int, num_parts: int, classes: np.ndarray | None, groups: np.ndarray | None, seed: int
) -> np.ndarray:
    """The part of each sample. No part is empty if there are at least as many groups as parts."""
    # NumPy never changes the numbers of RandomState, so a run can be resumed after an upgrade.
    random = np.random.RandomState(seed)
    if classes is None:
        classes = np.zeros(num_samples, int)
    if groups is None:
        return _partition_samples(classes, num_parts, random)
    return _partition_groups(classes, groups, num_parts, random)


def _partition_samples(classes: np.ndarray, num_parts: int, random: np.random.RandomState) -> np.ndarray:
    """Shuffle the samples, sort them by class, and give them to the parts in turn."""
    shuffled = random.permutation(len(classes))
    by_class = shuffled[np.argsort(classes[shuffled], kind="stable")]
    part_of_sample = np.empty(len(classes), int)
    part_of_sample[by_class] = np.arange(len(classes)) % num_parts
    return part_of_sample


def _partition_groups(
    classes: np.ndarray, groups: np.ndarray, num_parts: int, random: np.random.RandomState
) -> np.ndarray:
    """Give each group, largest first, to the part that has the least of its classes so far."""
    _, group_of_sample = np.unique(groups, return_inverse=True)
    group_sizes = np.bincount(group_of_sample)
    by_group = np.argsort(group_of_sample, kind="stable")
    classes_of_group = np.split(classes[by_group], group_sizes.cumsum()[:-1])
    class_sizes = np.bincount(classes)
    shuffled = random.permutation(len(group_sizes))
    largest_first = shuffled[np.argsort(-group_sizes[shuffled], kind="stable")]

    # The fraction of each class that each part holds.
    part_fractions = np.zeros((num_parts, len(class_sizes)))
    part_sizes = np.zeros(num_parts, int)
    part_of_group = np.empty(len(group_sizes), int)
    for group in largest_first:
        present, counts = np.unique(classes_of_group[group], return_counts=True)
        group_fractions = counts / class_sizes[present]
        overlap = (part_fractions[:, present] * group_fractions).sum(axis=1)
        # The least overlap wins, and then the smallest part.
        part = np.lexsort((part_sizes, overlap))[0]
        part_of_group[group] = part
        part_fractions[part, present] += group_fractions
        part_sizes[part] += group_sizes[group]
    return part_of_group[group_of_sample]


def _warn_if_folds_lack_classes(fold_of_sample: np.ndarray, classes: np.ndarray, k: int) -> None:
    class_and_fold_pairs = np.unique(classes * k + fold_of_sample)
    folds_per_class = np.bincount(class_and_fold_pairs // k)
    num_rare = int((folds_per_class < k).sum())
    if num_rare:
        warn(
            f"{counted(num_rare, 'class')} of {len(folds_per_class):,} cannot be placed in each of the {k} folds, "
            "for lack of samples or groups. So the folds' metrics cover different classes. Use `result.pooled` "
            "instead of their mean, or lower k."
        )
