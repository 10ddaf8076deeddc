"""The figures in docs/from-torchmetrics.md."""

import math

import pytest
import torch
import torchmetrics
from torchmetrics import classification as theirs

import lightning_evalkit as ours

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(not torchmetrics.__version__.startswith("1.9."), reason="the page describes torchmetrics 1.9"),
]


def fed(metric, *batches):
    for preds, target in batches:
        metric.update(torch.tensor(preds), torch.tensor(target))
    return metric.compute()


@pytest.mark.parametrize(
    ("their_metric", "our_metric", "batches", "values"),
    [
        (theirs.BinaryAccuracy(), ours.Accuracy(), [([0.2, 0.4], [1, 1]), ([-3.0, 2], [0, 1])], (0.5, 1)),
        (theirs.BinaryAUROC(), ours.AUROC(), [([20.0, 21, 22, 23], [0, 0, 1, 1])], (0.5, 1)),
        (theirs.BinaryRecall(), ours.Recall(), [([0.5], [1])], (0, 1)),
        (
            theirs.F1Score("multiclass", num_classes=2),
            ours.F1Score(num_classes=2),
            [([0] * 4, [0, 0, 0, 1])],
            (0.75, 3 / 7),
        ),
        (theirs.MulticlassAccuracy(2), ours.Accuracy(num_classes=2), [([0] * 4, [0, 0, 0, 1])], (0.5, 0.75)),
        (
            theirs.MulticlassRecall(3, ignore_index=0),
            ours.Recall(num_classes=3, ignore_index=0),
            [([2, 1, 0, 2, 2], [0, 1, 1, 2, 2])],
            (0.5, 0.75),
        ),
        (theirs.MulticlassAUROC(3), ours.AUROC(), [([[0.8, 0.1, 0.1], [0.1, 0.8, 0.1]], [0, 1])], (2 / 3, 1)),
        (theirs.BinaryAUROC(), ours.AUROC(), [([0.2, 0.9], [1, 1])], (0, math.nan)),
    ],
)
def test_single_metrics(their_metric, our_metric, batches, values):
    found = [float(fed(metric, *batches)) for metric in (their_metric, our_metric)]
    assert found == pytest.approx(values, nan_ok=True)


def test_two_thresholds_in_one_collection():
    batches = ([0.9], [1]), ([0.5], [1])
    collection = torchmetrics.MetricCollection({"a": theirs.BinaryRecall(0.3), "b": theirs.BinaryRecall(0.7)})
    evaluator = ours.Evaluator({"a": ours.Recall(threshold=0.3), "b": ours.Recall(threshold=0.7)})
    assert fed(collection, *batches) == {"a": 1, "b": 1}
    assert dict(fed(evaluator, *batches)) == {"a": 1, "b": 0.5}
