"""A damaged report is refused with a clear message, or else it works."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from lightning_evalkit import Evaluator, Report
from lightning_evalkit.report import json_file
from lightning_evalkit.report.json_limits import InvalidJsonError, JsonLimits, parse_json
from lightning_evalkit.report.tables import curve_tables, detailed_tables
from tests.fuzzing import damaged_copies

pytestmark = pytest.mark.filterwarnings("ignore::lightning_evalkit.EvalWarning")
STORED = Path(__file__).parent / "stored"
CLEAR_ERROR = r"is damaged: .*Restore it|is not a lightning-evalkit report|Upgrade lightning-evalkit"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["v1", "v1-multiclass", "v1-multilabel", "v2-findings", "v2-joined-curves"])
def test_fuzzed_reports_are_refused_clearly_or_can_be_used(name, tmp_path):
    path, errors, loaded = tmp_path / "report.json", [], 0
    for content in damaged_copies((STORED / f"report-{name}.json").read_bytes()):
        path.write_bytes(content)
        try:
            report = Report.load(path)
        except ValueError as error:
            errors.append(error)
            continue
        loaded += 1
        assert str(report).startswith(report.task)
        assert all(table.rows() for table in detailed_tables(report, 30) + curve_tables(report))
        assert report.confusion_matrix is None or len(report.confusion_matrix) == len(report.class_names)
        report.to_pandas()
        report.save_html(tmp_path / "report.html")
        report.save(path)
        assert str(Report.load(path)) == str(report)
    assert len(errors) > loaded > 0
    for error in errors:
        with pytest.raises(ValueError, match=CLEAR_ERROR):
            raise error
        assert len(str(error)) < 1000


def edited(*path, value):
    document = json.loads((STORED / "report-v1-multiclass.json").read_text())
    container = document
    for key in path[:-1]:
        container = container[key]
    container[path[-1]] = value
    return json.dumps(document)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (["num_samples"], 10**400, "not within 64 bits"),
        (["results", "f1", "value"], 10**400, "not a number"),
        (["results", "f1", "interval"], [0.5], "not a pair"),
        (["results", "f1", "recipe"], {"class": "F1Score"}, "lacks the field 'options'"),
        (["confusion", "true", 0], 3, "does not match its class names"),
        (["confusion", "count"], [1], "incomplete"),
        (["threshold"], [], "thresholds do not match"),
        (["support"], ["x" * 10**6] + ["y"] * 10**5, "not a number"),
        (["predictions", "target", "dtype"], "U999999999", "not the type of an array"),
        (["predictions", "scores", "shape"], [3, 60], "scores do not match"),
        (["slices"], [], "damaged"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_message_names_the_damage(path, value, message, tmp_path):
    (tmp_path / "report.json").write_text(edited(*path, value=value))
    with pytest.raises(ValueError, match=message):
        Report.load(tmp_path / "report.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_brackets_count_as_nesting_only_outside_text(encoding):
    limits = JsonLimits(max_bytes=2**20, max_depth=3)
    document = {"a": [['[[[["\\', "{{{{\\\\", '\\"[[[[', "嬢嬢[[[["]]}
    assert parse_json(json.dumps(document, ensure_ascii=False).encode(encoding), limits) == document
    for too_deep in (json.dumps([document], ensure_ascii=False), "[" * 256 + "]" * 256, '{"a":' * 10**4):
        with pytest.raises(InvalidJsonError, match="deeper than the limit of 3"):
            parse_json(too_deep.encode(encoding), limits)


def test_a_file_above_the_size_limit(monkeypatch):
    monkeypatch.setattr(json_file, "LIMITS", JsonLimits(max_bytes=1000))
    with pytest.raises(ValueError, match=r"Cannot load .* larger than the limit"):
        Report.load(STORED / "report-v1.json")


UNDER_A_MEMORY_CAP = """
import resource, sys
from lightning_evalkit import Report

with open("/proc/self/statm") as file:
    cap = int(file.read().split()[0]) * resource.getpagesize() + 300 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
sys.setrecursionlimit(10**7)
for path in sys.argv[1:]:
    try:
        Report.load(path)
    except ValueError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_huge_and_deep_files_under_a_memory_cap(tmp_path):
    with (tmp_path / "checkpoint").open("wb") as file:
        file.write(b"PK\x03\x04")
        file.truncate(2**30)
    (tmp_path / "deep").write_bytes(b'{"a":' + b"[" * 10**6)
    (tmp_path / "wide").write_bytes(b'{"a":[' + b"[]," * 8_000_000 + b"0]}")
    command = [sys.executable, "-c", UNDER_A_MEMORY_CAP, "checkpoint", "deep", "wide"]
    lines = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout.splitlines()
    for line, words in zip(lines, ["does not start with", "nested deeper", "does not fit into"], strict=True):
        assert words in line


def test_a_large_report_opens(tmp_path):
    generator = np.random.default_rng(0)
    scores, target = generator.random((100, 5000)), generator.integers(2, size=(100, 5000))
    evaluator = Evaluator(task="multilabel", save_predictions=True)
    evaluator.update(scores, target, groups={"site": np.arange(100) % 2})
    report = evaluator.compute()
    report.save(tmp_path / "report.json")
    assert (tmp_path / "report.json").stat().st_size > 10**7
    loaded = Report.load(tmp_path / "report.json")
    assert str(loaded) == str(report)
    np.testing.assert_array_equal(loaded.predictions.scores, scores)


def test_an_empty_confusion_matrix_comes_back(tmp_path):
    report = Report.load(STORED / "report-v1.json")
    no_cells = np.array([], int)
    report.confusion = replace(report.confusion, true=no_cells, predicted=no_cells, count=no_cells)
    report.save(tmp_path / "report.json")
    assert Report.load(tmp_path / "report.json").confusion_matrix.tolist() == [[0, 0], [0, 0]]
