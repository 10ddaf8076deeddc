"""The field's names for the metrics."""

import json
import re
from importlib.resources import files

import pytest
from sklearn import metrics as sk

from lightning_evalkit import Evaluator, Report, compare
from lightning_evalkit.report.metric_names import ALIASES, find_result
from tests.reference import TASKS, assert_exact, expected, feed, make_data

MEANINGS = {
    "accuracy": "acc",
    "recall": "sensitivity tpr",
    "specificity": "tnr",
    "precision": "ppv",
    "auroc": "roc_auc auc",
    "average_precision": "auprc ap pr_auc",
    "jaccard": "iou",
    "calibration_error": "ece",
    "log_loss": "nll",
}
MEANING_OF = {alias: name for name, aliases in MEANINGS.items() for alias in aliases.split()}


@pytest.mark.parametrize("task", TASKS)
def test_each_alias_is_its_metric_under_the_typed_name(task, tmp_path):
    data = make_data(task)
    feed(Evaluator([*MEANING_OF, "recall", "miou"], save_predictions=True), data).compute().save(tmp_path / "a.json")
    report = Report.load(tmp_path / "a.json")
    assert list(report) == [*MEANING_OF, "recall", "miou"]
    for alias, name in MEANING_OF.items():
        assert_exact(report[alias], expected(name, data), alias)
    assert_exact(report["miou"], sk.jaccard_score(data.target, data.predicted(), average="macro"))
    assert not report.results["nll"].higher_is_better
    assert find_result(report, "auroc") is report.results["auc"]
    assert_exact(compare(report, report, ["sensitivity"])["sensitivity"].a, report["recall"])


@pytest.mark.parametrize(
    ("typed", "plain", "keys"),
    [
        ("sensitivity>=0.9", "recall>=0.9", ["precision_tuned", "sensitivity_tuned"]),
        ("ppv >= 0.7", "precision>=0.7", ["recall_tuned", "ppv_tuned"]),
        ("tnr>=0.9", "specificity>=0.9", ["recall_tuned", "tnr_tuned"]),
        ("iou", "jaccard", ["iou_tuned"]),
    ],
)
def test_a_threshold_is_tuned_for_an_alias(typed, plain, keys):
    data = make_data("binary")
    report, wanted = (feed(Evaluator(["f1"], tune_threshold=goal), data).compute() for goal in (typed, plain))
    assert list(report) == ["f1", *keys]
    assert (report.tuned_threshold, list(report.values())) == (wanted.tuned_threshold, list(wanted.values()))


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("Sensitivity", "Did you mean 'sensitivity'?"),
        ("ROC-AUC", "Did you mean 'roc_auc'?"),
        ("f1_score", "Did you mean 'f1'?"),
        ("cohen_kappa_score", "Did you mean 'kappa'?"),
        ("Dice", "Did you mean 'dice'?"),
        *((name, "") for name in ("fpr", "fnr", "mse", "auroc_ovr", "auc_pr", "recall_at_fnr_0.01", "error")),
    ],
)
def test_no_other_metric_is_suggested_for_its_spelling(typed, hint):
    with pytest.raises(ValueError, match="There is no metric") as raised:
        Evaluator([typed])
    assert str(raised.value).partition(f"{typed!r}.")[2].partition("The names are")[0].strip() == hint


def test_the_tab_knows_the_names_of_the_areas():
    script = files("lightning_evalkit.report.view").joinpath("static/plots.js").read_text()
    lists = [json.loads(text) for text in re.findall(r"area: (\[.*\])", script)]
    assert [names[0] for names in lists] == ["auroc", "average_precision"]
    for name, *aliases in lists:
        assert aliases == [alias for alias, meaning in ALIASES.items() if meaning == name]
