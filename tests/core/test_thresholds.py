import numpy as np
import pytest
import torch
from sklearn import metrics as sk

from lightning_evalkit import Evaluator, EvalWarning
from tests.reference import assert_exact, expected, feed, make_data


@pytest.mark.parametrize("name", ["f1", "f2", "mcc", "balanced_accuracy", "accuracy"])
@pytest.mark.parametrize(("logits", "ties", "weighted"), [(True, False, False), (False, True, True)])
def test_the_best_of_all_thresholds(name, logits, ties, weighted):
    data = make_data("binary", size=60, logits=logits, ties=ties, weighted=weighted)
    report = feed(Evaluator(["f1"], tune_threshold=name), data).compute()
    best = max(expected(name, data, threshold=threshold) for threshold in [*np.unique(data.probabilities), 1])
    assert_exact(report[f"{name}_tuned"], best)
    assert_exact(report["f1"], expected("f1", data))
    assert_exact(feed(Evaluator([name], threshold=report.tuned_threshold), data).compute()[name], best)


def test_one_threshold_per_label():
    data = make_data("multilabel", size=300)
    report = feed(Evaluator(tune_threshold="f1"), data).compute()
    best = []
    for target, scores in zip(data.target.T, data.probabilities.T, strict=True):
        precision, recall, _ = sk.precision_recall_curve(target, scores)
        best.append(np.max(2 * precision * recall / np.maximum(precision + recall, 1e-300)))
    assert_exact(report["f1_tuned"], np.mean(best))
    again = feed(Evaluator(threshold=report.tuned_threshold), data).compute()
    assert_exact(list(again.per_class("f1").values()), best)


def test_constraints():
    data = make_data("binary", size=400)
    precision, recall, _ = sk.precision_recall_curve(data.target, data.probabilities)
    fpr, tpr, _ = sk.roc_curve(data.target, data.probabilities, drop_intermediate=False)
    for goal, name, best in [
        ("precision>=0.8", "recall_tuned", recall[precision >= 0.8].max()),
        ("recall >= .9", "precision_tuned", precision[recall >= 0.9].max()),
        ("fpr<=0.05", "recall_tuned", tpr[fpr <= 0.05].max()),
        ("specificity>=0.7", "recall_tuned", tpr[1 - fpr >= 0.7].max()),
    ]:
        assert_exact(feed(Evaluator(tune_threshold=goal), data).compute()[name], best, goal)


def test_a_constraint_that_no_threshold_meets():
    evaluator = Evaluator(["accuracy"], tune_threshold="precision>=0.9")
    evaluator.update([0.9, 0.8, 0.7, 0.1], [0, 1, 1, 0])
    with pytest.warns(EvalWarning, match="closest"):
        report = evaluator.compute()
    assert (report.tuned_threshold, report["precision_tuned"]) == (pytest.approx(0.4, abs=0.01), 2 / 3)


def test_a_label_without_positives_keeps_its_threshold():
    evaluator = Evaluator(["accuracy"], tune_threshold="accuracy", threshold=0.4)
    evaluator.update([[0.2, 0.9], [0.1, 0.3]], [[1, 0], [0, 0]])
    with pytest.warns(EvalWarning, match="'1' is not tuned"):
        report = evaluator.compute()
    assert (report.tuned_threshold, report["accuracy_tuned"]) == (pytest.approx([0.155, 0.4]), 0.75)


def test_two_columns_with_a_goal_are_a_binary_task():
    evaluator = Evaluator(tune_threshold="f1")
    evaluator.update(torch.tensor([[0.0, -3], [0, 5], [0, 6]]), [0, 0, 1])
    report = evaluator.compute()
    assert (report.task, report["f1_tuned"]) == ("binary", 1)


def test_a_constraint_is_reported_for_the_class_that_it_is_on():
    data = make_data("binary")
    plain, macro = (
        feed(Evaluator(tune_threshold="recall>=0.95", **o), data).compute() for o in ({}, {"average": "macro"})
    )
    assert macro["recall_tuned"] == plain["recall_tuned"] >= 0.95


def test_a_threshold_that_no_probability_can_hold():
    evaluator = Evaluator(["auroc"], tune_threshold="f1")
    evaluator.update([40.0, 41, 42, 43], [0, 0, 1, 1])
    with pytest.warns(EvalWarning, match="too near 1"):
        assert evaluator.compute()["f1_tuned"] == 1
