"""The record in the event file: its size, its counts, and what reading it refuses."""

import gzip
import itertools
import json
import random
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from lightning_evalkit import Report
from lightning_evalkit.dashboard.migrations import VERSION
from lightning_evalkit.dashboard.record import UnreadableRecordError, read_content, read_header, record_summary
from lightning_evalkit.report import codes
from lightning_evalkit.report.view import content
from tests.dashboard.samples import evaluate, multiclass, yes_or_no
from tests.fuzzing import CASES, damage_bytes, damaged_copies


def record(report):
    return record_summary(report, stage="val", loader=None, epoch=0).value[0]


def stored(report):
    return read_content(record(report).tensor.string_val[0])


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
    monkeypatch.setattr(content, "MAX_CONFUSION_CELLS", 100)
    report = evaluate(*multiclass(30, 3000, 1))
    confusion, whole = stored(report)["confusion"], report.confusion_matrix
    kept = np.zeros_like(whole)
    kept.flat[np.cumsum(confusion["gaps"])] = confusion["counts"]
    assert (kept == whole)[(kept > 0) | np.eye(30, dtype=bool)].all()
    assert confusion["largest_left_out"] == whole[kept == 0].max() > 0
    assert confusion["true_totals"] == whole.sum(1).tolist()
    assert confusion["predicted_totals"] == whole.sum(0).tolist()


def test_too_many_curves_keep_the_weakest(monkeypatch):
    monkeypatch.setattr(content, "MAX_CURVES", 5)
    report = evaluate(*multiclass(30, 3000))
    weakest = np.argsort(report.results["f1"].per_class)[:5]
    assert [curve["class"] for curve in stored(report)["curves"]] == sorted(weakest)


def test_values_that_json_lacks():
    report = evaluate(*yes_or_no(50), metrics=["f1", "auroc", "log_loss"])
    for name, value in zip(report, (np.nan, np.inf, -np.inf), strict=True):
        report.results[name] = replace(report.results[name], value=value)
    header = read_header(record(report).metadata.plugin_data.content)
    assert [metric["value"] for metric in header["metrics"]] == [None, "Infinity", "-Infinity"]


def saved_record(folder):
    """The header and the content of a sample, as they are stored. Never write these files anew."""
    events = LegacyEventFileLoader(str(Path(__file__).parent / folder / "events.out.tfevents.0")).Load()
    (value,) = (value for event in events for value in event.summary.value)
    return value.metadata.plugin_data.content, value.tensor.string_val[0]


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_every_version_has_a_sample_that_opens(version):
    header, blob = saved_record(f"record_v{version}")
    assert json.loads(header)["version"] == version
    assert read_header(header)["samples"] == sum(read_content(blob)["support"])


def test_version_1_is_served_as_version_2_but_for_the_codes_of_notes():
    """Both samples hold the report `tests/core/stored/report-v1-multiclass.json`."""
    old_header, old_blob = saved_record("record_v1_findings")
    new_header, new_blob = saved_record("record_v2")
    assert read_header(old_header) == read_header(new_header)
    old, new = read_content(old_blob), read_content(new_blob)
    expected = [codes.MAJORITY_CLASS, codes.NEVER_PREDICTED, codes.POOR_CALIBRATION, codes.WEAK_SLICE]
    assert [finding["code"] for finding in old["findings"]] == expected
    assert [finding["text"] for finding in old["findings"]] == json.loads(gzip.decompress(old_blob))["findings"]
    (note,) = new["notes"]
    assert note["code"] == codes.SLICE_LACKS_CLASS
    assert old | {"slices": None} == new | {"notes": [note | {"code": None}], "slices": None}
    source = Report.load(Path(__file__).parents[1] / "core/stored/report-v1-multiclass.json")
    ((old_group,), (new_group,)) = old["slices"], new["slices"]
    for old_row, new_row in zip(old_group["rows"], new_group["rows"], strict=True):
        assert old_row | {"uninformative": []} == new_row
        results = source.slice(old_group["group"], old_row["name"]).results.values()
        assert old_row["uninformative"] == [index for index, result in enumerate(results) if not result.informative]


def test_a_finding_that_the_user_added_is_kept():
    report = replace(evaluate(*yes_or_no(50)), findings=["Ours.", "Mine."], finding_codes=[codes.WEAK_SLICE])
    expected = [{"code": codes.WEAK_SLICE, "text": "Ours."}, {"code": codes.OTHER_FINDING, "text": "Mine."}]
    assert stored(report)["findings"] == expected


def test_a_missing_field_gets_its_default():
    document = json.loads(gzip.decompress(saved_record("record_v2")[1]))
    del document["mistakes"]
    assert read_content(gzip.compress(json.dumps(document).encode()))["mistakes"] == []


@pytest.mark.parametrize(
    "change", [{"version": 0}, {"version": "1"}, {"stage": None}, {"metrics": [3]}, {"metrics": [{"name": "f1"}]}]
)
def test_a_damaged_header_is_refused(change):
    header = read_header(record(evaluate(*yes_or_no(50))).metadata.plugin_data.content)
    with pytest.raises(UnreadableRecordError, match="damaged"):
        read_header(json.dumps(header | change).encode())


def test_the_plugin_imports_no_heavy_library():
    code = "import sys, lightning_evalkit.dashboard.plugin; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "lightning", "pytorch_lightning", "matplotlib"} & set(modules.split())


@pytest.mark.parametrize("sample", ["record_v1", "record_v1_findings", "record_v2"])
def test_fuzzed_records_are_refused_clearly_or_can_be_served(sample):
    header, blob = saved_record(sample)
    generator = random.Random(0)
    cases = itertools.chain(
        ((read_header, content) for content in damaged_copies(header)),
        ((read_content, gzip.compress(content, 1)) for content in damaged_copies(gzip.decompress(blob))),
        ((read_content, damage_bytes(blob, generator)) for _ in range(CASES)),
    )
    messages, served = set(), 0
    for read, stored_bytes in cases:
        try:
            served += bool(json.dumps(read(stored_bytes), allow_nan=False))
        except UnreadableRecordError as error:
            messages.add(str(error))
    assert served > 0
    assert messages
    assert all("is damaged" in message or "Upgrade" in message for message in messages)


@pytest.mark.parametrize(
    ("text", "copies", "message"),
    [(b" ", 512, "larger than the limit of 64 MiB"), (b"[],", 4, "more than the limit of 5,000,000 values")],
)
def test_a_small_blob_that_inflates_is_refused_in_little_memory(text, copies, message):
    blob = gzip.compress(text * 2**20) * copies
    assert len(blob) < 600_000
    tracemalloc.start()
    try:
        with pytest.raises(UnreadableRecordError, match=message):
            read_content(blob)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 150 * 2**20


def test_a_record_of_very_many_classes_is_within_the_limits():
    target = torch.arange(2000) * 128
    assert len(stored(evaluate(target, target, task="multiclass", num_classes=256_000))["classes"]) == 256_000
