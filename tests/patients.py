"""Samples that belong to units, and what pandas and scikit-learn make of them."""

import copy

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn import metrics as sk

NAMES = ["accuracy", "f1", "auroc", "average_precision", "log_loss"]


class Patients:
    """The samples of a patient share its target and a part of their noise. They come in a random order."""

    def __init__(self, task, num_units=60, classes=3, sizes=None, logits=True, named=False):
        rng = np.random.default_rng(0)
        self.task, self.num_units, self.logits = task, num_units, logits
        unit = rng.permutation(np.repeat(np.arange(num_units), sizes or rng.integers(1, 9, num_units)))
        if task == "multiclass":
            target = rng.integers(classes, size=num_units)
            signal = np.eye(classes)[target]
        else:
            target = rng.integers(2, size=(num_units, classes) if task == "multilabel" else num_units)
            signal = target - 0.5
        of_unit = 1.5 * signal + rng.normal(size=signal.shape)
        self.preds = (of_unit[unit] + rng.normal(size=of_unit[unit].shape)).astype(np.float32)
        if not logits:
            self.preds = self._to_probabilities(self.preds)
        self.target = target[unit]
        self.unit = np.char.add("patient ", unit.astype(str)) if named else unit * 7 - 20

    def __len__(self):
        return len(self.unit)

    def __getitem__(self, rows):
        part = copy.copy(self)
        part.preds, part.target, part.unit = self.preds[rows], self.target[rows], self.unit[rows]
        return part

    def _to_probabilities(self, logits):
        logits = logits.astype(float)
        return special.softmax(logits, 1) if self.task == "multiclass" else special.expit(logits)

    def pooled(self, aggregate):
        probabilities = self._to_probabilities(self.preds) if self.logits else self.preds
        pooled = pd.DataFrame(probabilities).groupby(self.unit).agg(aggregate).to_numpy()
        target = pd.DataFrame(self.target).groupby(self.unit).first().to_numpy()
        if self.task == "multiclass":
            return target[:, 0], pooled / pooled.sum(1, keepdims=True)
        return (target, pooled) if self.task == "multilabel" else (target[:, 0], pooled[:, 0])


def feed(evaluator, data, batch_size=32):
    for start in range(0, len(data), batch_size):
        part = data[start : start + batch_size]
        evaluator.update(part.preds, part.target, unit=part.unit)
    return evaluator


def assert_pooled(values, data, aggregate):
    target, probabilities = data.pooled(aggregate)
    is_multiclass = data.task == "multiclass"
    predicted = probabilities.argmax(1) if is_multiclass else probabilities >= 0.5
    flags = np.eye(probabilities.shape[1])[target] if is_multiclass else target
    expected = {
        "accuracy": np.mean(predicted == target),
        "f1": sk.f1_score(target, predicted, average="binary" if data.task == "binary" else "macro"),
        "auroc": sk.roc_auc_score(flags, probabilities),
        "average_precision": sk.average_precision_score(flags, probabilities),
        "log_loss": sk.log_loss(target.ravel(), probabilities if is_multiclass else probabilities.ravel()),
    }
    assert {name: values[name] for name in NAMES} == pytest.approx(expected, abs=1e-10)
