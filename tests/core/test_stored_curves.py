"""The compressed curves of a report file."""

import base64
import json
import zlib
from dataclasses import replace

import numpy as np
import pytest

from lightning_evalkit import Evaluator, Report
from tests.reference import TASKS, feed, make_data

pytestmark = pytest.mark.filterwarnings("ignore::lightning_evalkit.EvalWarning")


def assert_curves_come_back(report, folder):
    report.save(folder / "report.json")
    loaded = Report.load(folder / "report.json").curves
    assert list(loaded) == list(report.curves)
    for name, curve in report.curves.items():
        for field, value in vars(curve).items():
            np.testing.assert_array_equal(getattr(loaded[name], field), value, strict=True)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("options", [{"size": 12}, {"weighted": True}, {"ties": True}, {"size": 70_000}], ids=str)
def test_every_bit_comes_back(task, options, tmp_path):
    assert_curves_come_back(feed(Evaluator(), make_data(task, **options), 10_000).compute(), tmp_path)


def test_curves_of_different_types_and_curves_that_are_all_alike(tmp_path):
    evaluator = Evaluator(task="multilabel")
    evaluator.update(np.full((2, 100), 0.5), np.eye(2, 1, dtype=int).repeat(100, 1))
    report = evaluator.compute()
    report.curves["1"] = replace(report.curves["1"], grid=None)
    assert_curves_come_back(report, tmp_path)


def test_a_report_of_ten_classes_is_small(tmp_path):
    data = make_data("multiclass", 50_000, 10)
    data.preds = data.preds.astype("f4")
    feed(Evaluator(), data, 10_000).compute().save(tmp_path / "report.json")
    assert (tmp_path / "report.json").stat().st_size < 32_768


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shape": [10**7], "zlib": base64.b64encode(zlib.compress(bytes(8 * 10**7), 1)).decode()}, "its shape"),
        ({"shape": [3]}, "its shape"),
        ({"zlib": "AAAA" * 100}, "its checksum"),
        ({"dtype": "U999999"}, "one of u1"),
    ],
    ids=["unpacks to too much", "shape", "bytes", "type"],
)
def test_damage_is_named(change, message, tmp_path):
    path = tmp_path / "report.json"
    feed(Evaluator(), make_data("binary")).compute().save(path)
    document = json.loads(path.read_text())
    document["curves"][0]["thresholds"] |= change
    path.write_text(json.dumps(document))
    with pytest.raises(ValueError, match=f"damaged: .*{message}"):
        Report.load(path)
