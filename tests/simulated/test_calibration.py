"""A temperature and the calibration slope on a device: the CPU's values, and no wait in `update`."""

import pytest

from lightning_evalkit import Evaluator
from lightning_evalkit.inputs import buffer
from lightning_evalkit.states import calibrator
from tests.gpu.cases import make_batches, moved
from tests.simulated.device import DEVICE
from tests.simulated.test_limits import mps  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore")


def numbers(evaluator):
    report = evaluator.compute()
    before, after = report.calibration.before, report.calibration.after
    return [report["calibration_slope"], report["f1"], report.temperature, before.log_loss, after.calibration_error]


@pytest.mark.parametrize("option", [{"calibrate": "temperature"}, {"temperature": 1.7}])
@pytest.mark.parametrize(("task", "limit"), [("binary", 0), ("multiclass", 0), ("multilabel", 2**30)])
def test_nothing_waits(device, monkeypatch, task, option, limit):
    monkeypatch.setattr(buffer, "BUFFER_SIZE", 2)
    monkeypatch.setattr(calibrator, "_MIN_BYTES_FOR_ROWS", 0)
    monkeypatch.setattr("lightning_evalkit.states.row_sample._MIN_ROWS", 30)
    batches = make_batches(task, ("weights", "mask"))
    on_device, on_cpu = (Evaluator(["calibration_slope", "f1"], max_score_bytes=limit, **option) for _ in range(2))
    for batch in batches:
        on_cpu.update(**batch)
    batches = moved(batches, DEVICE)
    device.clear()
    for batch in batches:
        on_device.update(**batch)
    assert device.waits == device.bytes_to_host == 0
    assert numbers(on_device) == pytest.approx(numbers(on_cpu), rel=1e-6)


@pytest.mark.usefixtures("mps")
@pytest.mark.parametrize("option", [{"calibrate": "temperature"}, {"temperature": 1.7}])
@pytest.mark.parametrize(("task", "limit"), [("binary", 0), ("multiclass", 0), ("multilabel", 2**30)])
def test_a_device_without_float64(monkeypatch, task, option, limit):
    monkeypatch.setattr(buffer, "BUFFER_SIZE", 2)
    on_device, on_cpu = (Evaluator(["calibration_slope", "f1"], max_score_bytes=limit, **option) for _ in range(2))
    for batch in make_batches(task, ("mask",)):
        batch["preds"] = batch["preds"].float()
        on_cpu.update(**batch)
        on_device.update(**moved(batch, DEVICE))
    assert numbers(on_device) == pytest.approx(numbers(on_cpu), rel=1e-6)
