"""A device gives the CPU's values and scikit-learn's: CUDA in `make test-gpu`, and the simulated one in CI."""

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

from lightning_evalkit import AUROC, Evaluator
from lightning_evalkit.inputs import buffer
from lightning_evalkit.states import histograms
from lightning_evalkit.states.device_store import counting, store
from tests.gpu.cases import assert_same_report, evaluate, make_batches, moved
from tests.gpu.target import DEVICE, needs_device
from tests.reference import NAMES, TASKS, assert_exact, expected, make_data

pytestmark = [needs_device, pytest.mark.filterwarnings("ignore::lightning_evalkit.EvalWarning")]


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(buffer, "BUFFER_SIZE", 2)
    monkeypatch.setattr(store, "MIN_TILE_SIZE", 400)
    monkeypatch.setattr(store, "MAX_TILE_SIZE", 400)
    monkeypatch.setattr(counting, "FREE_PADDING", 0)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("weighted", [False, True])
def test_every_metric_is_scikit_learns(small_tiles, deterministic, task, weighted):
    data = make_data(task, ties=weighted, weighted=weighted)
    evaluator = Evaluator([*NAMES, AUROC(average="micro")] if task != "binary" else NAMES)
    evaluator.update(*moved(data.tensors(), DEVICE))
    report = evaluator.compute()
    for name in report:
        assert_exact(
            report[name], expected(name.removesuffix("_micro"), data, "micro" if "micro" in name else "default")
        )


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    ("extras", "dtype", "logits"),
    [(("mask", "ids", "groups"), torch.bfloat16, True), (("weights", "mask"), torch.float16, False)],
)
def test_16_bit_scores_with_masks_ids_and_slices(small_tiles, task, extras, dtype, logits):
    batches = make_batches(task, extras, dtype, batch=120, logits=logits)
    if "ids" in extras:
        batches.append(batches[0])
    assert_same_report(evaluate(moved(batches, DEVICE)), evaluate(batches))


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("extras", "logits"), [((), True), (("weights", "mask", "ids", "groups"), False)])
def test_histograms_are_those_of_the_cpu(monkeypatch, small_tiles, deterministic, task, extras, logits):
    monkeypatch.setattr(histograms, "bins_per_class", lambda num_classes: 32)
    batches = make_batches(task, extras, batch=120, logits=logits)
    options = {"metrics": ["auroc"], "max_score_bytes": 500}
    report = evaluate(moved(batches, DEVICE), **options)
    assert_same_report(report, evaluate(batches, **options))
    assert 0 < abs(report["auroc"] - evaluate(batches)["auroc"]) <= report.results["auroc"].error_bound


def test_classes_of_very_different_sizes(small_tiles):
    data = make_data("multiclass", size=300, classes=8)
    data.target[30:] = 3
    data.target[:8] = range(8)
    for options in ({}, {"multi_class": "ovo"}):
        metric = AUROC(**options)
        metric.update(*moved(data.tensors(), DEVICE))
        wanted = sk.roc_auc_score(data.target, data.probabilities, **{"multi_class": "ovr", **options})
        assert_exact(metric.compute().cpu(), wanted)


@pytest.mark.parametrize("max_score_bytes", [2**30, 0])
@pytest.mark.parametrize("weighted", [False, True])
def test_infinite_scores_and_signed_zeros(max_score_bytes, weighted):
    scores = torch.tensor([-torch.inf, -1, -0.0, 0.0, 1e-45, 2, torch.inf]).repeat(6)
    target = torch.from_numpy(np.random.default_rng(0).integers(2, size=len(scores)))
    weights = torch.arange(len(scores)) if weighted else None
    batch = moved({"preds": scores, "target": target, "weights": weights}, DEVICE)
    wanted = sk.roc_auc_score(target, scores.double().clamp(-9, 9), sample_weight=weights)
    assert_exact(evaluate([batch], ["auroc"], max_score_bytes=max_score_bytes)["auroc"], wanted)


def test_a_softmax_that_saturates():
    batches = make_batches("multiclass", dtype=torch.float32, batch=240)
    batches[0]["preds"] *= 60
    assert_same_report(evaluate(moved(batches, DEVICE), ["auroc"]), evaluate(batches, ["auroc"]))


@pytest.mark.parametrize("max_score_bytes", [2**30, 1000])
def test_batches_of_several_types_and_devices(small_tiles, max_score_bytes):
    batches = make_batches("multiclass", batch=60)
    batches[2]["preds"] = batches[2]["preds"].bfloat16()
    mixed = [batches[0], *moved(batches[1:3], DEVICE), batches[3]]
    options = {"metrics": ["f1", "auroc"], "max_score_bytes": max_score_bytes}
    assert_same_report(evaluate(mixed, **options), evaluate(batches, **options))


def test_scores_that_prove_to_be_logits_after_they_went_into_histograms(small_tiles):
    batches = [{"preds": torch.rand(90, 3) + shift, "target": torch.arange(90) % 3} for shift in (0, 5)]
    with pytest.raises(ValueError, match="scores='logits'"):
        evaluate(moved(batches, DEVICE), ["auroc"], max_score_bytes=0)


def test_a_large_batch_is_checked_and_summed_in_parts(monkeypatch):
    monkeypatch.setattr("lightning_evalkit.arrays.MIN_PART_SIZE", 300)
    batches = make_batches("multiclass", ("mask", "weights", "ids"), batch=240)
    metrics = ["top_2_accuracy", "log_loss", "calibration_error"]
    assert_same_report(evaluate(moved(batches, DEVICE), metrics), evaluate(batches, metrics))
    batches[0]["preds"][[0, 100, 239], 1] = torch.nan
    with pytest.raises(ValueError, match="preds has 3 NaN scores"):
        evaluate(moved(batches, DEVICE), ["f1"])
