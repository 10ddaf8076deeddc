"""Each error names what was seen and the fix."""

import math

import pytest
import torch

from lightning_evalkit import AUROC, Accuracy, Evaluator, F1Score, Recall
from lightning_evalkit.inputs import buffer
from tests.reference import assert_exact, expected, feed, make_data

t, nan, inf = torch.tensor, math.nan, math.inf


@pytest.mark.parametrize(
    ("preds", "target", "options", "message"),
    [
        ([0.2, 0.8, 0.4], [0.1, 0.9, 1], {}, r"2 bad values \(from 0.1 to 0.9\).*Soft targets"),
        ([0.2, 0.8, 0.4], [-1, 1, -1], {}, r"2 bad values \(-1\).*target > 0"),
        ([0.2, 0.8], [nan, 1], {}, "1 bad value .NaN"),
        ([nan, 0.8, nan], [0, 1, 1], {}, "2 NaN scores"),
        ([[1, nan, 5], [0, 1, 2]], [0, 1], {}, "1 NaN score"),
        ([[inf, 0, 0], [-inf] * 3, [0, 0, 1]], [0, 1, 2], {}, "2 rows with a logit of .inf"),
        ([[inf, inf], [0, 1]], [0, 1], {"task": "binary"}, "1 row with a logit"),
        ([[0.1, 0.2, 0.7]] * 2, [3, 0], {}, r"1 bad value \(3\).*0 to 2.*ignore_index=3"),
        ([[0.1, 0.2, 0.7]] * 2, [-100, 0], {}, "ignore_index=-100"),
        ([[0.1, 0.2, 0.7]] * 2, [0.5, 0], {}, "Soft targets"),
        ([0, 1, 2], [0, 1, 2], {}, "task='multiclass' and num_classes"),
        ([0, 3], [0, 1], {"num_classes": 3}, r"preds has 1 bad value \(3\)"),
        ([0.3, 0.9], [0, 1], {"num_classes": 3}, "one score per class"),
        ([2.0, -1, 0.5], [1, 0, 1], {"scores": "probabilities"}, "2 bad values.*scores='logits'"),
        ([0.2, 0.8], [9, 9], {"ignore_index": 9}, "every target"),
    ],
)
def test_bad_values_are_counted(either_path, monkeypatch, preds, target, options, message):
    monkeypatch.setattr(buffer, "BUFFER_SIZE", 2)  # Each row is checked by itself, and the counts must add up.
    evaluator = Evaluator(["accuracy"], **options)
    for row in range(len(target)):
        evaluator.update(t(preds)[row : row + 1], t(target)[row : row + 1])
    with pytest.raises(ValueError, match=message):
        evaluator.compute()


def test_bad_weights(either_path):
    evaluator = Evaluator()
    evaluator.update(t([0.1, 0.9]), t([0, 1]), t([0, 0]))
    with pytest.raises(ValueError, match="every weight is 0"):
        evaluator.compute()
    with pytest.raises(ValueError, match="weights has 3 bad values"):
        Accuracy()(t([0.1, 0.2, 0.3, 0.4]), t([0, 1, 0, 1]), t([-1, nan, inf, 0]))


@pytest.mark.parametrize(
    ("preds", "target", "options", "message"),
    [
        ((4, 3), (5,), {}, r"\(4, 3\).*\(5,\)"),
        ((4,), (4, 3), {}, "swapped"),
        ((4, 3), (4,), {"num_classes": 5}, "3 scores a row, but num_classes=5"),
        ((4, 3), (4,), {"task": "binary"}, "task='multiclass'"),
        ((4, 3), (4, 3), {"num_labels": 2}, "num_labels=2"),
        ((4, 3), (4, 3), {"task": "multiclass"}, "argmax"),
        ((4,), (4,), {"task": "multiclass"}, "Set num_classes"),
        ((4, 5, 6), (4, 5, 6), {}, "Set task="),
        ((4, 5, 6), (4, 5, 6), {"task": "multilabel"}, "class_dim"),
        ((4, 5, 6), (4, 5), {"class_dim": 1}, "does not fit class_dim=1"),
        ((4, 3), (4,), {"class_names": ["a", "b"]}, "2 names for 3 classes"),
        ((4, 3), (4,), {"threshold": 0.3}, "no meaning for a multiclass"),
        ((4, 3), (4, 3), {"threshold": [0.3, 0.4]}, "2 values.*needs 3"),
        ((4, 3), (4,), {"tune_threshold": "f1"}, "binary or multilabel"),
        ((4,), (4,), {"metrics": ["top_2_accuracy"]}, "needs a multiclass task"),
        ((4, 3), (4,), {"metrics": ["top_5_accuracy"]}, "there are 3"),
        ((4, 3), (4, 3), {"metrics": ["auroc_ovo"]}, "multiclass"),
    ],
)
def test_bad_shapes_are_refused_at_once(preds, target, options, message):
    with pytest.raises(ValueError, match=message):
        Evaluator(**options).update(torch.rand(preds), torch.zeros(target, dtype=torch.long))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "regression"}, "'binary', 'multiclass', 'multilabel'"),
        ({"average": "median"}, "'micro', 'macro'"),
        ({"scores": "labels"}, "'logits'"),
        ({"threshold": 2}, "probability from 0 to 1"),
        ({"threshold": nan}, "probability from 0 to 1"),
        ({"num_classes": 2.5}, "whole number"),
        ({"num_classes": 3, "task": "binary"}, "task='multiclass'"),
        ({"num_labels": 3, "task": "multiclass"}, "Use num_classes"),
        ({"zero_division": 0.5}, "0, 1"),
        ({"class_names": "abc"}, "list of names"),
        ({"class_names": ["a", "a"]}, "repeats 'a'"),
        ({"intervals": 95}, "such as 0.95"),
        ({"tune_threshold": "auroc"}, "count metric"),
        ({"tune_threshold": "precision>90"}, "precision>=0.9"),
        ({"metrics": ["AUROC"]}, "Did you mean 'auroc'"),
        ({"metrics": []}, "empty"),
        ({"metrics": [F1Score]}, "instance"),
        ({"metrics": ["f1", "f1"]}, "Two metrics are called 'f1'"),
        ({"metrics": [Recall(num_classes=3)], "num_classes": 4}, "num_classes=3"),
        ({"metrics": [Recall(ignore_index=0), "f1"]}, "set ignore_index on the evaluation"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        Evaluator(**options)


def test_auroc_of_labels():
    with pytest.raises(ValueError, match="labels, not scores"):
        AUROC()(t([0, 1]), t([0, 1]))
    with pytest.raises(ValueError, match="labels, not scores"):
        AUROC(num_classes=3).update(t([0, 2]), t([0, 1]))


@pytest.mark.parametrize(
    "refused",
    [
        {"preds": torch.rand(2, 5)},
        {"preds": t([0, 1])},
        {"preds": "scores"},
        {"preds": None},
        {"preds": torch.rand(2, 4).to_sparse()},
        {"preds": torch.rand(2, 4, dtype=torch.complex64)},
        {"target": ["cat", "dog"]},
        {"target": t([0, 1, 2])},
        {"weights": t([1.0, 2])},
        {"weights": t([1.0])},
        {"ids": [1, 2]},
        {"ids": [0.5, 1.5]},
        {"groups": ["a", "b"]},
        {"groups": {"site": ["a"]}},
    ],
)
def test_a_refused_update_leaves_the_state_as_it_was(refused):
    data = make_data("multiclass")
    evaluator = feed(Evaluator(), data[:100])
    with pytest.raises(ValueError, match=r"\. [A-Z]|must be"):
        evaluator.update(**{"preds": torch.rand(2, 4), "target": t([0, 1]), **refused})
    report = feed(evaluator, data[100:]).compute()
    assert report.num_samples == len(data)
    assert_exact(report["auroc"], expected("auroc", data))


def test_a_refused_first_update_decides_nothing():
    evaluator = Evaluator(["top_3_accuracy"])
    with pytest.raises(ValueError, match="top_k"):
        evaluator.update(torch.rand(4, 2), t([0, 1, 0, 1]))
    evaluator.update(torch.eye(4), torch.arange(4))
    assert evaluator.compute()["top_3_accuracy"] == 1


def test_a_call_with_bad_values_adds_nothing():
    metric = Accuracy()
    metric(t([0.9, 0.2]), t([1, 1]))
    with pytest.raises(ValueError, match="NaN"):
        metric(t([nan, 5]), t([1, 1]))
    assert metric.compute() == 0.5


def test_a_reset_forgets_faults_and_the_form():
    evaluator = Evaluator(["accuracy"])
    evaluator.update(t([nan, 7]), t([0, 1]))
    with pytest.raises(ValueError, match="NaN"):
        evaluator.compute()
    evaluator.reset()
    evaluator.update(torch.eye(3), torch.arange(3))
    report = evaluator.compute()
    assert (report["accuracy"], report.scores) == (1, "probabilities")
