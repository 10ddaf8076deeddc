"""Devices that run out of memory, lack float64, or have tensors of a subclass."""

from itertools import count

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from lightning_evalkit import EvalCallback, Evaluator, F1Score, arrays
from lightning_evalkit.inputs import buffer
from lightning_evalkit.states import histograms
from lightning_evalkit.states.device_store import store
from tests.gpu.cases import METRICS, assert_same_report, evaluate, make_batches, moved
from tests.lightning.kit import Echo, dataset, loader, reference, trainer
from tests.reference import TASKS
from tests.simulated.device import DEVICE, SimTensor

pytestmark = pytest.mark.filterwarnings("ignore::lightning_evalkit.EvalWarning")
# Every allocation is tried with 1 here.
ALLOCATIONS_TRIED_ONE_IN = 41


@pytest.mark.parametrize(
    ("task", "extras", "options"),
    [
        ("multiclass", ("weights",), {}),
        ("multilabel", ("mask", "ids", "groups"), {}),
        ("multiclass", ("mask", "ids"), {"max_score_bytes": 300}),
    ],
)
def test_running_out_of_memory_anywhere_changes_no_result(device, monkeypatch, task, extras, options):
    monkeypatch.setattr(buffer, "BUFFER_SIZE", 40)
    monkeypatch.setattr(histograms, "bins_per_class", lambda num_classes: 16)
    batches = make_batches(task, extras, size=60, batch=20)
    options = {"metrics": ["f1", "auroc"], **options}
    wanted = evaluate(batches, **options)
    on_device = moved(batches, DEVICE)
    for turn, first_failure in enumerate(count(0, ALLOCATIONS_TRIED_ONE_IN)):
        allocations = count()
        # In turn, memory stays full, and is full for one allocation only.
        failing = range(first_failure, first_failure + (1 if turn % 2 else 10**9))
        monkeypatch.setattr(device, "is_out_of_memory", lambda size: next(allocations) in failing)  # noqa: B023
        assert_same_report(evaluate(on_device, **options), wanted)
        if next(allocations) <= first_failure:
            break
    assert turn > 3


def test_bad_values_are_counted_once_when_memory_runs_out(device, monkeypatch):
    batch = moved({"preds": torch.randn(5, 3), "target": torch.tensor([0, 1, 7, 7, 2])}, DEVICE)
    for failure in range(0, 50, 7):
        allocations = count()
        monkeypatch.setattr(device, "is_out_of_memory", lambda size: next(allocations) == failure)  # noqa: B023
        with pytest.raises(ValueError, match="target has 2 bad values"):
            evaluate([batch], ["f1"])


def test_smaller_tiles_come_before_the_host(device, monkeypatch):
    monkeypatch.setattr(store, "MIN_TILE_SIZE", 1000)
    monkeypatch.setattr(store, "MAX_TILE_SIZE", 64_000)
    batches = make_batches("multiclass", size=500, batch=500, classes=120)
    evaluator = Evaluator(["auroc"])
    evaluator.update(**moved(batches[0], DEVICE))
    evaluator.to(DEVICE)
    scores = batches[0]["preds"]
    monkeypatch.setattr(device, "is_out_of_memory", lambda size: size > scores.nbytes * 0.7)
    device.clear()
    assert_same_report(evaluator.compute(), evaluate(batches, ["auroc"]))
    assert device.bytes_to_host < scores.nbytes / 4


@pytest.fixture
def mps(device, monkeypatch):
    monkeypatch.setattr(device, "acts_as_mps", True)
    arrays.has_float64.cache_clear()
    yield
    arrays.has_float64.cache_clear()


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("weights", [None, "float32", "float64"])
def test_a_device_like_mps(mps, task, weights):
    batches = make_batches(task, ("mask",), torch.float32, batch=240)
    if weights:
        batches[0]["weights"] = np.random.default_rng(0).random(240).astype(weights)
    metrics = [*METRICS, "exact_match"]
    assert_same_report(evaluate(moved(batches, DEVICE), metrics), evaluate(batches, metrics))


def test_a_module_on_a_device_like_mps(mps):
    (batch,) = make_batches("multiclass", ("weights",), torch.float32, batch=240)
    metric = F1Score()
    metric.update(batch["preds"].to(DEVICE), batch["target"].to(DEVICE), batch["weights"])
    value = metric.to(DEVICE).compute()
    assert (value.device, value.item()) == (DEVICE, pytest.approx(F1Score()(**batch).item()))


class WithMetadata(SimTensor):
    """Like MONAI's `MetaTensor`, it has ideas of its own about slicing and reshaping."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        assert func.__name__ in ("__get__", "is_complex"), f"{func.__name__} reached the subclass"
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def test_a_tensor_subclass_is_left_behind():
    (batch,) = make_batches("multiclass", ("weights", "mask", "ids"), batch=240)
    wrapped = {name: WithMetadata(values) for name, values in batch.items()}
    assert_same_report(evaluate([wrapped]), evaluate([batch]))


def test_collectives_know_the_device_while_batches_are_buffered():
    evaluator = Evaluator()
    evaluator.update(**moved(make_batches("binary")[0], DEVICE))
    assert evaluator._ranks()._device == DEVICE


def test_no_room_to_copy_the_scores_of_a_loss(device, monkeypatch):
    data, failures = dataset(40), []
    clone = torch.Tensor.clone

    def clone_without_room(tensor, **options):
        if tensor.device == DEVICE and tensor.ndim == 2:
            failures.append(tensor.shape)
            raise torch.cuda.OutOfMemoryError("out of memory")
        return clone(tensor, **options)

    def step(batch):
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "clone", clone_without_room)
            return F.cross_entropy(batch[0].to(DEVICE), batch[1].to(DEVICE))

    callback = EvalCallback()
    trainer(callback).validate(Echo(step), loader(data), verbose=False)
    assert len(failures) == 5
    assert dict(callback.reports["val"]) == pytest.approx(reference(data), abs=1e-12)


RESULTS = {
    "loss": lambda z, y: F.cross_entropy(z, y),
    "scores": lambda z, y: {"loss": F.cross_entropy(z, y), "probs": z.softmax(1), "y": y},
    "labels": lambda z, y: {"loss": F.cross_entropy(z, y), "preds": z.argmax(1), "y": y},
}


@pytest.mark.parametrize("full_at", [0, 16])
@pytest.mark.parametrize("result", RESULTS.values(), ids=RESULTS)
def test_no_room_while_the_callback_reads_a_step(device, monkeypatch, result, full_at):
    data, is_full = dataset(40), [False]
    monkeypatch.setattr(device, "is_out_of_memory", lambda size: is_full[0])

    def step(batch):
        is_full[0] = False
        outputs = result(batch[0].to(DEVICE), batch[1].to(DEVICE))
        is_full[0] = bool(batch[2][0] == full_at)
        return outputs

    callback = EvalCallback()
    trainer(callback).validate(Echo(step), loader(data), verbose=False)
    assert dict(callback.reports["val"]) == pytest.approx(reference(data), abs=1e-12)
