"""The values of a summary, its best models, and what it refuses to rank."""

import warnings

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, log_loss, matthews_corrcoef

from lightning_evalkit import EvalWarning, F1Score, FBetaScore, FunctionMetric, compare
from lightning_evalkit.report import Conditions
from lightning_evalkit.summary import summarize
from tests.summary.reports import TARGET, k_fold, logits, report_of, seeds_of


def best_of(summary, metric):
    return [model for model, row in summary.estimates.items() if metric in row and row[metric].best]


def test_means_spreads_and_intervals_from_reports_and_paths(tmp_path):
    paths = [tmp_path / "0.json", str(tmp_path / "1.json")]
    for report, path in zip(seeds_of([0, 1]), paths, strict=True):
        report.save(path)
    single = report_of(logits(5, 2), intervals=0.9)
    summary = summarize({"seeds": [*paths, report_of(logits(2))], 7: single})

    accuracies = [accuracy_score(TARGET, logits(seed) > 0) for seed in range(3)]
    losses = [log_loss(TARGET, 1 / (1 + np.exp(-logits(seed)))) for seed in range(3)]
    for name, values in {"accuracy": accuracies, "log_loss": losses}.items():
        cell = summary.estimates["seeds"][name]
        assert (cell.value, cell.std) == pytest.approx((np.mean(values), np.std(values, ddof=1)))
        assert summary.estimates["7"][name].interval == single.interval(name)
        assert best_of(summary, name) == ["7"]
    assert "90% confidence interval" in str(summary)


def test_ties_are_all_best_and_digits_show_a_close_win():
    a, b, c = seeds_of(range(3))
    tied = summarize({"x": [a, b, c], "y": [c, a, b], "z": seeds_of([3], skill=0.1)})
    assert best_of(tied, "log_loss") == ["x", "y"]
    close = summarize({"x": a, "y": report_of(logits(0) * 1.001)}, ["log_loss"])
    shown = [line.split()[1] for line in str(close).splitlines()[1:3]]
    assert shown[0] != shown[1] and len(best_of(close, "log_loss")) == 1


def test_the_best_calibration_slope_is_the_nearest_to_one():
    slope = report_of(logits(0), ["calibration_slope"])["calibration_slope"]
    models = {str(aim): report_of(logits(0) * slope / aim, ["calibration_slope"]) for aim in (0.5, 1.1, 2)}
    summary = summarize(models)
    assert best_of(summary, "calibration_slope") == ["1.1"]
    assert "nearer to 1" in str(summary) and "→ 1" in summary.to_markdown()


def test_models_can_differ_in_their_metrics_and_in_the_names_for_them():
    partly = [report_of(logits(0), ["auroc", "f1"]), report_of(logits(1), ["auroc"])]
    summary = summarize({"a": partly, "b": report_of(logits(2), ["auc", "f1", "mcc"])}, baseline="a")
    assert {model: list(row) for model, row in summary.estimates.items()} == {
        "a": ["auroc"],
        "b": ["auroc", "f1", "mcc"],
    }
    assert not best_of(summary, "f1") and "Only some reports of 'a' have 'f1'" in str(summary)
    assert list(summary.differences["b"]) == ["auroc"] and summary.differences["b"]["auroc"].p_value > 0


def test_an_undefined_seed_is_not_left_out_of_the_mean():
    values = iter([0.5, np.nan, 0.1, 0.2])
    metrics = [FunctionMetric(lambda target, scores: next(values), name="own")]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        summary = summarize({"a": seeds_of([0, 1], metrics=metrics), "b": seeds_of([2, 3], metrics=metrics)})
    assert np.isnan(summary.estimates["a"]["own"].value) and not best_of(summary, "own")
    assert "Undefined in a report of 'a'" in str(summary)


def test_metrics_pick_columns_and_compute_new_ones():
    reports = seeds_of([0, 1])
    own = FunctionMetric(lambda target, scores: np.mean((scores >= 0.5) != target), name="error")
    row = summarize({"a": reports}, ["mcc", "accuracy", own]).estimates["a"]
    assert list(row) == ["mcc", "accuracy", "error"] and "mcc" not in reports[0]
    assert row["mcc"].value == pytest.approx(np.mean([matthews_corrcoef(TARGET, logits(seed) > 0) for seed in (0, 1)]))
    assert row["error"].value == pytest.approx(1 - row["accuracy"].value)


@pytest.mark.parametrize(
    "other", [F1Score(average="macro"), FBetaScore(beta=2), F1Score(zero_division=1), FunctionMetric(log_loss)]
)
def test_one_name_with_two_meanings_is_refused(other):
    models = {"a": report_of(logits(0), ["f1"]), "b": report_of(logits(0), {"f1": other})}
    with pytest.raises(ValueError, match=r"'f1' is F1Score.* for 'a' but .* for 'b'"):
        summarize(models)
    assert best_of(summarize(models, [F1Score()]), "f1") == ["a", "b"]


@pytest.mark.parametrize(
    "options",
    [
        {"order": slice(150), "save_predictions": False},
        {"target": ~TARGET, "save_predictions": False},
        {"target": TARGET[::-1].copy()},
        {"batch": {"ids": np.arange(200) + 1}},
        {"class_names": ["ill", "healthy"]},
    ],
)
def test_other_data_is_never_ranked(options):
    first = report_of(logits(0), batch={"ids": np.arange(200)}, class_names=["healthy", "ill"])
    models = {"a": first, "b": report_of(logits(1), **options)}
    with pytest.warns(EvalWarning, match="'a' and 'b' do not match"):
        summary = summarize(models)
    assert not summary.to_pandas()["best"].any()
    assert all("No model is marked" in text for text in (str(summary), summary.to_latex(), summary.to_markdown()))
    with pytest.raises(ValueError, match="cannot be compared with 'a'"):
        summarize(models, baseline="a")


def test_seeds_with_their_own_splits_are_ranked_but_not_tested():
    splits = [slice(0, 90), slice(90, 200)]
    models = {skill: [report_of(logits(0, skill), order=split) for split in splits] for skill in (1, 2)}
    summary = summarize(models, baseline=1)
    assert best_of(summary, "accuracy") == ["2"] and "needs all seeds on the same samples" in str(summary)
    assert np.isnan(summary.differences["2"]["accuracy"].p_value)


def test_k_fold_results_show_their_folds_and_are_compared_pooled():
    a, b = k_fold(logits(0)), k_fold(logits(1, 1.5))
    summary = summarize({"a": a, "b": b}, baseline="a")
    cell = summary.estimates["b"]["log_loss"]
    assert (cell.value, cell.std) == pytest.approx((b.mean["log_loss"], b.std["log_loss"]))
    assert summary.differences["b"] == compare(a.pooled, b.pooled)
    assert "over folds" in str(summary) and "pooled predictions" in str(summary)
    assert "4 folds" in str(summarize({"a": a, "seeds": seeds_of([0, 1])}))
    with pytest.raises(ValueError, match=r"result\.pooled for result in"):
        summarize({"a": [a, b]})


def test_bad_input(tmp_path):
    report = report_of(logits(0), save_predictions=False)
    report.save(tmp_path / "a.json")
    cases = [
        ([report], {}, "takes a dict"),
        (report, {}, "takes a dict"),
        ({}, {}, "no models"),
        ({"a": []}, {}, "has no reports"),
        ({"a": 0.9}, {}, "0.9, which is not a report"),
        ({"a": [{"f1": 0.9}]}, {}, "not a report"),
        ({"a": tmp_path}, {}, "has the folder"),
        ({"a": Conditions(clean=report)}, {}, "several loaders"),
        ({"a": [report, report]}, {}, "same report twice"),
        ({"a": [tmp_path / "a.json", f"{tmp_path}/a.json"]}, {}, "same report twice"),
        ({1: report, "1": report}, {}, "read the same"),
        ({"a": report, "b": report}, {"baseline": "c"}, "The names are 'a', 'b'"),
        ({"a": report}, {"baseline": "a"}, "only model"),
        ({"a": report}, {"metrics": ["nothing"]}, "The reports have 'accuracy'"),
        ({"a": report}, {"metrics": []}, "metrics is empty"),
        ({"a": report}, {"metrics": "mcc"}, "save_predictions=True"),
        ({"a": report}, {"digits": -1}, "digits=-1"),
        ({"a": report}, {"intervals": 95}, "intervals"),
        ({"a": report}, {"correction": "none"}, "'holm' or None"),
    ]
    for models, options, message in cases:
        with pytest.raises(ValueError, match=message):
            summarize(models, **options)


def test_plot_draws_every_model():
    models = {"small": seeds_of([0, 1], metrics=["auroc"]), "large": seeds_of([2, 3], 2, metrics=["auroc"])}
    figure = summarize(models).plot("roc")
    texts = " ".join(artist.get_text() for artist in figure.findobj(lambda artist: hasattr(artist, "get_text")))
    assert "small" in texts and "large" in texts
