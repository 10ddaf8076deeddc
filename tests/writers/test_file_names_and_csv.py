"""Any name gives a file on any system, and stays text in a spreadsheet."""

import ntpath
import os
import shutil
import unicodedata
from pathlib import PureWindowsPath

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from written import STRICT, csv_rows, evaluate, events, sample

from lightning_evalkit import Report
from lightning_evalkit.report import Conditions
from lightning_evalkit.writers.publisher import Publisher

pytestmark = STRICT
is_reserved_on_windows = getattr(ntpath, "isreserved", lambda name: PureWindowsPath(name).is_reserved())


def publish(reports, folder, loggers=(), stage="val"):
    publisher = Publisher()
    publisher.publish(loggers, reports, stage=stage, step=0, epoch=None, folder=str(folder))
    publisher.close()


@pytest.mark.parametrize("run", ["layers=[64,64]", "lr=*", "why?", "Net::v2", "plain"])
def test_a_name_like_a_pattern_gets_its_files_on_a_store_and_touches_no_others(run, tmp_path):
    store, root = fsspec.filesystem("memory"), f"/{tmp_path.name}"
    neighbours = {f"{root}/{name}/reports/val/step=0.json": b"mine" for name in ("layers=6", "lr=1", "why!")}
    store.pipe(neighbours)
    report, path = evaluate(*sample()), f"{root}/{run}/reports/val/step=0.json"
    try:
        publish(report, f"memory://{root}/{run}")
        report.save(f"memory://{path}")
        assert dict(Report.load(f"memory://{path}")) == dict(report)
        assert set(store.find(root)) == {path, *neighbours}
        assert {store.cat_file(neighbour) for neighbour in neighbours} == {b"mine"}
    finally:
        for file in store.find(root):
            store.rm_file(file)


def test_a_chain_of_protocols_stays_one(tmp_path):
    report = evaluate(*sample())
    report.save(tmp_path / "report.json")
    archive = shutil.make_archive(str(tmp_path / "reports"), "zip", tmp_path, "report.json")
    for url in (f"zip://report.json::{archive}", f"zip://report.json::file://{archive}"):
        assert dict(Report.load(url)) == dict(report)


def test_a_store_that_can_only_rename(tmp_path, monkeypatch):
    def rename(self, source, target):
        self.store[target] = self.store.pop(source)

    monkeypatch.setattr(MemoryFileSystem, "cp_file", fsspec.AbstractFileSystem.cp_file)
    monkeypatch.setattr(MemoryFileSystem, "mv", rename)
    path = f"memory://{tmp_path.name}/[1].json"
    evaluate(*sample()).save(path)
    assert Report.load(path).num_samples == 300
    fsspec.filesystem("memory").rm_file(path)


def test_a_reader_keeps_the_old_file_where_rename_cannot_replace_as_on_windows(tmp_path, monkeypatch):
    def refuse(source, target):
        raise FileExistsError(target)

    path = tmp_path / "report.json"
    path.write_text("old")
    monkeypatch.setattr(os, "rename", refuse)
    with path.open() as reader:
        evaluate(*sample()).save(path)
        assert reader.read() == "old"
    assert Report.load(path).num_samples == 300


def test_a_path_in_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    evaluate(*sample()).save("~/report.json")
    assert Report.load(tmp_path / "report.json").num_samples == 300


def test_paths_are_valid_and_distinct_on_every_system_and_tags_stay(tmp_path):
    names = ["Clean", "clean", "CLEAN", "aux", "NUL.txt", "com1", "con ", "\u00e9", "e\u0301", "auxiliary"]
    preds, target = sample()
    groups = dict.fromkeys(names, torch.arange(300) % 2)
    reports = Conditions({name: evaluate(preds, target, groups=groups, metrics=["f1"]) for name in names})
    sheet, board = CSVLogger(tmp_path, "sheet"), TensorBoardLogger(tmp_path, "board")
    publish(reports, tmp_path, [sheet, board], stage="aux/val")
    board.finalize("success")

    paths = [path.relative_to(tmp_path) for path in tmp_path.rglob("*")]
    assert not [path for path in paths if is_reserved_on_windows(path.name)]
    assert len({unicodedata.normalize("NFC", str(path)).lower() for path in paths}) == len(paths)
    assert sum(path.suffix == ".json" for path in paths) == len(names)
    assert sum(path.parent.name == "slice_table" for path in paths) == len(names) ** 2
    assert {"Clean", "auxiliary", "auxiliary.csv"} < {path.name for path in paths}
    assert {f"aux/val/{name}/slice_table/{name}" for name in names[:6]} < set(events(tmp_path))


def test_no_name_becomes_a_formula(tmp_path):
    formulas = ["=1+1", "@SUM(1)", "+A1", "-2+3", "\t=1", "\r=1", " =1", "\uff1d1+1", "'=1+1"]
    harmless = ["-1", "+1", "-0.5", "-", "a=b", "it's"]
    names = formulas + harmless
    preds, target = sample(len(names))
    slices = [names[index] for index in target]
    ids = [f"=A{index}" for index in range(300)]
    options = {"class_names": names, "metrics": {"=f1": "f1", "mcc": "mcc", "auroc": "auroc"}}
    logger = CSVLogger(tmp_path)
    publish(evaluate(-preds, target, ids=ids, groups={"site": slices}, **options), tmp_path, [logger])

    tables = {path.stem: csv_rows(path) for path in tmp_path.rglob("*_table/*.csv")}
    tables |= {path.stem: csv_rows(path) for path in tmp_path.rglob("*_table.csv")}
    expected = [f"'{name}" for name in formulas] + harmless
    assert [row["class"] for row in tables["class_table"]] == expected
    assert {row["slice"] for row in tables["site"]} == {row["class"] for row in tables["curve_table"]} == set(expected)
    assert {row["true"] for row in tables["confusion_table"]} <= set(expected)
    assert {row["id"][:3] for row in tables["mistake_table"]} == {"'=A"}
    assert "'=f1" in tables["class_table"][0]
    assert tables["metric_table"][0]["metric"] == "'=f1"
    assert float(tables["metric_table"][1]["value"]) < 0
