"""What only a real device can show. With EVALKIT_TEST_DEVICE=cpu the same code runs on the CPU and on gloo."""

from contextlib import contextmanager

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset

from lightning_evalkit import EvalCallback, Evaluator
from lightning_evalkit.distributed.ranks import Ranks
from tests.gpu.cases import evaluate, make_batches, moved
from tests.gpu.target import DEVICE, IS_CUDA, needs_device
from tests.lightning.kit import Echo, dataset, exactly, loader, on_ranks, reference, trainer
from tests.ranks import run_ranks
from tests.reference import TASKS

pytestmark = [needs_device, pytest.mark.filterwarnings("ignore")]


@contextmanager
def no_waiting():
    if IS_CUDA:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if IS_CUDA:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("extras", [(), ("weights", "mask", "ids", "groups")])
def test_updates_never_wait_even_past_the_limit(task, extras):
    batches = make_batches(task, extras, size=300_000, batch=100_000)
    on_device = moved(batches, DEVICE)
    evaluator = Evaluator(max_score_bytes=2**19)
    with no_waiting():
        for batch in on_device:
            evaluator.update(**batch)
    result = evaluator.compute().results["auroc"]
    assert abs(result.value - evaluate(batches, ["auroc"])["auroc"]) <= result.error_bound < 1e-3


def test_updates_go_on_when_memory_is_full():
    batches = make_batches("multiclass", size=40_000, batch=10_000, classes=200)
    on_device = moved(batches, DEVICE)
    if IS_CUDA:
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(DEVICE).total_memory
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**25) / total)
    try:
        report = evaluate(on_device, ["f1", "auroc"])
    finally:
        if IS_CUDA:
            torch.cuda.set_per_process_memory_fraction(1.0)
    assert dict(report) == exactly(dict(evaluate(batches, ["f1", "auroc"])))


def on_one_rank():
    callback = EvalCallback()
    on_ranks(callback, accelerator=DEVICE.type).validate(Echo(), loader(), verbose=False)
    # By itself a rank skips the collectives.
    ranks = Ranks(device=torch.empty(0, device=DEVICE).device)
    gathered = ranks._all_gather(np.arange(3, dtype=np.uint8))
    ranks.size = 2
    sums = [ranks.sum(np.arange(3, dtype=dtype)).tolist() for dtype in (np.int32, np.int64, np.float64)]
    return dict(callback.reports["val"]), [*gathered.tolist(), *sums]


def test_one_rank():
    ((values, collected),) = run_ranks(on_one_rank, 1, backend="nccl" if IS_CUDA else "gloo")
    assert values == exactly(reference(dataset()))
    assert collected == [[0, 1, 2]] * 4


class LossOnly(L.LightningModule):
    """The loss is in the compiled graph, and the logits come out for the test's sake."""

    def __init__(self, mode):
        super().__init__()
        self.layer = torch.nn.Linear(3, 3)
        self.loss_and_logits = torch.compile(self._loss_and_logits, mode=mode)
        self.logits = []

    def _loss_and_logits(self, inputs, target):
        logits = self.layer(inputs)
        return F.cross_entropy(logits, target), logits

    def validation_step(self, batch, batch_idx):
        loss, logits = self.loss_and_logits(*batch[:2])
        self.logits.append(logits.cpu().clone())
        return loss.clone()


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_bf16_and_compile(mode):
    if mode == "reduce-overhead" and IS_CUDA and not hasattr(torch.Tag, "cudagraph_unsafe"):
        pytest.skip("this torch cannot watch a loss in a CUDA graph")
    torch.compiler.reset()
    torch.manual_seed(0)
    data, module, callback = dataset(size=96), LossOnly(mode), EvalCallback()
    trainer(callback, accelerator=DEVICE.type, precision="bf16-mixed").validate(module, loader(data), verbose=False)
    logits = torch.cat(module.logits)
    assert logits.dtype == torch.bfloat16
    # A compiled graph may hand the loss its logits before they are rounded, which can move a few ties.
    wanted = reference(TensorDataset(logits.double(), data.tensors[1]))
    assert dict(callback.reports["val"]) == pytest.approx(wanted, abs=1e-3)
