"""Inputs that could give a plausible wrong number, or an error whose advice would lead to one."""

import math

import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics as sk

from lightning_evalkit import AUROC, Accuracy, Evaluator, EvalWarning, F1Score, Recall
from lightning_evalkit.inputs import buffer
from lightning_evalkit.metrics.two_classes import describe_two_class_average
from lightning_evalkit.report import codes
from tests.reference import assert_exact

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("either_path")]
t = torch.tensor


@pytest.fixture(autouse=True)
def each_batch_by_itself(monkeypatch):
    monkeypatch.setattr(buffer, "BUFFER_SIZE", 2)


def evaluate(preds, target, metrics=("accuracy",), batch=1, **options):
    evaluator = Evaluator(metrics, **options)
    for pair in zip(preds.split(batch), target.split(batch), strict=True):
        evaluator.update(*pair)
    return evaluator.compute()


# Probabilities a little above 1


@pytest.mark.parametrize("widened", [False, True])
@pytest.mark.parametrize("scores", ["auto", "probabilities"])
def test_the_mean_of_bfloat16_sigmoids_holds_probabilities(widened, scores):
    generator = torch.manual_seed(0)
    target = torch.randint(2, (300,), generator=generator)
    logits = 8 * (target - 0.5) + 5 * torch.randn(300, generator=generator)
    mean = sum(logits.bfloat16().sigmoid() / 10 for _ in range(10))
    assert mean.max() == 1.0078125
    report = evaluate(mean.float() if widened else mean, target, ["accuracy", "auroc", "log_loss"], 50, scores=scores)
    assert report.scores == "probabilities"
    assert_exact(report["accuracy"], sk.accuracy_score(target, mean >= 0.5))
    assert_exact(report["auroc"], sk.roc_auc_score(target, mean.float()))
    assert_exact(report["log_loss"], sk.log_loss(target, mean.double().clamp(max=1)))


@pytest.mark.parametrize(
    ("scores", "dtype", "score_type"),
    [
        ([1.002, 0.3], torch.float16, "probabilities"),
        ([1.002, 0.3], torch.float32, "logits"),
        ([1.02, 0.3], torch.float16, "logits"),
        ([1.1, 0.3], torch.bfloat16, "logits"),
        ([0.01, -0.0078125], torch.bfloat16, "logits"),
        ([1.0078125, 0.3, 4], torch.bfloat16, "logits"),
    ],
)
def test_the_slack_follows_the_type(scores, dtype, score_type):
    preds = t(scores, dtype=dtype)
    report = evaluate(preds, torch.ones(len(scores)))
    assert report.scores == score_type
    assert_exact(report["accuracy"], (preds >= (0 if score_type == "logits" else 0.5)).double().mean())


@pytest.mark.parametrize("highest", [0.9, 1.0078125])
def test_scores_that_are_known_to_be_logits_stay_logits(highest):
    evaluator = Evaluator(["recall"])
    evaluator.update(t([highest, 0.3]), t([1, 1]))
    evaluator._pipeline.note_logits()
    report = evaluator.compute()
    assert (report.scores, report["recall"]) == ("logits", 1)


# One-hot on both sides


def all_wrong(shape, classes, dim):
    """One-hot predictions and targets that agree nowhere."""
    labels = torch.randint(classes, shape, generator=torch.manual_seed(0))
    return [F.one_hot(values % classes, classes).movedim(-1, dim) for values in (labels + 1, labels)]


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.float32])
@pytest.mark.parametrize(
    ("shape", "classes", "dim", "options"),
    [
        ((2, 5, 6), 3, 1, {"num_classes": 3}),
        ((2, 5, 6), 3, 1, {"task": "multiclass", "class_names": list("abc")}),
        ((2, 5, 6), 3, 1, {"task": "binary"}),
        ((2, 5, 6), 3, 1, {}),
        ((1, 4, 5, 6), 4, 1, {"num_classes": 4}),
        ((2, 5, 6), 2, 1, {"task": "binary"}),
        ((2, 5, 6), 2, 1, {"num_classes": 2}),
        ((2, 1, 5, 6), 3, 2, {"num_classes": 3}),
        ((2, 7), 3, -1, {"num_classes": 3}),
        ((2, 7), 2, -1, {"task": "binary"}),
        ((4,), 3, 1, {"num_classes": 3}),
        ((2,), 3, 1, {"num_classes": 3}),
        ((4,), 2, 1, {"task": "binary"}),
        ((4,), 3, 1, {}),
        ((100,), 3, 1, {}),
    ],
)
def test_one_hot_on_both_sides_is_an_error_whose_fix_works(shape, classes, dim, options, dtype):
    preds, target = all_wrong(shape, classes, dim)
    with pytest.raises(ValueError, match=rf"one-hot.*target.argmax\(dim={dim}\)"):
        evaluate(preds.to(dtype), target.to(dtype), **options)
    assert evaluate(preds.argmax(dim), target.argmax(dim), num_classes=classes)["accuracy"] == 0


def test_two_channels_of_scores_beside_a_one_hot_target():
    _, target = all_wrong((2, 5, 6), 2, 1)
    with pytest.raises(ValueError, match=r"one-hot.*Pass target.argmax\(dim=1\)"):
        evaluate(torch.randn(target.shape), target, task="binary")
    with pytest.warns(EvalWarning, match="one-hot"):
        evaluate(torch.randn(4, 2), target[0, :, :4, 0].T, task="binary")


def test_masked_pixels_do_not_hide_one_hot_targets():
    preds, target = all_wrong((2, 5, 6), 3, 1)
    metric = Accuracy(num_classes=3)
    metric.update(preds, target, mask=(torch.arange(6) > 1).expand(2, 1, 5, 6))
    with pytest.raises(ValueError, match="one-hot"):
        metric.compute()


def test_what_only_resembles_one_hot_keeps_its_value():
    preds, target = all_wrong((20,), 3, 1)
    assert evaluate(preds, target, task="multilabel")["accuracy"] == 1 / 3
    with pytest.warns(EvalWarning, match="one-hot"):
        assert evaluate(target, target, ["f1"])["f1"] == 1

    # One row with two labels settles it, however late it comes.
    preds, target = (torch.cat([values, t([[1, 1, 0]])]) for values in (preds, target))
    for options in ({}, {"num_classes": 3}, {"task": "binary"}):
        assert_exact(evaluate(preds, target, **options)["accuracy"], 23 / 63)

    padded = t([[1, -100, -100]] * 20)
    assert evaluate(padded.clamp(0), padded, num_classes=3, ignore_index=-100)["accuracy"] == 1


def test_one_batch_of_a_multilabel_task_can_look_one_hot():
    preds, target = all_wrong((4,), 3, 1)
    metric = Accuracy()
    with pytest.warns(EvalWarning, match="one-hot"):
        metric(preds, target)
    assert metric(t([[1, 1, 0]]), t([[1, 1, 0]])) == 1
    assert metric(preds, target) == 1 / 3
    assert_exact(metric.compute(), 11 / 27)


# Advice


@pytest.mark.parametrize(
    ("classes", "labels", "advice", "never"),
    [
        (1, [0, 1, math.nan], r'ignore_index=float\("nan"\).*mask=known.*EvalCallback\(mask=', ">= 0.5"),
        (3, [0, 1, math.nan], "mask=known", "Soft"),
        (3, [1, 2, 3], r"run from 1 to 3.*\(target - 1\)", "ignore_index"),
        (3, [-1, 0, 1], r"run from -1 to 1.*\(target \+ 1\)", "ignore_index"),
        (1, [1, 2], r"\(target - 1\)", "ignore_index"),
        (2, [1, 2], r"\(target - 1\)", "ignore_index"),
        (1, [-1, 1], r"\(target > 0\)", "ignore_index"),
        (2, [-1, 1], r"\(target > 0\)", "ignore_index"),
        (1, [0, 255], r"Fix: if 255 is the positive class, pass \(target == 255\)", "target > 0"),
        (1, [0, 1, 255], "ignore_index=255", "target == 255"),
        (1, [-1, 0, 1], r"\(target \+ 1\).*ignore_index=-1", "target > 0"),
        (3, [0, 1, 2, 3], "ignore_index=3", "target - 1"),
        (3, [2, 1, 0, -1], "ignore_index=-1", r"target + 1"),
        (50, [-1, 0, 7], r"\(target \+ 1\).*ignore_index=-1", "Soft"),
        (3, [0, math.inf], "labels are 0 to 2", "Soft"),
    ],
)
def test_advice_on_labels(classes, labels, advice, never):
    with pytest.raises(ValueError, match=advice) as raised:
        evaluate(torch.randn(len(labels), classes), t(labels))
    assert never not in str(raised.value)


def test_a_weight_for_each_label_points_to_the_mask():
    preds, target, weights = t([[0.9, 0.9]] * 3), t([[1, 0]] * 3), t([[1.0, 0]] * 3)
    with pytest.raises(ValueError, match=r"update\(..., mask=weights > 0\), or EvalCallback\(mask="):
        Accuracy().update(preds, target, weights)
    assert Accuracy()(preds, target, mask=weights > 0) == 1


# Two logits


def rare_positives(share=0.1):
    generator = torch.manual_seed(0)
    target = (torch.rand(1000, generator=generator) < share).long()
    margin = torch.randn(1000, generator=generator) + 1.5 * target - (1.3 if share < 0.5 else 0.75)
    return torch.stack([-margin, margin], 1), target


def test_a_finding_gives_both_f1s_of_two_logits():
    logits, target = rare_positives()
    macro, positive = (sk.f1_score(target, logits.argmax(1), average=how) for how in ("macro", "binary"))
    report = evaluate(logits, target, ["f1"], 500)
    assert_exact(report["f1"], macro)
    text = report.findings[report.finding_codes.index(codes.MACRO_OF_TWO_CLASSES)]
    assert f"{macro:.2f} as the macro average" in text and f"{positive:.2f} for the class '1'" in text

    assert_exact(evaluate(logits, target, ["f1"], 500, task="binary")["f1"], positive)
    for quiet in (
        evaluate(logits, target, ["f1"], 500, task="binary"),
        evaluate(logits, target, ["f1"], 500, average="macro"),
        evaluate(logits, target, ["accuracy", "auroc", "mcc"], 500),
        evaluate(*rare_positives(share=0.5), ["f1"], 500),
    ):
        assert codes.MACRO_OF_TWO_CLASSES not in quiet.finding_codes


@pytest.mark.parametrize(
    ("preds", "options", "words"),
    [
        (torch.eye(2), {}, "precision, recall and f1 are the macro average over the two classes"),
        (t([0, 1]), {"num_classes": 2, "metrics": ["f1"]}, "f1 is the macro average"),
        (t([0, 1]), {"class_names": ["well", "ill"]}, "are of the positive class 'ill' alone"),
        (torch.eye(2), {"task": "binary"}, "are of the positive class '1' alone"),
        (torch.eye(2), {"average": "macro"}, None),
        (torch.eye(2), {"metrics": ["accuracy", "auroc"]}, None),
        (torch.eye(3)[:2], {}, None),
        (t([0.1, 0.9]), {}, None),
    ],
)
def test_the_sentence_that_says_which_f1_it_is(preds, options, words):
    evaluator = Evaluator(**options)
    evaluator.update(preds, t([0, 1]))
    text = describe_two_class_average(evaluator._pipeline.input_format, evaluator._collection.metrics)
    assert text is None if words is None else words in text


def test_average_binary_is_the_positive_class_of_any_two_classes():
    logits, target = rare_positives()
    predicted = logits.argmax(1)
    names = ["accuracy", "f1", "recall", "auroc", "average_precision"]
    wanted = [function(target, predicted) for function in (sk.accuracy_score, sk.f1_score, sk.recall_score)]
    # From 1.10 on, scikit-learn computes in the type of the scores.
    wanted += [function(target, logits[:, 1].double()) for function in (sk.roc_auc_score, sk.average_precision_score)]
    for preds in (logits.double(), logits[:, 1]):
        report = evaluate(preds, target, names, 500, average="binary", intervals=0.95)
        assert_exact(list(report.values()), wanted)
        assert report.results["recall"].interval_method == "wilson"
    assert_exact(Accuracy(average="binary")(logits, target), wanted[0])

    report = evaluate(logits, target, ["f1", F1Score(average="binary")], 500)
    assert_exact([report["f1"], report["f1_binary"]], [sk.f1_score(target, predicted, average="macro"), wanted[1]])


@pytest.mark.parametrize("metric", [Recall, AUROC])
@pytest.mark.parametrize("target", [torch.arange(3), torch.ones(3, 3)])
def test_average_binary_needs_two_classes(metric, target):
    with pytest.raises(ValueError, match=r"average='binary'.*average='macro'"):
        metric(average="binary").update(torch.eye(3), target)


def test_average_none_can_be_text():
    assert Recall(average="none")(torch.eye(3), t([0, 1, 2])).tolist() == [1, 1, 1]
    assert evaluate(torch.eye(3), t([0, 1, 2]), ["f1"], average="none")["f1"].tolist() == [1, 1, 1]
