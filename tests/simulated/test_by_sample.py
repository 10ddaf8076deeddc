"""Metrics of whole images and sequences stay on the device."""

import pytest
import torch

from lightning_evalkit import Dice, EntityF1, Evaluator, Jaccard, arrays
from lightning_evalkit.inputs import buffer
from tests.gpu.cases import evaluate, moved
from tests.images_and_entities import IOB, make_masks, make_tags
from tests.reference import TASKS, assert_exact
from tests.simulated.device import DEVICE

pytestmark = pytest.mark.filterwarnings("ignore")


def check(device, monkeypatch, metrics, preds, target, has_extras, **options):
    monkeypatch.setattr(buffer, "BUFFER_SIZE", 2)
    monkeypatch.setattr(arrays, "MIN_PART_SIZE", 100)
    batch = {"preds": preds, "target": target}
    if has_extras:
        batch["weights"] = torch.linspace(0, 1, len(target))
        batch["mask"] = torch.arange(target.numel()).reshape(target.shape) % 7 != 0
    wanted = evaluate([batch, batch], metrics, **options)

    batch = moved(batch, DEVICE)
    evaluator = Evaluator(metrics, **options)
    device.clear()
    evaluator.update(**batch)
    evaluator.update(**batch)
    assert device.kernels.total() > 0
    assert device.waits == device.bytes_to_host == 0
    assert_exact(list(evaluator.compute().values()), list(wanted.values()))


@pytest.mark.parametrize("has_extras", [False, True])
@pytest.mark.parametrize("task", TASKS)
def test_images(device, monkeypatch, task, has_extras):
    metrics = [Dice(labels=[1]), Jaccard(average="samples"), "exact_match"]
    check(device, monkeypatch, metrics, *make_masks(task), has_extras, task=task, class_dim=1)


def test_a_device_without_float64(device):
    predicted, target = make_tags(IOB)
    batch = {"preds": predicted, "target": target}
    options = {"metrics": ["entity_f1", "dice"], "class_names": IOB, "ignore_index": -100}
    wanted = evaluate([batch], **options)
    arrays.has_float64.cache_clear()
    device.acts_as_mps = True
    try:
        assert_exact(list(evaluate([moved(batch, DEVICE)], **options).values()), list(wanted.values()))
    finally:
        device.acts_as_mps = False
        arrays.has_float64.cache_clear()


@pytest.mark.parametrize("has_extras", [False, True])
def test_entities(device, monkeypatch, has_extras):
    metrics = {"plain": "entity_f1", "strict": EntityF1(strict=True), "iob1": EntityF1(strict=True, scheme="IOB1")}
    check(device, monkeypatch, metrics, *make_tags(IOB), has_extras, class_names=IOB, ignore_index=-100)
