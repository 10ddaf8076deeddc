"""Units stay on the device during `update`."""

import pytest
import torch

from lightning_evalkit import Evaluator
from lightning_evalkit.inputs import buffer
from lightning_evalkit.states import pooling_accumulator
from tests.patients import NAMES, Patients, assert_pooled
from tests.reference import TASKS
from tests.simulated.device import DEVICE

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("aggregate", [None, "mean", "max"])
@pytest.mark.parametrize("task", TASKS)
def test_update_does_not_wait_and_only_the_units_leave(device, monkeypatch, task, aggregate, named):
    monkeypatch.setattr(buffer, "BUFFER_SIZE", 2)
    monkeypatch.setattr(pooling_accumulator, "_MIN_WAITING_SCORES", 50)
    data = Patients(task, named=named)
    batches = []
    for start in range(0, len(data), 64):
        part = data[start : start + 64]
        preds, target = (torch.from_numpy(values).to(DEVICE) for values in (part.preds, part.target))
        batches.append((preds, target, part.unit if named else torch.from_numpy(part.unit).to(DEVICE)))

    evaluator = Evaluator(NAMES, aggregate=aggregate)
    device.clear()
    for preds, target, unit in batches:
        evaluator.update(preds, target, unit=unit)
    assert device.waits == 0
    assert device.bytes_to_host <= (0 if named else data.unit.nbytes)
    report = evaluator.compute()
    assert report.num_units == data.num_units
    if aggregate:
        assert_pooled(report, data, aggregate)
