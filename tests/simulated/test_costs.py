"""What an evaluation costs on a device: kernels, waits, bytes to the host and memory."""

import copy
import gc
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from benchmarks.simulated import ROWS, class_batches, share_brought_to_host, temporary_memory
from lightning_evalkit import EvalCallback, Evaluator, arrays
from lightning_evalkit.distributed.coverage import CoverageResult
from lightning_evalkit.distributed.ranks import Ranks
from lightning_evalkit.inputs import buffer
from lightning_evalkit.metrics.collection import MetricCollection
from lightning_evalkit.options import Options
from lightning_evalkit.pipeline import Pipeline
from lightning_evalkit.states import histograms
from tests.gpu.cases import assert_same_report, evaluate, make_batches, moved
from tests.lightning.kit import Echo, dataset, exactly, loader, pair, reference, trainer
from tests.reference import TASKS
from tests.simulated.device import DEVICE

pytestmark = pytest.mark.filterwarnings("ignore")


class OnDevice(Echo):
    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return moved(batch, DEVICE)


@pytest.mark.parametrize(("title", "measure", "most"), ROWS, ids=[row[1].__name__ for row in ROWS])
def test_the_documented_counts(device, monkeypatch, title, measure, most):
    """With less data, and so with fewer bins and with smaller parts of a batch."""
    bins_per_class = histograms.bins_per_class
    monkeypatch.setattr(histograms, "bins_per_class", lambda num_classes: bins_per_class(num_classes) // 16)
    divisor = 16
    if measure is temporary_memory:
        divisor = 4
        monkeypatch.setattr(arrays, "MIN_PART_SIZE", arrays.MIN_PART_SIZE // divisor)
    assert measure(device, divisor) <= most, title


@pytest.mark.parametrize("task", TASKS)
def test_nothing_waits_past_the_limit_with_weights_and_masks(device, monkeypatch, task):
    monkeypatch.setattr(buffer, "BUFFER_SIZE", 2)
    batches = moved(make_batches(task, ("weights", "mask")), DEVICE)
    evaluator = Evaluator(max_score_bytes=500)
    device.clear()
    for batch in batches:
        evaluator.update(**batch)
    assert device.waits == device.bytes_to_host == 0
    assert evaluator.compute().results["auroc"].error_bound is not None


@pytest.mark.parametrize(
    ("task", "extras"), [("binary", ("ids", "weights")), ("multiclass", ("groups",)), ("multilabel", ("ids", "groups"))]
)
@pytest.mark.parametrize("uses_disk", [False, True])
def test_nothing_waits_past_the_limit_with_ids_and_groups(device, monkeypatch, task, extras, uses_disk):
    """The device finishes its copies only before every second update, and a copy that is read too early has zeros."""
    monkeypatch.setattr(buffer, "BUFFER_SIZE", 2)
    batches = make_batches(task, (*extras, "mask"), batch=40)
    wanted = evaluate(batches, ["f1", "auroc"], max_score_bytes=500)
    on_device = moved(batches + batches[:2] if "ids" in extras else batches, DEVICE)
    monkeypatch.setattr(Pipeline, "_sync_needs_held_batches", lambda self: uses_disk)
    monkeypatch.setattr(device, "lags", True)
    evaluator = Evaluator(["f1", "auroc"], max_score_bytes=500)
    device.clear()
    sizes = []
    for index, batch in enumerate(on_device):
        if index % 2:
            device.catch_up()
        evaluator.update(**batch)
        sizes.append(evaluator._pipeline.stored_bytes)
    assert device.waits == 0
    assert max(sizes) <= 500 + 2 * sizes[0]
    assert_same_report(copy.deepcopy(evaluator).compute(), wanted)
    assert_same_report(evaluator.compute(), wanted)


def test_ids_and_groups_leave_the_scores_on_the_device_past_the_limit(device, monkeypatch):
    monkeypatch.setattr(histograms, "bins_per_class", lambda num_classes: 64)
    batches = [
        (*batch, None, torch.arange(2 * index, 2 * index + 2).to(DEVICE), {"site": torch.arange(2).to(DEVICE)})
        for index, batch in enumerate(class_batches((2, 19, 32, 64), 6))
    ]
    assert share_brought_to_host(device, Evaluator(max_score_bytes=2**19), batches) < 0.1


def test_the_kernels_of_a_compute_do_not_grow_with_the_classes(device):
    kernels = []
    for classes in (300, 1000):
        evaluator = Evaluator()
        evaluator.update(*class_batches((256, classes), 1)[0])
        device.clear()
        evaluator.compute()
        kernels.append(device.kernels.total())
    assert kernels[0] == kernels[1] < 200


def test_16_bit_scores_stay_in_16_bits(device):
    (batch,) = class_batches((4096, 100), 1, torch.bfloat16)
    gc.collect()
    before = device.allocated
    evaluator = Evaluator(["auroc"])
    evaluator.update(*batch)
    evaluator.to(DEVICE)
    assert batch[0].nbytes < device.allocated - before < 1.2 * batch[0].nbytes


def loss_only(batch):
    return F.cross_entropy(batch[0], batch[1])


@pytest.mark.parametrize("step", [pair, loss_only])
def test_a_trainer_whose_batches_are_on_the_device(device, step):
    data, callback = dataset(1000, classes=50), EvalCallback()
    device.clear()
    trainer(callback).validate(OnDevice(step), loader(data, 250), verbose=False)
    assert dict(callback.reports["val"]) == exactly(reference(data))
    assert 0 < device.kernels["sort"] <= 2


@pytest.mark.parametrize("classes", [1, 50])
def test_following_the_mistakes_waits_for_nothing_and_leaves_the_scores_on_the_device(device, monkeypatch, classes):
    monkeypatch.setattr(buffer, "BUFFER_SIZE", 2)
    logits, target, ids = dataset(40_000 if classes == 1 else 4_000, classes).tensors
    pipeline = MetricCollection(["accuracy"], Options()).pipeline
    pipeline.mistakes.lists_without_ids = True
    batches = moved(list(zip(logits.chunk(4), target.chunk(4), strict=True)), DEVICE)
    device.clear()
    for batch in batches:
        pipeline.update(*batch)
    assert device.waits == device.bytes_to_host == 0
    coverage = CoverageResult(recorded_ids={0: ids.numpy()})
    tracker = SimpleNamespace(record=lambda: None, check_coverage=lambda *_: coverage)
    mistakes = pipeline.sync(Ranks.alone(), tracker).mistakes
    assert device.bytes_to_host < 0.1 * logits.nbytes
    wanted = evaluate([{"preds": logits, "target": target, "ids": ids}], ["accuracy"]).mistakes
    assert [mistake.id for mistake in mistakes] == [mistake.id for mistake in wanted]
