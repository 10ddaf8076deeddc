"""Seeded datasets, and scikit-learn's value of each metric on them."""

import warnings
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.optimize import brentq
from scipy.special import expit, logit, softmax
from sklearn import metrics as sk

TASKS = ["binary", "multiclass", "multilabel"]


@dataclass
class Data:
    task: str
    preds: np.ndarray
    target: np.ndarray
    probabilities: np.ndarray
    weights: np.ndarray | None = None

    def __getitem__(self, rows):
        weights = None if self.weights is None else self.weights[rows]
        return Data(self.task, self.preds[rows], self.target[rows], self.probabilities[rows], weights)

    def __len__(self):
        return len(self.target)

    def tensors(self):
        return [None if part is None else torch.tensor(part) for part in (self.preds, self.target, self.weights)]

    def predicted(self, threshold=0.5):
        if self.task == "multiclass":
            return self.preds.argmax(1)
        return (self.probabilities >= np.asarray(threshold)).astype(int)


def make_data(task, size=200, classes=4, seed=0, logits=True, ties=False, weighted=False, signal=1.5):
    """Every class has a positive and a negative."""
    rng = np.random.default_rng(seed)
    if task == "multiclass":
        target = rng.permutation(
            np.r_[np.arange(classes), rng.choice(classes, size - classes, p=rng.dirichlet([4] * classes))]
        )
        scores = rng.normal(size=(size, classes)) + signal * np.eye(classes)[target]
        if ties:
            scores = scores[rng.integers(6, size=size)]
        probabilities = softmax(scores, 1)
    else:
        target = (rng.random((size, classes)) < 0.3).astype(int)
        target[:2] = [[0], [1]]
        scores = rng.normal(size=target.shape) + signal * (target - 0.5)
        scores = np.round(scores * 2) / 2 if ties else scores
        scores[0] = -1.5
        if task == "binary":
            target, scores = target[:, 0], scores[:, 0]
        probabilities = expit(scores)
    data = Data(task, scores if logits else probabilities, target, probabilities)
    return replace(data, weights=rng.exponential(size=size)) if weighted else data


def feed(sink, data, batch=32):
    for start in range(0, len(data), batch):
        sink.update(*data[start : start + batch].tensors())
    return sink


def _by_column(function, data, how):
    """For metrics that scikit-learn has for one label only."""
    hot = np.eye(data.preds.shape[1])[data.target] if data.task == "multiclass" else data.target
    if data.task == "binary":
        return function(hot, data.probabilities, data.weights)
    weights = np.ones(len(data)) if data.weights is None else data.weights
    if how == "micro":
        return function(hot.ravel(), data.probabilities.ravel(), np.repeat(weights, hot.shape[1]))
    values = [function(*columns, data.weights) for columns in zip(hot.T, data.probabilities.T, strict=True)]
    return values if how is None else np.average(values, weights=weights @ hot if how == "weighted" else None)


def _recall_at_precision(target, scores, weights):
    precision, recall, _ = sk.precision_recall_curve(target, scores, sample_weight=weights)
    return recall[precision >= 0.6].max()


def _recall_at_fpr(target, scores, weights):
    fpr, tpr, _ = sk.roc_curve(target, scores, sample_weight=weights, drop_intermediate=False)
    return tpr[fpr <= 0.2].max()


def _precision_at_recall(target, scores, weights):
    precision, recall, _ = sk.precision_recall_curve(target, scores, sample_weight=weights)
    return precision[recall >= 0.7].max()


def _specificity_at_recall(target, scores, weights):
    fpr, tpr, _ = sk.roc_curve(target, scores, sample_weight=weights, drop_intermediate=False)
    return 1 - fpr[tpr >= 0.7].min()


def _equal_error_rate(target, scores, weights):
    fpr, tpr, _ = sk.roc_curve(target, scores, sample_weight=weights, drop_intermediate=False)
    return np.interp(1, fpr + tpr, fpr)


def logistic_intercept(target, logits, weights=None):
    """Where the likelihood's derivative is 0, by bisection."""
    weights = np.ones(len(target)) if weights is None else weights
    reach = np.abs(logits).max() + 50
    return brentq(lambda a: weights @ (target - expit(a + logits)), -reach, reach, xtol=1e-14)


def logistic_slope(target, logits, weights=None):
    """The same for the slope, with the best intercept for each."""
    weights = np.ones(len(target)) if weights is None else weights

    def derivative(slope):
        fitted = logistic_intercept(target, slope * logits, weights) + slope * logits
        return (weights * logits) @ (target - expit(fitted))

    reach = 1
    while derivative(-reach) * derivative(reach) > 0:
        reach *= 2
    return brentq(derivative, -reach, reach, xtol=1e-14)


def best_temperature(target, logits, weights=None):
    """Where the log loss's derivative is 0. Logits that are shaped like the target go through a sigmoid."""
    weights = np.ones(len(target)) if weights is None else weights

    def derivative(factor):
        if logits.shape == target.shape:
            errors = expit(factor * logits) - target
        else:
            errors = softmax(factor * logits, 1) - np.eye(logits.shape[1])[target]
        return (weights @ (errors * logits)).sum()

    return 1 / brentq(derivative, 1e-3, 1e3, xtol=1e-14)


def _calibration_error(hit, stated, weights):
    weights = np.ones(len(hit)) if weights is None else weights
    bins = np.searchsorted(np.linspace(0, 1, 16)[1:-1], stated)
    return sum(abs(weights[bins == b] @ (stated - hit)[bins == b]) for b in range(15)) / weights.sum()


def _from_counts(formula, data, predicted, how):
    matrices = sk.multilabel_confusion_matrix(data.target, predicted, sample_weight=data.weights)
    counts = matrices.reshape(-1, 4).T
    values = np.nan_to_num(formula(*counts))
    if how in ("binary", "micro"):
        return values[1] if how == "binary" else formula(*counts.sum(1))
    return values if how is None else np.average(values, weights=counts[2] + counts[3] if how == "weighted" else None)


_OF_COUNTS = {
    "specificity": lambda tn, fp, fn, tp: tn / (tn + fp),
    "npv": lambda tn, fp, fn, tp: tn / (tn + fn),
    "youden": lambda tn, fp, fn, tp: tp / (tp + fn) + tn / (tn + fp) - 1,
}
_CLINICAL = {
    "precision_at_recall_0.7": _precision_at_recall,
    "specificity_at_recall_0.7": _specificity_at_recall,
    "eer": _equal_error_rate,
    "calibration_slope": lambda y, p, w: logistic_slope(y, logit(p), w),
    "calibration_intercept": lambda y, p, w: logistic_intercept(y, logit(p), w),
}

_RANKING = {
    "auroc": lambda y, s, w: sk.roc_auc_score(y, s, sample_weight=w),
    "auroc_at_fpr_0.3": lambda y, s, w: sk.roc_auc_score(y, s, sample_weight=w, max_fpr=0.3),
    "average_precision": lambda y, s, w: sk.average_precision_score(y, s, sample_weight=w),
    "recall_at_precision_0.6": _recall_at_precision,
    "recall_at_fpr_0.2": _recall_at_fpr,
}
_PER_CLASS = {
    "precision": sk.precision_score,
    "recall": sk.recall_score,
    "f1": sk.f1_score,
    "f2": lambda *args, **options: sk.fbeta_score(*args, beta=2, **options),
    "jaccard": sk.jaccard_score,
}
_AGREEMENT = {
    "mcc": sk.matthews_corrcoef,
    "balanced_accuracy": sk.balanced_accuracy_score,
    "kappa": sk.cohen_kappa_score,
    "kappa_linear": lambda *args, **options: sk.cohen_kappa_score(*args, weights="linear", **options),
    "kappa_quadratic": lambda *args, **options: sk.cohen_kappa_score(*args, weights="quadratic", **options),
}
NAMES = [*_RANKING, *_PER_CLASS, *_AGREEMENT]
NAMES += ["accuracy", "specificity", "exact_match", "log_loss", "brier", "calibration_error"]
# These share their states and averaging with the others, so fewer tests run them.
CLINICAL_NAMES = [*_CLINICAL, "npv", "youden"]


def expected(name, data, average="default", threshold=0.5):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return _expected(name, data, average, data.predicted(threshold))


def _expected(name, data, average, predicted):
    multilabel, target, weights = data.task == "multilabel", data.target, data.weights
    how = average if average != "default" else "binary" if data.task == "binary" else "macro"
    cell_weights = weights if weights is None or not multilabel else np.repeat(weights, target.shape[1])
    if name in _RANKING:
        return _by_column(_RANKING[name], data, how)
    if name in _PER_CLASS:
        return _PER_CLASS[name](target, predicted, average=how, sample_weight=weights, zero_division=0)
    if name in _AGREEMENT and multilabel:
        labels = replace(data, probabilities=predicted)
        return _by_column(lambda y, p, w: _AGREEMENT[name](y, p, sample_weight=w), labels, how)
    if name in _AGREEMENT:
        return _AGREEMENT[name](target, predicted, sample_weight=weights)
    if name in _OF_COUNTS:
        return _from_counts(_OF_COUNTS[name], data, predicted, how)
    if name in _CLINICAL:
        return _by_column(_CLINICAL[name], data, how)
    if name == "exact_match":
        return sk.accuracy_score(target, predicted, sample_weight=weights)
    if name == "accuracy":
        return sk.accuracy_score(target.ravel(), predicted.ravel(), sample_weight=cell_weights)
    if name == "calibration_error" and data.task == "multiclass":
        return _calibration_error(predicted == target, data.probabilities.max(1), weights)
    if name == "calibration_error":
        return _by_column(_calibration_error, data, how)
    function = {"log_loss": sk.log_loss, "brier": sk.brier_score_loss}[name]
    probabilities = data.probabilities.ravel() if multilabel else data.probabilities
    return function(target.ravel(), probabilities, sample_weight=cell_weights)


def assert_exact(actual, wanted, what=""):
    np.testing.assert_allclose(np.asarray(actual), wanted, rtol=0, atol=1e-12, err_msg=str(what))
