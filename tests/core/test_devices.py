"""`update` stays on the data's device and never waits for it."""

import gc

import pytest
import torch
from torch._subclasses import FakeTensorMode

from lightning_evalkit import Evaluator, F1Score, arrays
from lightning_evalkit.inputs import buffer
from lightning_evalkit.internals import losses
from tests.reference import NAMES, TASKS, assert_exact, expected, feed, make_data

pytestmark = pytest.mark.filterwarnings("ignore::lightning_evalkit.EvalWarning")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def state_devices(owner):
    found, seen, queue = set(), set(), [owner]
    while queue:
        item = queue.pop()
        if id(item) in seen or isinstance(item, type) or (callable(item) and not isinstance(item, torch.nn.Module)):
            continue
        seen.add(id(item))
        if isinstance(item, torch.Tensor):
            found.add(item.device.type)
        elif getattr(item, "size", 0) > 101:  # Past the size of the grid of thresholds.
            found.add("numpy")
        else:
            queue += gc.get_referents(item)
    return found


def update_everything(task, device, extras):
    """Returns a function that does the updates, with the data on the device beforehand."""
    preds, target, weights = (part.to(device) for part in make_data(task, weighted=True).tensors())
    metrics = NAMES + ["top_2_accuracy"] * (task == "multiclass")
    threshold = [0.2, 0.4, 0.6, 0.8] if task == "multilabel" else None
    evaluator = Evaluator(metrics, ignore_index=-1, threshold=threshold, num_labels=threshold and 4)
    ids = torch.arange(len(target), device=device)
    more = {
        "plain": {},
        "weights": {"weights": weights},
        "ids": {"ids": ids, "groups": {"half": ids % 2}},
        "mask": {"weights": weights, "mask": (ids % 3).clamp(max=1)},
    }[extras]

    def updates():
        evaluator.update(preds.bfloat16(), target, **more)
        evaluator.update(preds.float(), target.float(), **more)
        if extras == "plain":
            evaluator.update(preds.unflatten(0, (20, 10)), target.unflatten(0, (20, 10))) if task != "binary" else None
        return evaluator.to(device)  # This empties the buffer.

    return updates


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("extras", ["plain", "weights", "ids", "mask"])
@pytest.mark.parametrize("block", [2, 2**17])
def test_updates_work_on_meta_where_reading_a_value_fails(monkeypatch, task, extras, block):
    monkeypatch.setattr(buffer, "BUFFER_SIZE", block)
    evaluator = update_everything(task, "meta", extras)()
    assert state_devices(evaluator) == {"meta"}
    # An update that had failed would have left its own error.
    with pytest.raises(ValueError, match=r"^Collecting the metrics' data failed.*meta"):
        evaluator.compute()


def test_states_follow_to(either_path):
    metric = feed(F1Score(), make_data("multiclass", classes=40))
    evaluator = feed(Evaluator(["f1", "log_loss"]), make_data("multiclass", classes=20))
    assert state_devices(evaluator.to("meta")) == {"meta"}
    assert state_devices(torch.nn.Sequential(metric).to("meta")) == {"meta"}


@pytest.mark.parametrize("task", TASKS)
def test_a_device_without_float64(monkeypatch, task):
    class NoFloat64(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, Device) and result.dtype == torch.float64:
                raise TypeError("this device has no float64")
            return result

    class Device(torch.Tensor):
        """Stands for such a device: it does not count as the CPU, and leaving it gives a plain array."""

        is_cpu = False

    data = make_data(task, weighted=True, logits=False)
    data.preds, data.weights = data.preds.astype("f4"), data.weights.astype("f4")
    wanted = feed(Evaluator(NAMES), data).compute()
    monkeypatch.setattr(arrays, "has_float64", lambda device: False)
    evaluator = Evaluator(NAMES)
    with NoFloat64():
        evaluator.update(*(part.as_subclass(Device) for part in data.tensors()))
        report = evaluator.compute()
    for name in NAMES:
        assert_exact(report[name], wanted[name], name)


def test_deterministic_mode_and_a_narrow_default_type(either_path):
    data = make_data("multiclass")
    torch.use_deterministic_algorithms(True)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast("cpu"):
            report = feed(Evaluator(NAMES), data).compute()
    finally:
        torch.use_deterministic_algorithms(False)
        torch.set_default_dtype(torch.float32)
    for name in NAMES:
        assert_exact(report[name], expected(name, data), name)


@needs_cuda
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("extras", ["plain", "weights", "ids"])
def test_cuda_updates_make_no_sync_and_match_the_cpu(task, extras):
    updates = update_everything(task, "cuda", extras)
    torch.cuda.set_sync_debug_mode("error")
    try:
        evaluator = updates()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert state_devices(evaluator) == {"cuda"}
    report, wanted = evaluator.compute(), update_everything(task, "cpu", extras)().compute()
    for name in wanted:
        assert_exact(report[name], wanted[name], name)


@pytest.mark.parametrize(
    ("has_tag", "cuda_graphs", "is_recorded"), [(False, True, False), (False, False, True), (True, True, True)]
)
def test_an_older_torch_gets_no_operator_of_ours_in_a_cuda_graph(monkeypatch, has_tag, cuda_graphs, is_recorded):
    from torch._inductor import config

    monkeypatch.setattr(losses, "_CAN_LEAVE_CUDA_GRAPHS", has_tag)
    recording = losses.LossRecording(None)
    try:
        with config.patch({"triton.cudagraphs": cuda_graphs}), FakeTensorMode():
            scores, target = torch.empty(4, 3, device="cuda"), torch.empty(4, dtype=torch.int64, device="cuda")
            target_of_loss = losses._record_in_graph("cross_entropy", scores, target, -100, False, None)
    finally:
        recording.close()
    assert (target_of_loss is not target) == is_recorded
