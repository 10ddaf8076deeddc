"""A scikit-learn function serves as a metric."""

import warnings
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from sklearn import metrics as sk

from lightning_evalkit import EvalCallback, Evaluator, EvalWarning, FunctionMetric, Report, compare
from tests.lightning.kit import Echo, dataset, loader, on_ranks, reference
from tests.ranks import run_ranks
from tests.reference import TASKS, assert_exact, expected, feed, make_data

ROC_AUC = partial(sk.roc_auc_score, multi_class="ovr")


def brier(target, probabilities):
    return np.mean((probabilities - target) ** 2)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("logits", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
def test_it_gives_scikit_learns_value_whatever_the_memory_limit(either_path, task, logits, weighted):
    data = make_data(task, logits=logits, weighted=weighted)
    report = feed(Evaluator([FunctionMetric(ROC_AUC), "f1"], max_score_bytes=100), data, 7).compute()
    assert_exact(report["roc_auc_score"], expected("auroc", data))
    assert_exact(report["f1"], expected("f1", data))
    assert report.predictions is None and not report.notes


@pytest.mark.parametrize("task", [None, "binary"])
def test_two_columns_give_the_probability_of_class_1(task):
    data = make_data("multiclass", classes=2)
    value = feed(FunctionMetric(sk.average_precision_score, task=task), data).compute()
    assert_exact(value, sk.average_precision_score(data.target, data.probabilities[:, 1]))


def test_tokens_are_rows_and_ignored_ones_are_left_out():
    data = make_data("multiclass", size=60)
    target = np.where(np.arange(60) % 7 == 0, -100, data.target)
    metric = FunctionMetric(sk.log_loss, higher_is_better=False, ignore_index=-100)
    value = metric(data.preds.reshape(6, 10, 4), target.reshape(6, 10))
    assert_exact(value, expected("log_loss", data[target >= 0]))


def test_it_has_the_slices_intervals_and_tests_of_a_built_in_metric(tmp_path):
    def evaluate(data):
        own = FunctionMetric(brier, name="own", higher_is_better=False)
        evaluator = Evaluator([own, "brier"], intervals=0.95, save_predictions=True)
        evaluator.update(*data.tensors(), groups={"site": np.arange(len(data)) % 2})
        return evaluator.compute()

    report = evaluate(make_data("binary"))
    for part in (report, *report.slices["site"].values()):
        assert_exact([part["own"], *part.interval("own")], [part["brier"], *part.interval("brier")])
    assert report.worst_slice("site", "own")[0] == report.worst_slice("site", "brier")[0]
    report.save(tmp_path / "report.json")
    assert Report.load(tmp_path / "report.json").interval("own") == report.interval("own")

    changes = compare(report, evaluate(make_data("binary", signal=2)), {"own": FunctionMetric(brier), "brier": "brier"})
    assert_exact(changes["own"].interval, changes["brier"].interval)
    assert changes["own"].p_value == changes["brier"].p_value


def test_a_function_cannot_change_what_others_see():
    def vandal(target, probabilities):
        target[:] = 0
        probabilities[:] = 0
        return 1

    data = make_data("multiclass", logits=False)
    report = feed(Evaluator([FunctionMetric(vandal), FunctionMetric(ROC_AUC)], save_predictions=True), data).compute()
    assert_exact(report["roc_auc_score"], expected("auroc", data))
    assert_exact(report.predictions.scores, data.preds)


@pytest.mark.parametrize(
    ("function", "task", "options", "message"),
    [
        (sk.f1_score, "binary", {}, "f1_score .its function raised ValueError"),
        (partial(sk.roc_auc_score, average=None), "multilabel", {}, r"returned shape \(4,\)"),
        (sk.roc_auc_score, "multilabel", {"ignore_index": 0}, "cannot ignore single labels"),
    ],
)
def test_a_function_without_a_value_costs_only_that_value(function, task, options, message):
    evaluator = feed(Evaluator({"recall": "recall", "f1_score": FunctionMetric(function)}, **options), make_data(task))
    with pytest.warns(EvalWarning, match=message):
        report = evaluator.compute()
    assert np.isnan(report["f1_score"]) and report["recall"] > 0


def test_saturated_logits_get_a_warning():
    for logits in ([40.0, 50, 60, 70], [[0, 40.0, 0], [0, 50, 0], [0, 60, 0], [0, 70, 0]]):
        metric = FunctionMetric(lambda target, probabilities: probabilities.max(), name="top")
        metric.update(logits, [0, 0, 1, 1])
        with pytest.warns(EvalWarning, match="top may be inexact"):
            metric.compute()


def test_the_direction_follows_scikit_learns_names():
    functions = [sk.log_loss, partial(sk.coverage_error), sk.roc_auc_score]
    assert [FunctionMetric(function).higher_is_better for function in functions] == [False, False, True]


def test_a_failure_in_a_slice_names_its_cause_and_a_flat_value_gets_no_interval():
    evaluator = Evaluator([FunctionMetric(lambda target, _: target[150] * 0, name="bug")], intervals=0.95)
    evaluator.update(*make_data("binary").tensors(), groups={"site": np.arange(200) % 2})
    with pytest.warns(EvalWarning, match="In the slice site = 0.*IndexError"):
        report = evaluator.compute()
    assert list(report.notes) == ["function failed"]
    with pytest.raises(ValueError, match="same value"):
        report.interval("bug")


def test_labels_give_no_value_and_weights_are_never_dropped():
    evaluator = Evaluator(["accuracy", FunctionMetric(brier)])
    evaluator.update([0, 1], [0, 1])
    with pytest.warns(EvalWarning, match="Cannot compute brier: preds holds labels"):
        assert list(evaluator.compute()) == ["accuracy"]
    with pytest.raises(ValueError, match="sample_weight"):
        FunctionMetric(brier).update([0.1, 0.9], [0, 1], [1.0, 2.0])


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        ("brier", {}, "not a function"),
        (lambda target, probabilities: 0, {}, "needs a name"),
        (sk.fbeta_score, {}, "functools.partial"),
        (brier, {"average": "micro"}, "no effect"),
        (brier, {"higher_is_better": "no"}, "True or False"),
    ],
)
def test_bad_arguments_are_refused_at_once(function, options, message):
    with pytest.raises(ValueError, match=message):
        FunctionMetric(function, **options)


def on_each_rank():
    warnings.simplefilter("ignore")
    data = make_data("binary")
    own = [np.arange(7), np.arange(0), np.arange(7, 200)][dist.get_rank()]
    evaluator = Evaluator([FunctionMetric(brier), "log_loss"], intervals=0.95)
    evaluator.update(*data[own].tensors(), groups={"site": torch.tensor(own % 2)})
    (logged,) = on_ranks(EvalCallback([FunctionMetric(ROC_AUC, name="auc")])).validate(Echo(), loader(), verbose=False)
    return evaluator.compute(), feed(FunctionMetric(brier), data[own]).compute(), logged


def test_it_is_exact_on_uneven_ranks_and_with_a_padded_loader():
    data = make_data("binary")
    alone = feed(Evaluator([FunctionMetric(brier)], intervals=0.95), data).compute()
    for report, value, logged in run_ranks(on_each_rank, 3):
        assert_exact([report["brier"], value], [expected("brier", data)] * 2)
        assert_exact(report.slice("site", 1)["brier"], expected("brier", data[1::2]))
        assert_exact(report.interval("brier"), alone.interval("brier"))
        assert_exact(logged["val/auc"], reference(dataset())["auroc"])
