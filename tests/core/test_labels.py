"""`labels` chooses the classes that an average covers, and all rows still count."""

import math

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

import lightning_evalkit as evalkit
from lightning_evalkit import AUROC, MCC, Accuracy, Evaluator, EvalWarning, F1Score, Recall, Report, compare
from tests.reference import TASKS, assert_exact, expected, feed, make_data

pytestmark = pytest.mark.filterwarnings("ignore")
SCORES = {"precision": sk.precision_score, "recall": sk.recall_score, "f1": sk.f1_score, "jaccard": sk.jaccard_score}


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("average", ["macro", "micro", "weighted"])
@pytest.mark.parametrize("task", TASKS)
def test_count_metrics(task, average, weighted):
    data = make_data(task, weighted=weighted)
    labels = [0] if task == "binary" else [3, 1]
    report = feed(Evaluator([*SCORES, "accuracy"], labels=labels, average=average), data).compute()
    for name, score in SCORES.items():
        wanted = score(data.target, data.predicted(), labels=labels, average=average, sample_weight=data.weights)
        assert_exact(report[name], wanted, name)
    assert_exact(report["accuracy"], expected("accuracy", data))
    assert_exact(list(report.per_class("f1").values()), expected("f1", data, None))


@pytest.mark.parametrize("zero_division", [0, 1, math.nan])
@pytest.mark.parametrize("average", ["macro", "micro", "weighted", None])
@pytest.mark.parametrize("labels", [[3, 1], [3], [2, 3]])
def test_a_listed_class_that_never_occurs(labels, average, zero_division):
    predicted, target = [0, 1, 1, 2, 0], [0, 1, 0, 1, 1]
    options = {"labels": labels, "average": average, "zero_division": zero_division}
    assert_exact(F1Score(num_classes=4, **options)(predicted, target), sk.f1_score(target, predicted, **options))


def test_only_listed_classes_are_warned_about():
    metric = F1Score(class_names=list("abcd"), labels=["b", "d"])
    metric.update([0, 1], [0, 1])
    with pytest.warns(EvalWarning, match="f1 of class 'd' is 0/0"):
        assert metric.compute() == 0.5


@pytest.mark.parametrize("average", ["macro", "weighted"])
@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
def test_ranking_metrics(task, average):
    data = make_data(task)
    names = ["auroc", "average_precision", "recall_at_fpr_0.2"]
    report = feed(Evaluator(names, class_names=list("abcd"), labels=["d", 1], average=average), data).compute()
    weights = report.support[[3, 1]] if average == "weighted" else None
    for name in names:
        assert_exact(report[name], np.average(np.array(expected(name, data, None))[[3, 1]], weights=weights), name)


def test_labels_make_a_binary_task_average_its_classes():
    data = make_data("binary")
    for labels in ([0], [1], [0, 1]):
        wanted = sk.f1_score(data.target, data.predicted(), labels=labels, average="macro")
        assert_exact(F1Score(labels=labels)(*data.tensors()), wanted)


def test_metrics_without_a_class_average_ignore_the_evaluations_labels():
    data = make_data("multiclass")
    report = feed(Evaluator(["mcc", "log_loss", "f1"], labels=[1, 2]), data).compute()
    assert_exact([report["mcc"], report["log_loss"]], [expected("mcc", data), expected("log_loss", data)])
    data = make_data("multilabel")
    assert_exact(MCC(labels=[1, 2])(*data.tensors()), np.mean(expected("mcc", data, None)[1:3]))


@pytest.mark.parametrize("labels", [range(1, 3), (1, 2), np.array([1, 2]), torch.tensor([1, 2]), [np.int64(1), 2]])
def test_forms_of_the_option(labels):
    assert F1Score(labels=labels).options.labels == (1, 2)


@pytest.mark.parametrize("labels", [[], "cat", 1, [-1], [1.5], [True, False], [[1]], {1: "a"}, [1, 1]])
def test_bad_forms(labels):
    with pytest.raises(ValueError, match="labels"):
        F1Score(labels=labels)


@pytest.mark.parametrize(
    ("metric", "task", "words"),
    [
        (F1Score(labels=[4]), "multiclass", "indices from 0 to 3"),
        (F1Score(labels=["cat"]), "multiclass", "names from class_names"),
        (F1Score(labels=["b", 1], class_names=list("abcd")), "multiclass", "by index and by name"),
        (F1Score(labels=[0, 1], ignore_index=0), "multiclass", "drops its rows"),
        (F1Score(labels=[0], average="binary"), "binary", "leaves that class out"),
        (AUROC(labels=[0]), "binary", "leaves that class out"),
        (AUROC(labels=[1, 2], average="micro"), "multilabel", "pools all classes"),
        (Accuracy(labels=[1]), "multiclass", r"use Recall\(labels"),
        (evalkit.CohenKappa(labels=[1, 2]), "multiclass", "has no effect"),
    ],
)
def test_labels_that_do_not_fit_fail_at_the_first_batch(metric, task, words):
    with pytest.raises(ValueError, match=words):
        metric.update(*make_data(task).tensors())


def test_compare_reads_names_from_a_saved_report(tmp_path):
    reports = []
    for signal in (1, 3):
        data = make_data("multiclass", signal=signal)
        evaluator = Evaluator(["f1", "auroc"], class_names=list("abcd"), labels=["b", "c"], save_predictions=True)
        feed(evaluator, data).compute().save(tmp_path / "report.json")
        reports.append(Report.load(tmp_path / "report.json"))
    for name, change in compare(*reports).items():
        assert_exact([change.a, change.b], [report[name] for report in reports])
        assert change.interval[0] > 0
    assert_exact(reports[1]["f1"], np.mean(expected("f1", data, None)[1:3]))


def test_a_slice_without_a_listed_class_is_not_the_worst():
    evaluator = Evaluator([Recall(labels=[1, 2, 3])], num_classes=4)
    evaluator.update([0, 1, 1, 2, 2, 0], [0, 1, 1, 2, 2, 2], groups={"site": list("AABBBB")})
    report = evaluator.compute()
    assert report.slice("site", "A")["recall"] < report.slice("site", "B")["recall"]
    assert report.worst_slice("site", "recall")[0] == "B"
