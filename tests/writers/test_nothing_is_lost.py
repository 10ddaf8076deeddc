"""Our output survives Ctrl-C, and its failures leave the user's logger alone."""

import errno
import resource
import subprocess
import sys
from pathlib import Path

import pytest
from fsspec.implementations.local import LocalFileSystem
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.tensorflow_stub.io import gfile
from torch.utils.tensorboard import SummaryWriter
from written import STRICT, evaluate, events, sample

from lightning_evalkit import EvalWarning, Report, write_tensorboard

pytestmark = STRICT


def run_fit(folder, scenario):
    command = [sys.executable, "-B", str(Path(__file__).with_name("disturbed_fit.py")), str(folder), scenario]
    return subprocess.run(command, capture_output=True, text=True, timeout=180)


def test_under_a_limit_on_file_size_the_fit_finishes_with_all_its_scalars(tmp_path):
    process = run_fit(tmp_path, "size-limit")
    assert process.returncode == 0, process.stderr
    assert "Traceback" not in process.stderr
    assert process.stderr.count("Could not write the curves, figures or tables for TensorBoardLogger") == 1
    loaded = EventAccumulator(str(tmp_path)).Reload()
    assert [event.value for event in loaded.Scalars("loss")] == list(range(100))
    for key in ("val/f1", "val/f1_per_class/9"):
        assert [event.step for event in loaded.Scalars(key)] == list(range(9, 100, 10))
    assert not list(tmp_path.rglob("*.tmp"))


@pytest.mark.parametrize(("scenario", "evaluations"), [("ctrl-c-at-the-end", 1), ("ctrl-c-when-behind", 5)])
def test_ctrl_c_while_the_writer_is_busy_loses_no_evaluation(tmp_path, scenario, evaluations):
    process = run_fit(tmp_path, scenario)
    assert process.returncode != 0
    assert "KeyboardInterrupt" in process.stdout + process.stderr
    steps = list(range(9, 10 * evaluations, 10))
    files = sorted((tmp_path / "reports/val").iterdir())
    assert [file.name for file in files] == [f"epoch={step // 10}-step={step}.json" for step in steps]
    assert Report.load(files[-1]).num_samples == 300
    assert list(events(tmp_path)["val/roc_curve"]) == steps


def test_a_full_disk_leaves_the_writer_working_and_its_file_readable(tmp_path, monkeypatch):
    def with_little_room(write):
        def write_until_full(self, path, content, *arguments):
            write(self, path, content[:5000], *arguments)
            if len(content) > 5000:
                raise OSError(errno.ENOSPC, "No space left on device")

        return write_until_full

    report = evaluate(*sample())
    with SummaryWriter(tmp_path) as writer:
        with monkeypatch.context() as patch, pytest.warns(EvalWarning, match="No space left"):
            patch.setattr(gfile.LocalFileSystem, "append", with_little_room(gfile.LocalFileSystem.append))
            patch.setattr(LocalFileSystem, "pipe_file", with_little_room(LocalFileSystem.pipe_file))
            write_tensorboard(report, writer, step=0)
        writer.add_scalar("loss", 1, 1)
        write_tensorboard(report, writer, step=2)
    found = events(tmp_path)
    assert (list(found["val/f1"]), list(found["loss"]), list(found["val/roc_curve"])) == ([0, 2], [1], [2])
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("package", ["torch.utils.tensorboard", "tensorboardX"])
@pytest.mark.parametrize(("limit", "files"), [(100_000, 7), (10**10, 1)])
def test_near_a_limit_on_file_size_each_evaluation_gets_its_own_file(tmp_path, monkeypatch, package, limit, files):
    # A real limit would also hold for pytest's own files.
    monkeypatch.setattr(resource, "getrlimit", lambda _: (limit, limit))
    report = evaluate(*sample())
    with pytest.importorskip(package).SummaryWriter(str(tmp_path)) as writer:
        for step in range(6):
            write_tensorboard(report, writer, step)
    sizes = [file.stat().st_size for file in tmp_path.iterdir()]
    assert len(sizes) == files
    assert max(sizes) < limit
    loaded = EventAccumulator(str(tmp_path), {"images": 0}).Reload()
    assert [image.step for image in loaded.Images("val/roc_curve")] == list(range(6))
    assert [scalar.step for scalar in loaded.Scalars("val/f1")] == list(range(6))


def test_separate_files_do_not_stop_tensorboard_from_following_the_scalars(tmp_path, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (100_000, 100_000))
    report, follower = evaluate(*sample()), EventAccumulator(str(tmp_path))
    with SummaryWriter(tmp_path) as writer:
        for step in range(3):
            write_tensorboard(report, writer, step)
            assert follower.Reload().Scalars("val/f1")[-1].step == step
