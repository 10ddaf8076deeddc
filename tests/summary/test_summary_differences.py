"""The differences from a baseline, against closed formulas and in simulation."""

import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.multitest import multipletests

from benchmarks.summary_error_rate import Setting, margins
from lightning_evalkit import FunctionMetric, MeanMetric, compare
from lightning_evalkit.summary import summarize
from lightning_evalkit.summary.seed_statistics import difference_of_means
from tests.summary.reports import TARGET, logits, report_of, seeds_of


def width(change):
    return change.interval[1] - change.interval[0]


def test_with_endless_samples_it_is_welchs_test():
    a, b = np.array([0.80, 0.82, 0.84, 0.81]), np.array([0.85, 0.87, 0.89, 0.86])
    ours = difference_of_means(a, b, np.zeros((8, 8)), 1e9, 0.9, "")
    welch = stats.ttest_ind(b, a, equal_var=False)
    assert ours.p_value == pytest.approx(welch.pvalue)
    assert ours.interval == pytest.approx(tuple(welch.confidence_interval(0.9)), rel=1e-3)


def test_the_variance_is_that_of_a_two_way_analysis_of_variance():
    preds = [[logits(seed + 10 * model, 1 + 0.1 * seed) for seed in range(8)] for model in (0, 1)]
    models = {model: [report_of(run, ["accuracy"]) for run in runs] for model, runs in enumerate(preds)}
    change = summarize(models, baseline=0).differences["1"]["accuracy"]

    correct = ((np.array(preds) > 0) == TARGET).astype(float)
    of_samples = (correct[1] - correct[0]).mean(0).var(ddof=1) / 200
    of_seeds = correct.mean(2).var(1, ddof=1).sum() / 8
    residuals = (
        correct - correct.mean(1, keepdims=True) - correct.mean(2, keepdims=True) + correct.mean((1, 2), keepdims=True)
    )
    of_both = (residuals**2).sum() / (7 * 199) / (8 * 200)
    expected = 2 * stats.t.ppf(0.975, 14) * np.sqrt(of_samples + of_seeds - of_both)
    assert change.difference == pytest.approx(correct[1].mean() - correct[0].mean())
    assert width(change) == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize(
    ("setting", "seeds", "lowest"),
    [
        (Setting(100, (0, 0), 0, 0), (10, 10), 0.01),
        (Setting(100, (0, 0), 0, 0.7), (5, 5), 0.02),
        (Setting(500, (0.2, 0.2), 0.9, 0.02), (3, 3), 0.02),
        (Setting(500, (0.2, 0.2), 0.9, 0.02), (2, 2), 0),
    ],
)
def test_equal_models_seldom_differ(setting, seeds, lowest):
    rng = np.random.default_rng(0)
    p_values = []
    for _ in range(400):
        correct = np.concatenate(margins(rng, setting, seeds)) > 0
        a, b = np.split(correct.mean(1), [seeds[0]])
        p_values.append(difference_of_means(a, b, np.cov(correct) / setting.samples, 99, 0.95, "").p_value)
    assert lowest <= np.mean(np.array(p_values) < 0.05) <= 0.075


def test_single_reports_get_the_tests_of_compare_and_holm_counts_all():
    a, b, c = (report_of(logits(seed, 1 + seed / 5), ["accuracy", "auroc", "f1"]) for seed in range(3))
    plain = summarize({"b": b, "a": a, "c": c}, baseline="a", intervals=0.9, seed=3)
    assert plain.differences == {name: compare(a, x, intervals=0.9, seed=3) for name, x in {"b": b, "c": c}.items()}
    assert "not the randomness of training" in str(plain)
    holm = summarize({"b": b, "a": a, "c": c}, baseline="a", seed=3, correction="holm")
    expected = multipletests(plain.to_pandas()["p_value"].dropna(), method="holm")[1]
    assert holm.to_pandas()["p_value"].dropna().tolist() == pytest.approx(expected)


def test_the_order_of_each_reports_samples_does_not_matter():
    def differences(shuffle):
        orders = [np.random.default_rng(seed).permutation(200) if shuffle else slice(None) for seed in range(6)]
        batch = {"ids": np.arange(200)}
        reports = [report_of(logits(seed), order=order, batch=batch) for seed, order in enumerate(orders)]
        if not shuffle:
            reports[4] = report_of(logits(4))
        return summarize({"a": reports[:3], "b": reports[3:]}, baseline="a").differences["b"]["log_loss"]

    assert differences(True).interval == pytest.approx(differences(False).interval)


def test_copies_of_a_unit_add_no_evidence():
    def change(copies, with_units):
        rows = np.repeat(np.arange(200), copies)
        models = {}
        for model in (0, 1):
            # Models differ more than their seeds do. Only one report needs the units.
            runs = [logits(model) + 0.1 * logits(seed + 10 * model + 5) for seed in range(3)]
            batches = [{"unit": np.arange(200)} if with_units and model else None, None, None]
            models[model] = [report_of(run, order=rows, batch=batch) for run, batch in zip(runs, batches, strict=True)]
        return summarize(models, ["log_loss"], baseline=0).differences["1"]["log_loss"]

    by_units = change(4, True)
    assert by_units.method == "seeds and units"
    assert width(by_units) == pytest.approx(width(change(1, False)), rel=0.1)
    assert width(change(4, False)) < 0.7 * width(by_units)


def test_one_seed_on_a_side_is_a_fixed_model():
    summary = summarize({"released": seeds_of([0]), "ours": seeds_of([1, 2, 3], 2)}, baseline="released")
    assert summary.differences["ours"]["log_loss"].interval[1] < 0
    assert "where there is one run: 'released'" in str(summary)


def test_differences_that_cannot_be_tested_say_why():
    bare = seeds_of([0, 1], save_predictions=False)
    summary = summarize({"a": bare, "b": seeds_of([2, 3])}, baseline="a")
    change = summary.differences["b"]["accuracy"]
    assert change.difference == summary.estimates["b"]["accuracy"].value - summary.estimates["a"]["accuracy"].value
    assert np.isnan(change.p_value) and "a report of 'a' holds no predictions" in str(summary)

    options = {
        "metrics": {"own": FunctionMetric(lambda target, scores: scores.mean(), name="own")},
        "tune_threshold": "f1",
    }
    text = str(summarize({"a": seeds_of([0, 1], **options), "b": seeds_of([2], **options)}, baseline="a"))
    assert "'own': a report does not keep the code" in text and "'f1_tuned': the threshold was tuned" in text


def test_your_own_metric_is_tested_like_a_built_in_one():
    class SquaredError(MeanMetric):
        name = "squared_error"

        def per_row(self, probabilities, target):
            return ((probabilities - target * 1.0) ** 2).reshape(len(target), -1).mean(1)

    models = {"a": seeds_of([0, 1, 2]), "b": seeds_of([3, 4, 5])}
    changes = summarize(models, [SquaredError(), "brier"], baseline="a").differences["b"]
    assert changes["squared_error"].interval == pytest.approx(changes["brier"].interval)
