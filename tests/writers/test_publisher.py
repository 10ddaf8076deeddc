import copy
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import fsspec
import pytest
import torch
from torch.utils.tensorboard import SummaryWriter
from written import STRICT, evaluate, events, sample

from lightning_evalkit import Evaluator, EvalWarning, Report
from lightning_evalkit.writers import background, report_files
from lightning_evalkit.writers.publisher import Publisher

pytestmark = STRICT


def publish(publisher, report, folder, step=0, loggers=()):
    publisher.publish(loggers, report, stage="val", step=step, epoch=None, folder=str(folder))


def test_no_report_replaces_another(tmp_path):
    reports = [evaluate(*sample(seed=seed)) for seed in range(3)]
    publishers = [Publisher() for _ in reports]
    for publisher, report in zip(publishers, reports, strict=True):
        publish(publisher, report, tmp_path)
    for publisher in publishers:
        publisher.close()
    saved = [Report.load(tmp_path / f"reports/val/step=0{end}.json") for end in ("", "-v1", "-v2")]
    assert [dict(report) for report in saved] == [dict(report) for report in reports]


def test_reports_go_to_any_fsspec_url(tmp_path):
    publisher, report, folder = Publisher(), evaluate(*sample()), f"memory://{tmp_path.name}"
    publish(publisher, report, folder)
    publisher.close()
    assert dict(Report.load(f"{folder}/reports/val/step=0.json")) == dict(report)
    fsspec.filesystem("memory").rm(folder, recursive=True)


def test_past_the_limit_only_the_last_report_keeps_its_predictions(tmp_path, monkeypatch):
    monkeypatch.setattr(report_files, "MAX_ARRAY_BYTES_PER_RUN", 1000)
    publisher, report = Publisher(), evaluate(*sample(), save_predictions=True)
    with pytest.warns(EvalWarning, match="leave them out") as caught:
        for step in range(4):
            publish(publisher, report, tmp_path, step)
        publisher.close()
    saved = [Report.load(tmp_path / f"reports/val/step={step}.json") for step in range(4)]
    assert len(caught) == 1
    assert [part.predictions is not None for part in saved] == [True, False, False, True]
    assert dict(saved[1]) == dict(report)
    assert "abridged" in saved[1].notes


def test_thumbnails_count_towards_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(report_files, "MAX_ARRAY_BYTES_PER_RUN", 1)
    evaluator = Evaluator(["accuracy"])
    evaluator.update([0.9, 0.2], [0, 1], inputs=torch.rand(2, 3, 8, 8))
    publisher, report = Publisher(), evaluator.compute()
    with pytest.warns(EvalWarning, match="leave them out"):
        for step in range(3):
            publish(publisher, report, tmp_path, step)
        publisher.close()
    saved = [Report.load(tmp_path / f"reports/val/step={step}.json") for step in range(3)]
    assert [part.mistakes[0].image is not None for part in saved] == [True, False, True]


def test_an_unwritable_folder_costs_one_warning(tmp_path):
    (tmp_path / "file").touch()
    publisher, report = Publisher(), evaluate(*sample())
    with SummaryWriter(tmp_path) as writer, pytest.warns(EvalWarning, match="JSON file") as caught:
        for step in range(3):
            publish(publisher, report, tmp_path / "file", step, [writer])
        publisher.close()
    assert len(caught) == 1
    assert list(events(tmp_path)["val/roc_curve"]) == [0, 1, 2]


def test_publishing_waits_only_when_behind_and_copies_work_meanwhile(tmp_path):
    publisher, report, release = Publisher(), evaluate(*sample()), threading.Event()
    background.current_queue().submit(lambda: release.wait(30))
    try:
        publishers = [publisher, copy.deepcopy(publisher), pickle.loads(pickle.dumps(publisher))]
        for step, each in enumerate(publishers):
            publish(each, report, tmp_path, step)
        assert not list(tmp_path.iterdir())
        threading.Timer(0.2, release.set).start()
        publish(publisher, report, tmp_path, 3)
        assert release.is_set()
    finally:
        release.set()
    publisher.close()
    publish(publisher, report, tmp_path, 4)
    publisher.close()
    assert len(list(tmp_path.rglob("*.json"))) == 5
    assert "evalkit-writer" not in [thread.name for thread in threading.enumerate()]


WITHOUT_CLOSE = """
import multiprocessing, sys, threading
from torch.utils.tensorboard import SummaryWriter
from written import STRICT, evaluate, sample
from lightning_evalkit.writers import background
from lightning_evalkit.writers.publisher import Publisher

publisher, report = Publisher(), evaluate(*sample())

def publish(name):
    folder = f"{sys.argv[1]}/{name}"
    publisher.publish([SummaryWriter(folder)], report, stage="val", step=5, epoch=1, folder=folder)

# Nothing is written until Python has begun to exit.
background.current_queue().submit(threading.main_thread().join)
publish("parent")
child = multiprocessing.get_context("fork").Process(target=publish, args=["child"])
child.start()
child.join()
assert not {"lightning", "matplotlib", "wandb", "mlflow"} & set(sys.modules)
"""


def test_nothing_is_lost_at_exit_or_in_a_fork(tmp_path):
    command = [sys.executable, "-c", WITHOUT_CLOSE, str(tmp_path)]
    subprocess.run(command, cwd=Path(__file__).parent, check=True, timeout=120)
    for folder in (tmp_path / "parent", tmp_path / "child"):
        assert list(events(folder)["val/confusion_matrix"]) == [5]
        assert [file.name for file in folder.rglob("*.json")] == ["epoch=1-step=5.json"]
