"""Each way to start the processes."""

import gc
import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
from lightning.pytorch.loggers import CSVLogger

from lightning_evalkit import EvalCallback, Report
from tests.lightning.kit import Echo, dataset, exactly, loader, logged, reference, trainer
from tests.ranks import PROCESSES

TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
]


@pytest.mark.parametrize("launcher", [[], TORCHRUN], ids=["ddp", "torchrun"])
def test_a_script(launcher, tmp_path):
    command = [sys.executable, *launcher, str(Path(__file__).with_name("launched_script.py")), str(tmp_path)]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=200)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert process.returncode == 0, output
    for rank in (0, 1):
        report = Report.load(tmp_path / f"{rank}.json")
        assert (dict(report), report.num_samples) == (exactly(reference(dataset())), 101)


def in_a_fresh_process(function, *args):
    """pytest's own process has threads, which a fork does not get along with."""
    with ProcessPoolExecutor(1, PROCESSES) as pool:
        return pool.submit(function, *args).result()


def thousand_classes(strategy, folder):
    tempfile.tempdir = str(folder)
    callback = EvalCallback(per_class=True)
    parent = trainer(callback, strategy=strategy, devices=2, logger=CSVLogger(folder))
    (result,) = parent.validate(Echo(), loader(dataset(1501, 1000), 256), verbose=False)
    report, monitored = callback.reports["val"], parent.callback_metrics["val/f1"].item()
    del callback, parent
    gc.collect()
    return result, report, monitored


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork"])
def test_the_parent_has_the_report_at_1000_classes(strategy, tmp_path):
    result, report, monitored = in_a_fresh_process(thousand_classes, strategy, tmp_path)
    logits, target, _ = dataset(1501, 1000).tensors
    assert (report.num_samples, len(report.per_class("f1"))) == (1501, 1000)
    assert report["accuracy"] == exactly((logits.argmax(1) == target).double().mean().item())
    assert result == logged(dict(report))
    assert monitored == report["f1"]
    assert "val/f1_per_class/999" in next(tmp_path.rglob("metrics.csv")).read_text()
    assert not list(tmp_path.glob("lightning-evalkit-*"))


def fit_then_test():
    callback, model = EvalCallback(tune_threshold="f1"), Echo()
    parent = trainer(callback, strategy="ddp_fork", devices=2)
    parent.fit(model, loader(), {"a": loader(dataset(101, 1)), "b": loader(dataset(50, 1))})
    parent.test(model, loader(dataset(77, 1, seed=1)), verbose=False)
    return callback.reports


def test_a_tuned_threshold_goes_from_one_launch_to_the_next():
    reports = in_a_fresh_process(fit_then_test)
    threshold = reports["val"]["a"].tuned_threshold
    assert [report.num_samples for report in reports["val"].values()] == [101, 50]
    assert threshold != 0.5
    assert dict(reports["test"]) == exactly(reference(dataset(77, 1, seed=1), threshold=threshold))
