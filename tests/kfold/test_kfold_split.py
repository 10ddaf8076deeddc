"""How samples are split into folds."""

import numpy as np
import pytest
import torch
from sklearn.model_selection import StratifiedGroupKFold
from torch.utils.data import Subset, TensorDataset

from lightning_evalkit import EvalWarning
from lightning_evalkit.kfold.labels import SampleLabels, read_groups, read_labels
from lightning_evalkit.kfold.split import make_folds


def fold_of_sample(num_samples, k, classes, groups, seed):
    labels = None if classes is None else SampleLabels(classes)
    return make_folds(num_samples, k, labels, groups, seed).fold_of_sample


def per_fold_and_class(fold_of, labels):
    counts = np.zeros((fold_of.max() + 1, labels.max() + 1), int)
    np.add.at(counts, (fold_of, labels), 1)
    return counts


@pytest.mark.parametrize("k", [2, 5, 7])
def test_folds_differ_by_one_sample_at_most_in_size_and_in_each_class(k):
    labels = np.random.default_rng(k).permutation(np.repeat([0, 1, 2], [211, 30, 8]))
    counts = per_fold_and_class(fold_of_sample(len(labels), k, labels, None, 0), labels)
    assert len(counts) == k and np.ptp(counts, axis=0).max() <= 1 and np.ptp(counts.sum(1)) <= 1


@pytest.mark.parametrize("groups", [None, np.arange(60) // 3])
def test_the_seed_alone_decides(groups):
    first, again, other = (fold_of_sample(60, 4, np.arange(60) % 2, groups, seed).tolist() for seed in (1, 1, 2))
    assert first == again != other


def test_groups_stay_whole_and_classes_as_even_as_in_scikit_learn():
    ours, theirs = [], []
    for seed in range(10):
        random = np.random.default_rng(seed)
        groups = read_groups(random.integers(60, size=600), 600)
        labels = (random.random(600) < random.beta(1, 3, 60)[groups]).astype(int)
        fold_of = fold_of_sample(600, 5, labels, groups, seed)
        assert len(set(zip(groups, fold_of, strict=True))) == len(set(groups))
        ours.append(per_fold_and_class(fold_of, labels).std(0).sum())
        for fold, (_, held_out) in enumerate(StratifiedGroupKFold(5).split(labels, labels, groups)):
            fold_of[held_out] = fold
        theirs.append(per_fold_and_class(fold_of, labels).std(0).sum())
    assert np.mean(ours) <= 1.5 * np.mean(theirs)


def test_a_class_that_some_fold_lacks_gives_a_warning_and_no_fold_is_empty():
    groups = np.repeat([0, 1, 2], [50, 2, 1])
    with pytest.warns(EvalWarning, match="3 classes of 3 cannot be placed"):
        assert set(fold_of_sample(53, 3, groups, groups, 0)) == {0, 1, 2}
    with pytest.raises(ValueError, match="3 groups cannot fill 4 folds"):
        fold_of_sample(53, 4, None, groups, 0)


class Images:
    targets = [1, 0, 1]  # noqa: RUF012

    def __len__(self):
        return 3


X, Y = torch.zeros(3, 2), torch.tensor([1, 0, 1])


@pytest.mark.parametrize(
    "dataset",
    [
        TensorDataset(X, Y),
        TensorDataset(X, Y[:, None].bfloat16()),
        TensorDataset(X, torch.eye(2)[Y]),
        Subset(TensorDataset(X, torch.tensor([0, 0, 1])), [2, 0, 2]),
        [(0, "dog"), (0, "cat"), (0, "dog")],
        [{"text": "", "label": y} for y in Y],
        Images(),
    ],
)
def test_labels_are_read_from_the_usual_datasets(dataset):
    assert read_labels(dataset, True).classes.tolist() == [1, 0, 1]


def test_a_multilabel_sample_is_stratified_by_its_rarest_label():
    flags = torch.tensor([[1, 0], [1, 1], [0, 1], [1, 0], [0, 0]])
    assert read_labels(TensorDataset(flags, flags), True).classes.tolist() == [1, 2, 2, 1, 0]


@pytest.mark.parametrize(
    "dataset",
    [TensorDataset(X, torch.zeros(3, 4, 4)), TensorDataset(X, torch.full((3, 4), 7)), [(0, [1]), (0, [1, 2])]],
)
def test_masks_and_tokens_are_not_stratified(dataset):
    assert read_labels(dataset, True) is None


@pytest.mark.parametrize(
    ("stratify", "message"),
    [(True, "stratify=labels"), ([0, 1], "one value per sample"), ([0.5, 0, 1], "fractions or NaN")],
)
def test_labels_are_never_guessed(stratify, message):
    with pytest.raises(ValueError, match=message):
        read_labels(TensorDataset(X, Y, Y), stratify)
