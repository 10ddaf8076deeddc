"""max_score_bytes holds for all that a rank stores, and a costly AUROC is announced."""

import gc
import logging
import tracemalloc

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from lightning_evalkit import EvalCallback, Evaluator, F1Score, MeanMetric
from lightning_evalkit.inputs import buffer
from lightning_evalkit.metrics.collection import MetricCollection
from lightning_evalkit.options import Options
from lightning_evalkit.pipeline import Pipeline
from lightning_evalkit.states import histograms
from lightning_evalkit.states.cpu_store import counting
from tests.core.test_stateful import compute_together
from tests.lightning.kit import Echo, dataset, exactly, loader, our_info_lines, pair, reference, trainer, with_ids
from tests.reference import assert_exact, expected, make_data

pytestmark = pytest.mark.filterwarnings("ignore::lightning_evalkit.EvalWarning")
ADVICE = "metrics=['accuracy', 'precision', 'recall', 'f1']"


@pytest.fixture(autouse=True)
def no_buffer(monkeypatch):
    monkeypatch.setattr(buffer, "BUFFER_SIZE", 2)


def stored_bytes(pipeline):
    """Measured on the arrays, and not by the pipeline's own count."""
    accumulator = pipeline._accumulator
    held = sum(batch.scores.nbytes for batch in accumulator.held.in_memory() if batch.scores is not None)
    return held + sum(block.negatives.nbytes for store in accumulator._score_stores() for block in store._blocks)


def labels_and_loss(batch):
    return {"loss": F.cross_entropy(batch[0], batch[1]), "preds": batch[0].argmax(1), "target": batch[1]}


@pytest.mark.parametrize("step", [pair, with_ids, labels_and_loss])
def test_four_loaders_share_the_limit(monkeypatch, step):
    pipelines, totals = {}, []
    update = Pipeline.update
    monkeypatch.setattr(Pipeline, "update", lambda self, *a, **k: update(pipelines.setdefault(self, self), *a, **k))

    class Watcher(L.Callback):
        def on_validation_batch_start(self, *arguments):
            totals.append(sum(map(stored_bytes, pipelines)))

    datasets = [dataset(200, classes=10, seed=seed) for seed in range(4)]
    callback = EvalCallback(max_score_bytes=14_000)
    trainer(callback, Watcher()).validate(Echo(step), [loader(data, 50) for data in datasets], verbose=False)
    assert 8000 <= max(totals) <= 14_000
    # So few scores have a bin each.
    for report, data in zip(callback.reports["val"].values(), datasets, strict=True):
        assert dict(report) == exactly(reference(data))


def test_the_scores_of_the_sanity_check_do_not_count():
    callback = EvalCallback(max_score_bytes=12_000)
    gc.disable()
    try:
        trainer(callback, max_epochs=1).fit(Echo(), loader(dataset(8)), loader(dataset(200, classes=10), 90))
    finally:
        gc.enable()
    assert callback.reports["val"].results["auroc"].error_bound is None


@pytest.mark.parametrize("has_groups", [False, True])
def test_held_batches_and_stored_scores_share_the_limit(has_groups):
    data = make_data("multiclass", size=3000, classes=10)
    evaluator = Evaluator(max_score_bytes=40_000)
    for rows in np.array_split(np.arange(3000), 60):
        evaluator.update(data.preds[rows], data.target[rows], ids=rows, groups={"a": rows % 2} if has_groups else None)
        assert stored_bytes(evaluator._pipeline) <= 40_000
    assert_exact(evaluator.compute()["auroc"], expected("auroc", data))


@pytest.mark.parametrize("share_of_limit", [0.9, 1.9])
def test_the_compute_makes_no_second_copy_of_held_scores_without_room(monkeypatch, share_of_limit):
    monkeypatch.setattr(counting, "TILE_SIZE", 2**12)
    monkeypatch.setattr(histograms, "bins_per_class", lambda num_classes: 64)
    data = make_data("multiclass", size=16_000, classes=100, logits=False)
    limit = int(data.preds.nbytes / share_of_limit)
    evaluator = Evaluator(["auroc"], max_score_bytes=limit)
    tracemalloc.start()
    try:
        for rows in np.array_split(np.arange(len(data)), 64):
            evaluator.update(data.preds[rows], data.target[rows], ids=rows)
        tracemalloc.reset_peak()
        result = evaluator.compute().results["auroc"]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.4 * limit
    assert abs(result.value - expected("auroc", data)) <= (result.error_bound or 1e-12)


def test_a_failure_while_making_room_belongs_to_the_evaluation_that_failed():
    class Broken(MeanMetric):
        def per_row(self, probabilities, target):
            raise KeyError("broken")

    data = make_data("multiclass")
    first, second = (MetricCollection(metrics, Options(max_score_bytes=12_000)) for metrics in ([Broken()], ["auroc"]))
    second.pipeline.memory_budget = first.pipeline.memory_budget
    first.pipeline.update(data.preds, data.target, ids=np.arange(200))
    second.pipeline.update(data.preds[:100], data.target[:100])
    assert_exact(compute_together([second])[0]["auroc"], expected("auroc", data[:100]))
    with pytest.raises(ValueError, match="broken"):
        compute_together([first])


@pytest.mark.parametrize(
    ("classes", "metrics", "messages"), [(10_000, None, 1), (1000, None, 0), (10_000, ["auroc"], 0)]
)
def test_an_evaluator_says_at_once_that_auroc_will_be_the_main_cost(caplog, classes, metrics, messages):
    evaluator = Evaluator(metrics)
    for _ in range(2):
        with caplog.at_level(logging.WARNING):
            evaluator.update(torch.randn(1, 2, classes), torch.tensor([[0, 1]]))
        assert caplog.text.count(ADVICE) == messages


def test_the_line_keeps_the_options_of_the_other_metrics(caplog):
    evaluator = Evaluator(["top_5_accuracy", F1Score(average="micro"), "auroc", "average_precision"], ignore_index=-1)
    evaluator.update(torch.randn(2, 10_000), torch.tensor([0, 1]))
    assert "metrics=['top_5_accuracy', F1Score(average='micro')]." in caplog.text


def test_the_callback_says_so_after_the_first_step():
    class Stop(L.Callback):
        def on_validation_batch_start(self, trainer, module, batch, batch_idx):
            if batch_idx:
                raise InterruptedError

    with our_info_lines() as lines, pytest.raises(InterruptedError):
        trainer(EvalCallback(), Stop()).validate(Echo(), loader(dataset(4, classes=10_000), 2), verbose=False)
    assert sum(ADVICE in line and "10,000 classes" in line for line in lines) == 1
