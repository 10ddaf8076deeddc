"""`mask` and `ignore_index=nan`: scikit-learn's values on what is left, whatever stands in the other places."""

import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import yaml
from sklearn import metrics as sk

from lightning_evalkit import Accuracy, Evaluator, F1Score, FunctionMetric, Report, compare
from lightning_evalkit.inputs import buffer
from tests.ranks import run_ranks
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


@pytest.mark.parametrize("task", TASKS)
def test_a_whole_report_does_not_depend_on_what_is_masked(task, tmp_path):
    data = make_data(task, weighted=True)
    mask = some(len(data))
    site = np.arange(len(data)) % 2
    for name, tensors in [("clean", data.tensors()), ("spoiled", spoiled(data, mask))]:
        evaluator = Evaluator(["f1", "auroc", "brier"], intervals=0.9, save_predictions=True)
        evaluator.update(*tensors, ids=np.arange(len(data)), groups={"site": site}, mask=mask)
        evaluator.compute().save(tmp_path / name)
    assert (tmp_path / "clean").read_text() == (tmp_path / "spoiled").read_text()

    report = Report.load(tmp_path / "spoiled")
    assert_exact(report.slice("site", 1)["auroc"], expected("auroc", data[mask & (site == 1)]))
    assert_exact(compare(report, report)["f1"].b, expected("f1", data[mask]))
    assert report.mistakes and all(mask[mistake.id] for mistake in report.mistakes)


@pytest.mark.parametrize("name", ["accuracy", "auroc"])
def test_closed_form_intervals_are_those_of_the_rows_that_count(name):
    data = make_data("binary")
    mask = some(len(data))
    masked, selected = (Evaluator([name], intervals=0.95) for _ in range(2))
    masked.update(*spoiled(data, mask), mask=mask)
    selected.update(*data[mask].tensors())
    assert_exact(masked.compute().interval(name), selected.compute().interval(name))


@pytest.mark.parametrize("max_score_bytes", [2**30, 1])
def test_a_masked_copy_does_not_take_the_place_of_its_sample(either_path, monkeypatch, max_score_bytes):
    monkeypatch.setattr(buffer, "BUFFER_SIZE", 2)
    evaluator = Evaluator(["accuracy"], max_score_bytes=max_score_bytes)
    evaluator.update(torch.tensor([0.1, 0.9]), torch.tensor([0, 0]), ids=[7, 8], mask=[False, True])
    evaluator.update(torch.tensor([0.9, 0.2]), torch.tensor([1, 5]), ids=[7, 8], mask=[True, False])
    report = evaluator.compute()
    assert (report["accuracy"], report.num_rows, report.notes) == (0.5, 2, {})


def test_the_samplers_padding_is_dropped_with_its_mask():
    evaluator = Evaluator(["accuracy"], task="binary")
    preds = torch.tensor([[0.9, 0.9, 0.9], [0.9, 0.1, 0.9], [0.1, 0.1, 0.1]])
    mask = torch.tensor([[1, 1, 1], [1, 1, 0], [1, 0, 0]])
    evaluator._pipeline.update(preds, torch.ones(3, 3), keep=[1, 2], mask=mask)
    report = evaluator.compute()
    assert (report["accuracy"], report.num_samples, report.num_rows) == (1 / 3, 2, 3)


def with_unknown_targets(task):
    data = make_data(task)
    known = some(len(data))
    target = data.target.astype(float)
    target[~known] = math.nan
    return data, known, target


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("nan", [math.nan, np.float32("nan"), "nan", yaml.safe_load(".nan")], ids=repr)
def test_nan_targets_can_be_ignored(either_path, task, nan):
    data, known, target = with_unknown_targets(task)
    evaluator = Evaluator([F1Score(ignore_index=float("nan")), "auroc"], ignore_index=nan)
    evaluator.update(torch.tensor(data.preds[:100]), torch.tensor(target[:100]))
    evaluator = pickle.loads(pickle.dumps(evaluator))
    # Whole numbers have no NaN.
    evaluator.update(*data[100:][known[100:]].tensors())
    report = evaluator.compute()
    for name in report:
        assert_exact(report[name], expected(name, data[known]), name)


def test_a_report_remembers_that_nan_was_ignored(tmp_path):
    data, known, target = with_unknown_targets("binary")
    evaluator = Evaluator(ignore_index=math.nan, save_predictions=True)
    evaluator.update(data.preds, target)
    evaluator.compute().save(tmp_path / "report.json")
    report = Report.load(tmp_path / "report.json")
    assert math.isnan(report.ignore_index)
    assert_exact(compare(report, report)["auroc"].a, expected("auroc", data[known]))


def on_this_rank():
    """Rank 0 has a mask and rank 1 has NaN targets."""
    data, known, target = with_unknown_targets("multiclass")
    rows = slice(dist.get_rank(), None, 2)
    evaluator = Evaluator(ignore_index=float("nan"), intervals=0.9)
    if dist.get_rank():
        evaluator.update(data.preds[rows], target[rows])
    else:
        evaluator.update(*spoiled(data[rows], known[rows]), mask=known[rows])
    return dict(evaluator.compute())


def test_two_ranks():
    data, known, _ = with_unknown_targets("multiclass")
    for values in run_ranks(on_this_rank, 2):
        for name, value in values.items():
            assert_exact(value, expected(name, data[known]), name)
