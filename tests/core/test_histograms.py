"""Past max_score_bytes."""

import pickle

import numpy as np
import pytest
import torch
from scipy.stats import rankdata
from sklearn import metrics as sk

from lightning_evalkit import AUROC, Evaluator, EvalWarning
from lightning_evalkit.inputs import buffer
from lightning_evalkit.states import histograms
from lightning_evalkit.states.cpu_store import bin_counter, binned_scores
from lightning_evalkit.states.cpu_store import histograms as cpu_histograms
from tests.reference import TASKS, assert_exact, expected, feed, make_data

SIZE = 60_000
HARD = {
    "normal": lambda noise: noise,
    "narrow and far from zero": lambda noise: 1000 + noise * 1e-6,
    "tiny": lambda noise: noise * 1e-300,
    "300 orders of magnitude": lambda noise: np.sign(noise) * 10 ** (noise * 30),
    "heavy tails": lambda noise: np.sinh(noise * 5),
    "saturated probabilities": lambda noise: 1 / (1 + np.exp(-noise * 10 - 12)),
    "ties": lambda noise: noise.round(1),
    "infinite and signed zero": lambda noise: np.select(
        [noise > 2, noise < -2, abs(noise) < 0.3], [np.inf, -np.inf, noise * 0], noise
    ),
    "a spike among outliers": lambda noise: np.where(np.arange(SIZE) % 2, 1 + noise * 1e-12, noise * 100),
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(buffer, "BUFFER_SIZE", 4096)
    monkeypatch.setattr(cpu_histograms, "ROWS_AT_ONCE", 4096)


def from_histograms(evaluator):
    with pytest.warns(EvalWarning, match="max_score_bytes") as caught:
        report = evaluator.compute()
    assert len(caught) == 1
    return report


@pytest.mark.parametrize("shape", HARD)
@pytest.mark.parametrize("cells", [256, 2**15])
def test_the_bound_holds_on_hard_distributions(monkeypatch, shape, cells):
    monkeypatch.setattr(histograms, "bins_per_class", lambda width: cells)
    rng = np.random.default_rng(0)
    target = rng.random(SIZE) < 0.3
    scores = HARD[shape](rng.normal(size=SIZE) + target)
    evaluator = Evaluator(["auroc", "auroc_at_fpr_0.2"], max_score_bytes=100_000)
    order = np.argsort(scores)  # so that no early batch shows the range
    for rows in np.array_split(order, 12):
        evaluator.update(scores[rows], target[rows])
    report = from_histograms(evaluator)
    for name, max_fpr in (("auroc", None), ("auroc_at_fpr_0.2", 0.2)):
        error = abs(report[name] - sk.roc_auc_score(target, rankdata(scores), max_fpr=max_fpr))
        assert error <= report.results[name].error_bound + 1e-12


def test_the_bound_is_reached_when_cells_hide_the_whole_order(monkeypatch):
    monkeypatch.setattr(histograms, "bins_per_class", lambda width: 256)
    lower = 1 + np.arange(256) / 256
    evaluator = Evaluator(["auroc"], max_score_bytes=0)
    evaluator.update(np.r_[lower, lower + 1e-9], np.repeat([0, 1], 256))
    report = from_histograms(evaluator)
    assert (report["auroc"], report.results["auroc"].error_bound) == (0.5, 1 / 512)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("average", "weighted"), [("default", False), ("weighted", True), ("micro", False)])
def test_every_task_stays_within_a_small_bound(either_path, task, average, weighted):
    data = make_data(task, size=SIZE, weighted=weighted, classes=3)
    report = from_histograms(feed(Evaluator(average=average, max_score_bytes=200_000), data, 10_000))
    bound = report.results["auroc"].error_bound
    assert abs(report["auroc"] - expected("auroc", data, average)) <= bound < 1e-4
    assert_exact(report["f1"], expected("f1", data, average))


def test_memory_stops_growing(monkeypatch):
    monkeypatch.setattr(histograms, "bins_per_class", lambda width: 1024)
    metric = AUROC(max_score_bytes=50_000)
    for seed in range(5):
        feed(metric, make_data("binary", size=SIZE, seed=seed), 5000)
        assert len(pickle.dumps(metric)) < 50_000 + 1024 * 24 + 10_000


@pytest.mark.parametrize("task", TASKS)
def test_count_metrics_store_no_scores(task):
    evaluator = feed(Evaluator(["accuracy", "f1", "mcc"]), make_data(task, size=SIZE), 1000)
    assert len(pickle.dumps(evaluator)) < 10_000


def test_one_against_one_cannot_be_folded():
    evaluator = feed(Evaluator(["auroc_ovo"], max_score_bytes=0), make_data("multiclass"))
    assert np.isnan(from_histograms(evaluator)["auroc_ovo"])


def test_scores_that_prove_to_be_logits_after_a_fold():
    evaluator = Evaluator(max_score_bytes=0)
    for shift in (0, 5):
        evaluator.update(torch.rand(3000, 3) + shift, torch.arange(3000) % 3)
    with pytest.raises(ValueError, match="scores='logits'"):
        evaluator.compute()


def test_slices_and_intervals_past_the_limit():
    data = make_data("multiclass", size=9000, classes=3)
    evaluator, site = Evaluator(intervals=0.95, max_score_bytes=100_000), np.arange(9000) % 2
    for rows in np.array_split(np.arange(9000), 6):
        evaluator.update(data.preds[rows], data.target[rows], ids=rows, groups={"site": site[rows]})
    report = from_histograms(evaluator)
    part = report.slice("site", 1)
    assert_exact(part["f1"], expected("f1", data[site == 1]))
    assert abs(part["auroc"] - expected("auroc", data[site == 1])) <= part.results["auroc"].error_bound + 1e-12
    assert report.interval("f1")[0] < report["f1"]
    with pytest.raises(ValueError, match="Raise max_score_bytes"):
        report.interval("auroc")


def test_computing_twice_counts_held_samples_once():
    data = make_data("binary", size=3000)
    evaluator = Evaluator(["accuracy", "auroc"], max_score_bytes=30_000)
    for rows in (np.arange(2500), np.arange(2500, 3000)):
        evaluator.update(data.preds[rows], data.target[rows], ids=rows)
    for _ in range(2):
        report = evaluator.compute()
        assert (report.num_samples, report.curves["1"].positives) == (3000, data.target.sum())
        assert_exact(report["auroc"], expected("auroc", data))


FLOAT32 = {
    "normal": lambda scores: scores,
    "drifting": lambda scores: scores * np.linspace(0.1, 8, len(scores)).reshape(-1, *[1] * (scores.ndim - 1)),
    "with extremes": lambda scores: np.select(
        [scores < -2, abs(scores) < 0.02, abs(scores) < 0.03], [-np.inf, 0, 1e-42], scores
    ),
}


@pytest.mark.parametrize(
    ("task", "classes"), [("binary", 2), ("multilabel", 3), ("multiclass", 5), ("multiclass", 130)]
)
@pytest.mark.parametrize(("shape", "weighted"), [("normal", False), ("drifting", False), ("with extremes", True)])
def test_counting_leading_bits_gives_what_sorting_gives(monkeypatch, task, classes, shape, weighted):
    monkeypatch.setattr(histograms, "bins_per_class", lambda width: 64)
    monkeypatch.setattr(binned_scores, "MAX_WAITING_BYTES", 1000)
    monkeypatch.setattr(bin_counter, "_TILE_SIZE", 300 if classes < 100 else 20_000)
    data = make_data(task, size=4000, classes=classes, weighted=weighted)
    data.preds = FLOAT32[shape](data.preds).astype("f4")

    def evaluate():
        evaluator = Evaluator(["auroc"], scores="logits", max_score_bytes=data.preds.nbytes // 6)
        feed(evaluator, data[:2000], 500).compute()
        return feed(pickle.loads(pickle.dumps(evaluator)), data[2000:], 500).compute().results["auroc"]

    add, counted = bin_counter.BinCounter.add, []
    monkeypatch.setattr(bin_counter.BinCounter, "add", lambda *arguments: counted.append(1) or add(*arguments))
    with pytest.warns(EvalWarning):
        by_counting = evaluate()
        monkeypatch.setattr(bin_counter.BinCounter, "suited_to", lambda *arguments: None)
        by_sorting = evaluate()
    assert counted
    assert_exact(by_counting.value, by_sorting.value)
    assert_exact(by_counting.error_bound, by_sorting.error_bound)


def test_more_powers_of_two_than_bins(either_path, monkeypatch):
    monkeypatch.setattr(histograms, "bins_per_class", lambda width: 256)
    rng = np.random.default_rng(0)
    scores = np.r_[-np.inf, np.inf, rng.choice([-1, 1], 3000) * 10 ** rng.uniform(-308, 308, 3000)]
    target = rng.random(len(scores)) < rankdata(scores) / len(scores)
    evaluator = Evaluator(["auroc"], max_score_bytes=0)
    evaluator.update(torch.tensor(scores), torch.tensor(target))
    result = from_histograms(evaluator).results["auroc"]
    assert abs(result.value - sk.roc_auc_score(target, rankdata(scores))) <= result.error_bound < 0.01
