"""`calibrate="temperature"` finds the lowest log loss, and `temperature` evaluates the scaled logits."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import expit, logit, softmax

from lightning_evalkit import Evaluator, EvalWarning, Report, compare
from lightning_evalkit.analysis import calibration
from lightning_evalkit.metrics.collection import MetricCollection
from lightning_evalkit.options import Options
from tests.core.test_stateful import compute_together
from tests.reference import TASKS, assert_exact, best_temperature, expected, feed, make_data

pytestmark = pytest.mark.filterwarnings("error::lightning_evalkit.EvalWarning")
METRICS = ["f1", "auroc", "brier"]


def scaled(data, temperature):
    logits = data.preds / temperature
    return replace(data, preds=logits, probabilities=softmax(logits, 1) if data.task == "multiclass" else expit(logits))


def given_as(data, logits):
    return data if logits else replace(data, preds=data.probabilities)


def evaluate(preds, target, update=None, metrics=("auroc",), **options):
    evaluator = Evaluator(list(metrics), **options)
    evaluator.update(preds, target, **(update or {}))
    return evaluator.compute()


def assert_calibration(report, data):
    sides = ((report.calibration.before, data), (report.calibration.after, scaled(data, report.temperature)))
    for quality, wanted in sides:
        assert_exact(quality.log_loss, expected("log_loss", wanted))
        assert_exact(quality.calibration_error, expected("calibration_error", wanted))


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("logits", [True, False])
def test_fit_and_apply(either_path, task, logits, tmp_path):
    data = make_data(task, weighted=not logits)
    fitted = feed(Evaluator(METRICS, calibrate="temperature"), given_as(data, logits)).compute()
    assert_exact(fitted.temperature, best_temperature(data.target, data.preds, data.weights))
    feed(Evaluator(METRICS, temperature=1.7), given_as(data, logits)).compute().save(tmp_path / "report.json")
    applied = Report.load(tmp_path / "report.json")
    for report, seen in ((fitted, data), (applied, scaled(data, 1.7))):
        assert_calibration(report, data)
        for name in METRICS:
            assert_exact(report[name], expected(name, seen), name)
    assert (fitted.calibration.applied, applied.calibration.applied) == (False, True)
    assert f"read as {'logits' if logits else 'probabilities'}, temperature 1.7" in str(applied)
    assert f"after 1.7000 {applied.calibration.after.log_loss:.4f}" in " ".join(str(applied).split())


@pytest.mark.parametrize("logits", [True, False])
def test_two_columns_of_a_binary_task(logits):
    data = make_data("binary")
    columns = np.c_[-data.preds / 2, data.preds / 2] if logits else np.c_[1 - data.probabilities, data.probabilities]
    fitted = evaluate(columns, data.target, task="binary", calibrate="temperature")
    assert_exact(fitted.temperature, best_temperature(data.target, data.preds))
    assert_calibration(evaluate(columns, data.target, task="binary", temperature=0.4), data)


@pytest.mark.parametrize("task", TASKS)
def test_masked_ignored_and_repeated_rows_do_not_count(either_path, task):
    data = make_data(task)
    preds, target = data.preds.copy(), data.target.copy()
    preds[:20], target[20:40] = np.nan, -100
    rows = np.r_[:200, 150:200]
    update = {"mask": rows >= 20, "ids": rows}
    fitted = evaluate(preds[rows], target[rows], update, ignore_index=-100, calibrate="temperature")
    assert_exact(fitted.temperature, best_temperature(data.target[40:], data.preds[40:]))
    assert_calibration(fitted, data[40:])
    assert_calibration(evaluate(preds[rows], target[rows], update, ignore_index=-100, temperature=2), data[40:])


def test_infinite_logits_and_certain_probabilities():
    data = make_data("multiclass")
    masked = np.c_[data.preds, np.full(200, -np.inf)]
    wanted = best_temperature(data.target, data.preds)
    assert_exact(evaluate(masked, data.target, metrics=["accuracy"], calibrate="temperature").temperature, wanted)
    data = make_data("binary")
    target = np.r_[data.target, 1, 0]
    wanted = best_temperature(data.target, data.preds)
    assert_exact(evaluate(np.r_[data.preds, np.inf, np.inf], target, calibrate="temperature").temperature, wanted)
    report = evaluate(np.r_[data.probabilities, 1, 1], target, calibrate="temperature")
    assert report.temperature == pytest.approx(best_temperature(target, np.r_[data.preds, 36.044, 36.044]), rel=1e-4)
    assert report.calibration.after.log_loss < report.calibration.before.log_loss


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("option", [{"calibrate": "temperature"}, {"temperature": 3}])
def test_ranks_of_which_one_is_empty_and_one_sees_what_look_like_probabilities(task, option):
    data = make_data(task)
    data.preds[:5] = np.random.default_rng(0).random(data.preds[:5].shape)
    data = scaled(data, 1)
    ranks = [MetricCollection(METRICS, Options.create(**option)) for _ in range(3)]
    feed(ranks[0].pipeline, data[:5])
    feed(ranks[2].pipeline, data[5:])
    reports = compute_together(ranks)
    assert len({report.temperature for report in reports}) == 1
    assert_exact(reports[1].temperature, option.get("temperature") or best_temperature(data.target, data.preds))
    assert_calibration(reports[1], data)


def test_a_failure_on_one_rank_leaves_the_temperature_at_1_on_all(monkeypatch):
    derivatives = calibration._derivatives
    monkeypatch.setattr(
        calibration, "_derivatives", lambda *args: derivatives(*args) if args[2].num_rows > 5 else 1 / 0
    )
    data, ranks = make_data("binary"), [MetricCollection(METRICS, Options(calibrate="temperature")) for _ in range(2)]
    feed(ranks[0].pipeline, data[5:])
    feed(ranks[1].pipeline, data[:5])
    for report in compute_together(ranks):
        assert report.temperature == 1 and "On rank 1" in report.notes["no temperature"]
        assert_exact(report["auroc"], expected("auroc", data))


@pytest.mark.parametrize(
    ("logits", "words"),
    [([-2.0, 3.0], "No prediction is wrong"), ([2.0, -3.0], "no better"), ([0.0, 0.0], "no better")],
)
def test_no_best_temperature(logits, words):
    with pytest.warns(EvalWarning, match=f"left at 1.*{words}"):
        report = evaluate(logits, [0, 1], scores="logits", calibrate="temperature")
    assert report.temperature == 1 and report.calibration.after.log_loss == report.calibration.before.log_loss


def test_compute_can_be_repeated_and_keeps_no_view_of_the_callers_scores(monkeypatch):
    monkeypatch.setattr("lightning_evalkit.inputs.buffer.BUFFER_SIZE", 2)
    data, evaluator = make_data("binary"), Evaluator(calibrate="temperature")
    for end in (100, 200):
        preds, target, _ = data[end - 100 : end].tensors()
        evaluator.update(preds, target)
        preds.zero_()
        assert_exact(evaluator.compute().temperature, best_temperature(data.target[:end], data.preds[:end]))


def test_past_the_memory_limit_the_fit_is_on_a_sample(either_path):
    # The second half is much surer, so that a sample of one end would be far off.
    data = make_data("multiclass", 60_000, 8)
    data.preds[30_000:] *= 4
    evaluator = feed(Evaluator(["accuracy"], calibrate="temperature", max_score_bytes=0), data, 5000)
    assert sum(part.nbytes for part in evaluator._pipeline._accumulator._calibrator.rows.parts) < 1.1 * 2**20
    with pytest.warns(EvalWarning, match="approximate.*random sample of .* rows"):
        report = evaluator.compute()
    assert report.temperature == pytest.approx(best_temperature(data.target, data.preds), rel=0.05)
    assert report.calibration.after.reliability.count.sum() == pytest.approx(60_000, rel=0.05)


@pytest.mark.parametrize("logits", [True, False])
def test_applying_past_the_memory_limit(either_path, logits, monkeypatch):
    monkeypatch.setattr("lightning_evalkit.inputs.buffer.BUFFER_SIZE", 2)
    data = make_data("multiclass")
    with pytest.warns(EvalWarning, match="histograms"):
        report = feed(Evaluator(METRICS, temperature=2, max_score_bytes=500), given_as(data, logits)).compute()
    assert_calibration(report, data)
    assert abs(report["auroc"] - expected("auroc", scaled(data, 2))) <= report.results["auroc"].error_bound + 1e-12


def test_scores_that_prove_to_be_logits_too_late_are_an_error(either_path, monkeypatch):
    monkeypatch.setattr("lightning_evalkit.inputs.buffer.BUFFER_SIZE", 2)
    evaluator = Evaluator(["brier"], temperature=2, max_score_bytes=0)
    evaluator.update(torch.tensor([0.1, 0.7, 0.8]), torch.tensor([0, 1, 1]))
    evaluator.update(torch.tensor([-3.0, 0.7, 5.0]), torch.tensor([0, 1, 1]))
    with pytest.raises(ValueError, match='Set scores="logits"'):
        evaluator.compute()


@pytest.mark.parametrize("temperature", [0.01, 3, 900])
@pytest.mark.parametrize(
    "centres", [[-60, -1.9, 0, 1.9, 60], [0, 1e-30, 0.5, 0.999, 1]], ids=["logits", "probabilities"]
)
def test_rounding_changes_no_order_and_no_prediction(either_path, temperature, centres):
    centres = np.array(centres, np.float32)
    neighbours = [np.nextafter(centres, np.float32(end)) for end in (centres[0], centres[-1])]
    scores = np.unique([centres, *neighbours])
    target = np.arange(len(scores)) % 2
    metrics = ["auroc", "average_precision", "f1"]
    report = evaluate(scores, target, metrics=metrics, temperature=temperature, save_predictions=True)
    assert (np.diff(report.predictions.scores[:, 0]) > 0).all()
    assert dict(report) == dict(evaluate(scores, target, metrics=metrics))


@pytest.mark.parametrize("task", ["binary", "multilabel"])
@pytest.mark.parametrize("logits", [True, False])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_tuned_threshold_picks_the_same_samples(task, logits, dtype):
    data = given_as(make_data(task, 3000, signal=3), logits)
    preds = data.preds.astype(dtype)
    plain = evaluate(preds, data.target, tune_threshold="f1")
    both = evaluate(preds, data.target, tune_threshold="f1", calibrate="temperature")
    assert both.calibration.uncalibrated_threshold == plain.tuned_threshold != both.tuned_threshold
    test = evaluate(preds, data.target, metrics=["f1"], threshold=both.tuned_threshold, temperature=both.temperature)
    assert_exact(test["f1"], plain["f1_tuned"])


def test_slices_intervals_and_compare_have_the_temperature_once():
    data = make_data("binary")
    groups = {"groups": {"half": np.arange(200) // 100}}
    options = {"metrics": ["brier"], "save_predictions": True}
    before = evaluate(data.probabilities, data.target, calibrate="temperature", **options)
    after = evaluate(data.probabilities, data.target, groups, temperature=0.3, intervals=0.95, **options)
    by_hand = evaluate(data.preds / 0.3, data.target, groups, intervals=0.95, **options)
    assert_exact(after.slice("half", 1)["brier"], expected("brier", scaled(data, 0.3)[100:]))
    assert after.interval("brier") == pytest.approx(by_hand.interval("brier"), abs=0.01)
    change = compare(before, after)["brier"]
    assert_exact([change.a, change.b], [expected("brier", data), expected("brier", scaled(data, 0.3))])


def test_bad_input(tmp_path):
    with pytest.raises(ValueError, match="only one of them"):
        Evaluator(calibrate="temperature", temperature=2)
    for option in ({"calibrate": "temperature"}, {"temperature": 2}):
        with pytest.raises(ValueError, match="temperature needs scores"):
            evaluate([0, 1], [0, 1], metrics=["f1"], **option)
    path = tmp_path / "report.json"
    evaluate([0.2, 0.7], [0, 1], temperature=2.5).save(path)
    path.write_text(json.dumps(json.loads(path.read_text())).replace('"temperature": 2.5', '"temperature": -1'))
    with pytest.raises(ValueError, match="temperature is not a number above 0"):
        Report.load(path)


@pytest.mark.parametrize("logits", [True, False])
def test_with_aggregate_the_temperature_is_that_of_the_units(logits):
    data = make_data("binary")
    target = data.target[:100]
    probabilities = np.c_[data.probabilities[:100], data.probabilities[100:]]
    pooled = probabilities.mean(1)
    units = replace(data[:100], preds=logit(pooled), probabilities=pooled)
    preds = logit(probabilities.ravel()) if logits else probabilities.ravel()
    arguments = preds, np.repeat(target, 2), {"unit": np.arange(200) // 2}
    fitted = evaluate(*arguments, aggregate="mean", calibrate="temperature", tune_threshold="f1")
    assert_exact(fitted.temperature, best_temperature(target, units.preds))
    options = {"temperature": fitted.temperature, "threshold": fitted.tuned_threshold, "save_predictions": True}
    applied = evaluate(*arguments, ["f1", "log_loss"], aggregate="mean", **options)
    assert_calibration(applied, units)
    assert_exact(applied["f1"], fitted["f1_tuned"])
    assert_exact(compare(applied, applied)["log_loss"].a, fitted.calibration.after.log_loss)
