"""The record in the event file: its size, its counts, and what reading it refuses."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from lightning_evalkit.dashboard import content
from lightning_evalkit.dashboard.compact import plain
from lightning_evalkit.dashboard.record import Unreadable, read_content, read_header, summaries
from tests.dashboard.samples import evaluate, multiclass, yes_or_no


def record(report):
    return summaries(report, stage="val", loader=None, epoch=0).value[0]


def stored(report):
    return json.loads(read_content(record(report).tensor.string_val[0]))


@pytest.mark.parametrize(
    ("classes", "samples", "limit"), [(2, 50_000, 50_000), (10, 50_000, 50_000), (1000, 40_000, 1_000_000)]
)
def test_size_with_weights_which_compress_worst(classes, samples, limit):
    weights = torch.rand(samples, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    assert record(evaluate(*multiclass(classes, samples), weights=weights)).ByteSize() <= limit


@pytest.mark.parametrize("decimals", [1, 3, 15])
def test_counts_are_exact_at_every_kept_threshold(decimals):
    scores, target = yes_or_no(4000, 12)
    scores = scores.round(decimals=decimals)
    curves = stored(evaluate(scores, target, task="multilabel", threshold=0.1234))["curves"]
    assert len(curves) == 12
    for curve, column, truth in zip(curves, scores.T.numpy(), target.T.numpy() == 1, strict=True):
        thresholds = np.array(curve["thresholds"])
        assert {0.1234, *np.arange(101) / 100} <= set(thresholds)
        assert (np.diff(thresholds) <= 0).all()
        # A stored threshold is the true one rounded down at its seventh digit.
        low, high = column >= thresholds[:, None], column >= thresholds[:, None] + 1e-7
        for counts, side in ((curve["tp"], truth), (curve["fp"], ~truth)):
            assert (counts <= low[:, side].sum(1)).all()
            assert (counts >= high[:, side].sum(1)).all()
            assert np.mean(counts == low[:, side].sum(1)) > 0.98


def test_too_many_cells_lose_the_smallest_but_not_the_totals(monkeypatch):
    monkeypatch.setattr(content, "MOST_CELLS", 100)
    report = evaluate(*multiclass(30, 3000, 1))
    confusion, whole = stored(report)["confusion"], report.confusion_matrix
    kept = np.zeros_like(whole)
    kept.flat[np.cumsum(confusion["gaps"])] = confusion["counts"]
    assert (kept == whole)[(kept > 0) | np.eye(30, dtype=bool)].all()
    assert confusion["largest_left_out"] == whole[kept == 0].max() > 0
    assert confusion["true_totals"] == whole.sum(1).tolist()
    assert confusion["predicted_totals"] == whole.sum(0).tolist()


def test_too_many_curves_keep_the_weakest(monkeypatch):
    monkeypatch.setattr(content, "MOST_CURVES", 5)
    report = evaluate(*multiclass(30, 3000))
    weakest = np.argsort(report.results["f1"].per_class)[:5]
    assert [curve["class"] for curve in stored(report)["curves"]] == sorted(weakest)


def test_values_that_json_lacks():
    assert [plain(value) for value in (np.nan, np.inf, -np.inf)] == [None, "Infinity", "-Infinity"]


@pytest.mark.parametrize(
    "change", [{"version": 0}, {"version": "1"}, {"stage": None}, {"metrics": [3]}, {"metrics": [{"name": "f1"}]}]
)
def test_a_damaged_header_is_refused(change):
    header = read_header(record(evaluate(*yes_or_no(50))).metadata.plugin_data.content)
    with pytest.raises(Unreadable, match="damaged"):
        read_header(json.dumps(header | change).encode())


def test_the_plugin_imports_no_heavy_library():
    code = "import sys, lightning_evalkit.dashboard.plugin; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "lightning", "pytorch_lightning", "matplotlib"} & set(modules.split())
