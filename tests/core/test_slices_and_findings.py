import numpy as np
import pytest
import torch
from scipy.special import expit, softmax

from lightning_evalkit import Evaluator
from tests.reference import TASKS, assert_exact, expected, feed, make_data

pytestmark = pytest.mark.filterwarnings("ignore::lightning_evalkit.EvalWarning")


def report_of(preds, target, *metrics, **extras):
    evaluator = Evaluator(metrics or None)
    evaluator.update(preds, target, **extras)
    return evaluator.compute()


@pytest.mark.parametrize("task", TASKS)
def test_a_slice_is_the_evaluation_of_its_samples(either_path, task):
    data = make_data(task, size=600, weighted=task == "multilabel")
    site, age = np.array(["A", "B/<b>", "ü"])[np.arange(600) // 200], torch.arange(600) % 2 * 8 + 2
    evaluator = Evaluator(intervals=0.9)
    for rows in np.array_split(np.arange(600), 7):
        evaluator.update(*data[rows].tensors(), groups={"site": site[rows].tolist(), "age": age[rows]})
    report = evaluator.compute()
    assert {name: list(values) for name, values in report.slices.items()} == {
        "age": ["2", "10"],
        "site": ["A", "B/<b>", "ü"],
    }
    for key, rows in [(("site", "B/<b>"), site == "B/<b>"), (("age", 10), age.numpy() == 10)]:
        part, alone = report.slice(*key), feed(Evaluator(intervals=0.9), data[rows]).compute()
        assert part.num_samples == rows.sum()
        for name in report:
            assert_exact(part[name], expected(name, data[rows]), name)
            assert_exact(part.interval(name), alone.interval(name), name)
    values = {value: expected("f1", data[site == value]) for value in np.unique(site)}
    assert report.worst_slice("site", "f1")[0] == min(values, key=values.get)
    with pytest.raises(KeyError, match="Seen: 'A'"):
        report.slice("site", "C")


def test_too_many_values_are_refused_and_nothing_is_lost():
    evaluator = Evaluator(["accuracy"])
    evaluator.update([1, 0], [1, 1], groups={"user": [1, 2]})
    with pytest.raises(ValueError, match=r"1,000 distinct values.*pass them as ids"):
        evaluator.update([1] * 1000, [1] * 1000, groups={"user": range(1000)})
    assert evaluator.compute()["accuracy"] == 0.5


def test_each_id_counts_once():
    report = report_of([0.9, 0.2, 0.9, 0.9], [1, 1, 1, 1], "accuracy", ids=["a", "b", "a", "a"])
    assert (report.num_samples, report["accuracy"]) == (2, 0.5)
    with pytest.raises(ValueError, match="different targets 1 time: 7"):
        report_of([0.9, 0.2], [1, 0], ids=[7, 7])


def test_a_model_that_never_fires():
    findings = report_of(np.full(1000, 0.01), np.arange(1000) < 10).findings
    assert findings == [
        "Accuracy 99.0% is no better than the majority class: always predicting '0' gives 99.0%.",
        "Class '1' occurs but is never predicted.",
    ]


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("metrics", [(), ("calibration_error",)])
def test_only_a_miscalibrated_model_has_findings(task, metrics):
    rng = np.random.default_rng(0)
    for size in (100, 100, 100, 3000):
        logits = rng.normal(size=size if task == "binary" else (size, 5)) * 2
        if task == "multiclass":
            target = rng.multinomial(1, softmax(logits, 1)).argmax(1)
        else:
            target = rng.random(logits.shape) < expit(logits)
        assert report_of(logits, target, *metrics, groups={"site": rng.integers(5, size=size)}).findings == []
    for scale in (4, 0.25):
        (finding,) = report_of(logits * scale, target, *metrics).findings
        assert "poorly calibrated" in finding


def test_a_slice_whose_rare_positives_are_missed():
    target, site = np.arange(6000) % 100 == 0, np.arange(6000) // 2000
    (finding,) = report_of((target & (site != 1)).astype(int), target, "f1", groups={"site": site}).findings
    assert finding == "The slice site = '1' is clearly worse: recall 0.0%, against 100.0% elsewhere."


@pytest.mark.parametrize("task", TASKS)
def test_the_most_confident_mistakes(task):
    data = make_data(task, size=300)
    wrong = data.predicted() != data.target
    if task == "multiclass":
        confidence = data.probabilities.max(1) * wrong
        margin = data.probabilities[np.arange(300), data.target] - confidence
    else:
        confidence = (np.maximum(data.probabilities, 1 - data.probabilities) * wrong).reshape(300, -1).max(1)
        margin = 1 - 2 * confidence
    evaluator = Evaluator(["f1"])
    for rows in np.array_split(np.arange(300), 4):
        evaluator.update(data.preds[rows], data.target[rows], ids=rows + 1000)
        evaluator.to("cpu")  # This empties the buffer.
    mistakes, worst = evaluator.compute().mistakes, np.argsort(margin)[: min(100, (confidence > 0).sum())]
    assert [mistake.id for mistake in mistakes] == (worst + 1000).tolist()
    assert_exact([mistake.confidence for mistake in mistakes], confidence[worst])
    if task != "multilabel":
        assert (mistakes[0].true, mistakes[0].predicted) == (
            str(data.target[worst[0]]),
            str(data.predicted()[worst[0]]),
        )


def test_a_slice_without_positives_is_not_the_worst():
    evaluator = Evaluator(["f1", "auroc", "average_precision", "accuracy"], ignore_index=-1)
    evaluator.update([0.9, 0.2, 0.9, 0.1, 0.1, 0.1, 0.5], [1, 1, 0, 0, 0, 0, -1], groups={"site": list("AAABBBC")})
    report = evaluator.compute()
    assert list(report.slices["site"]) == ["A", "B"] and "'site = B'" in report.notes["slices"]
    assert [report.worst_slice("site", name)[0] for name in report] == ["A"] * 4


def test_an_id_that_stands_for_several_samples_gets_a_warning():
    assert "2 of 4 samples" in report_of([0.9, 0.1, 0.1, 0.1], [1, 1, 1, 0], ids=["a", "a", "a", "b"]).notes["ids"]
    assert "ids" not in report_of([0.9, 0.9001, 0.1], [1, 1, 0], ids=["a", "a", "b"]).notes
