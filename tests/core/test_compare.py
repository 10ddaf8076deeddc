import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.contingency_tables import mcnemar
from statsmodels.stats.multitest import multipletests

from lightning_evalkit import Evaluator, Report, compare
from lightning_evalkit.cli import main
from tests.reference import TASKS, assert_exact, expected, make_data


def saved(data, rows=None, with_ids=False, **options):
    rows = np.arange(len(data)) if rows is None else rows
    evaluator = Evaluator(save_predictions=True, **options)
    evaluator.update(*data[rows].tensors(), ids=rows if with_ids else None)
    return evaluator.compute()


def two_models(task, **shape):
    a = make_data(task, size=400, **shape)
    noise = np.random.default_rng(1).normal(size=a.preds.shape)
    return a, replace(a, preds=a.preds + (noise.round() if shape.get("ties") else noise))


@pytest.mark.parametrize("ties", [False, True])
def test_auroc_gets_delongs_test(ties):
    a, b = two_models("binary", ties=ties)
    wins = [np.sign(m.preds[a.target == 1, None] - m.preds[a.target == 0]) / 2 for m in (a, b)]
    change = wins[1] - wins[0]
    spread = np.sqrt(sum(change.mean(axis).var(ddof=1) / change.shape[1 - axis] for axis in (0, 1)))
    result = compare(saved(a), saved(b))["auroc"]
    assert result.method == "delong"
    assert_exact(result.difference, change.mean())
    assert_exact(result.interval, stats.norm.interval(0.95, change.mean(), spread))
    assert_exact(result.p_value, 2 * stats.norm.sf(abs(change.mean()) / spread))


def test_accuracy_gets_mcnemars_test():
    a, b = two_models("multiclass")
    table = stats.contingency.crosstab(*(m.preds.argmax(1) == a.target for m in (a, b))).count
    result = compare(saved(a), saved(b))["accuracy"]
    difference = (table[0, 1] - table[1, 0]) / 400
    spread = np.sqrt(((table[0, 1] + table[1, 0]) / 400 - difference**2) / 400)
    assert result.method == "mcnemar"
    assert_exact([result.difference, result.p_value], [difference, mcnemar(table, exact=True).pvalue])
    assert result.interval == pytest.approx(stats.norm.interval(0.95, difference, spread), abs=2e-3)


def test_the_bootstrap_is_paired():
    a, b = two_models("binary")
    losses = [np.logaddexp(0, m.preds * (1 - 2 * a.target)) for m in (a, b)]
    wanted = stats.ttest_rel(losses[1], losses[0])
    result = compare(saved(a), saved(b), ["log_loss"])["log_loss"]
    assert result.method == "bootstrap"
    assert result.interval == pytest.approx(wanted.confidence_interval(), abs=0.008)
    assert result.p_value == pytest.approx(wanted.pvalue, abs=0.01)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("weighted", [False, True])
def test_ids_pair_a_model_with_itself(task, weighted):
    data = make_data(task, size=1200, weighted=weighted)
    shuffled = saved(data, np.random.default_rng(0).permutation(1200), with_ids=True)
    for name, result in compare(saved(data, with_ids=True), shuffled).items():
        assert_exact([result.a, result.difference, result.p_value], [expected(name, data), 0, 1], name)
        assert result.interval[0] <= 0 <= result.interval[1] < 0.01


def test_each_report_keeps_its_threshold():
    data = make_data("binary")
    result = compare(saved(data), saved(data, threshold=0.8))["f1"]
    assert_exact(result.difference, expected("f1", data, threshold=0.8) - expected("f1", data))


def test_different_samples_are_refused():
    data, rows = make_data("binary"), np.arange(200)
    evaluator = Evaluator()
    evaluator.update(data.preds, data.target)
    for a, b, message in [
        (saved(data), saved(data, rows[1:]), "200 binary samples.*199"),
        (saved(data), saved(data, rows[::-1].copy()), "targets differ"),
        (saved(data, rows[1:], True), saved(data, rows[:-1], True), "only one has the ids '0', '199'"),
        (saved(data), saved(replace(data, weights=rows + 1.0)), "weights differ"),
        (saved(data), saved(data, average="macro"), "positive class.*macro"),
        (saved(data), evaluator.compute(), "save_predictions=True"),
    ]:
        with pytest.raises(ValueError, match=message):
            compare(a, b)


def test_the_shell_command(tmp_path, capsys):
    paths = [str(tmp_path / name) for name in ("a.json", "b.json")]
    reports = [saved(data) for data in two_models("binary")]
    for report, path in zip(reports, paths, strict=True):
        report.save(path)
    assert main(["show", paths[0], "--html", str(tmp_path / "a.html")]) == 0
    assert capsys.readouterr().out.strip() == str(reports[0])
    assert "<html" in (tmp_path / "a.html").read_text()
    assert main(["compare", *paths]) == 0
    assert capsys.readouterr().out.strip() == str(compare(*reports)) == str(compare(*map(Report.load, paths)))
    assert main(["show", str(tmp_path / "missing.json")]) == 1
    assert "missing.json" in capsys.readouterr().err


def test_a_name_means_what_it_means_in_the_reports():
    a, b = (saved(data, average="weighted") for data in two_models("multiclass"))
    result = compare(a, b, ["f1", "mcc"])
    assert (list(result), result["f1"].a, result["f1"].b) == (["f1", "mcc"], a["f1"], b["f1"])


@pytest.mark.filterwarnings("ignore::lightning_evalkit.EvalWarning")
def test_one_sample_proves_nothing():
    data = make_data("binary")[1:2]
    a, b = (saved(replace(data, preds=np.array([score])), metrics=["f1"]) for score in (0.1, 0.9))
    assert np.isnan(compare(a, b)["f1"].p_value)


def test_the_shell_command_on_an_ascii_terminal(tmp_path):
    saved(make_data("binary"), class_names=["猫", "dog"]).save(tmp_path / "a.json")
    command = [sys.executable, "-m", "lightning_evalkit", "show", tmp_path / "a.json"]
    shown = subprocess.run(command, env={**os.environ, "PYTHONIOENCODING": "ascii"}, capture_output=True, check=True)
    assert rb"\u732b" in shown.stdout


def test_holm_corrects_the_p_values_and_nothing_else():
    rng = np.random.default_rng(0)
    target = rng.integers(2, size=200)
    reports = []
    for distance in (1, 1.6):
        evaluator = Evaluator(save_predictions=True)
        evaluator.update(rng.normal(size=200) + distance * (target - 0.5), target)
        reports.append(evaluator.compute())
    plain, corrected = compare(*reports), compare(*reports, correction="holm")
    expected = multipletests([change.p_value for change in plain.values()], method="holm")[1]
    assert [change.p_value for change in corrected.values()] == pytest.approx(expected)
    assert [change.interval for change in corrected.values()] == [change.interval for change in plain.values()]
    assert "Holm" in str(corrected)
    with pytest.raises(ValueError, match="'holm' or None"):
        compare(*reports, correction="bonferroni")


def test_a_metric_is_found_under_the_name_that_the_user_gave_it():
    evaluator = Evaluator({"hit rate": "recall", "f1": "f1"}, save_predictions=True)
    evaluator.update([0.9, 0.2, 0.1], [1, 1, 0])
    report = evaluator.compute()
    values = [(name, change.a) for name, change in compare(report, report, ["accuracy", "hit rate"]).items()]
    assert values == [("accuracy", 2 / 3), ("hit rate", 0.5)]
