"""Inputs that are easy to read wrongly."""

import gc
import math
import weakref

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

from lightning_evalkit import (
    AUROC,
    Accuracy,
    AveragePrecision,
    ConfusionMatrix,
    Evaluator,
    EvalWarning,
    ExactMatch,
    F1Score,
    LogLoss,
    Precision,
    Recall,
)
from tests.reference import assert_exact, expected, feed, make_data

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("either_path")]
t = torch.tensor


@pytest.fixture(params=[2, 2**17], ids=["each batch at once", "buffered"])
def any_block(request, monkeypatch):
    monkeypatch.setattr("lightning_evalkit.inputs.buffer.BUFFER_SIZE", request.param)


def value(metric, preds, target, batch=2):
    preds, target = torch.as_tensor(preds), torch.as_tensor(target)
    for pair in zip(preds.split(batch), target.split(batch), strict=True):
        metric.update(*pair)
    return metric.compute()


def one_warning(sink, match):
    with pytest.warns(EvalWarning, match=match) as caught:
        result = sink.compute()
    assert len(caught) == 1
    return result


def test_the_task_comes_from_the_shapes():
    assert Accuracy()([1, 0, 0, 1], [1, 0, 1, 1]) == 0.75
    assert Accuracy()([[0.1, 0.3, 0.6], [0.8, 0.1, 0.1], [0.2, 0.7, 0.1]], [2, 0, 1]) == 1
    assert Accuracy()(t([[1, 0, 0], [0, 1, 1]]), t([[1, 0, 1], [0, 1, 1]])) == 5 / 6


def test_logits_are_recognised_from_the_whole_epoch(any_block):
    assert value(Accuracy(), [0.2, 0.4, -3, 2], [1, 1, 0, 1]) == 1
    assert value(Accuracy(), [-3, 2, 0.2, 0.4], [0, 1, 1, 1]) == 1
    assert value(AUROC(), [0.1, 0.3, -0.5, -0.2], [1, 1, 0, 0]) == 1


@pytest.mark.parametrize(("task", "columns"), [("multiclass", 3), ("binary", 2)])
def test_columns_that_look_like_probabilities_at_first(any_block, task, columns):
    logits, target = (torch.rand(40, columns, generator=torch.manual_seed(0)).double(), torch.arange(40) % columns)
    logits /= logits.sum(1, keepdim=True)
    logits[-1, 0] = 3
    evaluator = Evaluator(["auroc", "log_loss"], task=task)
    assert value(evaluator, logits[:20], target[:20]).scores == "probabilities"
    report = value(evaluator, logits[20:], target[20:])
    probabilities = logits.softmax(1)[:, 1] if task == "binary" else logits.softmax(1)
    assert report.scores == "logits"
    assert_exact(report["auroc"], sk.roc_auc_score(target, probabilities, multi_class="ovr"))
    assert_exact(report["log_loss"], sk.log_loss(target, probabilities))


def test_a_call_knows_what_earlier_batches_showed():
    metric = Accuracy()
    metric.update(t([-3.0, 2]), t([0, 1]))
    assert metric(t([0.2, 0.4]), t([1, 1])) == 1


def test_declared_scores_win():
    assert value(Accuracy(scores="logits"), [0.2, 0.4], [1, 1]) == 1
    assert value(AUROC(scores="logits"), [1, 2, 2**40, 2**40 + 1], [0, 0, 0, 1]) == 1


def test_confident_scores_make_no_ties():
    target = [0, 0, 1, 1]
    assert value(AUROC(), [20.0, 21, 22, 23], target) == 1
    assert value(AUROC(), t([7, 8, 9, 10], dtype=torch.bfloat16), target) == 1
    for base in (20.0, 200.0):
        pairs = [[0, base + step] for step in range(4)]
        assert value(AUROC(task="binary"), pairs, target) == 1
        assert value(AUROC(average=None), pairs, target).tolist() == [1, 1]


def test_a_score_at_the_threshold_is_positive():
    for dtype in (torch.float32, torch.float64):
        assert value(Recall(threshold=0.7), t([0.7, 0.6999], dtype=dtype), [1, 1]) == 0.5
        assert value(Recall(threshold=[0.7, 0.3]), t([[0.7, 0.3]], dtype=dtype), [[1, 1]]) == 1
    assert value(Recall(), [0.0, -1e-3], [1, 1]) == 0.5
    assert value(Recall(threshold=0.7), t([0.7], dtype=torch.bfloat16), [1]) == 0  # it is 0.69921875


def test_the_ignored_class_is_no_part_of_the_average():
    preds, target = [2, 1, 0, 2, 2], [0, 1, 1, 2, 2]
    assert value(Recall(num_classes=3, ignore_index=0), preds, target) == 0.75
    wanted = sk.precision_score(target[1:], preds[1:], labels=[1, 2], average="micro")
    assert value(Precision(num_classes=3, ignore_index=0, average="micro"), preds, target) == wanted
    assert value(Accuracy(num_classes=3, ignore_index=0), preds, target) == 0.75
    assert value(AUROC(ignore_index=0), torch.eye(3)[target], target) == 1


def test_an_absent_class_costs_one_warning():
    evaluator = Evaluator(class_names=["cat", "dog", "eel"])
    evaluator.update(t([[0.8, 0.1, 0.1], [0.1, 0.8, 0.1]]), t([0, 1]))
    report = one_warning(evaluator, "auroc of class 'eel'")
    assert dict(report) == dict.fromkeys(report, 1)


def test_auroc_of_one_class_is_nan():
    metric = AUROC()
    metric.update(t([0.2, 0.9]), t([1, 1]))
    assert one_warning(metric, "is NaN").isnan()


def test_zero_division():
    preds, target = t([0, 0, 1]), t([0, 2, 1])
    assert value(Precision(num_classes=3, zero_division=math.nan), preds, target) == 0.75
    assert value(Precision(num_classes=3, zero_division=1), preds, target) == pytest.approx(2.5 / 3)
    metric = Precision(class_names=["a", "b", "c"])
    metric.update(preds, target)
    assert one_warning(metric, "precision of class 'c' is 0/0") == 0.5


def test_a_label_without_positives_has_the_average_precision_0():
    metric = AveragePrecision()
    metric.update(t([[0.9, 0.2], [0.1, 0.3]]), t([[1, 0], [0, 0]]))
    assert one_warning(metric, "label '1'") == 0.5


def test_equal_states_are_told_apart_by_their_specification(any_block):
    report = value(Evaluator([Recall(threshold=0.3), Recall(threshold=0.7)]), [0.9, 0.5], [1, 1], batch=1)
    assert dict(report) == {"recall_threshold_0.3": 1, "recall_threshold_0.7": 0.5}


def test_probabilities_slightly_above_1_and_masked_logits():
    report = value(Evaluator(), [1.00001, 0.3, 1.0, 0.4], [1, 0, 1, 0])
    assert (report.scores, report["accuracy"]) == ("probabilities", 1)
    logits, target, _ = make_data("multiclass").tensors()
    logits[::2].scatter_(1, (target[::2, None] + 1) % 4, -math.inf)
    report = value(Evaluator(["auroc", "log_loss"]), logits, target, batch=50)
    assert_exact(report["auroc"], sk.roc_auc_score(target, logits.softmax(1), multi_class="ovr"))
    assert_exact(report["log_loss"], sk.log_loss(target, logits.softmax(1)))
    assert value(AUROC(), [-math.inf, -math.inf, 1, math.inf], [0, 1, 0, 1]) == 0.625


def test_log_loss_of_logits_is_not_clipped():
    assert value(LogLoss(), [-100.0], [1]) == 100


def test_no_graph_is_kept():
    hidden = torch.randn(8, 3, requires_grad=True).exp()
    scores, evaluator = hidden * hidden, Evaluator()
    references = [weakref.ref(hidden), weakref.ref(scores)]
    evaluator.update(scores, torch.arange(8) % 3)
    del hidden, scores
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize(
    "dtype",
    [torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.bfloat16, torch.float64],
)
def test_targets_of_any_type(dtype):
    assert value(Accuracy(), [0.9, 0.1, 0.2, 0.8], t([1, 0, 1, 1]).to(dtype)) == 0.75
    assert value(Accuracy(ignore_index=-100), torch.eye(3)[[1, 0, 2, 1]], t([1, 0, 1, 1]).to(dtype)) == 0.75


def test_narrow_targets_neither_wrap_nor_overflow():
    labels = t([255, 200], dtype=torch.uint8)
    assert value(ConfusionMatrix(num_classes=256, ignore_index=-1), labels, labels).diagonal()[[200, 255]].tolist() == [
        1,
        1,
    ]
    with pytest.raises(ValueError, match="1 bad value"):
        value(Accuracy(num_classes=300), t([1, 1]), t([1, -1], dtype=torch.int8))


def test_shapes_of_a_binary_task():
    data = make_data("binary")
    logits, target, _ = data.tensors()
    pairs = torch.stack([-logits / 2, logits / 2], 1)
    for preds, truth, options in [
        (logits[:, None], target, {}),
        (logits, target[:, None], {}),
        (logits[:, None], target[:, None], {}),
        (pairs, target, {"task": "binary"}),
        (pairs, target, {"threshold": 0.5}),
        (pairs.softmax(1), target[:, None], {"task": "binary"}),
        (logits.reshape(10, 1, 4, 5), target.reshape(10, 4, 5), {}),
        (logits.reshape(10, 20), target.reshape(10, 20), {"task": "binary"}),
        (pairs.reshape(10, 20, 2), target.reshape(10, 20), {"task": "binary"}),
    ]:
        report = value(Evaluator(**options), preds, truth, batch=7)
        for name in report:
            assert_exact(report[name], expected(name, data), (name, preds.shape))


@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
def test_extra_dimensions(task):
    data = make_data(task, size=240, classes=3)
    preds, target, _ = data.tensors()
    tokens = preds.reshape(12, 20, 3), target.reshape(12, 20, *target.shape[1:])
    pixels = [part.unflatten(1, (4, 5)) for part in tokens]
    pixels = [part.movedim(-1, 1) if part.ndim == 4 else part for part in pixels]
    forms = [tokens, pixels] + [(pixels[0], pixels[1][:, None])] * (task == "multiclass")
    for form in forms:
        report = value(Evaluator(num_labels=3 if task == "multilabel" else None), *form, batch=5)
        assert (report.num_samples, report.num_rows) == (12, 240)
        for name in report:
            assert_exact(report[name], expected(name, data), name)


def test_as_many_tokens_as_classes():
    scores = torch.eye(3)[t([[1, 2, 0]])]
    with pytest.raises(ValueError, match=r"class_dim=1 .* class_dim=-1"):
        Accuracy().update(scores, t([[1, 2, 0]]))
    assert Accuracy(class_dim=-1)(scores, t([[1, 2, 0]])) == 1
    assert Accuracy(class_dim=1)(scores, t([[1, 2, 0]])) == 0
    metric = Accuracy()
    metric.update(scores[:, :2], t([[1, 2]]))
    assert metric(scores, t([[1, 2, 0]])) == 1


def test_exact_match_is_of_whole_sequences():
    preds, target = t([[1, 2, 0], [1, 1, 1], [2, 2, 2]]), t([[1, 2, -1], [1, 0, 1], [-1, -1, -1]])
    assert ExactMatch(num_classes=3, ignore_index=-1)(preds, target) == 0.5
    assert ExactMatch(num_classes=3, ignore_index=-1)(preds, target, t([3.0, 1, 5])) == 0.75


def test_weights_per_sample_and_per_token():
    preds, target = t([[1, 1], [0, 1]]), t([[1, 1], [1, 1]])
    assert Accuracy("binary")(preds, target, t([1, 3])) == 5 / 8
    assert Accuracy("binary")(preds, target, t([[1, 1], [6, 2]])) == 4 / 10


def test_squeezed_empty_and_mixed_batches(any_block):
    metric = Accuracy()
    metric.update(torch.empty(0, 3), torch.empty(0))
    metric.update(t([[0.0, 2, 0], [0, 2, 0]]).half(), t([1, 0]))
    metric.update(t([0.0, 0, 2]), t(2))
    metric.update(t([[2.0, 0, 0]]).double(), t([0]).byte())
    assert metric.compute() == 0.75
    assert Accuracy()(np.array([[0, 0, 2.0]], ">f4")[:, ::-1], [0]) == 1
    ranks = AUROC()
    ranks.update(t(0.5), t(0))
    ranks.update(t([0.5 + 1e-12], dtype=torch.float64), t([1]))
    assert ranks.compute() == 1


def test_labels_give_count_metrics_and_one_warning():
    evaluator = Evaluator(num_classes=3)
    evaluator.update(t([0, 1, 2, 2]), t([0, 1, 2, 1]))
    report = one_warning(evaluator, "Cannot compute auroc: preds holds labels")
    assert (list(report), report.scores) == (["accuracy", "precision", "recall", "f1"], "labels")


def test_too_many_classes_for_a_confusion_matrix():
    with pytest.raises(ValueError, match="limit is 4,096"):
        ConfusionMatrix(num_classes=50_000)
    evaluator = Evaluator(["f1", "confusion_matrix"], num_classes=50_000)
    evaluator.update(t([7, 49_999]), t([7, 49_999]))
    report = one_warning(evaluator, "limit is 4,096")
    assert report["f1"] == 1 and report.confusion_matrix is None


def test_modules_inherit_what_they_leave_out():
    data = make_data("multilabel")
    metrics = {"plain": F1Score(), "own": F1Score(average="macro", threshold=0.6), "accuracy": "accuracy"}
    report = feed(Evaluator(metrics, average="micro", threshold=0.4), data).compute()
    assert_exact(report["plain"], expected("f1", data, "micro", 0.4))
    assert_exact(report["own"], expected("f1", data, "macro", 0.6))
    assert_exact(report["accuracy"], expected("accuracy", data, threshold=0.4))
    assert list(feed(Evaluator(["f1", F1Score(average="micro")]), data).compute()) == ["f1", "f1_micro"]


def test_one_hot_targets_are_never_scored_column_by_column():
    data = make_data("multiclass")
    hot = torch.eye(4, dtype=torch.long)[data.target]
    with pytest.raises(ValueError, match=r"one-hot.*argmax"):
        value(Accuracy("multiclass", num_classes=4), hot.roll(1, 0), hot)
    pairs = torch.eye(2)[data.target % 2]
    with pytest.raises(ValueError, match=r"one-hot.*argmax"):
        value(F1Score("binary"), pairs * 0.8 + 0.1, pairs)
    metric = Accuracy()
    metric.update(t(data.probabilities), hot)
    one_warning(metric, "task='multilabel'")
    assert value(Accuracy("multilabel"), hot, hot) == 1
    tokens = t(data.target).reshape(-1, 4)
    assert value(Accuracy(num_classes=4), tokens, tokens) == 1


def test_probabilities_that_do_not_sum_to_1():
    logits, target, _ = make_data("multiclass").tensors()
    metric = LogLoss()
    metric.update(logits.sigmoid(), target)
    one_warning(metric, "do not sum to 1")
    assert value(AUROC(), logits.sigmoid(), target) > 0.5 < value(LogLoss(), logits.softmax(1).bfloat16(), target)


def test_a_ranking_metric_takes_whole_numbers_for_scores():
    assert value(AUROC(), [20, 21, 22, 23], [0, 0, 1, 1]) == 1


def test_a_label_that_is_always_ignored_is_no_part_of_the_average():
    for metric in (F1Score(ignore_index=-1), AveragePrecision(ignore_index=-1)):
        assert value(metric, [[0.9, 0.9], [0.1, 0.1]], [[1, -1], [0, -1]]) == 1


def test_rounded_sums_of_weights_make_no_true_negatives():
    evaluator = Evaluator(["specificity"], average=None, zero_division=math.nan, task="multilabel")
    evaluator.update(
        torch.ones(40_000, 2), t([1, 0]).expand(40_000, 2), torch.full((40_000,), 0.1, dtype=torch.float64)
    )
    np.testing.assert_equal(evaluator.compute()["specificity"], [math.nan, 0])


def test_the_report_uses_the_threshold_of_its_count_metrics():
    report = value(Evaluator([F1Score(threshold=0.3), "auroc"]), [0.4, 0.35, 0.1, 0.2], [1, 1, 0, 0])
    assert (report.threshold, report.findings, report["confusion_matrix"].trace()) == (0.3, [], 4)
