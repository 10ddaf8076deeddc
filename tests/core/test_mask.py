"""`mask` and `ignore_index=nan`: scikit-learn's values on what is left, whatever stands in the other places."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

from lightning_evalkit import Accuracy, Evaluator, FunctionMetric
from tests.reference import NAMES, TASKS, assert_exact, expected, make_data

pytestmark = pytest.mark.filterwarnings("ignore::lightning_evalkit.EvalWarning")


def spoiled(data, mask):
    """Tensors with NaN, infinite and out-of-range values wherever `mask` is false."""
    preds, target, weights = data.tensors()
    target = target.double()
    hidden = torch.tensor(~mask)
    for values in (preds, target, weights):
        if values is not None and values.ndim >= hidden.ndim:
            junk = torch.tensor([math.nan, -7, math.inf, 99.5], dtype=values.dtype)
            shape = values[hidden].shape
            values[hidden] = junk[torch.arange(shape.numel()) % 4].reshape(shape)
    return preds, target, weights


def some(*shape):
    return np.random.default_rng(1).random(shape) < 0.7


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("logits", [True, False])
@pytest.mark.parametrize("weighted", [True, False])
def test_masked_samples_change_nothing(either_path, task, logits, weighted):
    data = make_data(task, logits=logits, weighted=weighted)
    mask = some(len(data))
    mask[50:100] = True
    tensors = spoiled(data, mask)
    evaluator = Evaluator(NAMES)
    # One batch has no mask, and the others have one of three types.
    for start, dtype in [(0, torch.bool), (50, None), (100, torch.int64), (150, torch.float32)]:
        rows = slice(start, start + 50)
        batch = [None if part is None else part[rows] for part in tensors]
        evaluator.update(*batch, mask=None if dtype is None else torch.tensor(mask[rows], dtype=dtype))
    report = evaluator.compute()
    assert report.scores == ("logits" if logits else "probabilities")
    assert (report.num_samples, report.num_rows) == (len(data), mask.sum())
    for name in NAMES:
        assert_exact(report[name], expected(name, data[mask]), name)


def test_masked_cells_leave_each_label_its_own_rows(either_path):
    data = make_data("multilabel", weighted=True)
    mask = some(*data.target.shape)
    names = ["f1", "auroc", "average_precision", "mcc"]
    evaluator = Evaluator(names)
    evaluator.update(*spoiled(data, mask), mask=mask)
    report = evaluator.compute()
    for name in names:
        for label, rows in enumerate(mask.T):
            column = replace(data, task="binary", target=data.target[:, label], preds=data.preds[:, label])
            column.probabilities = data.probabilities[:, label]
            assert_exact(report.per_class(name)[str(label)], expected(name, column[rows]), name)


@pytest.mark.parametrize(
    ("preds_shape", "target_shape", "options", "mask_shape", "as_target"),
    [
        ((6, 5, 3), (6, 5), {}, (6, 5), (6, 5)),
        ((6, 5, 3), (6, 5), {}, (6, 5, 1), (6, 5)),
        ((6, 5, 3), (6, 5), {}, (6,), (6, 1)),
        ((6, 3, 4, 5), (6, 4, 5), {}, (6, 1, 4, 5), (6, 4, 5)),
        ((6, 3, 4, 5), (6, 1, 4, 5), {}, (6, 4, 5), (6, 1, 4, 5)),
        ((6, 1, 4, 5), (6, 1, 4, 5), {}, (6, 4, 5), (6, 1, 4, 5)),
        ((6, 5), (6, 5), {"task": "binary"}, (6, 5), (6, 5)),
        ((6, 3), (6, 3), {}, (6, 1), (6, 1)),
        ((6, 3, 4, 5), (6, 3, 4, 5), {"num_labels": 3}, (6, 3, 4, 5), (6, 3, 4, 5)),
        ((6, 3, 4, 5), (6, 3, 4, 5), {"num_labels": 3}, (6, 4, 5), (6, 1, 4, 5)),
        ((6, 3, 4, 5), (6, 3, 4, 5), {"num_labels": 3}, (6, 1, 4, 5), (6, 1, 4, 5)),
        ((6, 3, 4, 5), (6, 3, 4, 5), {"num_labels": 3}, (6, 3, 1, 1), (6, 3, 1, 1)),
        ((6, 3, 3), (6, 3, 3), {"num_labels": 3, "class_dim": 1}, (6, 3), (6, 1, 3)),
        ((6, 3, 3), (6, 3, 3), {"num_labels": 3, "class_dim": -1}, (6, 3), (6, 3, 1)),
    ],
)
def test_each_shape_of_mask(either_path, preds_shape, target_shape, options, mask_shape, as_target):
    rng = np.random.default_rng(0)
    preds = rng.normal(size=preds_shape)
    if preds_shape == target_shape:
        predicted = preds >= 0
        target = rng.integers(2, size=target_shape)
    else:
        predicted = preds.argmax(1 if len(preds_shape) == 4 else -1).reshape(target_shape)
        target = rng.integers(3, size=target_shape)
    mask = some(*mask_shape)
    counts = np.broadcast_to(mask.reshape(as_target), target_shape)
    value = Accuracy(**options)(torch.tensor(preds), torch.tensor(np.where(counts, target, -5)), mask=mask)
    assert_exact(value, (predicted == target)[counts].mean())


def test_a_mask_and_ignore_index_both_apply(either_path):
    metric = Accuracy(ignore_index=-1)
    metric.update(torch.tensor([0.9, 0.9, 0.9, 0.1]), torch.tensor([1, -1, 0, 1]), mask=[1, 1, 0, 1])
    assert metric.compute() == 0.5


def test_a_function_gets_the_rows_that_count():
    data = make_data("binary", weighted=True)
    mask = some(len(data))
    value = FunctionMetric(sk.roc_auc_score)(*spoiled(data, mask), mask=mask)
    assert_exact(value, expected("auroc", data[mask]))


@pytest.mark.parametrize("shape", [(3,), (4, 3), (4, 5, 2), (1, 2, 5), (40,)])
def test_a_mask_of_another_shape_is_refused_and_nothing_is_lost(shape):
    metric = Accuracy()
    batch = torch.zeros(4, 3, 2, 5), torch.zeros(4, 2, 5, dtype=torch.long)
    metric.update(*batch)
    with pytest.raises(ValueError, match=r"one per sample, \(4,\), or one per token or pixel, \(4, 2, 5\)\.$"):
        metric.update(*batch, mask=torch.ones(shape))
    assert metric.compute() == 1


@pytest.mark.parametrize("value", [0.5, 2, -math.inf, math.nan])
def test_a_mask_holds_zeros_and_ones(either_path, value):
    metric = Accuracy()
    metric.update(torch.tensor([0.9, 0.1]), torch.tensor([1, 0]), mask=torch.tensor([1, value]))
    with pytest.raises(ValueError, match="mask has 1 bad value"):
        metric.compute()


def test_a_mask_that_leaves_nothing_is_an_error():
    metric = Accuracy()
    metric.update([0.9, 0.1], [1, 0], mask=[False, False])
    with pytest.raises(ValueError, match="is it inverted"):
        metric.compute()
