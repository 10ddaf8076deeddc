"""Splits a fold's training data into a training set and a validation set."""

from dataclasses import dataclass
from enum import Enum

import numpy as np

from lightning_evalkit.kfold.class_coverage import CoverageSearch, groups_by_class
from lightning_evalkit.kfold.split import Folds, count_groups, partition
from lightning_evalkit.messages import counted

# A validation set that is this many times larger or smaller than `val_fraction` gets a warning.
_WARN_SIZE_RATIO = 2


class ValidationRule(Enum):
    """How the validation set is chosen. A run keeps one rule for all folds, and its manifest stores the value."""

    # Of equal, stratified parts, the one whose size is nearest. It can lack a rare class. Manifest version 1 used it.
    NEAREST_PART = "nearest part"
    # The same part if it is good enough, and otherwise a set that is built to have every class.
    EVERY_CLASS = "every class"


@dataclass(frozen=True)
class ValidationSplit:
    """Dataset indices, and what to tell the user if the validation set is not as they asked."""

    train_indices: np.ndarray
    val_indices: np.ndarray
    warnings: list[str]


def split_validation(folds: Folds, fold: int, fraction: float, seed: int, rule: ValidationRule) -> ValidationSplit:
    """Take about `fraction` of the samples that `fold` does not hold out. Groups stay whole."""
    indices = folds.other_indices(fold)
    in_validation = _nearest_part(folds, indices, fraction, seed)
    if folds.labels is None:
        return ValidationSplit(indices[~in_validation], indices[in_validation], [])

    # Without groups, each sample is a group of its own.
    groups = indices if folds.groups is None else folds.groups[indices]
    _, group_of_sample = np.unique(groups, return_inverse=True)
    class_groups = groups_by_class(folds.labels, indices, group_of_sample)
    search = CoverageSearch(class_groups, np.bincount(group_of_sample), fraction * len(indices))
    chosen_groups = np.bincount(group_of_sample, weights=in_validation) > 0
    if rule is ValidationRule.EVERY_CLASS:
        chosen_groups = search.improve(chosen_groups, seed)
        in_validation = chosen_groups[group_of_sample]

    warnings = []
    num_missing = search.count_missing(chosen_groups)
    if num_missing:
        warnings.append(_missing_classes_warning(fold, num_missing, rule))
    num_lost = search.count_missing(~chosen_groups) - search.count_missing(np.ones_like(chosen_groups))
    if num_lost:
        warnings.append(
            f"The training set of fold {fold} lacks {counted(num_lost, 'class')}, because all samples went to the "
            "validation set. The model cannot learn such a class. To train on all samples, pass val_fraction=0."
        )
    if rule is ValidationRule.EVERY_CLASS and search.size_ratio(chosen_groups) > _WARN_SIZE_RATIO:
        warnings.append(
            f"The validation set of fold {fold} has {in_validation.sum():,} of {counted(len(indices), 'sample')}, "
            f"which is far from val_fraction={fraction}. No nearer size was found that has every class and keeps "
            "groups whole. To train without a validation set, pass val_fraction=0."
        )
    return ValidationSplit(indices[~in_validation], indices[in_validation], warnings)


def _nearest_part(folds: Folds, indices: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Split `indices` like the folds, and mark the samples of the part whose size is nearest to `fraction`."""
    classes = None if folds.labels is None else folds.labels.classes[indices]
    groups = None if folds.groups is None else folds.groups[indices]
    num_parts = min(round(1 / fraction), count_groups(len(indices), groups))
    if num_parts < 2:
        raise ValueError(
            "A fold has only one sample or group to train on, so none is left for validation. "
            "Pass val_fraction=0, or a larger k."
        )
    part_of_sample = partition(len(indices), num_parts, classes, groups, seed)
    size_errors = np.abs(np.bincount(part_of_sample) - fraction * len(indices))
    return part_of_sample == size_errors.argmin()


def _missing_classes_warning(fold: int, num_missing: int, rule: ValidationRule) -> str:
    if rule is ValidationRule.NEAREST_PART:
        reason = "An older release started this run, so its way of splitting is kept."
        advice = "For a split that includes rare classes, start again with a new log_dir."
    else:
        reason = "There are too few samples or groups to give each class to both training and validation."
        advice = "Monitor the validation loss instead, or merge the rare classes."
    return (
        f"The validation set of fold {fold} lacks {counted(num_missing, 'class')}. {reason} "
        f"A metric such as val/auroc can then be NaN, which makes EarlyStopping end the training. {advice}"
    )
