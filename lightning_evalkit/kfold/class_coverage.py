"""Finds groups for a validation set, so that it has every class and the training set keeps every class too.

A group can have several classes, which makes this the set splitting problem. No fast exact method is known for it,
so a greedy search is repeated in random orders.
"""

from collections import defaultdict
from itertools import islice

import numpy as np

from lightning_evalkit.kfold.labels import SampleLabels

# A size within this factor of the target is good enough.
_GOOD_SIZE_RATIO = 1.5
# These bound the time of the search on large datasets.
_MAX_ATTEMPTS = 100
_MAX_GROUPS_OF_ALL_ATTEMPTS = 50_000
_MAX_CANDIDATES = 100
_MAX_NEGATIVE_GROUPS = 1000


def groups_by_class(labels: SampleLabels, indices: np.ndarray, group_of_sample: np.ndarray) -> list[np.ndarray]:
    """For each class of the dataset, the groups that have it among the samples `indices`.

    In a multilabel task, each label gives two classes: its positives and its negatives.
    """
    if labels.multi_hot is None:
        classes = labels.classes[indices]
        class_sizes = np.bincount(classes, minlength=labels.classes.max() + 1)
        sorted_by_class = group_of_sample[np.argsort(classes)]
        return [np.unique(groups) for groups in np.split(sorted_by_class, class_sizes.cumsum()[:-1])]

    result = []
    for column in labels.multi_hot.T:
        is_positive = column[indices]
        if column.any():
            result.append(np.unique(group_of_sample[is_positive]))
        if not column.all():
            negative_groups = np.unique(group_of_sample[~is_positive])
            result.append(negative_groups[:_MAX_NEGATIVE_GROUPS].copy())
    return result


class CoverageSearch:
    """Rates and improves a choice of validation groups. A choice is an array with one bool per group."""

    def __init__(self, class_groups: list[np.ndarray], group_sizes: np.ndarray, target_size: float) -> None:
        self._class_groups = class_groups
        self._group_sizes = group_sizes
        self._target_size = target_size

    def count_missing(self, chosen: np.ndarray) -> int:
        """The number of classes that none of the chosen groups has."""
        return sum(not chosen[groups].any() for groups in self._class_groups)

    def size_ratio(self, chosen: np.ndarray) -> float:
        """How many times larger or smaller than the target the choice is."""
        size = self._group_sizes[chosen].sum()
        return max(size / self._target_size, self._target_size / size)

    def improve(self, start: np.ndarray, seed: int) -> np.ndarray:
        """`start` if it is good enough, and otherwise the best choice that is found."""
        random = np.random.RandomState(seed)
        best_possible = self._best_possible_cost()
        best = start
        best_cost = self._cost(start)
        num_attempts = np.clip(_MAX_GROUPS_OF_ALL_ATTEMPTS // len(start), 1, _MAX_ATTEMPTS)
        for attempt in range(num_attempts):
            if best_cost <= best_possible:
                break
            # Small groups can block each other, so every second attempt takes groups of any size.
            chosen = self._build(start, random, prefer_small=attempt % 2 == 0)
            if not chosen.any():
                break
            cost = self._cost(chosen)
            if cost < best_cost:
                best = chosen
                best_cost = cost
        return best

    def _cost(self, chosen: np.ndarray) -> tuple[int, int, float]:
        """Lower is better. The classes of training matter most, then those of validation, then the size."""
        return self.count_missing(~chosen), self.count_missing(chosen), max(self.size_ratio(chosen), _GOOD_SIZE_RATIO)

    def _best_possible_cost(self) -> tuple[int, int, float]:
        """A bound on `_cost`: a group that is the only one with some class must stay in training."""
        movable = np.ones(len(self._group_sizes), bool)
        for groups in self._class_groups:
            if len(groups) == 1:
                movable[groups] = False
        all_groups = np.ones_like(movable)
        return self.count_missing(all_groups), self.count_missing(movable), _GOOD_SIZE_RATIO

    def _build(self, start: np.ndarray, random: np.random.RandomState, prefer_small: bool) -> np.ndarray:
        """Take a group for each class, rarest class first, and then fill up to the target size."""
        choice = _GroupChoice(self._class_groups, self._group_sizes)
        shuffled_classes = random.permutation(len(self._class_groups))
        rarest_first = sorted(shuffled_classes, key=lambda class_index: len(self._class_groups[class_index]))
        for position, class_index in enumerate(rarest_first):
            if choice.has_class(class_index):
                continue
            shuffled_groups = random.permutation(self._class_groups[class_index])
            candidates = list(islice(filter(choice.can_add, shuffled_groups), _MAX_CANDIDATES))
            if not candidates:
                continue
            # Groups within this size are equally good, so that validation is not biased towards the smallest.
            affordable_size = (self._target_size - choice.size) / (len(rarest_first) - position)
            costs = [max(choice.size_per_new_class(group), affordable_size) for group in candidates]
            choice.add(candidates[np.argmin(costs)] if prefer_small else candidates[0])

        # `start` is stratified, so filling up from it keeps the proportions of the classes.
        start_groups = random.permutation(np.flatnonzero(start))
        other_groups = random.permutation(np.flatnonzero(~start))
        for group in np.concatenate([start_groups, other_groups]):
            room = self._target_size - choice.size
            if room <= 0.5:
                break
            comes_nearer = self._group_sizes[group] < 2 * room
            if comes_nearer and choice.can_add(group):
                choice.add(group)
        return choice.chosen


class _GroupChoice:
    """A growing set of validation groups, which never takes the last group of a class from training."""

    def __init__(self, class_groups: list[np.ndarray], group_sizes: np.ndarray) -> None:
        self.chosen = np.zeros(len(group_sizes), bool)
        self.size = 0
        self._group_sizes = group_sizes
        self._num_in_training = [len(groups) for groups in class_groups]
        self._covered_classes: set[int] = set()
        self._classes_of_group: dict[int, list[int]] = defaultdict(list)
        for class_index, groups in enumerate(class_groups):
            for group in groups.tolist():
                self._classes_of_group[group].append(class_index)

    def has_class(self, class_index: int) -> bool:
        return class_index in self._covered_classes

    def can_add(self, group: int) -> bool:
        if self.chosen[group]:
            return False
        return all(self._num_in_training[class_index] > 1 for class_index in self._classes_of_group[group])

    def size_per_new_class(self, group: int) -> float:
        new_classes = set(self._classes_of_group[group]) - self._covered_classes
        return self._group_sizes[group] / len(new_classes)

    def add(self, group: int) -> None:
        self.chosen[group] = True
        self.size += self._group_sizes[group]
        for class_index in self._classes_of_group[group]:
            self._num_in_training[class_index] -= 1
            self._covered_classes.add(class_index)
