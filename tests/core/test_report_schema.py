"""The stored format of a report, and its migrations. Never write a file in `stored/` anew."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import f1_score, roc_auc_score

from lightning_evalkit import Report, compare
from lightning_evalkit.report import codes, migrations, schema
from lightning_evalkit.report.field_types import DictOf, Struct

pytestmark = pytest.mark.filterwarnings("ignore::lightning_evalkit.EvalWarning")
STORED = Path(__file__).parent / "stored"
ALL_FINDINGS = [codes.MAJORITY_CLASS, codes.NEVER_PREDICTED, codes.POOR_CALIBRATION, codes.WEAK_SLICE]


def load(document, folder):
    (folder / "edited.json").write_text(json.dumps(document))
    return Report.load(folder / "edited.json")


def assert_contains(new, old):
    """`new` has all that `old` has. Only its JSON objects may have more fields."""
    if isinstance(old, dict):
        for name, value in old.items():
            assert_contains(new[name], value)
    elif isinstance(old, list):
        for new_item, old_item in zip(new, old, strict=True):
            assert_contains(new_item, old_item)
    else:
        assert (new, type(new)) == (old, type(old))


@pytest.mark.parametrize("sample", sorted(STORED.glob("report-*.json")), ids=lambda path: path.name)
def test_every_sample_opens_whole(sample, tmp_path):
    Report.load(sample).save(tmp_path / "again.json")
    saved_again = json.loads((tmp_path / "again.json").read_text())
    stored = json.loads(sample.read_text())
    if isinstance(stored["curves"], dict):
        curves = DictOf(schema.CURVE).write(Report.load(tmp_path / "again.json").curves)
        saved_again["curves"] = json.loads(json.dumps(curves))
    assert_contains(saved_again, stored | {"version": migrations.VERSION})


@pytest.mark.parametrize("name", ["v1-multiclass", "v1-multilabel", "v2-findings"])
def test_findings_have_their_codes_though_names_repeat_their_words(name):
    report = Report.load(STORED / f"report-{name}.json")
    assert all(words in "".join(report.class_names) for words in ("calibrated", "majority", "never predicted"))
    assert report.finding_codes == ALL_FINDINGS
    assert [type(finding) for finding in report.findings] == [str] * 4


@pytest.mark.parametrize(
    ("sentence", "code"),
    [
        ("Classes 'a', 'The slice x elsewhere.' and 3 more occur but are never predicted.", codes.NEVER_PREDICTED),
        ("Labels 'a', 'b' occur but are never predicted.", codes.NEVER_PREDICTED),
        ("Checked on Monday: it is poorly calibrated.", codes.OTHER_FINDING),
    ],
)
def test_other_sentences_of_version_1(sentence, code, tmp_path):
    document = json.loads((STORED / "report-v1.json").read_text())
    report = load(document | {"findings": [sentence]}, tmp_path)
    assert (report.findings, report.finding_codes) == ([sentence], [code])


def test_the_multiclass_sample_agrees_with_its_predictions():
    report = Report.load(STORED / "report-v1-multiclass.json")
    saved = report.predictions
    assert report["auroc"] == pytest.approx(roc_auc_score(saved.target, saved.scores, multi_class="ovr"))
    assert compare(report, report)["f1"].b == pytest.approx(f1_score(saved.target, saved.predicted, average="macro"))
    ((group, values),) = saved.groups.items()
    assert report.worst_slice(group, "accuracy") == (values[-1], 0)


def test_the_multilabel_sample_agrees_with_its_predictions():
    report = Report.load(STORED / "report-v1-multilabel.json")
    saved = report.predictions
    predicted = saved.scores >= report.threshold
    columns = zip(saved.target.T, predicted.T, saved.valid.T, strict=True)
    f1 = [f1_score(target[valid], labels[valid]) for target, labels, valid in columns]
    assert list(report.per_class("f1").values()) == pytest.approx(f1)
    assert compare(report, report)["f1"].b == pytest.approx(np.mean(f1))


def test_missing_fields_get_their_defaults(tmp_path):
    document = {"format": "lightning-evalkit-report", "version": 1, "task": "binary", "scores": "labels"}
    document |= {"num_samples": 3, "num_rows": 3, "class_names": ["a", "b"], "support": [1, 2]}
    document["results"] = {"f1": {"value": 0.5}}
    report = load(document, tmp_path)
    assert (dict(report), report.results["f1"].higher_is_better) == ({"f1": 0.5}, True)
    assert (report.slices, report.findings, report.finding_codes, report.predictions) == ({}, [], [], None)
    report.notes["mine"] = "A default is not shared between reports."
    assert load(document, tmp_path).notes == {}


def test_the_schema_has_every_field_of_the_classes():
    structs = [value for value in vars(schema).values() if isinstance(value, Struct) and value.build is not dict]
    assert len(structs) >= 6
    for struct in [*structs, schema.report_schema(Report)]:
        assert set(struct.fields) == {field.name for field in dataclasses.fields(struct.build)}


@pytest.mark.parametrize("name", ["v1-multiclass", "v2-findings"])
def test_a_later_migration_runs_after_the_earlier_ones_and_on_slices(name, monkeypatch):
    def count_codes(report):
        report["notes"]["codes"] = str(len(report["finding_codes"]))

    monkeypatch.setattr(migrations, "MIGRATIONS", [*migrations.MIGRATIONS, count_codes])
    report = Report.load(STORED / f"report-{name}.json")
    (slices,) = report.slices.values()
    assert [part.notes["codes"] for part in (report, *slices.values())] == ["4", "0", "0"]
