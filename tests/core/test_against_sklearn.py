import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as sk

from lightning_evalkit import AUROC, Accuracy, ConfusionMatrix, Evaluator, arrays
from lightning_evalkit.inputs import buffer
from lightning_evalkit.states.cpu_store import counting
from tests.reference import NAMES, TASKS, assert_exact, expected, feed, make_data

pytestmark = pytest.mark.filterwarnings("ignore::lightning_evalkit.EvalWarning")
FIVE = ["accuracy", "precision", "recall", "f1", "auroc"]
datasets = st.fixed_dictionaries(
    {
        "size": st.integers(8, 120),
        "classes": st.integers(2, 5),
        "seed": st.integers(0, 10**6),
        "logits": st.booleans(),
        "ties": st.booleans(),
        "weighted": st.booleans(),
    }
)


@pytest.mark.parametrize("task", TASKS)
@settings(max_examples=25)
@given(
    shape=datasets,
    average=st.sampled_from(["default", "micro", "macro", "weighted", None]),
    batch=st.integers(1, 50),
    threshold=st.sampled_from([0.5, 0.3, 0.8]),
)
def test_every_metric_is_scikit_learns(either_path, task, shape, average, batch, threshold):
    data = make_data(task, **shape)
    options = {} if task == "multiclass" else {"threshold": threshold}
    scores = "logits" if shape["logits"] else "auto"
    report = feed(Evaluator(NAMES, average=average, scores=scores, **options), data, batch).compute()
    assert (report.task, report.num_samples) == (task, len(data))
    for name in NAMES:
        assert_exact(report[name], expected(name, data, average, threshold), name)


@settings(max_examples=20)
@given(shape=datasets, average=st.sampled_from(["macro", "weighted"]))
def test_one_against_one(shape, average):
    data = make_data("multiclass", **{**shape, "classes": shape["classes"] + 1, "weighted": False})
    wanted = sk.roc_auc_score(data.target, data.probabilities, multi_class="ovo", average=average)
    assert_exact(feed(AUROC(multi_class="ovo", average=average), data).compute(), wanted)


def test_whole_weights_are_repeated_samples():
    data = make_data("multiclass")
    data.weights = np.random.default_rng(0).integers(0, 4, len(data))
    repeated = data[np.repeat(np.arange(len(data)), data.weights)]
    wanted = sk.roc_auc_score(repeated.target, repeated.probabilities, multi_class="ovo")
    assert_exact(feed(AUROC(multi_class="ovo"), data).compute(), wanted)


def test_a_class_whose_samples_weigh_nothing_stays_in_the_macro_average():
    evaluator = Evaluator(["f1"], num_classes=3)
    evaluator.update([0, 1, 2], [0, 1, 2], weights=[1, 1, 0])
    wanted = sk.f1_score([0, 1, 2], [0, 1, 2], sample_weight=[1, 1, 0], average="macro", zero_division=0)
    assert_exact(evaluator.compute()["f1"], wanted)


def test_top_k_never_falls_and_starts_at_the_accuracy(either_path):
    for scores in itertools.product([0.0, 1], repeat=4):
        preds = torch.tensor([scores])
        hits = np.array([[Accuracy(top_k=k)(preds, torch.tensor([c])) for k in range(1, 5)] for c in range(4)])
        assert (np.diff(hits) >= 0).all()
        assert hits[:, 0].argmax() == np.argmax(scores)
        assert hits.sum(0).tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("k", [2, 3])
@pytest.mark.parametrize("weighted", [False, True])
def test_top_k_with_ties(either_path, k, weighted):
    data = make_data("multiclass", classes=5, weighted=weighted)
    data.preds = data.preds.round()
    # The predicted class comes first. scikit-learn's own order decides all other ties.
    predicted_first = data.preds + np.eye(5)[data.predicted()]
    wanted = sk.top_k_accuracy_score(data.target, predicted_first, k=k, sample_weight=data.weights)
    assert_exact(feed(Accuracy(top_k=k), data).compute(), wanted)


def test_accuracy_with_its_own_average_is_the_mean_recall():
    data = make_data("multiclass")
    assert_exact(feed(Accuracy(average="macro"), data).compute(), expected("balanced_accuracy", data))


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("weighted", [False, True])
def test_confusion_matrix(either_path, task, weighted):
    data = make_data(task, weighted=weighted)
    reference = sk.multilabel_confusion_matrix if task == "multilabel" else sk.confusion_matrix
    wanted = reference(data.target, data.predicted(), sample_weight=data.weights)
    matrix = feed(ConfusionMatrix(), data).compute()
    assert matrix.dtype == (torch.float64 if weighted else torch.int64)
    assert_exact(matrix, wanted)
    assert_exact(feed(Evaluator(), data).compute().confusion_matrix, wanted)


def test_one_threshold_per_label(either_path):
    data, thresholds = make_data("multilabel", classes=3), [0.2, 0.5, 0.9]
    report = feed(Evaluator(["f1"], threshold=thresholds, average=None), data).compute()
    assert_exact(report["f1"], expected("f1", data, None, thresholds))


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("logits", [False, True])
def test_ignored_rows_may_hold_anything(either_path, task, logits):
    data = make_data(task, logits=logits)
    ignored = np.arange(len(data)) % 3 == 2
    wanted = data[~ignored]
    data.preds, data.target = data.preds.copy(), data.target.copy()
    data.target[ignored] = -100
    data.preds[ignored], data.preds[2] = np.nan, 50
    report = feed(Evaluator(NAMES, ignore_index=-100), data).compute()
    assert (report.num_samples, report.num_rows) == (len(data), len(wanted))
    for name in NAMES:
        assert_exact(report[name], expected(name, wanted), name)


def test_single_cells_of_a_multilabel_target_can_be_ignored(either_path):
    data = make_data("multilabel")
    ignored = np.random.default_rng(1).random(data.target.shape) < 0.3
    evaluator = Evaluator(["auroc", "recall"], ignore_index=-1, average=None)
    evaluator.update(torch.tensor(data.preds), torch.tensor(np.where(ignored, -1, data.target)))
    report = evaluator.compute()
    for label, kept in enumerate(~ignored.T):
        target, scores = data.target[kept, label], data.preds[kept, label]
        assert_exact(report["auroc"][label], sk.roc_auc_score(target, scores))
        assert_exact(report["recall"][label], sk.recall_score(target, scores >= 0))


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize("batch", [100, 3000])
def test_the_paths_that_large_data_takes(monkeypatch, task, ties, batch):
    monkeypatch.setattr(buffer, "BUFFER_SIZE", 2048)
    monkeypatch.setattr(counting, "TILE_SIZE", 2048)
    monkeypatch.setattr("lightning_evalkit.states.cpu_store.threads.MIN_VALUES_FOR_THREADS", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    data = make_data(task, size=12_000, ties=ties)
    if task == "binary":
        data.preds[::7] = data.preds[::7].round(2)
        data.probabilities = torch.tensor(data.preds).sigmoid().numpy()
    evaluator = feed(Evaluator([*FIVE, "average_precision"]), data, batch)
    for report in (evaluator.compute(), evaluator.compute()):
        for name in report:
            assert_exact(report[name], expected(name, data), name)


def test_float32_softmax_is_the_one_that_torch_gives():
    logits, target, _ = make_data("multiclass", size=30_000, classes=10).tensors()
    logits = logits.float()
    assert_exact(AUROC()(logits, target), sk.roc_auc_score(target, logits.softmax(1), multi_class="ovr"))


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("size", [60, 20_000])
def test_curves_hold_exact_counts(task, size):
    data = make_data(task, size=size, logits=False, ties=size < 100)
    report = feed(Evaluator(), data, 5000).compute()
    name = report.class_names[-1]
    scores = data.probabilities.reshape(size, -1)[:, -1]
    positive = data.target == int(name) if task == "multiclass" else data.target.reshape(size, -1)[:, -1] == 1
    curve = report.curves[name]
    assert len(curve.tp) < 700
    for side, at, above in ((positive, curve.tp, curve.tp_above), (~positive, curve.fp, curve.fp_above)):
        assert at.tolist() == [(scores[side] >= threshold).sum() for threshold in curve.thresholds]
        assert above.tolist() == [(scores[side] > threshold).sum() for threshold in curve.thresholds]
    assert curve.on_grid()[0].tolist() == [(scores[positive] >= step / 100).sum() for step in range(101)]
    assert sk.auc(*curve.roc()) == pytest.approx(report.per_class("auroc")[name], abs=1e-12 if size < 100 else 1e-4)


@pytest.mark.parametrize("task", TASKS)
def test_curve_thresholds_are_probabilities_also_for_logits(task):
    tables = [
        feed(Evaluator(), make_data(task, logits=logits, signal=8)).compute().curves["1"] for logits in (True, False)
    ]
    assert_exact(*(curve.thresholds[curve.thresholds > 0] for curve in tables))
    assert_exact(*(curve.on_grid() for curve in tables))


@pytest.mark.parametrize("columns", [8192, 9001])
def test_the_highest_of_many_scores(monkeypatch, columns):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    scores = np.random.default_rng(0).normal(size=(300, columns)).round().astype("f4")
    scores[0, -1] = scores[1, [8191, -1]] = scores[2, 0] = 9
    scores[3, [5000, 7000]] = 9, np.nan
    assert arrays.argmax(scores).tolist() == scores.argmax(1).tolist()


def test_runs_that_share_a_slab():
    data = make_data("multilabel", size=60_000, classes=25)
    assert_exact(feed(AUROC(), data, 3001).compute(), expected("auroc", data))


def test_curves_of_many_labels_are_thinned_to_exact_points():
    data = make_data("multilabel", size=1000, classes=120, logits=False)
    curve = feed(Evaluator(), data, 500).compute().curves["7"]
    negatives = data.preds[data.target[:, 7] == 0, 7]
    assert 50 < len(curve.fp) <= 64 and curve.tp[-1] == curve.positives
    assert curve.fp.tolist() == [(negatives >= threshold).sum() for threshold in curve.thresholds]
