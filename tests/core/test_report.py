import dataclasses
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest

from lightning_evalkit import Evaluator, Report, compare
from lightning_evalkit.report import Conditions
from lightning_evalkit.report.migrations import VERSION
from tests.reference import TASKS, assert_exact, expected, feed, make_data

pytestmark = pytest.mark.filterwarnings("ignore::lightning_evalkit.EvalWarning")
STORED = Path(__file__).parent / "stored"
NAMES = ["a|b", "<b>$5_$", "猫\nnew", "nan"]


def full_report(task, size=60):
    data = make_data(task, size=size, weighted=task == "multilabel")
    evaluator = Evaluator(
        ["accuracy", "f1", "auroc", "calibration_error"],
        class_names=NAMES[:2] if task == "binary" else NAMES,
        intervals=0.95,
        tune_threshold="f1" if task != "multiclass" else None,
        zero_division=float("nan"),
        save_predictions=True,
    )
    groups = {"site": ["lone"] + ["rest"] * (size - 1)}
    evaluator.update(*data.tensors(), ids=[f"#{index}" for index in range(size)], groups=groups)
    return evaluator.compute()


def plain(value):
    if dataclasses.is_dataclass(value):
        value = {name: item for name, item in vars(value).items() if name != "recipe"}
    return {key: plain(item) for key, item in value.items()} if isinstance(value, dict) else value


@pytest.mark.parametrize("task", TASKS)
def test_a_saved_report_comes_back_whole(task, tmp_path):
    report = full_report(task)
    report.save(path := tmp_path / "new folder" / "a::b[1].json")
    loaded = Report.load(path)
    np.testing.assert_equal(plain(loaded), plain(report))
    assert str(loaded) == str(report)
    json.loads(path.read_text(), parse_constant=pytest.fail)
    assert [file.name for file in path.parent.iterdir()] == [path.name]


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_every_format_version_opens(version):
    report = Report.load(STORED / f"report-v{version}.json")
    data = make_data("binary", size=20)
    assert (report.class_names, report.slice("site", "rest").num_samples) == (NAMES[:2], 19)
    assert_exact(report.predictions.scores[:, 0], data.preds)
    assert_exact([report["auroc"], compare(report, report)["auroc"].b], [expected("auroc", data)] * 2)
    assert report.interval("f1")[0] < report["f1"] and report.mistakes and report.curves


def test_fsspec_urls():
    full_report("binary").save("memory://reports/one.json")
    assert Report.load("memory://reports/one.json").num_samples == 60
    fsspec.filesystem("memory").rm("/reports", recursive=True)


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    full_report("binary").save(path := tmp_path / "report.json")

    def disk_full(self, where, content):
        Path(where).write_bytes(content[:100])
        raise OSError("No space left on device")

    monkeypatch.setattr(type(fsspec.filesystem("file")), "pipe_file", disk_full)
    with pytest.raises(OSError, match="No space"):
        full_report("multiclass").save(path)
    assert Report.load(path).task == "binary"
    assert list(tmp_path.iterdir()) == [path]


def _changed(**fields):
    return lambda text: json.dumps({**json.loads(text), **fields})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-50], "damaged: it is not valid JSON"),
        (lambda text: "", "damaged"),
        (lambda text: "[1]", "not a lightning-evalkit report"),
        (_changed(version=VERSION + 1), "Upgrade lightning-evalkit"),
        (_changed(version="one"), "damaged"),
        (_changed(num_samples="many"), "report.num_samples holds 'many'"),
        (_changed(results={"f1": {"average": None}}), "lacks the field 'value'"),
        (_changed(results={"f1": {"value": 1, "colour": 2}}), "unknown field 'colour'"),
        (_changed(task="regression"), "report.task holds 'regression'"),
        (_changed(support=[1]), "damaged"),
        (_changed(class_names=["one"]), "damaged"),
        (lambda text: text.replace('"stored_as":"<f8"', '"stored_as":"O"'), "damaged"),
        (lambda text: text.replace('"base64":"', '"base64":"AAAA', 1), "damaged"),
        (lambda text: text.replace('"base64":"AA', '"base64":"AQ', 1), "damaged"),
    ],
)
def test_a_damaged_or_newer_file(tmp_path, damage, message):
    text = (STORED / "report-v1.json").read_text()
    assert damage(text) != text
    (path := tmp_path / "report.json").write_text(damage(text))
    with pytest.raises(ValueError, match=message):
        Report.load(path)


def test_the_table_keeps_names_on_one_line_and_in_their_column():
    report = full_report("multiclass")
    lines = str(report).split("\n\n")[2].splitlines()
    assert [line.split()[0] for line in lines] == ["class", "a|b", "<b>$5_$", "猫\\nnew", "nan"]
    assert len({len(line) + line.count("猫") for line in lines}) == 1
    assert f"{report['f1']:.4f}" in str(report)


def test_at_many_classes_the_table_shows_the_weakest():
    target = np.arange(1000)
    evaluator = Evaluator(["f1"], num_classes=1000)
    evaluator.update(np.where(target == 777, 5, target), target)
    lines = str(evaluator.compute()).splitlines()
    assert len(lines) < 50
    assert [line.split()[0] for line in lines[lines.index("The 30 weakest of 1,000 classes") + 2 :][:2]] == ["777", "5"]


def test_to_pandas():
    report = full_report("multiclass")
    frame = report.to_pandas()
    whole = frame[frame["class"].isna() & frame["group"].isna()].set_index("metric")
    assert whole["value"].to_dict() == dict(report)
    assert tuple(whole.loc["f1", ["low", "high"]]) == report.interval("f1")
    cell = frame[(frame["metric"] == "f1") & (frame["class"] == "a|b") & (frame["slice"] == "rest")]
    assert cell["value"].item() == report.slice("site", "rest").per_class("f1")["a|b"]


def test_conditions_show_the_drop_in_each_metrics_direction():
    names, data = (["f1", "log_loss"], {"clean": make_data("binary", signal=3), "noisy": make_data("binary", signal=1)})
    conditions = Conditions({name: feed(Evaluator(names), part).compute() for name, part in data.items()})
    for name in names:
        drop = abs(expected(name, data["clean"]) - expected(name, data["noisy"]))
        assert_exact(conditions.drop("noisy", name), drop)
        assert f"{drop:.4f}" in str(conditions).splitlines()[2]


def test_a_long_compute_shows_progress_on_a_terminal_or_in_a_notebook_only(monkeypatch, capsys):
    evaluator = feed(Evaluator(intervals=0.95), make_data("multiclass"))

    def shows_a_bar(quiet_seconds, terminal):
        monkeypatch.setattr("lightning_evalkit.progress.QUIET_SECONDS", quiet_seconds)
        monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
        evaluator.compute()
        return capsys.readouterr().err != ""

    assert not shows_a_bar(1000, terminal=True)
    assert not shows_a_bar(0, terminal=False)
    assert shows_a_bar(0, terminal=True)
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=1)))
    assert shows_a_bar(0, terminal=False)
