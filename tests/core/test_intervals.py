import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as sk
from statsmodels.stats.proportion import proportion_confint

from lightning_evalkit import Evaluator
from tests.reference import NAMES, TASKS, assert_exact, expected, feed, make_data

pytestmark = pytest.mark.filterwarnings("ignore::lightning_evalkit.EvalWarning")


def width(interval):
    return interval[1] - interval[0]


@pytest.mark.parametrize("level", [0.8, 0.95])
def test_proportions_get_wilsons_interval(level):
    data = make_data("binary")
    names = ["accuracy", "precision", "recall", "specificity", "exact_match"]
    report = feed(Evaluator(names, intervals=level), data).compute()
    (tn, fp), (fn, tp) = sk.confusion_matrix(data.target, data.predicted())
    shares = [(tp + tn, len(data)), (tp, tp + fp), (tp, tp + fn), (tn, tn + fp), (tp + tn, len(data))]
    for name, share in zip(names, shares, strict=True):
        assert report.results[name].interval_method == "wilson"
        assert_exact(report.interval(name), proportion_confint(*share, alpha=1 - level, method="wilson"), name)


def test_a_perfect_accuracy_still_has_room_below():
    evaluator = Evaluator(["accuracy"], num_classes=3, intervals=0.95)
    evaluator.update([0, 1, 2] * 5, [0, 1, 2] * 5)
    assert_exact(evaluator.compute().interval("accuracy"), proportion_confint(15, 15, method="wilson"))


@pytest.mark.parametrize("ties", [False, True])
def test_binary_auroc_gets_delongs_interval(ties):
    data = make_data("binary", ties=ties)
    wins = (np.sign(data.preds[data.target == 1, None] - data.preds[data.target == 0]) + 1) / 2
    variance = sum(wins.mean(axis).var(ddof=1) / wins.shape[1 - axis] for axis in (0, 1))
    report = feed(Evaluator(intervals=0.95), data).compute()
    assert report.results["auroc"].interval_method == "delong"
    assert_exact(report.interval("auroc"), stats.norm.interval(0.95, wins.mean(), variance**0.5))


def plain_bootstrap(data, names, replicates, **options):
    """Resamples rows and evaluates each resample from scratch. The values are checked elsewhere."""
    rng = np.random.default_rng(0)
    resamples = (data[rng.integers(len(data), size=len(data))] for _ in range(replicates))
    reports = [feed(Evaluator(names, **options), resample, len(data)).compute() for resample in resamples]
    return {name: np.std([report[name] for report in reports]) for name in names}


@pytest.mark.parametrize(
    ("task", "size", "weighted", "average"),
    [
        ("binary", 600, True, "default"),
        ("binary", 4000, False, "default"),
        ("multiclass", 4000, False, "weighted"),
        ("multilabel", 1500, False, "micro"),
    ],
)
def test_the_bootstrap_is_as_wide_as_a_plain_one(task, size, weighted, average):
    data = make_data(task, size=size, classes=3, weighted=weighted)
    names = NAMES + ["auroc_ovo", "top_2_accuracy"] * (task == "multiclass")
    report = feed(Evaluator(names, intervals=0.95, average=average), data, 500).compute()
    for name, spread in plain_bootstrap(data, names, 200, average=average).items():
        low, high = report.interval(name)
        assert low < report[name] < high, name
        assert high - low == pytest.approx(2 * 1.96 * spread, rel=0.2), name


def test_coverage_is_near_the_level():
    population = make_data("multiclass", size=100_000, classes=3)
    truth = {name: expected(name, population) for name in ("accuracy", "f1", "auroc")}
    studies = [population[start : start + 250] for start in range(0, 50_000, 250)]
    reports = [feed(Evaluator(list(truth), intervals=0.95), study, 250).compute() for study in studies]
    for name, value in truth.items():
        covered = np.mean([report.interval(name)[0] <= value <= report.interval(name)[1] for report in reports])
        assert 0.91 <= covered <= 0.985, name


@pytest.mark.parametrize("task", TASKS)
def test_intervals_depend_on_the_seed_but_not_on_order_or_batches(task):
    data, names = make_data(task, size=1200), ["f1", "average_precision", "log_loss"]
    first = feed(Evaluator(names, intervals=0.95), data, 100).compute()
    again = feed(Evaluator(names, intervals=0.95), data[np.random.default_rng(0).permutation(1200)], 77).compute()
    other = feed(Evaluator(names, intervals=0.95, seed=1), data, 100).compute()
    for name in names:
        assert_exact(first.interval(name), again.interval(name), name)
        assert first.interval(name) != other.interval(name)


@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_copies_of_a_row_within_a_sample_add_no_certainty(task):
    data = make_data(task, size=400)
    plain = feed(Evaluator(task=task, intervals=0.95), data).compute()
    tokens = Evaluator(task=task, intervals=0.95)
    tokens.update(np.repeat(data.preds[:, None], 25, 1), np.repeat(data.target[:, None], 25, 1))
    report = tokens.compute()
    for name in report:
        assert width(report.interval(name)) == pytest.approx(width(plain.interval(name)), rel=0.15), name


def test_count_metrics_of_a_large_vocabulary():
    rng = np.random.default_rng(0)
    target = rng.integers(5000, size=3000)
    evaluator = Evaluator(["f1", "kappa"], num_classes=5000, intervals=0.95)
    evaluator.update(np.where(rng.random(3000) < 0.7, target, 0), target)
    assert width(evaluator.compute().interval("kappa")) == pytest.approx(2 * 1.96 * (0.21 / 3000) ** 0.5, rel=0.15)


@pytest.mark.parametrize(
    ("options", "target", "name", "reason"),
    [
        ({}, [0, 1, 1], "f1", "intervals=0.95"),
        ({"intervals": 0.95, "average": None}, [0, 1, 1], "f1", "one value per class"),
        ({"intervals": 0.95}, [1, 1, 1], "auroc", "undefined"),
        ({"intervals": 0.95}, [0, 1, 1], "auroc", "two positives and two negatives"),
        ({"intervals": 0.95}, [0, 0, 0], "recall", "0/0"),
        ({"intervals": 0.95, "tune_threshold": "f1"}, [0, 1, 1], "f1_tuned", "optimistic"),
    ],
)
def test_a_missing_interval_says_why(options, target, name, reason):
    evaluator = Evaluator(**options)
    evaluator.update([0.2, 0.7, 0.4], target)
    with pytest.raises(ValueError, match=reason):
        evaluator.compute().interval(name)


@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_a_flawless_result_on_few_samples_is_not_certain(task):
    target = np.arange(12) % (2 if task == "binary" else 3)
    evaluator = Evaluator(intervals=0.95)
    evaluator.update(target * 0.8 + 0.1 if task == "binary" else np.eye(3)[target], target)
    report = evaluator.compute()
    for name in ("f1", "auroc"):
        assert report.interval(name) == pytest.approx(
            proportion_confint(*[6 if task == "binary" else 12] * 2, method="wilson")
        )
