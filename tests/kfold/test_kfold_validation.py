"""A fold's validation set has every class that training can spare."""

import itertools
import json
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping
from torch.utils.data import TensorDataset

from lightning_evalkit import EvalWarning
from lightning_evalkit.kfold.labels import read_labels
from lightning_evalkit.kfold.split import Folds, make_folds
from lightning_evalkit.kfold.validation import ValidationRule, split_validation
from tests.kfold.models import QUICK, Factory, Model, run

# 40 patients of 5 samples, 8 of them ill.
PATIENTS = np.arange(200) // 5
ILL = (PATIENTS < 8).astype(int)


def split(labels, groups=None, fraction=0.1, seed=0, rule=ValidationRule.EVERY_CLASS):
    """Splits all the samples: the fold holds out none."""
    folds = Folds(np.ones(len(labels), int), read_labels(labels, labels), groups)
    result = split_validation(folds, 0, fraction, seed, rule)
    assert sorted([*result.train_indices, *result.val_indices]) == list(range(len(labels)))
    assert len(result.train_indices) and len(result.val_indices)
    if groups is not None:
        assert not set(groups[result.train_indices]) & set(groups[result.val_indices])
    return result


def patient_splits(rule):
    for seed in range(10):
        folds = make_folds(200, 5, read_labels(ILL, ILL), PATIENTS, seed)
        for fold in range(5):
            yield split_validation(folds, fold, 0.1, seed, rule)


def test_every_fold_validates_on_ill_and_healthy_patients():
    for result in patient_splits(ValidationRule.EVERY_CLASS):
        assert set(ILL[result.val_indices]) == set(ILL[result.train_indices]) == {0, 1}
        assert len(result.val_indices) in (15, 20)
        assert not result.warnings


def test_the_older_rule_warns_of_a_missing_class_and_its_good_splits_are_kept():
    num_missing = 0
    for old, new in zip(*map(patient_splits, ValidationRule), strict=True):
        if ILL[old.val_indices].any():
            assert np.array_equal(old.val_indices, new.val_indices)
        else:
            num_missing += 1
            assert "new log_dir" in old.warnings[0]
    assert num_missing == 16


def test_the_validation_set_is_stratified():
    labels = np.arange(320) // 4 % 2
    result = split(labels, np.arange(320) // 4)
    assert np.bincount(labels[result.val_indices]).tolist() == [16, 16]


@pytest.mark.parametrize("group_size", [None, 3])
@pytest.mark.parametrize("seed", range(5))
def test_rare_classes_get_a_place_and_the_others_keep_their_proportions(group_size, seed):
    labels = np.repeat(np.arange(6), np.array([600, 300, 2, 3, 2, 4]) * (group_size or 1))
    groups = np.arange(len(labels)) // group_size if group_size else None
    result = split(labels, groups, seed=seed)
    assert set(labels[result.val_indices]) == set(labels[result.train_indices]) == set(range(6))
    assert len(result.val_indices) == pytest.approx(0.1 * len(labels), abs=group_size or 1)
    counts = np.bincount(labels[result.val_indices])
    assert counts[0] / counts[1] == pytest.approx(2, rel=0.15)
    assert np.array_equal(result.val_indices, split(labels, groups, seed=seed).val_indices)


@pytest.mark.parametrize("seed", range(5))
def test_each_label_of_a_multilabel_task_gets_a_positive_and_a_negative(seed):
    labels = np.zeros((100, 4), int)
    labels[:2, 0] = 1
    # This label is the rarest of only one sample.
    labels[:3, 1] = 1
    labels[:98, 2] = 1
    result = split(labels, seed=seed)
    for indices in (result.train_indices, result.val_indices):
        assert [set(column) for column in labels[indices].T] == [{0, 1}, {0, 1}, {0, 1}, {0}]
    assert len(result.val_indices) == 10
    assert not result.warnings


def most_validation_classes(labels, groups):
    """By trying all sets of groups. None if each takes a class from training."""
    counts = []
    for flags in itertools.product([False, True], repeat=groups.max() + 1):
        chosen = np.array(flags)[groups]
        if chosen.any() and set(labels[~chosen]) == set(labels):
            counts.append(len(set(labels[chosen])))
    return max(counts, default=None)


@pytest.mark.parametrize("seed", range(60))
def test_groups_of_mixed_classes_give_as_many_classes_as_a_full_search(seed):
    random = np.random.default_rng(seed)
    groups = np.repeat(np.arange(8), random.integers(1, 6, 8))
    labels = random.integers(random.integers(2, 12), size=len(groups))
    result = split(labels, groups, fraction=0.25, seed=seed)
    expected = most_validation_classes(labels, groups)
    assert set(labels[result.train_indices]) == set(labels)
    assert len(set(labels[result.val_indices])) == expected
    assert any("lacks" in text for text in result.warnings) == (expected < len(set(labels)))


@pytest.mark.parametrize("seed", range(10))
def test_a_class_of_one_group_stays_in_training(seed):
    labels = (PATIENTS == 0).astype(int)
    result = split(labels, PATIENTS, fraction=0.5, seed=seed)
    assert labels[result.train_indices].sum() == 5
    (warning,) = result.warnings
    assert "validation set of fold 0 lacks 1 class" in warning


def test_if_each_group_has_its_own_class_both_sets_get_a_warning():
    first, second = split(PATIENTS, PATIENTS).warnings
    assert "validation set of fold 0 lacks 36 classes" in first
    assert "training set of fold 0 lacks 4 classes" in second


def test_many_small_classes_make_the_set_larger_with_a_warning():
    labels = np.arange(90) // 3
    result = split(labels)
    assert sorted(labels[result.val_indices]) == list(range(30))
    (warning,) = result.warnings
    assert "30 of 90 samples, which is far from val_fraction=0.1" in warning


def test_one_huge_group_does_not_leave_the_set_tiny():
    groups = np.repeat(np.arange(41), [800] + [5] * 40)
    assert len(split(np.arange(1000) % 2, groups).val_indices) == 100


class PatientModel(Model):
    def training_step(self, batch):
        if self.crash:
            raise RuntimeError("power cut")
        index, y = batch
        self.seen[self.trainer.state.stage.value] += index.tolist()
        return F.binary_cross_entropy_with_logits(index % 7 - 3 + self.bias, y)

    validation_step = training_step


def run_patients(factory, labels=ILL, **options):
    dataset = TensorDataset(torch.arange(200), torch.tensor(labels).float())
    return run(factory, dataset, k=5, groups=PATIENTS, val_fraction=0.1, batch_size=200, log_dir="cv", **options)


def folds_without_ill_patients(factory):
    return sum(not ILL[model.seen["validate"]].any() for model in factory.models)


def test_early_stopping_on_auroc_ends_no_fold_after_one_epoch():
    factory = Factory(PatientModel)
    run_patients(factory, trainer={**QUICK, "max_epochs": 2, "callbacks": [EarlyStopping("val/auroc", mode="max")]})
    assert [model.current_epoch for model in factory.models] == [2] * 5


def test_the_user_is_warned_if_no_split_has_every_class():
    with pytest.raises(RuntimeError, match="power cut"), pytest.warns(EvalWarning) as caught:
        run_patients(Factory(PatientModel, crash_at=0), labels=PATIENTS == 0)
    assert any("validation set of fold 0 lacks 1 class" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(("version", "finished", "keeps_old_rule"), [(1, 1, True), (1, 0, False), (2, 1, False)])
def test_a_resumed_run_keeps_the_rule_of_its_finished_folds(version, finished, keeps_old_rule):
    with pytest.raises(RuntimeError, match="power cut"):
        run_patients(Factory(PatientModel, crash_at=finished))
    if version == 1:
        manifest = json.loads(Path("cv/manifest.json").read_text())
        del manifest["validation_rule"]
        Path("cv/manifest.json").write_text(json.dumps({**manifest, "version": 1}))
    factory = Factory(PatientModel)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run_patients(factory)
    num_warnings = sum("An older release" in str(warning.message) for warning in caught)
    assert num_warnings == folds_without_ill_patients(factory)
    assert (num_warnings > 0) == keeps_old_rule
