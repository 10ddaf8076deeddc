"""`inputs` on a device: `update` does not wait, and only thumbnails of mistakes leave the device."""

import pytest
import torch
import torch.nn.functional as F

from lightning_evalkit import Evaluator, arrays
from tests.gpu.cases import moved
from tests.lightning.kit import dataset
from tests.shown_inputs import numbered_images, shown, spaced, worst
from tests.simulated.device import DEVICE


@pytest.mark.parametrize("kind", ["images", "texts", "tokens"])
def test_update_waits_only_for_a_device_that_is_far_behind(device, monkeypatch, kind):
    monkeypatch.setattr(device, "lags", True)
    logits, target, ids = dataset(360, tokens=(4,) if kind == "tokens" else ()).tensors
    inputs = ids[:, None].repeat(1, 3) if kind == "tokens" else numbered_images(360)
    batches = moved(list(zip(logits.chunk(9), target.chunk(9), ids.chunk(9), inputs.chunk(9), strict=True)), DEVICE)
    evaluator = Evaluator(["accuracy"], temperature=2.0, scores="logits", decode=spaced if kind == "tokens" else None)
    device.clear()
    for number, (preds, labels, names, shown_part) in enumerate(batches):
        assert device.waits == 0
        texts = [str(40 * number + row) for row in range(40)]
        evaluator.update(preds, labels, ids=names, inputs=texts if kind == "texts" else shown_part)
        shown_part.zero_()
        texts.clear()
    assert device.waits == 1
    assert shown(evaluator.compute()) == worst(logits, target, temperature=2.0)


def test_a_device_without_float64_and_one_without_memory(device, monkeypatch):
    logits, target, _ = dataset(90, classes=1, tokens=(1, 4)).tensors
    batch = moved([logits, target, numbered_images(90)], DEVICE)
    for name, limit in [("acts_as_mps", True), ("is_out_of_memory", lambda size: size > 40)]:
        evaluator = Evaluator(["accuracy"], task="binary", temperature=2.0, scores="logits")
        with monkeypatch.context() as patch:
            patch.setattr(device, "lags", True)
            patch.setattr(device, name, limit)
            patch.setattr(arrays, "has_float64", arrays.has_float64.__wrapped__)
            evaluator.update(*batch[:2], inputs=batch[2])
            assert shown(evaluator.compute()) == worst(logits, target, temperature=2.0)


def test_large_images_stay_on_the_device(device, monkeypatch):
    monkeypatch.setattr(device, "lags", True)
    target = torch.arange(64) % 3
    logits = 5.0 * F.one_hot(target).roll(1, 0).where(torch.arange(64)[:, None] == 50, F.one_hot(target))
    images = torch.zeros(64, 1, 384, 384).to(DEVICE)
    evaluator = Evaluator(["accuracy"])
    device.clear()
    evaluator.update(*moved([logits, target], DEVICE), inputs=images)
    assert [(mistake.id, bool(mistake.image)) for mistake in evaluator.compute().mistakes] == [(50, True)]
    assert device.bytes_to_host < images.nbytes / 20
