"""`unit=` and `aggregate=`, against pandas' groupby and scikit-learn."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special, stats
from sklearn import metrics as sk

from lightning_evalkit import AUROC, Evaluator, EvalWarning, Report, compare
from lightning_evalkit.inputs.units import factorize
from lightning_evalkit.states import pooling_accumulator
from tests.patients import NAMES, Patients, assert_pooled, feed
from tests.reference import TASKS

pytestmark = pytest.mark.filterwarnings("ignore::lightning_evalkit.EvalWarning")


def width(interval):
    return interval[1] - interval[0]


@pytest.mark.parametrize(
    "values",
    [
        [5, 3, 5, 4, 3],
        [10**15, -3, 10**15],
        np.array([-128, 127, 0] * 40, np.int8),
        np.array([2**64 - 1, 2**64 - 3, 2**64 - 1], np.uint64),
        ["b", "b", "", "ab", "é", "b", "ba"],
        [True, False, True],
    ],
)
def test_units_are_numbered_as_by_numpy(values):
    values = np.asarray(values)
    for found, expected in zip(factorize(values), np.unique(values, return_inverse=True), strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("task", TASKS)
def test_a_unit_leaves_the_values_alone(task):
    data = Patients(task)
    plain = Evaluator(NAMES)
    plain.update(data.preds, data.target)
    report = feed(Evaluator(NAMES), data).compute()
    assert dict(report) == pytest.approx(dict(plain.compute()), abs=1e-12)
    assert (report.num_samples, report.num_units, report.aggregate) == (len(data), data.num_units, None)


@pytest.mark.parametrize("logits", [True, False])
@pytest.mark.parametrize("aggregate", ["mean", "max"])
@pytest.mark.parametrize("task", TASKS)
def test_pooled_values(task, aggregate, logits, either_path, monkeypatch):
    monkeypatch.setattr(pooling_accumulator, "_MIN_WAITING_SCORES", 50)
    monkeypatch.setattr("lightning_evalkit.inputs.buffer.BUFFER_SIZE", 40)
    data = Patients(task, logits=logits, named=logits)
    evaluator = feed(Evaluator(NAMES, aggregate=aggregate), data, batch_size=7)
    for report in (evaluator.compute(), evaluator.compute()):
        assert_pooled(report, data, aggregate)
        assert (report.num_samples, report.num_units, report.aggregate) == (data.num_units, data.num_units, aggregate)


def test_two_logits_and_rows_of_a_sample_are_pooled():
    data = Patients("multiclass", classes=2, sizes=4)
    evaluator = Evaluator(["auroc"], task="binary", aggregate="mean", class_dim=1)
    order = np.argsort(data.unit, kind="stable")
    by_pairs = order.reshape(-1, 2)
    evaluator.update(data.preds[by_pairs].transpose(0, 2, 1), data.target[by_pairs], unit=data.unit[by_pairs[:, 0]])
    target, probabilities = data.pooled("mean")
    assert evaluator.compute()["auroc"] == pytest.approx(sk.roc_auc_score(target, probabilities[:, 1]), abs=1e-12)


def test_equal_units_tie_and_huge_logits_do_not():
    evaluator = Evaluator(["auroc"], aggregate="mean", scores="logits")
    unit = np.repeat(np.arange(20), np.arange(1, 21))
    evaluator.update(np.full(len(unit), 0.3), unit % 2, unit=unit)
    assert evaluator.compute()["auroc"] == 0.5
    evaluator.reset()
    evaluator.update([50.0, 52.0, 60.0, 62.0], [0, 0, 1, 1], unit=[0, 0, 1, 1])
    assert evaluator.compute()["auroc"] == 1


def test_masked_and_weightless_samples_are_not_pooled():
    evaluator = Evaluator(["brier"], aggregate="mean", ignore_index=-1, save_predictions=True)
    preds = [0.2, np.nan, 0.8, 0.9, 0.5, 0.1, 0.3]
    evaluator.update(preds, [1, -1, 1, 0, 0, 1, -1], weights=[1, 1, 3, 0, 4, 0, 1], unit=list("aaabbcd"))
    report = evaluator.compute()
    assert report.predictions.ids.tolist() == list("abcd")
    assert report.predictions.scores[:2, 0].tolist() == [0.65, 0.5]
    assert report["brier"] == pytest.approx(np.average([0.35**2, 0.25], weights=[2, 4]))
    assert report.num_rows == 2


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("aggregate", ["mean", "max"])
def test_targets_that_differ_within_a_unit(task, aggregate):
    preds = {"binary": [0.1, 0.9, 0.2], "multiclass": np.eye(3), "multilabel": [[0.1, 0.2], [0.9, 0.1], [0.2, 0.8]]}
    target = [[0, 0], [1, 0], [0, 1]] if task == "multilabel" else [0, 1, 0]
    evaluator = Evaluator(["accuracy"], task=task, aggregate=aggregate)
    evaluator.update(preds[task], target, unit=["=ann", "=ann", "bob"])
    if aggregate == "max" and task != "multiclass":
        assert evaluator.compute()["accuracy"] == 1
    else:
        with pytest.raises(ValueError, match="differ within 1 unit: '=ann'"):
            evaluator.compute()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"preds": [0.2, 0.8]}, "there is no unit"),
        ({"preds": [0, 1], "unit": [1, 2]}, "holds labels"),
        ({"preds": [0.2, 0.8], "unit": [1.5, 2.5]}, "integers or strings"),
        ({"preds": [0.2, 0.8], "unit": [1]}, "one value per sample"),
    ],
)
def test_bad_input_is_refused_at_once_and_loses_nothing(arguments, words):
    evaluator = Evaluator(["accuracy"], aggregate="mean")
    evaluator.update([0.9], [1], unit=[7])
    with pytest.raises(ValueError, match=f"{words}|earlier ones were"):
        evaluator.update(target=[0, 1], **arguments)
    assert evaluator.compute().num_units == 1
    with pytest.raises(ValueError, match=words):
        Evaluator(["accuracy"], aggregate="mean").update(target=[0, 1], **arguments)


def test_pooling_keeps_the_units_and_not_the_samples(monkeypatch):
    monkeypatch.setattr(pooling_accumulator, "_MIN_WAITING_SCORES", 100)
    evaluator = Evaluator(["auroc"], aggregate="mean", max_score_bytes=10_000)
    for _ in range(3):
        evaluator.update(torch.rand(100_000), torch.arange(100_000) % 2, unit=torch.arange(100_000) % 10)
    assert len(pickle.dumps(evaluator)) < 50_000
    assert not evaluator.compute().notes


@pytest.mark.parametrize("max_score_bytes", [2**30, 4000])
def test_a_repeated_id_is_pooled_once(max_score_bytes):
    data = Patients("binary", num_units=30)
    evaluator = Evaluator(NAMES, aggregate="mean", max_score_bytes=max_score_bytes)
    for rows in np.array_split(np.r_[np.arange(len(data)), np.arange(40).repeat(9)], 12):
        evaluator.update(data.preds[rows], data.target[rows], ids=rows, unit=data.unit[rows])
        evaluator._pipeline.flush()
    assert_pooled(evaluator.compute(), data, "mean")


def test_slices_and_mistakes_are_of_units():
    data = Patients("binary", named=True)
    site = np.array([int(name[-1]) % 3 for name in data.unit])
    evaluator = Evaluator(NAMES, aggregate="mean", intervals=0.95)
    evaluator.update(data.preds, data.target, unit=data.unit, groups={"site": site, "view": np.arange(len(data)) % 2})
    with pytest.warns(EvalWarning, match="no slices for 'view'"):
        report = evaluator.compute()
    for value in np.unique(site):
        assert_pooled(report.slice("site", value), data[site == value], "mean")
    assert report.slices["view"] == {}
    assert report.mistakes[0].id in data.unit
    assert report.results["accuracy"].interval_method == "wilson"
    assert f"{data.num_units} units (the mean of their samples)" in str(report)


@pytest.mark.parametrize("task", TASKS)
def test_copies_within_a_unit_add_no_certainty(task):
    data = Patients(task, num_units=400, sizes=1)
    plain = Evaluator([*NAMES, "mcc"], intervals=0.95)
    plain.update(data.preds, data.target)
    expected = plain.compute()
    report = feed(Evaluator([*NAMES, "mcc"], intervals=0.95), data[np.tile(np.arange(400), 6)]).compute()
    for name in report:
        assert 0.85 < width(report.interval(name)) / width(expected.interval(name)) < 1.25, name
        assert report.results[name].interval_method.startswith("clustered ")
    assert 0.85 < width(report.interval("f1", 1)) / width(expected.interval("f1", 1)) < 1.25


def test_intervals_depend_on_neither_order_nor_batches():
    data = Patients("multiclass", named=True)
    first = feed(Evaluator(NAMES, intervals=0.95), data).compute()
    again = feed(Evaluator(NAMES, intervals=0.95), data[np.arange(len(data))[::-1]], batch_size=11).compute()
    for name in NAMES:
        assert first.interval(name) == pytest.approx(again.interval(name), abs=1e-9)


def obuchowski_covariance(scores_a, scores_b, target, unit):
    """From the paper's sums over all pairs."""

    def components(scores):
        wins = (np.sign(scores[target == 1, None] - scores[target == 0]) + 1) / 2
        sides = [pd.Series(wins.mean(1 - side) - wins.mean()).groupby(unit[target != side]).sum() for side in (0, 1)]
        return [side / size for side, size in zip(sides, wins.shape, strict=True)]

    (a10, a01), (b10, b01) = components(scores_a), components(scores_b)
    count = len(set(unit))
    within = sum(len(a) / (len(a) - 1) * (a @ b) for a, b in ((a10, b10), (a01, b01)))
    return within + count / (count - 1) * ((a10 * b01).sum() + (a01 * b10).sum())


def test_auroc_has_obuchowskis_variance_alone_and_in_compare():
    rng = np.random.default_rng(0)
    unit = rng.integers(25, size=200)
    target = (rng.random(200) < rng.random(25)[unit]).astype(int)
    a, b = (np.round(rng.normal(size=200) + rng.normal(size=25)[unit] + target, 1) for _ in range(2))
    reports = []
    for scores in (a, b):
        evaluator = Evaluator([AUROC(interval_method="delong")], intervals=0.95, save_predictions=True)
        evaluator.update(scores, target, unit=unit)
        reports.append(evaluator.compute())
    variance = obuchowski_covariance(a, a, target, unit)
    assert reports[0].interval("auroc") == pytest.approx(stats.norm.interval(0.95, reports[0]["auroc"], variance**0.5))

    variance += obuchowski_covariance(b, b, target, unit) - 2 * obuchowski_covariance(a, b, target, unit)
    degrees = min(len(set(unit[target == side])) for side in (0, 1)) - 1
    change = compare(*reports)["auroc"]
    assert change.method == "clustered delong"
    assert change.p_value == pytest.approx(2 * stats.t.sf(abs(change.difference) / variance**0.5, degrees))
    assert change.interval == pytest.approx(stats.t.interval(0.95, degrees, change.difference, variance**0.5), rel=1e-4)


def saved(preds, target, **arguments):
    evaluator = Evaluator(["accuracy", "f1", "auroc"], save_predictions=True)
    evaluator.update(preds, target, **arguments)
    return evaluator.compute()


def test_accuracy_is_compared_by_obuchowskis_test():
    unit = np.repeat(np.arange(6), 3)
    before = np.array([0, 0, 0, 1, 1, 1, 0, 1, 1, 1, 1, 1, 0, 0, 1, 1, 0, 1])
    after = np.array([1, 1, 1, 1, 1, 0, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0, 1])
    a, b = (saved(right * 0.8 + 0.1, np.ones(18, int), unit=unit) for right in (before, after))
    change = compare(a, b)["accuracy"]
    assert change.p_value == pytest.approx(stats.chi2.sf(5 / 6 * 5**2 / (9 + 1 + 1 + 4), 1))
    assert change.method == "clustered mcnemar"


def test_compare_takes_the_units_of_one_report_and_refuses_other_ones(tmp_path):
    data = Patients("binary", named=True)
    saved(data.preds, data.target, unit=data.unit).save(tmp_path / "a.json")
    a = Report.load(tmp_path / "a.json")
    assert a.num_units == data.num_units and a.predictions.units.tolist() == data.unit.tolist()
    other = data.preds[::-1].copy()
    with_units = compare(a, saved(other, data.target, unit=np.char.add("x", data.unit)))
    assert compare(a, saved(other, data.target)) == with_units
    assert with_units["f1"].method == "clustered bootstrap"
    with pytest.raises(ValueError, match="their units differ"):
        compare(a, saved(other, data.target, unit=np.arange(len(data)) // 2))


def test_pooled_reports_are_compared_unit_by_unit():
    data = Patients("binary")
    reports = [feed(Evaluator(NAMES, aggregate=how, save_predictions=True), data).compute() for how in ("mean", "max")]
    change = compare(*reports)["auroc"]
    assert (change.a, change.b, change.method) == (reports[0]["auroc"], reports[1]["auroc"], "delong")
    with pytest.raises(ValueError, match="pooled units"):
        compare(reports[0], saved(data.preds, data.target))


def test_patients_cover_and_equal_models_are_equal():
    rng = np.random.default_rng(0)
    unit = np.repeat(np.arange(40), 8)
    target = unit % 2

    def scores():
        return 0.9 * rng.normal(size=40)[unit] + np.sqrt(0.19) * rng.normal(size=320) + 1.5 * (target - 0.5)

    truth = {"auroc": stats.norm.cdf(1.5 / 2**0.5), "accuracy": stats.norm.cdf(0.75)}
    held, alarms = [], []
    for _ in range(100):
        reports = []
        for _ in range(2):
            evaluator = Evaluator(list(truth), intervals=0.95, save_predictions=True)
            evaluator.update(scores(), target, unit=unit)
            reports.append(evaluator.compute())
        held += [[r.interval(name)[0] <= true <= r.interval(name)[1] for name, true in truth.items()] for r in reports]
        alarms.append([change.p_value < 0.05 for change in compare(*reports).values()])
    assert np.mean(held, 0).min() >= 0.92
    assert np.mean(alarms, 0).max() <= 0.1


def test_findings_count_units():
    """Three patients of one site are misjudged, each in all 50 images. That is no evidence about the site."""
    unit = np.repeat(np.arange(20), 50)
    target = unit % 2
    preds = special.expit(np.where(np.isin(unit, [0, 1, 2]), -1, 1) * 3.0 * (2 * target - 1))
    arguments = {"groups": {"site": unit < 10}}
    assert saved(preds, target, **arguments).finding_codes == ["poor calibration", "weak slice"]
    report = saved(preds, target, unit=unit, **arguments)
    assert report.finding_codes == []
    assert report.slice("site", True).num_units == 10


def test_past_the_memory_limit_there_is_no_interval_rather_than_a_narrow_one():
    data = Patients("binary", num_units=300)
    report = feed(Evaluator(["accuracy", "auroc"], intervals=0.95, max_score_bytes=2000), data).compute()
    for name in report:
        with pytest.raises(ValueError, match="max_score_bytes"):
            report.interval(name)


@pytest.mark.parametrize("aggregate", ["mean", "max"])
def test_a_float32_probability_at_the_threshold_stays_positive(aggregate):
    evaluator = Evaluator(["recall"], threshold=0.7, aggregate=aggregate)
    evaluator.update(torch.tensor([0.7, 0.7, 0.1, 0.9]), [1, 1, 0, 1], unit=[0, 0, 2, 3])
    assert evaluator.compute()["recall"] == 1


def test_dice_rests_on_the_units_that_have_a_lesion():
    rng = np.random.default_rng(0)
    target = np.zeros((100, 8, 8), int)
    target[:5, :4] = 1
    preds = target * (rng.random(target.shape) < rng.uniform(0.3, 1, (100, 1, 1)))
    widths = []
    for unit in (None, np.arange(100)):
        evaluator = Evaluator(["dice"], task="binary", intervals=0.95)
        evaluator.update(preds, target, unit=unit)
        widths.append(width(evaluator.compute().interval("dice")))
    assert widths[0] < widths[1] < 1.3 * widths[0]
