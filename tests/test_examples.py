"""Runs each example in an empty folder, and checks what it claims to show."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from sklearn.datasets import load_digits
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_evalkit import Report
from tests.ranks import PROCESSES
from tests.shown_inputs import pixels

EXAMPLES = Path(__file__).parents[1] / "examples"


def _as_main(folder, command):
    os.chdir(folder)
    sys.argv = command
    with open("output.txt", "w", encoding="utf-8") as sys.stdout:
        try:
            runpy.run_path(command[0], run_name="__main__")
        finally:
            sys.stdout = sys.__stdout__


def run(folder, name, *arguments):
    """What the example prints. A fork of a process that has imported Lightning saves seconds."""
    process = PROCESSES.Process(target=_as_main, args=(folder, [str(EXAMPLES / name), *arguments]))
    process.start()
    process.join(200)
    process.kill()
    assert process.exitcode == 0
    return (folder / "output.txt").read_text(encoding="utf-8")


def row(output, title):
    """The numbers in the first line that starts with `title`."""
    line = re.search(rf"^{title}  +(.*)", output, re.MULTILINE)[1]
    return [float(number.replace(",", "")) for number in re.findall(r"-?\d[\d,]*\.?\d*", line)]


def saved(folder, stage):
    return [Report.load(path) for path in folder.glob(f"lightning_logs/**/{stage}/*.json")]


def test_every_example_has_a_test():
    assert all(f"test_{path.stem}" in globals() for path in EXAMPLES.glob("*.py"))


def test_digits(tmp_path):
    command = [sys.executable, EXAMPLES / "digits.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8", timeout=300)
    assert done.returncode == 0, done.stderr
    assert "All distributed processes registered" in done.stderr
    assert done.stdout.count("301 samples") == done.stdout.count("tensorboard --logdir lightning_logs") == 1
    assert row(done.stdout, "accuracy")[0] > 0.9
    events = EventAccumulator(str(tmp_path / "lightning_logs/version_0")).Reload()
    assert len(events.Scalars("val/f1")) == 12
    (path,) = tmp_path.glob("lightning_logs/version_0/reports/test/*.json")
    images, digits = load_digits(return_X_y=True)
    mistakes = Report.load(path).mistakes
    assert mistakes and all(mistake.true == str(digits[mistake.id]) for mistake in mistakes)
    assert all(abs(pixels(mistake).ravel() - images[mistake.id] * 255 / 16).max() < 1 for mistake in mistakes)
    assert events.Scalars("test/f1")[0].value == pytest.approx(row(done.stdout, "f1")[0], abs=1e-4)


def test_plain_pytorch(tmp_path):
    output = run(tmp_path, "plain_pytorch.py")
    assert row(output, "accuracy")[0] > 0.9 and row(output, "f1")[0] < 0.4


def test_huggingface(tmp_path):
    pytest.importorskip("transformers")
    output = run(tmp_path, "huggingface.py")
    assert row(output, "accuracy")[0] > 0.7
    assert sum(row(output, topic)[-1] for topic in ("sport", "science", "travel")) == 300


def test_multilabel_cli(tmp_path):
    output = run(tmp_path, "multilabel_cli.py", "--config", str(EXAMPLES / "multilabel.yaml"))
    (report,) = saved(tmp_path, "test")
    assert (report.task, list(report)) == ("multilabel", ["f1", "average_precision", "exact_match"])
    assert len(set(report.threshold)) == 4
    assert row(output, "politics")[0] > 0.6


def test_segmentation(tmp_path):
    output = run(tmp_path, "segmentation.py")
    assert f"40 samples, {40 * 30 * 30:,} counted rows" in output
    (report,) = saved(tmp_path, "test")
    assert row(output, "dice")[0] == pytest.approx(report["dice"], abs=1e-4)
    assert report.interval("dice")[0] > report["jaccard"] > 0.7


def test_entities(tmp_path):
    output = run(tmp_path, "entities.py")
    assert "200 samples" in output
    assert 0.5 < row(output, "entity_f1")[0] < row(output, "accuracy")[0] - 0.05


def test_fraud(tmp_path):
    output = run(tmp_path, "fraud.py")
    (test,) = saved(tmp_path, "test")
    best = max(saved(tmp_path, "val"), key=lambda report: report["average_precision"])
    assert test.threshold == best.tuned_threshold < 0.5
    assert test.interval("f1")[0] > best["f1"]
    assert f"test F1 is {test['f1']:.2f}" in output
    assert test.worst_slice("place", "recall")[0] == "abroad"


def test_patients(tmp_path):
    output = run(tmp_path, "patients.py")
    titles = ("images, as if independent", "images, counting patients", "patients")
    naive, images, patients = (row(output, title) for title in titles)
    assert naive[0] == images[0] < patients[0]
    assert images[2] - images[1] > 1.5 * (naive[2] - naive[1])


def test_noisy_digits(tmp_path):
    output = run(tmp_path, "noisy_digits.py")
    clean, light, heavy = (row(output, name) for name in ("clean", "light", "heavy"))
    assert clean[1] > light[1] > heavy[1]
    assert heavy[2] == pytest.approx(clean[1] - heavy[1], abs=2e-4)
    assert re.search(r"^heavy: .*calibrat", output, re.MULTILINE)


def test_kfold(tmp_path):
    output = run(tmp_path, "kfold.py")
    folds = [row(output, f"fold {fold}") for fold in range(5)]
    assert sum(fold[0] for fold in folds) == row(output, "pooled")[0] == 569
    assert row(output, "mean")[0] == pytest.approx(sum(fold[1] for fold in folds) / 5, abs=2e-4)
    assert row(output, "pooled")[-1] > 0.98
