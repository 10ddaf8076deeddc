"""Past max_score_bytes each id still counts once: a rank drops its own repeats, and keeps the rest on disk."""

import copy
import errno
import os
import pickle
import shutil
import tempfile

import numpy as np
import pytest

from lightning_evalkit import Evaluator
from lightning_evalkit.inputs import buffer
from lightning_evalkit.metrics.collection import MetricCollection
from lightning_evalkit.options import Options
from lightning_evalkit.pipeline import Pipeline
from lightning_evalkit.states import batch_file
from lightning_evalkit.states.cpu_store.store import CpuScoreStore
from tests.core.test_stateful import compute_together
from tests.reference import TASKS, assert_exact, expected, make_data

pytestmark = pytest.mark.filterwarnings("ignore::lightning_evalkit.EvalWarning")
METRICS = ["accuracy", "f1", "auroc"]
LIMIT = 1000


@pytest.fixture(autouse=True)
def no_buffer(monkeypatch):
    monkeypatch.setattr(buffer, "BUFFER_SIZE", 2)


@pytest.fixture
def several_ranks(monkeypatch):
    """The ranks of `compute_together` are threads, which have no process group to show that there are others."""
    monkeypatch.setattr(Pipeline, "_sync_needs_held_batches", lambda self: True)


def rank_with(data, rows, limit=LIMIT, batches=10):
    collection = MetricCollection(METRICS, Options(max_score_bytes=limit))
    for part in np.array_split(rows, batches):
        collection.pipeline.update(*data[part].tensors(), ids=part, groups={"site": part % 2})
        assert collection.pipeline.stored_bytes <= limit
    return collection


def assert_counts_each_once(report, data):
    assert report.num_samples == len(data)
    for part, wanted in ((report, data), (report.slice("site", 1), data[1::2])):
        for name in METRICS:
            assert_exact(part[name], expected(name, wanted))


def no_folder(*arguments, **options):
    raise OSError(errno.EROFS, "Read-only file system")


@pytest.mark.parametrize("task", TASKS)
def test_one_rank_needs_no_disk(either_path, monkeypatch, task):
    monkeypatch.setattr(batch_file.BatchFile, "__init__", lambda self: pytest.fail("It made a file."))
    data = make_data(task, 200, weighted=True)
    rows = np.random.default_rng(0).permutation(500) % 200
    (report,) = compute_together([rank_with(data, rows)])
    assert_counts_each_once(report, data)
    assert set(report.notes) == {"folded"}


def test_ids_that_change_their_type_are_still_known():
    evaluator = Evaluator(["accuracy"], max_score_bytes=0)
    evaluator.update([0.9, 0.9, 0.9], [1, 1, 0], ids=[2, 9, 10])
    evaluator.update([0.9, 0.9, 0.1], [0, 1, 0], ids=["10", "2", "new"])
    report = evaluator.compute()
    assert (report.num_samples, report["accuracy"]) == (4, 0.75)


@pytest.mark.parametrize("task", TASKS)
def test_a_reused_id_is_refused_though_its_first_sample_was_counted(either_path, task):
    data = make_data(task, 100)
    evaluator = Evaluator(["accuracy"], max_score_bytes=0)
    for rows in np.split(np.arange(100), 2):
        evaluator.update(*data[rows].tensors(), ids=np.arange(50))
    with pytest.raises(ValueError, match="same id came with different targets"):
        evaluator.compute()


@pytest.mark.parametrize("task", TASKS)
def test_ranks_that_overlap(either_path, several_ranks, task):
    data = make_data(task, 200, weighted=True)
    ranks = [rank_with(data, np.arange(start, start + 150) % 200) for start in (0, 100)]
    ranks.append(rank_with(data, np.arange(3), batches=1))
    for _ in range(2):
        for report in compute_together(ranks):
            assert_counts_each_once(report, data)
            assert set(report.notes) == {"folded"}


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_has_the_batches_on_disk(several_ranks, clone):
    data = make_data("multiclass", 200)
    original = rank_with(data, np.arange(150))
    copied = clone(original)
    original.pipeline.reset()
    rest = np.arange(100, 200)
    copied.pipeline.update(*data[rest].tensors(), ids=rest, groups={"site": rest % 2})
    assert copied.pipeline.stored_bytes <= LIMIT
    assert_counts_each_once(compute_together([copied])[0], data)


def test_a_reset_gives_the_disk_space_back_though_a_worker_has_the_file_open(several_ranks):
    collection = rank_with(make_data("multiclass", 200), np.arange(200))
    descriptor = os.dup(collection.pipeline._accumulator.held._file._file.fileno())
    assert os.fstat(descriptor).st_size > LIMIT
    collection.pipeline.reset()
    assert os.fstat(descriptor).st_size == 0
    os.close(descriptor)


class FillsUp:
    """A file that takes 3,000 bytes, in small parts."""

    def __init__(self, file):
        self.file = file

    def __getattr__(self, name):
        return getattr(self.file, name)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.file.close()

    def write(self, content):
        if self.file.tell() > 3000:
            raise OSError(errno.ENOSPC, "No space left on device")
        return self.file.write(content[:100])


@pytest.fixture(params=["read-only", "fills up", "little space"])
def bad_disk(request, monkeypatch):
    if request.param == "read-only":
        monkeypatch.setattr(tempfile, "TemporaryFile", no_folder)
    elif request.param == "fills up":
        make_file = tempfile.TemporaryFile
        monkeypatch.setattr(tempfile, "TemporaryFile", lambda **options: FillsUp(make_file(**options)))
    else:
        usage = shutil.disk_usage(tempfile.gettempdir())
        monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage._replace(free=100))


def test_without_a_disk_ranks_that_do_not_overlap_are_exact(several_ranks, bad_disk):
    data = make_data("multiclass", 200)
    reports = compute_together([rank_with(data, start + np.arange(150) % 100) for start in (0, 100)])
    assert_counts_each_once(reports[0], data)
    assert set(reports[0].notes) == {"folded"}


def test_without_a_disk_repeats_on_other_ranks_count_with_a_warning(several_ranks, bad_disk):
    data = make_data("multiclass", 200)
    report = compute_together([rank_with(data, np.arange(200)) for _ in range(2)])[0]
    assert report.num_samples > 200
    assert f"include {report.num_samples - 200} repeated samples" in report.notes["coverage"]
    assert "TMPDIR" in report.notes["coverage"]


def test_reading_the_disk_keeps_within_what_other_loaders_leave(several_ranks, monkeypatch):
    data = make_data("multiclass", size=1000, classes=20)
    limit = data.preds.nbytes // 4
    on_disk, other = (MetricCollection(["auroc"], Options(max_score_bytes=limit)) for _ in range(2))
    other.pipeline.memory_budget = on_disk.pipeline.memory_budget
    for rows in np.split(np.arange(1000), 50):
        on_disk.pipeline.update(*data[rows].tensors(), ids=rows)
    other.pipeline.update(*data[:100].tensors())

    sizes = []
    add = CpuScoreStore.add
    monkeypatch.setattr(CpuScoreStore, "add", lambda self, *rest: (sizes.append(self.nbytes), add(self, *rest)))
    assert_exact(compute_together([on_disk])[0]["auroc"], expected("auroc", data))
    assert limit / 2 < max(sizes) + other.pipeline.stored_bytes <= limit
