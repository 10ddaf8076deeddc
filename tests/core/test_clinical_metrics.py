"""The calibration slope and intercept, the net benefit, Youden's index and single points of the ROC curve."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, logit
from sklearn import metrics as sk
from sklearn.linear_model import LogisticRegression

from lightning_evalkit import (
    CalibrationIntercept,
    CalibrationSlope,
    EqualErrorRate,
    Evaluator,
    EvalWarning,
    NetBenefit,
    PrecisionAtRecall,
    Report,
    SpecificityAtRecall,
    compare,
)
from lightning_evalkit.report import Conditions
from lightning_evalkit.report.tables import curve_tables
from tests.reference import (
    CLINICAL_NAMES,
    TASKS,
    assert_exact,
    expected,
    feed,
    logistic_intercept,
    logistic_slope,
    make_data,
)

LINE = ["calibration_slope", "calibration_intercept"]


def evaluate(metrics, preds, target, update=None, **options):
    evaluator = Evaluator(metrics, **options)
    evaluator.update(preds, target, **(update or {}))
    return evaluator.compute()


def drawn(size, slope=1.0, intercept=0.0, mean=0.0, spread=2.0, seed=0):
    rng = np.random.default_rng(seed)
    logits = rng.normal(mean, spread, size)
    return logits, (rng.random(size) < expit(intercept + slope * logits)).astype(int)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("logits", "average"), [(True, "default"), (False, "weighted"), (True, "micro")])
def test_each_task(either_path, task, logits, average):
    data = make_data(task, 300, 3, logits=logits, weighted=not logits, ties=average == "micro" and task != "multiclass")
    report = feed(Evaluator(CLINICAL_NAMES, average=average), data).compute()
    for name in report:
        wanted = expected(name, data, "default" if task == "binary" and name != "npv" else average)
        assert report[name] == pytest.approx(wanted, abs=1e-11), name


@pytest.mark.parametrize(
    ("slope", "intercept", "mean", "spread", "digits"),
    [(0.5, 1, -3, 3, 11), (0.05, 0, 0, 30, 11), (-1, 0, 0, 2, 11), (1, -20, 20, 1, 6), (30, 0, 0, 1, 6)],
)
def test_many_scores_to_a_bin(slope, intercept, mean, spread, digits):
    logits, target = drawn(20_000, slope, intercept, mean, spread)
    report = evaluate(LINE, logits, target)
    assert report["calibration_slope"] == pytest.approx(logistic_slope(target, logits), rel=10**-digits)
    assert report["calibration_intercept"] == pytest.approx(logistic_intercept(target, logits), abs=10**-digits)
    assert not report.notes


def test_the_slope_is_scikit_learns_without_a_penalty():
    logits, target = drawn(500, 0.6, 0.4)
    model = LogisticRegression(C=1e30, solver="newton-cholesky", tol=1e-12).fit(logits[:, None], target)
    assert CalibrationSlope()(expit(logits), target).item() == pytest.approx(model.coef_.item(), abs=1e-9)


@pytest.mark.parametrize(
    ("logits", "target"),
    [
        ([-2, -1, 1, 2], [0, 0, 1, 1]),
        ([-2, -1, 1, 2], [1, 1, 0, 0]),
        ([-2, 0.3, 0.3, 0.3, 2], [0, 0, 1, 1, 1]),
        ([0.3, 0.301, 0.302, 0.302, 0.303, 0.304], [0, 0, 0, 1, 1, 1]),
        ([1.7] * 7, [0, 1, 1, 0, 1, 1, 1]),
        ([-2, -1, 1, 2, 1e6], [0, 1, 0, 1, 0]),
    ],
    ids=["separable", "reversed", "tied", "within a bin", "constant", "huge and wrong"],
)
def test_a_slope_without_a_finite_fit_is_nan_and_the_intercept_exists(logits, target):
    logits, target = np.array(logits, float), np.array(target)
    with pytest.warns(EvalWarning, match="calibration_slope is NaN.*no finite solution"):
        report = evaluate(LINE, logits, target, scores="logits")
    assert np.isnan(report["calibration_slope"])
    assert report["calibration_intercept"] == pytest.approx(logistic_intercept(target, logits), abs=1e-9)


def test_a_label_with_one_outcome_is_left_out_of_the_average():
    data = make_data("multilabel", classes=3)
    wanted = [np.mean(expected(name, data, None)[:2]) for name in LINE]
    data.target[:, 2] = 0
    with pytest.warns(EvalWarning, match="calibration_intercept of label '2' is NaN"):
        report = feed(Evaluator(LINE), data).compute()
    assert list(report.values()) == pytest.approx(wanted, abs=1e-11)


def test_a_fit_that_the_bins_cannot_resolve_says_so():
    with pytest.warns(EvalWarning, match="calibration_slope is approximate"):
        evaluate(LINE, *drawn(3000, 100, 400, -4, 0.01))


def test_masked_rows_and_certain_scores():
    logits, target = drawn(300)
    sure = np.r_[logits, np.inf, -np.inf, np.nan], np.r_[target, 1, 0, 7]
    report = evaluate(LINE, *sure, {"mask": np.arange(303) < 302})
    assert list(report.values()) == pytest.approx([logistic_slope(target, logits), logistic_intercept(target, logits)])
    clipped = np.r_[logits, -np.log(np.finfo(float).eps)]
    wrong = np.r_[expit(logits), 1], np.r_[target, 0]
    assert CalibrationSlope()(*wrong).item() == pytest.approx(logistic_slope(wrong[1], clipped))


def test_too_many_classes_are_left_out():
    data = make_data("multiclass", 300, 129)
    with pytest.warns(EvalWarning, match="Cannot compute calibration_slope.*at most 128 classes"):
        assert list(feed(Evaluator(["accuracy", "calibration_slope"]), data).compute()) == ["accuracy"]


def test_the_worst_is_the_furthest_from_the_best_value(tmp_path):
    parts = {"extreme": drawn(3000, 0.8, 0.9), "fine": drawn(3000), "cautious": drawn(3000, 2, -0.3)}
    logits, target = map(np.concatenate, zip(*parts.values(), strict=True))
    evaluate(LINE, logits, target, {"groups": {"site": np.repeat(list(parts), 3000)}}).save(tmp_path / "report.json")
    report = Report.load(tmp_path / "report.json")
    assert report.worst_slice("site", "calibration_slope")[0] == "cautious"
    assert report.worst_slice("site", "calibration_intercept")[0] == "extreme"
    flipped = evaluate(LINE, -logits, 1 - target, {"groups": {"site": np.repeat(list(parts), 3000)}})
    assert flipped.worst_slice("site", "calibration_intercept")[0] == "extreme"
    loaders = Conditions({name: report.slice("site", name) for name in ("fine", "extreme", "cautious")})
    assert 0 < loaders.drop("extreme", "calibration_slope") < loaders.drop("cautious", "calibration_slope")


def test_intervals_are_as_wide_as_walds_and_compare_finds_a_steeper_slope():
    logits, target = drawn(400, spread=1)
    report = evaluate(LINE, logits, target, intervals=0.95, save_predictions=True)
    design = np.c_[np.ones(400), logits]
    variances = expit(logits) * expit(-logits)
    errors = [np.linalg.inv(design.T * variances @ design)[1, 1] ** 0.5, variances.sum() ** -0.5]
    assert [np.ptp(report.interval(name)) / 3.92 for name in LINE] == pytest.approx(errors, rel=0.15)
    halved = evaluate(LINE, logits / 2, target, save_predictions=True)
    change = compare(report, halved, ["calibration_slope"])["calibration_slope"]
    assert change.difference == pytest.approx(report["calibration_slope"]) and change.p_value < 0.01
    assert CalibrationIntercept.best_value == report.results["calibration_intercept"].best_value == 0


def net_benefit(target, probabilities, weights, threshold):
    gains = np.where(target, 1, -threshold / (1 - threshold))
    return np.average(gains * (probabilities >= threshold), weights=weights, axis=0)


@pytest.mark.parametrize("logits", [True, False])
def test_net_benefit_and_its_curve(either_path, logits, tmp_path):
    data = make_data("binary", logits=logits, weighted=True)
    feed(Evaluator(["net_benefit"], threshold=0.2, average="macro"), data).compute().save(tmp_path / "report.json")
    report = Report.load(tmp_path / "report.json")
    assert_exact(report["net_benefit"], net_benefit(data.target, data.probabilities, data.weights, 0.2))
    curve = report.decision_curves["1"]
    assert_exact(curve.thresholds, np.arange(1, 100) / 100)
    assert_exact(curve.model, [net_benefit(data.target, data.probabilities, data.weights, t) for t in curve.thresholds])
    assert_exact(curve.treat_all, [net_benefit(data.target, 1, data.weights, t) for t in curve.thresholds])
    assert f"0.2000 {report['net_benefit']:.4f} {curve.treat_all[19]:.4f} 0.0000" in " ".join(str(report).split())
    assert curve_tables(report)[-1].rows()[19] == ["1", 0.2, curve.model[19], curve.treat_all[19], 0]


def test_net_benefit_of_labels_with_their_own_thresholds():
    data, thresholds = make_data("multilabel", classes=3), np.array([0.1, 0.3, 0.6])
    wanted = net_benefit(data.target, data.probabilities, None, thresholds)
    for average in ("macro", "micro"):
        report = feed(Evaluator(["net_benefit"], threshold=thresholds, average=average), data).compute()
        assert_exact(report["net_benefit"], wanted.mean())
    assert_exact(
        [curve.model[t] for curve, t in zip(report.decision_curves.values(), (9, 29, 59), strict=True)], wanted
    )
    metric = feed(NetBenefit(threshold=thresholds, average=None), replace(data, preds=data.predicted(thresholds)))
    assert_exact(pickle.loads(pickle.dumps(metric)).compute(), wanted)


def test_what_net_benefit_refuses():
    with pytest.raises(ValueError, match="multiclass task has none"):
        feed(Evaluator(["net_benefit"]), make_data("multiclass"))
    with pytest.raises(ValueError, match="chosen, not tuned"):
        Evaluator(tune_threshold="net_benefit")


@pytest.mark.parametrize("average", ["default", "micro"])
def test_youdens_threshold(average):
    data = make_data("binary", 400, weighted=True)
    report = feed(Evaluator(["f1"], tune_threshold="youden", average=average), data).compute()
    fpr, tpr, _ = sk.roc_curve(data.target, data.preds, sample_weight=data.weights)
    assert_exact(report["youden_tuned"], (tpr - fpr).max())
    assert_exact(
        expected("youden", replace(data, probabilities=data.preds), threshold=logit(report.tuned_threshold)),
        (tpr - fpr).max(),
    )


def test_the_ends_of_the_curves():
    scores, target, weights = [0.9, 0.8, 0.7, 0.6, 0.5], [0, 1, 1, 1, 0], [0.1, 0.1, 0.2, 0.7, 0.3]
    assert_exact(PrecisionAtRecall(min_recall=1)(scores, target, weights), 1 / 1.1)
    assert_exact(SpecificityAtRecall(min_recall=1)(scores, target, weights), 0.75)
    assert_exact(SpecificityAtRecall(min_recall=0)(scores, target, weights), 1)
    for preds, wanted in (([0.1, 0.9], 0), ([0.9, 0.1], 1), ([0.5, 0.5], 0.5)):
        assert_exact(EqualErrorRate()(preds, [0, 1]), wanted)
    for metric in (EqualErrorRate(), SpecificityAtRecall(min_recall=0), PrecisionAtRecall(min_recall=0.5)):
        assert metric([0.2, 0.4], [0, 0]).isnan()


def test_labels_choose_what_the_average_covers():
    data = make_data("multilabel", classes=3)
    chosen = replace(data, preds=data.preds[:, 1:], target=data.target[:, 1:])
    for average in ("macro", "micro"):
        report = feed(Evaluator([*LINE, "net_benefit"], labels=[1, 2], average=average), data).compute()
        wanted = feed(Evaluator([*LINE, "net_benefit"], average=average), chosen).compute()
        assert_exact(list(report.values()), list(wanted.values()))


def test_two_logits_get_the_intercept_of_the_second_class_and_not_a_mean_of_zero():
    rng = np.random.default_rng(0)
    logits = 1.5 * rng.normal(size=2000)
    target = (rng.logistic(size=2000) < logits - 2).astype(int)
    values = []
    for preds in (logits, np.c_[-logits / 2, logits / 2]):
        evaluator = Evaluator(["calibration_intercept"])
        evaluator.update(preds, target)
        values.append(evaluator.compute()["calibration_intercept"])
    assert values[0] == pytest.approx(values[1]) == pytest.approx(-2, abs=0.2)
