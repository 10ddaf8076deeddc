"""What a figure draws is what scikit-learn computes."""

import numpy as np
import pytest
from sklearn import metrics
from sklearn.calibration import calibration_curve

from lightning_evalkit import AUROC, evaluate
from lightning_evalkit.report.plots.figures import plot_models
from tests.plots.drawn import NAMES, area, axes_of, data, legend, points, report_of

SOURCES = {"curves": {}, "predictions": {"metrics": ["accuracy"], "save_predictions": True}}
from_either_source = pytest.mark.parametrize("options", SOURCES.values(), ids=SOURCES)


@from_either_source
def test_roc_and_pr_with_ties_weights_and_ignored_rows(options):
    _, probabilities, target = data("binary")
    scores = probabilities.round(1)
    weights = np.random.default_rng(1).random(200)
    counted = np.arange(200) % 9 > 0
    report = report_of(scores, np.where(counted, target, -1), update={"weights": weights}, ignore_index=-1, **options)
    reference = {"y_true": target[counted], "y_score": scores[counted], "sample_weight": weights[counted]}

    fpr, tpr, _ = metrics.roc_curve(**reference, drop_intermediate=False)
    corners = np.unique(points(axes_of(report, "roc")).round(9), axis=1)
    np.testing.assert_allclose(corners, [fpr, tpr], atol=1e-6)

    ax = axes_of(report, "pr")
    x, y = points(ax)
    precision, recall, _ = metrics.precision_recall_curve(**reference)
    assert ((np.diff(x) == 0) | (np.diff(y) == 0)).all()
    for end, height in zip(x[1::2], y[1::2], strict=True):
        assert height == pytest.approx(precision[np.isclose(recall, end)].max())
    expected = metrics.average_precision_score(**reference)
    assert area(x, y) == pytest.approx(expected)
    assert legend(ax) == ["Average precision", f"{expected:.3f}", "chance"]


@from_either_source
@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
def test_each_class_and_the_macro_average(task, options):
    logits, probabilities, target = data(task)
    report = report_of(logits, target, class_names=NAMES, **options)
    one_hot = np.eye(3)[target] if task == "multiclass" else target
    for kind, score in (("roc", metrics.roc_auc_score), ("pr", metrics.average_precision_score)):
        ax = axes_of(report, kind)
        per_class = score(one_hot, probabilities, average=None)
        expected = {"macro average": per_class.mean(), **dict(zip(NAMES, per_class, strict=True))}
        assert {name: area(*points(ax, name)) for name in expected} == pytest.approx(expected)
        assert legend(ax)[1:] == [f"{value:.3f} {name}" for name, value in expected.items()]


def test_the_legend_has_the_interval_of_the_report():
    logits, _, target = data("multiclass")
    report = report_of(logits, target, class_names=NAMES, intervals=0.9)
    whole = "{:.3f} ({:.3f}–{:.3f}) macro average".format(report["auroc"], *report.interval("auroc"))
    assert legend(axes_of(report, "roc"))[:2] == ["AUROC (90% CI)", whole]
    of_class = "{:.3f} ({:.3f}–{:.3f})".format(report.per_class("auroc")["_bg"], *report.interval("auroc", "_bg"))
    ax = axes_of(report, "roc", class_name=1)
    assert (ax.get_title("left"), legend(ax)[1:]) == ("_bg vs. rest", [of_class])


@pytest.mark.parametrize(
    ("metric", "average", "labels"),
    [
        (AUROC(average="weighted"), "weighted", [0, 1, 2]),
        (AUROC(labels=[0, 2]), "macro", [0, 2]),
        (AUROC(average="micro"), "macro", [0, 1, 2]),
        (AUROC(max_fpr=0.1), "macro", [0, 1, 2]),
    ],
)
def test_the_legend_has_the_area_of_the_drawn_curve_whatever_the_metric(metric, average, labels):
    logits, _, target = data("multilabel")
    ax = axes_of(report_of(logits, target, {"auroc": metric}), "roc")
    expected = metrics.roc_auc_score(target[:, labels], logits[:, labels], average=average)
    assert area(*points(ax, f"{average} average")) == pytest.approx(expected)
    assert legend(ax)[1] == f"{expected:.3f} {average} average"


@pytest.mark.filterwarnings("ignore:No positive class")
@pytest.mark.parametrize("names", [["auroc"], ["average_precision"]])
def test_a_label_without_positives_counts_as_in_the_metric(names):
    logits, _, target = data("multilabel")
    target[:, 1] = 0
    report = report_of(logits, target, names)
    expected = metrics.average_precision_score(target, logits)
    assert legend(axes_of(report, "pr"))[1] == f"{expected:.3f} macro average"
    assert axes_of(report, "roc").get_title("left") == "2 labels"


def test_an_area_from_a_thinned_curve_says_so():
    logits, _, target = data("binary", 20_000)
    expected = metrics.average_precision_score(target, logits)
    shown = legend(axes_of(report_of(logits, target), "pr"))[1]
    assert shown[0] == "≈" and float(shown[1:]) == pytest.approx(expected, abs=0.002)
    assert legend(axes_of(report_of(logits, target, save_predictions=True), "pr"))[1] == f"{expected:.3f}"


def test_saved_logits_keep_their_order_where_probabilities_round_to_1():
    logits = np.array([[50.0, 0, 0], [60, 0, 0], [0, 5, 0], [0, 0, 5]])
    report = report_of(logits, [1, 0, 1, 2], **SOURCES["predictions"])
    assert area(*points(axes_of(report, "roc", class_name=0))) == 1


def test_the_band_over_seeds_is_one_standard_deviation():
    runs = [data("binary", seed=seed) for seed in range(3)]
    reports = [report_of(logits, target, intervals=0.95) for logits, _, target in runs]
    ax = axes_of({"_ours": reports, "other": reports[:1]}, "roc")
    areas = [metrics.roc_auc_score(target, logits) for logits, _, target in runs]
    heading, ours, _, band = legend(ax)
    assert (heading, band) == ("AUROC (95% CI or mean ± SD)", "± 1 SD over 3 runs")
    assert ours == f"{np.mean(areas):.3f} ± {np.std(areas, ddof=1):.3f} _ours"
    assert area(*points(ax, "_ours")) == pytest.approx(np.mean(areas))

    heights = [np.interp(0.1234, *metrics.roc_curve(target, logits)[:2]) for logits, _, target in runs]
    (outline,) = ax.collections[0].get_paths()
    for deviations, is_inside in ((-1.05, False), (-0.95, True), (0.95, True), (1.05, False)):
        assert outline.contains_point((0.1234, np.mean(heights) + deviations * np.std(heights, ddof=1))) == is_inside


@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel"])
def test_reliability_with_and_without_the_metric(task):
    logits, probabilities, target = data(task)
    pairs = (target.ravel(), probabilities.ravel())
    if task == "multiclass":
        pairs = (probabilities.argmax(1) == target, probabilities.max(1))
    with_metric = report_of(logits, target, ["calibration_error"])
    for report in (with_metric, report_of(logits, target, save_predictions=True)):
        ax = axes_of(report, "reliability")
        np.testing.assert_allclose(points(ax), calibration_curve(*pairs, n_bins=15)[::-1], atol=1e-6)
        assert legend(ax)[1] == f"{with_metric['calibration_error']:.3f}"


def test_a_report_with_only_curves_decides_the_bins_of_all_models():
    logits, probabilities, target = data("multiclass")
    models = {"curves": [report_of(logits, target)], "saved": [report_of(logits, target, save_predictions=True)]}
    ax = axes_of(models, "reliability")
    observed, predicted = calibration_curve(np.eye(3)[target].ravel(), probabilities.ravel(), n_bins=10)
    assert ax.get_title("left") == "3 classes, pooled"
    for name in models:
        assert points(ax, name)[0] == pytest.approx(predicted, abs=0.005)
        assert points(ax, name)[1] == pytest.approx(observed)


def test_reliability_over_seeds_matches_the_bins():
    first = report_of([0.1, 0.1, 0.9, 0.9], [0, 1, 1, 1], ["calibration_error"])
    second = report_of([0.5, 0.5, 0.92, 0.92], [0, 0, 0, 1], ["calibration_error"])
    drawn = points(axes_of({"model": [first, second]}, "reliability"))
    np.testing.assert_allclose(drawn, [[0.1, 0.5, 0.91], [0.5, 0, 0.75]], atol=1e-6)


def test_reliability_before_and_after_a_temperature():
    logits, probabilities, target = data("binary")
    ax = axes_of(report_of(2 * logits, target, temperature=2.0), "reliability")
    expected = calibration_curve(target, probabilities, n_bins=15)[::-1]
    np.testing.assert_allclose(points(ax, "with temperature 2"), expected, atol=1e-6)
    assert legend(ax)[1].endswith("without temperature")


@from_either_source
def test_metrics_and_net_benefit_at_each_threshold(options):
    logits, probabilities, target = data("binary")
    two_columns = np.column_stack([np.zeros(200), logits])
    report = report_of(two_columns, target, task="binary", threshold=0.3, **options)
    by_threshold, decision = axes_of(report, "threshold"), axes_of(report, "decision")
    assert points(by_threshold, "threshold 0.3")[0].tolist() == [0.3, 0.3]
    for threshold in (0.1, 0.3, 0.62):
        (tn, fp), (fn, tp) = metrics.confusion_matrix(target, probabilities >= threshold)
        odds = threshold / (1 - threshold)
        expected = {
            (by_threshold, "precision"): tp / (tp + fp),
            (by_threshold, "recall"): tp / (tp + fn),
            (by_threshold, "specificity"): tn / (tn + fp),
            (by_threshold, "F1"): metrics.f1_score(target, probabilities >= threshold),
            (decision, "model"): (tp - fp * odds) / 200,
            (decision, "treat all"): (tp + fn - (tn + fp) * odds) / 200,
        }
        assert {key: np.interp(threshold, *points(*key)) for key in expected} == pytest.approx(expected)


def test_macro_precision_at_each_threshold():
    logits, probabilities, target = data("multilabel")
    ax = axes_of(report_of(logits, target), "threshold", metric="ppv")
    assert (ax.get_title("left"), ax.get_ylabel()) == ("Macro average of 3 labels", "Precision")
    for step in (20, 50, 93):
        expected = metrics.precision_score(target, probabilities >= step / 100, average="macro", zero_division=0)
        assert points(ax)[1, step] == pytest.approx(expected)


def test_the_tuned_threshold_is_on_the_scale_of_the_drawn_scores():
    logits, _, target = data("binary")
    ax = axes_of(report_of(3 * logits, target, tune_threshold="f1", calibrate="temperature"), "threshold")
    plain = report_of(3 * logits, target, tune_threshold="f1")
    assert legend(ax)[-1] == f"tuned {plain.tuned_threshold:.3g}"


def test_confusion():
    runs = [data("multiclass", seed=seed) for seed in range(2)]
    reports = [report_of(logits, target, class_names=NAMES) for logits, _, target in runs]
    first, second = (metrics.confusion_matrix(target, logits.argmax(1)) for logits, _, target in runs)
    single, pooled = plot_models({"one": reports[:1], "two": reports}, "confusion").axes
    assert [int(text.get_text().split()[0]) for text in single.texts] == first.ravel().tolist()
    assert [label.get_text() for label in single.get_yticklabels()] == NAMES
    shares = (first + second) / (first + second).sum(1, keepdims=True)
    np.testing.assert_allclose(pooled.images[0].get_array(), shares)
    assert [text.get_text() for text in pooled.texts] == [f"{share:.0%}" for share in shares.ravel()]


def test_confusion_of_many_labels_shows_the_weakest():
    logits, _, target = data("multilabel", classes=40)
    ax = report_of(logits, target).plot("confusion").axes[0]
    weakest = np.argsort(metrics.f1_score(target, logits >= 0, average=None), kind="stable")[:24]
    assert [int(label.get_text()) for label in ax.get_yticklabels()] == weakest.tolist()
    expected = metrics.multilabel_confusion_matrix(target, logits >= 0)[weakest]
    assert [int(text.get_text()) for text in ax.texts] == expected.ravel().tolist()


def test_slices_leave_out_what_cannot_be_measured():
    logits, _, target = data("binary")
    site = np.where(np.arange(200) < 100, "A", "B")
    site[np.flatnonzero(target == 0)[:10]] = "C"
    report = report_of(logits, target, update={"groups": {"site": site.tolist()}}, intervals=0.95)
    ax = axes_of(report, "slices", metric="recall")
    chosen = {"all": site != "", "A": site == "A", "B": site == "B"}
    expected = [metrics.recall_score(target[rows], logits[rows] >= 0) for rows in chosen.values()]
    assert points(ax)[0] == pytest.approx(expected)
    assert [label.get_text() for label in ax.get_yticklabels()] == [f"{n} (n={r.sum()})" for n, r in chosen.items()]
    assert ax.collections[0].get_segments()[1][:, 0] == pytest.approx(report.slice("site", "A").interval("recall"))
    assert legend(ax)[1:] == ["95% CI", "not measurable in 1 more slice"]


def test_of_many_slices_the_worst_are_shown():
    logits, probabilities, target = data("binary")
    site = np.arange(200) % 50
    ax = report_of(logits, target, ["brier"], {"groups": {"site": site}}).plot("slices").axes[0]
    losses = [np.mean((probabilities - target)[site == value] ** 2) for value in range(50)]
    assert ax.get_title("left") == "24 worst of 50 slices"
    assert points(ax)[0, 1:] == pytest.approx(sorted(losses, reverse=True)[:24])


def test_an_area_that_is_no_metric_of_the_report_gets_its_interval_from_the_predictions():
    preds, _, target = data("binary")
    low, high = evaluate(preds, target, ["average_precision"]).interval("average_precision")
    (ax,) = evaluate(preds, target).plot("pr").axes
    assert any(f"{low:.3f}–{high:.3f}" in text for text in legend(ax))
