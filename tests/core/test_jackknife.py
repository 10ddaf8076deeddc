"""Intervals with many classes, against a jackknife that evaluates the data again without each sample."""

import warnings
from unittest import mock

import numpy as np
import pytest
import torch.distributed as dist
from scipy import special, stats

from benchmarks.memory import with_peak
from benchmarks.traffic import measured
from lightning_evalkit import AUROC, CountMetric, Evaluator, F1Score
from lightning_evalkit.analysis import auroc_jackknife, bootstrap, intervals, jackknife, reporting, resampled_intervals
from lightning_evalkit.inputs.tasks import Multiclass
from tests.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore::lightning_evalkit.EvalWarning")
NAMES = ["precision", "f1", "mcc", "auroc"]


def make(task, size, classes, tokens=(), weights=False, mask=False, ties=False):
    rng = np.random.default_rng(0)
    if task == "multiclass":
        shares = 1 / np.arange(1, classes + 1)
        target = rng.choice(classes, (size, *tokens), p=shares / shares.sum())
        preds = rng.normal(size=(size, *tokens, classes)) + 2 * np.eye(classes)[target]
    else:
        # Some labels have one positive or none, and some one negative or none.
        target = (rng.random((size, *tokens, classes)) < np.linspace(0, 1, classes) ** 2).astype(int)
        preds = rng.normal(size=target.shape) + 1.5 * target - 1
    data = {"preds": preds.round() if ties else preds, "target": target}
    if weights:
        data["weights"] = rng.uniform(0.5, 2, size)
    if mask:
        data["mask"] = rng.random(target.shape) < 0.8
    return data


def evaluate(task, data, rows=slice(None), metrics=NAMES, batches=1, sites=None, **options):
    evaluator = Evaluator(metrics, task=task, class_dim=-1, **options)
    for batch in np.array_split(np.arange(len(data["target"]))[rows], batches):
        groups = None if sites is None else {"site": sites[batch]}
        evaluator.update(**{name: values[batch] for name, values in data.items()}, groups=groups)
    return evaluator.compute()


@pytest.mark.parametrize(
    ("task", "size", "average", "extras"),
    [
        ("multiclass", 80, "macro", {}),
        ("multiclass", 80, "weighted", {"weights": True, "mask": True}),
        ("multiclass", 40, "macro", {"tokens": (4,), "mask": True}),
        ("multilabel", 80, "macro", {"ties": True}),
        ("multilabel", 80, "micro", {"ties": True, "weights": True}),
        ("multilabel", 25, "weighted", {"mask": True}),
    ],
)
def test_it_is_the_plain_jackknife(monkeypatch, task, size, average, extras):
    monkeypatch.setattr(jackknife, "MAX_BOOTSTRAP_CLASSES", 10)
    data = make(task, size, 24, **extras)
    widened = evaluate(task, data, intervals=0.9, average=average)
    # Without the bias and the score interval, which test_intervals.py checks by their coverage.
    monkeypatch.setattr(resampled_intervals, "_span", lambda first, *others: first)
    report = evaluate(task, data, intervals=0.9, average=average)
    without = [evaluate(task, data, np.arange(size) != left_out, average=average) for left_out in range(size)]
    for name in NAMES:
        standard_error = np.sqrt((size - 1) * np.var([each[name] for each in without]))
        assert report.results[name].interval_method == "jackknife"
        low, high = widened.interval(name)
        assert low <= report.interval(name)[0] < report.interval(name)[1] <= high
        # The interval is symmetric on the logit scale of the metric's range.
        lowest = -1 if name == "mcc" else 0
        share, *ends = (np.array([report[name], *report.interval(name)]) - lowest) / (1 - lowest)
        half_widths = np.abs(special.logit(ends) - special.logit(share)) * share * (1 - share) * (1 - lowest)
        tolerance = 0.04 if name == "auroc" else 1e-5
        assert half_widths == pytest.approx(stats.t.ppf(0.95, size - 1) * standard_error, rel=tolerance), name


@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
def test_blocks_are_as_wide_as_the_bootstrap(monkeypatch, task):
    data = make(task, 3000, 24)
    drawn = evaluate(task, data, intervals=0.95)
    monkeypatch.setattr(jackknife, "MAX_BOOTSTRAP_CLASSES", 10)
    report = evaluate(task, data, intervals=0.95)
    for name in NAMES:
        assert (drawn.results[name].interval_method, report.results[name].interval_method) == ("bootstrap", "jackknife")
        assert np.ptp(report.interval(name)) == pytest.approx(np.ptp(drawn.interval(name)), rel=0.15), name


@pytest.mark.parametrize("max_bootstrap_classes", [10, 256])
def test_a_softmax_that_differs_in_its_last_bit_gives_the_same_interval(monkeypatch, max_bootstrap_classes):
    """As when a device has ranked the scores, and the CPU makes the intervals."""
    monkeypatch.setattr(jackknife, "MAX_BOOTSTRAP_CLASSES", max_bootstrap_classes)
    data = make("multiclass", 80, 24)
    expected = evaluate("multiclass", data, intervals=0.95).interval("auroc")
    gather, softmax = reporting.gather_interval_inputs, Multiclass.ranking_scores

    def gather_with_other_softmax(*arguments):
        monkeypatch.setattr(Multiclass, "ranking_scores", lambda *inputs: np.nextafter(softmax(*inputs), np.inf))
        return gather(*arguments)

    monkeypatch.setattr(reporting, "gather_interval_inputs", gather_with_other_softmax)
    assert evaluate("multiclass", data, intervals=0.95).interval("auroc") == pytest.approx(expected, abs=1e-9)


def test_each_metric_has_its_own_threshold_and_method():
    data = make("multilabel", 30, 257)
    metrics = {"low": F1Score(threshold=0.2), "high": F1Score(threshold=0.8), "each": AUROC(average=None)}
    report = evaluate("multilabel", data, metrics=metrics | {"log_loss": "log_loss"}, intervals=0.95)
    for name in ("low", "high"):
        alone = evaluate("multilabel", data, metrics={name: metrics[name]}, intervals=0.95)
        assert report.interval(name) == alone.interval(name)
    methods = [result.interval_method for result in report.results.values()]
    assert methods == [
        "jackknife",
        "jackknife",
        "it has one value per class. Choose an average, or name a class",
        "bootstrap",
    ]


@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
@pytest.mark.parametrize("average", ["macro", "weighted", "micro"])
def test_the_bootstrap_of_other_ranking_metrics_takes_the_classes_in_tiles(monkeypatch, task, average):
    data, options = make(task, 60, 11), {"metrics": ["average_precision"], "average": average, "intervals": 0.95}
    # Tiles keep no replicates of single classes, which this step needs.
    monkeypatch.setattr(intervals, "widen_for_one_class", lambda bounds, *others: bounds)
    at_once = evaluate(task, data, **options).interval("average_precision")
    monkeypatch.setattr(bootstrap, "_CLASSES_AT_ONCE", 4)
    assert evaluate(task, data, **options).interval("average_precision") == pytest.approx(at_once, abs=1e-12)


class Surplus(CountMetric):
    def formula(self, counts):
        return (counts.fp - counts.fn) / counts.total + 1e-3


def test_a_metric_of_your_own_has_no_limits():
    data = make("multilabel", 30, 257)
    data["preds"] = np.random.default_rng(0).permutation(data["target"].ravel()).reshape(30, 257) - 0.5
    low, high = evaluate("multilabel", data, metrics={"surplus": Surplus()}, intervals=0.95).interval("surplus")
    assert low < 0 < high
    assert (low + high) / 2 == pytest.approx(1e-3)


def test_a_flawless_result_is_not_certain():
    target = np.arange(600) % 300
    report = evaluate("multiclass", {"preds": np.eye(300)[target], "target": target}, intervals=0.95)
    for name in NAMES:
        # Wilson's bound for 600 samples. A misplaced sample is wrong in half of its pairs.
        low = 1 - 0.0064 / (2 if name == "auroc" else 1)
        assert report.interval(name) == pytest.approx((low, 1), abs=1e-4), name


def test_memory_does_not_grow_with_labels_times_replicates():
    data = make("multilabel", 20, 10_000)
    report, peak = with_peak(lambda: evaluate("multilabel", data, metrics=None, intervals=0.95))
    assert all(result.interval for result in report.results.values())
    assert not peak > 1000 * 10_000 * 8 * 2


CASES = {"multiclass": {}, "multilabel": {"mask": True, "weights": True, "ties": True}}
SITES = np.where(np.arange(120) < 20, "first rank only", "all")


def intervals_of(task, rows, **options):
    data = make(task, 120, 257, **CASES[task])
    with mock.patch.object(jackknife, "_MAX_BLOCKS", 25):
        report = evaluate(task, data, rows, sites=SITES, intervals=0.95, **options)
    return [part.interval(name) for part in (report, *report.slices["site"].values()) for name in NAMES]


def on_ranks():
    warnings.simplefilter("ignore")
    rows = [slice(0, 30), slice(0, 0), slice(30, None)][dist.get_rank()]
    found = {task: intervals_of(task, rows) for task in CASES}

    data = make("multiclass", 300, 1000)
    evaluator = Evaluator(intervals=0.95)
    evaluator.update(data["preds"][rows], data["target"][rows])
    found["received"] = measured(evaluator.compute).received / data["preds"].nbytes

    if dist.get_rank() == 2:
        auroc_jackknife.AurocJackknife.values = lambda self, batch: np.empty(2**50)
    with pytest.raises(ValueError, match=r"On rank 2: Preparing the intervals failed with .*MemoryError"):
        evaluate("multiclass", data, rows, intervals=0.95)
    return found


def test_intervals_do_not_depend_on_order_batches_or_ranks_and_no_scores_travel():
    ranks = run_ranks(on_ranks, 3)
    for task in CASES:
        alone = intervals_of(task, np.random.default_rng(0).permutation(120), batches=9)
        np.testing.assert_allclose(intervals_of(task, slice(None), save_predictions=True), alone, 1e-10)
        for found in ranks:
            np.testing.assert_allclose(found[task], alone, 1e-10)
    assert ranks[0]["received"] < 0.05
